"""The config and the backend with which a run, an exported folder or a plain model is used."""

import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mmpo_jax.config import Config, defaults
from mmpo_jax.config.loading import overridden
from mmpo_jax.errors import UserError
from mmpo_jax.runs.files import as_path
from mmpo_jax.runs.record import read_record

if TYPE_CHECKING:
    from mmpo_jax.rollout.runner import Backend

AGENT_FILE, AGENT_FORMAT = "mmpo_agent.json", 1
# With the whole `agent` section, these are all that decide an answer.
EXPORTED = ("seed", "model.dtype", "model.context", "task.chunk_tokens", "eval.temperature", "eval.top_p")


def run_config(workdir: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Config:
    """A run's own config, with its last checkpoint as the model and one device as the mesh."""
    folder = as_path(workdir)
    config = Config(read_record(folder)["config"])
    config.model.name, config.mesh = str(folder), defaults().mesh
    return overridden(config, overrides or {})


def model_config(name: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Config:
    """The config of a run or an exported folder, and for any other model the defaults."""
    from mmpo_jax.models import hub  # the commands check their flags before JAX is imported

    config, overrides = defaults(), overrides or {}
    config.model.name = name = os.fspath(name)
    if name == "tiny" or overrides.get("endpoint.url"):
        return overridden(config, overrides)
    if (as_path(name) / "run.json").exists():
        config = run_config(name)
    elif (path := hub.locate(name) / AGENT_FILE).exists():
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] != AGENT_FORMAT:
                raise UserError(f"it has format {stored['format']}, and this mmpo_jax reads {AGENT_FORMAT}")
            config.agent.update(stored["agent"])
            config.update_from_flattened_dict({key: stored[key] for key in EXPORTED})
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"Cannot read {path}: {error}. Upgrade mmpo_jax, or export the run again.") from error
    config.endpoint.url = ""  # a folder does not decide where the user's text and key are sent
    # A model may come from anyone, and naming an agent imports its module.
    if ":" in config.agent.name and "agent.name" not in overrides:
        raise UserError(f"{name} names code to run. If you trust it, pass --config.agent.name={config.agent.name}.")
    return overridden(config, overrides)


def open_backend(model: Config | str | os.PathLike[str]) -> "Backend":
    """The local engine for a Hub name, a folder or a run. For a config, its engine or its endpoint."""
    from mmpo_jax.runs.policy import open_model

    return open_model(model_config(model) if isinstance(model, str | os.PathLike) else model).backend()
