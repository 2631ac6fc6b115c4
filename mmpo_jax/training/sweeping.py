"""Runs a config over seeds and settings. Arms that differ only in RL share one warm start."""

import os
import pathlib
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

from mmpo_jax import hosts
from mmpo_jax.config import Config
from mmpo_jax.config.loading import overridden
from mmpo_jax.errors import UserError
from mmpo_jax.evaluation import by_length, evaluate
from mmpo_jax.experiment.building import build
from mmpo_jax.process.terminal import say
from mmpo_jax.reporting import comparison, report
from mmpo_jax.runs import checkpoints
from mmpo_jax.runs.files import as_path, in_bucket, write_json, write_text
from mmpo_jax.runs.folder import locked
from mmpo_jax.runs.position import Position
from mmpo_jax.runs.record import Record, digest, identity
from mmpo_jax.training.loop import train

_RL_ONLY = ("algorithm.", "rollout.", "task.reward", "learner.learning_rate", "learner.warmup_steps")
_TAUGHT = ("algorithm.anchor", "algorithm.probe_")  # the warm start teaches the probe's replies


def sweep(
    config: Config,
    seeds: Sequence[int],
    arms: Sequence[Mapping[str, Any]] = ({},),
    workdir: str | os.PathLike[str] | None = None,
) -> list[pathlib.Path]:
    """Trains each arm, a set of overrides, with each seed, and gives the run folders. What is done is skipped.

    With `eval.lengths`, each run is then evaluated. The first arm is the one that the others are tested against.
    """
    folder = as_path(workdir or f"runs/{config.name}-sweep")
    if in_bucket(folder) or hosts.count() > 1:
        raise UserError("A sweep runs in one process, in a local folder. On a pod, launch each run itself.")
    if not (seeds and arms) or any(arm.keys() & {"seed", "task.headline"} for arm in arms):
        raise UserError("A sweep needs a seed and an arm. Its arms share one task.headline, and the seeds of --seeds.")
    planned: dict[pathlib.Path, tuple[Config, Record]] = {}
    for own in (overridden(config, {**arm, "seed": seed}) for seed in seeds for arm in arms):
        record = build(own).record()  # every mistake shows before anything trains
        if own.eval.lengths:
            by_length.plan(own)
        settings = {key: value for key, value in identity(record).items() if key != "seed"}
        run = folder / f"{own.algorithm.name}-{digest(settings)}-seed{own.seed}"
        if planned.setdefault(run, (own, record))[0] != own:
            raise UserError("Two arms differ only in keys that change no step, such as steps. Keep one of them.")
    for number, (run, (own, record)) in enumerate(planned.items(), 1):
        say(f"\nrun {number} of {len(planned)}: {run}")
        if not run.exists() and own.warm_start.steps:
            _fork(_warm_start(own, record, folder), run, record)
        if not _is_done(run, own.steps):
            train(own, run)
        if own.eval.lengths and checkpoints.finished(run):
            evaluate(overridden(own, {"model.name": run}))
    grouped = comparison.group_seeds(list(map(comparison.load_run, planned)))
    write_text(folder / "summary.md", text := "\n".join(table.markdown() for table in comparison.tables(grouped)))
    say(f"\n{text}\nreport: {report(list(planned), folder / 'report.html')}")
    return list(planned)


def _warm_start(config: Config, record: Record, folder: pathlib.Path) -> pathlib.Path:
    settings = {k: v for k, v in identity(record).items() if k.startswith(_TAUGHT) or not k.startswith(_RL_ONLY)}
    warm = folder / "warm" / f"{digest(settings)}-seed{config.seed}"
    if not _is_done(warm, 0):
        if (warm / "run.json").exists():  # another arm began it
            with locked(warm):
                write_json(warm / "run.json", record)
        train(overridden(config, {"steps": 0}), warm)
    return warm


def _fork(warm: pathlib.Path, run: pathlib.Path, record: Record) -> None:
    """Leaves `run` as its own warm start would have left it."""
    draft = run.with_name(f".{run.name}.partial")
    with locked(draft):
        try:
            shutil.copytree(warm, draft, ignore=shutil.ignore_patterns(".lock", "report.html"), dirs_exist_ok=True)
            write_json(draft / "run.json", record)
            draft.rename(run)
        except OSError as error:
            raise UserError(f"Cannot copy {warm} to {run}: {error!s:.300}. Mend that, then run again.") from error


def _is_done(run: pathlib.Path, steps: int) -> bool:
    """A run writes its report last."""
    if not (run / "report.html").exists():
        return False
    saved = comparison.load_run(run)
    wanted = Position(steps, saved.record["config"]["warm_start"]["steps"])
    return any(Position.of(row) >= wanted for row in saved.evaluations)
