"""Turns a run into a folder that transformers loads."""

import os
import pathlib
import tempfile

import safetensors

from mmpo_jax.agents import Overwrite
from mmpo_jax.errors import UserError
from mmpo_jax.models import Decoder, adapters, hub, make_mesh, merge_lora
from mmpo_jax.models.saving import save
from mmpo_jax.models.weights import cast
from mmpo_jax.runs import checkpoints, run_config
from mmpo_jax.runs.files import as_path, write_json
from mmpo_jax.runs.settings import AGENT_FILE, AGENT_FORMAT, EXPORTED
from mmpo_jax.runs.sources import run_base, run_variables


def export(
    workdir: str | os.PathLike[str], out: str | os.PathLike[str], *, adapter: bool = False, dtype: str = "float32"
) -> pathlib.Path:
    """Writes the last checkpoint, merged or as a PEFT adapter, with the agent's settings. `out` is whole or absent."""
    if "://" in os.fspath(out):
        raise UserError(f"An export cannot be written to {out}. Give --out a local folder.")
    config, folder, out = run_config(workdir), as_path(workdir), pathlib.Path(out).expanduser()
    hub.check_dtype(dtype)
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder. Choose another --out.")
    last, base = checkpoints.last(folder), run_base(folder)
    if adapter and not config.model.lora_rank:
        raise UserError(f"The run {folder} trained all weights, so it has no adapter. Leave out --adapter.")
    if adapter and not base.pretrained:
        raise UserError(f"The run {folder} adapts {base.name}, which transformers cannot load. Leave out --adapter.")
    agent = config.agent.to_dict()
    if config.agent.name == "overwrite":  # written out, so that they outlive a change of our own prompts
        own = Overwrite(config)
        agent.update(memory_prompt=own.memory_prompt.text, answer_prompt=own.answer_prompt.text)
    variables = run_variables(last, base, Decoder(base.architecture, make_mesh()))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".export-") as scratch:
            (draft := pathlib.Path(scratch, "model")).mkdir()
            if adapter:
                adapters.save_adapter(draft, base.architecture, cast(variables["lora"], dtype), base.name)
                base.chat.tokenizer.save_pretrained(draft)
            else:
                save(draft, base.architecture, cast(merge_lora(variables), dtype), base.chat)
            write_json(draft / AGENT_FILE, {"format": AGENT_FORMAT, "agent": agent} | {k: config[k] for k in EXPORTED})
            draft.replace(out)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot write {out}: {error}. Mend that, or choose another --out.") from error
    return out
