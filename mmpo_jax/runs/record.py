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
from mmpo_jax.config.schema import flatten
from mmpo_jax.errors import UserError

FORMAT = 1

Record = dict[str, Any]

# These change how long a run goes on, where it runs or what it keeps, but not what a step computes.
_FREE = (
    *("name", "steps", "checkpoint_every", "keep_checkpoints", "saved_groups", "profile_step", "compile_cache"),
    *(
        "mesh.data",
        "mesh.fsdp",
        "mesh.tensor",
        "model.remat",
        "model.attention",
        "rollout.max_rows",
        "rollout.act_seconds",
    ),
    *("learner.row_tokens", "learner.tensor", "learner.max_skipped", "eval.every", "audit"),
    *("task.corpus", "task.retrieval_url"),  # what is searched counts in the data's fingerprint
    *("endpoint.concurrency", "endpoint.seconds", "endpoint.retries", "judge.url", "judge.model", "judge.temperature"),
    *("eval.lengths", "eval.memory_sizes", "eval.methods", "eval.samples", "eval.yarn_factor"),
)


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


def default_folder(record: Record) -> pathlib.Path:
    """The same for every config that may resume the run."""
    name = record["config"]["name"] + "-generated" * record["generated_data"]
    return pathlib.Path("runs", f"{name}-{digest(identity(record))}")


def digest(settings: Mapping[str, Any]) -> str:
    """Defaults do not count, so a new key moves no folder."""
    usual = dict(flatten(defaults()))
    changed = {key: value for key, value in settings.items() if key not in usual or value != usual[key]}
    return hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()[:8]


def check_resumable(stored: Record, wanted: Record, folder: pathlib.Path) -> None:
    def shown(record: Record, key: str) -> str:
        if used := record["inputs"].get(key):
            return f"{used['source']} (fingerprint {used['fingerprint']})"
        return repr(identity(record).get(key))

    before, now = identity(stored), identity(wanted)
    if changed := sorted(key for key in before | now if before.get(key) != now.get(key)):
        lines = "".join(f"\n  {key} was {shown(stored, key)} and is now {shown(wanted, key)}" for key in changed)
        raise UserError(f"{folder} holds a different run:{lines}\nUndo the change, or choose another --workdir.")


def identity(record: Record) -> dict[str, Any]:
    """All that decides what a run computes. A model or data counts by its fingerprint."""
    keys = {key: value for key, value in flatten(record["config"]) if key not in _FREE}
    return keys | {key: used["fingerprint"] for key, used in record["inputs"].items()}
