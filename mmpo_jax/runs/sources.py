"""What `model.name` stands for: the tiny model, a Hub name or folder, or an earlier run."""

import dataclasses
import functools
import hashlib
import json
import pathlib
from collections.abc import Callable

import jax

from mmpo_jax.config import Config
from mmpo_jax.errors import UserError
from mmpo_jax.models import Architecture, Decoder, hub, init_lora, merge_lora
from mmpo_jax.models.sharding import initialise_on, like_weights
from mmpo_jax.models.tokenizer import ChatTokenizer, load_tokenizer, tiny_tokenizer
from mmpo_jax.models.weights import Tree, cast, describe
from mmpo_jax.runs import checkpoints
from mmpo_jax.runs.record import default_folder, read_record

_TINY_POSITIONS = 8192


@dataclasses.dataclass(frozen=True)
class Source:
    """A model whose weights are not yet read, so that a config can be checked against it first."""

    name: str  # a folder's is absolute
    architecture: Architecture
    chat: ChatTokenizer
    fingerprint: Callable[[], str]
    weights: Callable[[Decoder, str], Tree]  # in the given dtype, on the model's mesh


def open_source(config: Config) -> Source:
    name = config.model.name
    if name == "tiny":
        return _tiny(config)
    if (folder := pathlib.Path(name).expanduser()).is_dir():
        name = str(folder.resolve())
        if (folder / "run.json").exists():
            return _run(folder.resolve())
    architecture, chat = hub.read_architecture(name), load_tokenizer(name)
    if len(chat.tokenizer) > architecture.vocabulary:
        raise UserError(f"The tokenizer of model {name!r} has more tokens than its vocab_size. Save the two together.")

    def fingerprint() -> str:
        # The files' text varies with the library that saved them, so the tokenizer counts by what it holds.
        vocabulary = sorted(chat.tokenizer.get_vocab().items())
        held = architecture.to_hub_config(), vocabulary, chat.tokenizer.chat_template, sorted(chat.stop_ids)
        return hashlib.sha256(json.dumps([hub.fingerprint(name), *held], sort_keys=True).encode()).hexdigest()[:16]

    return Source(name, architecture, chat, fingerprint, functools.partial(hub.read_weights, name))


def _tiny(config: Config) -> Source:
    size, chat = config.model.tiny, tiny_tokenizer()
    architecture = Architecture(
        vocabulary=-(-len(chat.tokenizer) // 8) * 8,  # so that mesh.tensor divides it
        width=size.width,
        mlp_width=3 * size.width,
        layers=size.layers,
        heads=size.heads,
        kv_heads=size.kv_heads,
        head_width=size.width // size.heads,
        max_positions=_TINY_POSITIONS,
        tied=True,
    )

    def weights(model: Decoder, dtype: str) -> Tree:
        params = initialise_on(architecture, model.mesh, jax.random.key(config.seed), describe(architecture))
        return cast({"params": params}, dtype)

    return Source("tiny", architecture, chat, lambda: "from scratch", weights)


def _run(folder: pathlib.Path) -> Source:
    record, saved = read_record(folder), checkpoints.finished(folder)
    if not saved:
        raise UserError(f"The run {folder} has no checkpoint yet. Let it train, or name another model.")
    config, used = Config(record["config"]), record["inputs"]["model.name"]
    config.model.name = used["source"]
    base = open_source(config)

    def weights(model: Decoder, dtype: str) -> Tree:
        if config.model.lora_rank and base.fingerprint() != used["fingerprint"]:
            raise UserError(f"The run {folder} adapts {base.name}, which has changed since. Put the old model back.")
        variables = base.weights(model, "float32")
        trained = variables
        if config.model.lora_rank:
            trained = {"lora": init_lora(jax.random.key(0), model.architecture, config.model.lora_rank, model.mesh)}
        restored = checkpoints.restore(saved[-1], {"trained": trained})["trained"]
        return like_weights(model.architecture, model.mesh, cast(merge_lora(variables | restored), dtype))

    digest = hashlib.sha256(f"{default_folder(record)} {saved[-1].name}".encode()).hexdigest()[:16]
    return Source(str(folder), base.architecture, base.chat, lambda: digest, weights)
