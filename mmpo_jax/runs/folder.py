"""Claims a run folder for one process."""

import contextlib
import json
import pathlib
from collections.abc import Iterator

import filelock

from mmpo_jax.errors import UserError
from mmpo_jax.runs.files import write_text
from mmpo_jax.runs.record import Record, check_resumable, read_record

_OURS = ("metrics.jsonl", "checkpoints", "trajectories", "tensorboard")


@contextlib.contextmanager
def claim(folder: pathlib.Path, record: Record) -> Iterator[None]:
    """Holds the folder's lock, which the system drops if the process dies, and records the run in it."""
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"Another process is using {folder}. Stop it, or choose another --workdir.") from None
    except OSError as error:
        raise UserError(f"Cannot use {folder} as a run folder: {error.strerror}. Choose another --workdir.") from error
    try:
        if (folder / "run.json").exists():
            check_resumable(read_record(folder), record, folder)
        elif taken := [name for name in _OURS if (folder / name).exists()]:
            raise UserError(
                f"{folder} has no run.json, and a run would overwrite its {taken[0]}. Choose another --workdir."
            )
        write_text(folder / "run.json", json.dumps(record, indent=2) + "\n")
        yield
    finally:
        lock.release()
