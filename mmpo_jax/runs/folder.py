"""Claims a run folder for one process."""

import contextlib
import pathlib
from collections.abc import Iterator

import filelock

from mmpo_jax.errors import UserError
from mmpo_jax.runs.files import write_json
from mmpo_jax.runs.record import Record, check_resumable, read_record

_OURS = ("metrics.jsonl", "checkpoints", "trajectories", "tensorboard", "report.html")


@contextlib.contextmanager
def locked(folder: pathlib.Path, flag: str = "--workdir") -> Iterator[None]:
    """Makes the folder and holds its lock, which the system drops if the process dies."""
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"Another process is using {folder}. Stop it, or choose another {flag}.") from None
    except OSError as error:
        raise UserError(f"Cannot write to the folder {folder}: {error.strerror}. Choose another {flag}.") from error
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def claim(folder: pathlib.Path, record: Record) -> Iterator[None]:
    """Holds the folder's lock, and records the run in it."""
    with locked(folder):
        if (folder / "run.json").exists():
            check_resumable(read_record(folder), record, folder)
        elif taken := [name for name in _OURS if (folder / name).exists()]:
            raise UserError(
                f"{folder} has no run.json, and a run would overwrite its {taken[0]}. Choose another --workdir."
            )
        write_json(folder / "run.json", record)
        yield
