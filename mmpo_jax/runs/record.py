"""run.json: what a run is, and whether a command may resume it."""

import hashlib
import importlib.metadata
import json
import pathlib
import platform
from collections.abc import Mapping
from typing import Any

import mmpo_jax
from mmpo_jax import hosts
from mmpo_jax.config import Config, defaults
from mmpo_jax.config.keys import FREE, has_trait
from mmpo_jax.config.schema import flatten
from mmpo_jax.errors import UserError

FORMAT = 1

Record = dict[str, Any]


def make_record(config: Config, inputs: Mapping[str, Mapping[str, Any]], *, generated: bool) -> Record:
    """`inputs` maps each config key that names a model or data to the `source` and `fingerprint` really used."""
    packages = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "transformers", "tokenizers", "numpy")
    versions = {"mmpo_jax": mmpo_jax.__version__, "python": platform.python_version()}
    record = {
        "format": FORMAT,
        "headline": config.task.headline,
        "generated_data": generated,
        "inputs": inputs,
        "config": config.to_dict(),
        "versions": versions | {package: importlib.metadata.version(package) for package in packages},
    }
    return json.loads(json.dumps(record, default=str))


@hosts.once
def read_record(folder: pathlib.Path, name: str = "run.json") -> Record:
    path = folder / name
    try:
        record = json.loads(path.read_bytes())
        version, stored = record["format"], record["config"]
    except FileNotFoundError:
        raise UserError(
            f"{folder} holds no run: it has no {name}. Name a run's folder. A model's folder goes in model.name."
        ) from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is not a run's record ({error!r}). Choose another folder.") from error
    if version != FORMAT:
        raise UserError(f"{path} has format {version}, and this mmpo_jax reads format {FORMAT}. Upgrade mmpo_jax.")
    config = defaults()  # a key added since the run began has its default
    with config.ignore_type():  # JSON has no tuples
        config.update(stored)
    return {**record, "config": config.to_dict()}


@hosts.once
def predates_auto_importance(folder: pathlib.Path) -> bool:
    """Such a run keeps its objective when it resumes, with no automatic importance weights."""
    return "auto_importance" not in json.loads((folder / "run.json").read_bytes())["config"]["algorithm"]


def default_folder(record: Record) -> pathlib.Path:
    """The same for every config that may resume the run."""
    return pathlib.Path("runs", f"{folder_prefix(record)}-{digest(identity(record))}")


def folder_prefix(record: Record) -> str:
    name = record["config"]["name"]
    return f"{name}-generated" if record["generated_data"] else name


def digest(settings: Mapping[str, Any]) -> str:
    """Defaults do not count, so a new key moves no folder."""
    usual = dict(flatten(defaults()))
    changed = {key: value for key, value in settings.items() if key not in usual or value != usual[key]}
    return hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()[:8]


def check_resumable(stored: Record, wanted: Record, folder: pathlib.Path) -> None:
    def shown(record: Record, key: str) -> str:
        used = record["inputs"].get(key)
        if used:
            return f"{used['source']} (fingerprint {used['fingerprint']})"
        return repr(identity(record).get(key))

    before = identity(stored)
    now = identity(wanted)
    changed = sorted(key for key in before | now if before.get(key) != now.get(key))
    if changed:
        lines = "".join(f"\n  {key} was {shown(stored, key)} and is now {shown(wanted, key)}" for key in changed)
        raise UserError(f"{folder} holds a different run:{lines}\nUndo the change, or choose another --workdir.")


def identity(record: Record) -> dict[str, Any]:
    """All that decides what a run computes. A model or data counts by its fingerprint."""
    keys = {key: value for key, value in flatten(record["config"]) if not has_trait(key, FREE)}
    return keys | {key: used["fingerprint"] for key, used in record["inputs"].items()}
