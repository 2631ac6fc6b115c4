"""Orbax checkpoints: `checkpoints/warm_N` during the warm start, `checkpoints/step_N` after it."""

import pathlib
import re
import shutil
from collections.abc import Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp

from mmpo_jax.errors import UserError
from mmpo_jax.runs.position import Position

_NAME = re.compile(r"(warm|step)_(\d+)")  # Orbax gives a checkpoint this name only once it is whole


def save(
    folder: pathlib.Path, position: Position, trees: Mapping[str, Any], progress: Mapping[str, Any], keep: int
) -> None:
    """Writes each tree as an item of its own, then removes all but the newest `keep` checkpoints."""
    path = (folder / "checkpoints" / position.label).absolute()
    items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items() if tree}
    _remove_unfinished(folder)
    try:
        with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
            checkpointer.save(
                path, ocp.args.Composite(**items, progress=ocp.args.JsonSave({**progress, **position._asdict()}))
            )
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
        _remove_unfinished(folder)
        raise UserError(
            f"Cannot write {path}: {error!s:.300}. Earlier checkpoints are intact. Make room and run again."
        ) from error
    for old in finished(folder)[:-keep]:
        shutil.rmtree(old.rename(old.with_name(f"{old.name}.removing")))


def finished(folder: pathlib.Path) -> list[pathlib.Path]:
    """The whole checkpoints, oldest first."""
    names = [match for path in folder.glob("checkpoints/*") if (match := _NAME.fullmatch(path.name))]
    names.sort(key=lambda match: (match[1] == "step", int(match[2])))
    return [folder / "checkpoints" / match[0] for match in names]


def last(folder: pathlib.Path) -> pathlib.Path:
    if not (saved := finished(folder)):
        raise UserError(f"The run {folder} has no checkpoint yet. Let it train, or name another model.")
    return saved[-1]


def read_progress(path: pathlib.Path) -> dict[str, Any]:
    return _restore(path, progress=ocp.args.JsonRestore())["progress"]


def restore(path: pathlib.Path, like: Mapping[str, Any]) -> dict[str, Any]:
    """The named trees, with the shapes and shardings of those in `like`."""
    abstract = jax.tree.map(ocp.utils.to_shape_dtype_struct, {name: tree for name, tree in like.items() if tree})
    return {**like, **_restore(path, **{name: ocp.args.StandardRestore(tree) for name, tree in abstract.items()})}


def _restore(path: pathlib.Path, **items: Any) -> dict[str, Any]:
    try:
        with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
            return dict(checkpointer.restore(path.absolute(), ocp.args.Composite(**items)).items())
    except Exception as error:  # Orbax wraps read errors in plain Exceptions
        raise UserError(f"Cannot read {path}: {error!s:.300}. Move it away to use the checkpoint before it.") from error


def _remove_unfinished(folder: pathlib.Path) -> None:
    for pattern in ("*.orbax-checkpoint-tmp*", "*.removing"):
        for path in (folder / "checkpoints").glob(pattern):
            shutil.rmtree(path)
