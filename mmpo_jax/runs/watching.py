"""Who else gets a run's metrics: the user's callbacks, and Weights & Biases.

In W&B, the run's `label` is its group, and the untrained model's scores are under `start/`. A resumed run continues
its own W&B run, and first sends the rows which that lacks. Rows that are made again after a crash keep their first
values there. With `WANDB_MODE=offline` each start writes the whole history to a new folder in `wandb/`, so
`wandb sync` only the newest.
"""

import contextlib
import pathlib
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mmpo_jax import hosts
from mmpo_jax.config.schema import flatten
from mmpo_jax.errors import UserError, import_extra
from mmpo_jax.runs.files import in_bucket, resolved, write_text
from mmpo_jax.runs.metrics import Callback, Metrics, curve_values
from mmpo_jax.runs.record import Record


@contextlib.contextmanager
def watching(metrics: Metrics, folder: pathlib.Path, record: Record, callbacks: Sequence[Callback]) -> Iterator[None]:
    """Sets the callbacks of `metrics`, on the first host alone."""
    with contextlib.ExitStack() as stack:

        @hosts.once
        def connect() -> None:
            metrics.callbacks = list(callbacks)
            if record["config"]["log"]["wandb_project"]:
                run = stack.enter_context(_open_wandb(folder, record))
                metrics.callbacks = [_wandb_logger(run, metrics), *callbacks]

        connect()
        yield


def _open_wandb(folder: pathlib.Path, record: Record) -> Any:
    wandb = import_extra("wandb", "wandb")
    config = record["config"]
    id_file = folder / "wandb_id.txt"
    if not id_file.exists():
        write_text(id_file, uuid.uuid4().hex)
    try:
        return wandb.init(
            project=config["log"]["wandb_project"],
            id=id_file.read_text().strip(),
            resume="allow",
            name=resolved(folder).name,
            group=config["label"] or None,
            tags=["generated data"] if record["generated_data"] else None,
            config=dict(flatten(config)),
            allow_val_change=True,  # a resume may change some keys, such as `steps`
            dir=None if in_bucket(folder) else folder,
            reinit="create_new",  # leaves a run of the user's own alone
            settings=wandb.Settings(console="off"),
        )
    except wandb.Error as error:
        raise UserError(
            f"Weights & Biases did not start: {error!s:.300}. Run `wandb login`, or set WANDB_MODE=offline."
        ) from error


def _wandb_logger(run: Any, metrics: Metrics) -> Callback:
    """Sends the rows that the W&B run lacks, and gives a callback that does so again.

    W&B's own step is the row's number in the log, so no row is sent twice. Offline it holds none, and gets all.
    """
    run.define_metric("*", step_metric="step")
    run.define_metric("warm_start/*", step_metric="warm_step")
    sent = run.step

    def catch_up(newest: Mapping[str, Any] | None = None) -> None:
        nonlocal sent
        for row in metrics.rows[sent:]:
            values = {"step": row["step"], "warm_step": row["warm_step"], **curve_values(row)}
            run.log(values, step=sent, commit=True)
            sent += 1

    catch_up()
    return catch_up
