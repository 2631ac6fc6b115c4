"""Orbax checkpoints: `checkpoints/warm_N` during the warm start, `checkpoints/step_N` after it."""

import os
import pathlib
import re
from collections.abc import Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from mmpo_jax import hosts
from mmpo_jax.errors import UserError
from mmpo_jax.runs.files import in_bucket, resolved
from mmpo_jax.runs.position import Position

_NAME = re.compile(r"(warm|step)_(\d+)")  # on a disk, Orbax gives a checkpoint this name only once it is complete
_LEFT_OVER = re.compile(r"\.orbax-checkpoint-tmp|\.removing$")
_WHOLE = "commit_success.txt"  # in a bucket, it writes this last


def save(
    folder: pathlib.Path, position: Position, trees: Mapping[str, Any], progress: Mapping[str, Any], keep: int
) -> None:
    """Writes each tree as an item of its own, then removes all but the newest `keep` checkpoints."""
    path = resolved(folder / "checkpoints" / position.label)
    items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items() if tree}
    _remove_unfinished(folder)
    try:
        with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
            as_json = ocp.args.JsonSave({**progress, **position._asdict()})
            checkpointer.save(path, ocp.args.Composite(**items, progress=as_json))
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
        if hosts.count() == 1:  # with several hosts, the others may not have failed
            _remove_unfinished(folder)
        code = re.search(r"os_error_code='(\d+)'", str(error))  # the cause stands last in TensorStore's long message
        cause = os.strerror(int(code[1])) if code else f"{getattr(error, 'strerror', None) or error!s:.300}"
        raise UserError(
            f"Cannot write {path}: {cause}. Earlier checkpoints are intact. Make room and run again."
        ) from error
    _remove_old(folder, keep)


def finished(folder: pathlib.Path) -> list[pathlib.Path]:
    """The complete checkpoints, oldest first. Every host gets the list that host 0 sees."""
    matches = []
    for path in folder.glob("checkpoints/*"):
        match = _NAME.fullmatch(path.name)
        if match and _is_whole(path):
            matches.append(match)
    matches.sort(key=lambda match: (match[1] == "step", int(match[2])))
    names = hosts.gather([match[0] for match in matches])[0]
    return [folder / "checkpoints" / name for name in names]


def last(folder: pathlib.Path) -> pathlib.Path:
    saved = finished(folder)
    if not saved:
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
            return dict(checkpointer.restore(resolved(path), ocp.args.Composite(**items)).items())
    except Exception as error:  # Orbax wraps read errors in plain Exceptions
        raise UserError(f"Cannot read {path}: {error!s:.300}. Move it away to use the checkpoint before it.") from error


def _is_whole(path: pathlib.Path) -> bool:
    return not in_bucket(path) or (path / _WHOLE).exists()


@hosts.once
def _remove_old(folder: pathlib.Path, keep: int) -> None:
    """Marks each old checkpoint as incomplete before deleting it, so that a crash leaves none that looks complete."""
    for old in finished(folder)[:-keep]:
        if in_bucket(old):
            (old / _WHOLE).unlink()
        else:
            old.rename(old.with_name(f"{old.name}.removing"))
    _remove_unfinished(folder)


@hosts.once
def _remove_unfinished(folder: pathlib.Path) -> None:
    for path in folder.glob("checkpoints/*"):
        if _LEFT_OVER.search(path.name) or (_NAME.fullmatch(path.name) and not _is_whole(path)):
            epath.Path(path).rmtree()
