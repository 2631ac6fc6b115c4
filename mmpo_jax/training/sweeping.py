"""Runs a config over seeds and settings. Arms that differ only in RL share one warm start."""

import os
import pathlib
import re
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

from mmpo_jax import hosts
from mmpo_jax.config import Config, keys
from mmpo_jax.config.loading import overridden
from mmpo_jax.errors import UserError
from mmpo_jax.evaluation import by_length, evaluate
from mmpo_jax.experiment import registry
from mmpo_jax.experiment.building import build
from mmpo_jax.experiment.unread import note_unread_keys
from mmpo_jax.process.terminal import say
from mmpo_jax.reporting import comparison, report
from mmpo_jax.reporting import frozen as frozen_runs
from mmpo_jax.runs import checkpoints
from mmpo_jax.runs.files import as_path, in_bucket, write_text
from mmpo_jax.runs.folder import locked
from mmpo_jax.runs.position import Position
from mmpo_jax.runs.record import Record, digest, identity, read_record, write_record
from mmpo_jax.training.loop import train

_LONGEST_PREFIX = 60  # characters of a label in a folder's name


def sweep(
    config: Config,
    seeds: Sequence[int],
    arms: Sequence[Mapping[str, Any]] = ({},),
    workdir: str | os.PathLike[str] | None = None,
) -> list[pathlib.Path]:
    """Trains each arm, a set of overrides, with each seed, and gives the run folders. What is done is skipped.

    With `eval.lengths`, each run of a trained model is then evaluated. Arms that differ only in RL start from a copy
    of one warm start for each seed, and give the metrics of a run of their own. The anchor and the probe's prompt
    count as part of the warm start.

    Args:
        config: what the arms have in common.
        seeds: each arm is run with all of them.
        arms: values by dotted key. The first arm is the one that the others are tested against.
        workdir: the folder for all runs, `summary.md` and `report.html`.

    Returns:
        The run folders.
    """
    folder = as_path(workdir or f"runs/{config.name}-sweep")
    if in_bucket(folder) or hosts.count() > 1:
        raise UserError("A sweep runs in one process, in a local folder. On a pod, launch each run itself.")
    if not (seeds and arms) or any(arm.keys() & {"seed", "task.headline"} for arm in arms):
        raise UserError("A sweep needs a seed and an arm. Its arms share one task.headline, and the seeds of --seeds.")
    planned = _plan([overridden(config, {**arm, "seed": seed}) for seed in seeds for arm in arms], folder)
    frozen = {bool(registry.frozen_method(own)) for own, _ in planned.values()}
    if len(frozen) > 1:
        raise UserError("Some of these arms train a bank, and others a model. Sweep them apart.")
    for arm in arms:
        note_unread_keys(overridden(config, arm))

    for number, (run, (own, record)) in enumerate(planned.items(), 1):
        say(f"\nrun {number} of {len(planned)}: {run}")
        if any(frozen):
            train(own, run)
        else:
            _train_and_evaluate(own, record, run)

    saved = [comparison.load_run(run) for run in planned]
    tables = frozen_runs.tables(saved) if any(frozen) else comparison.tables(comparison.group_seeds(saved))
    text = "\n".join(table.markdown() for table in tables)
    write_text(folder / "summary.md", text)
    say(f"\n{text}\nreport: {report(list(planned), folder / 'report.html')}")
    return list(planned)


def _plan(configs: Sequence[Config], folder: pathlib.Path) -> dict[pathlib.Path, tuple[Config, Record]]:
    """Each run's folder, config and record. Making them shows every mistake before anything trains."""
    planned: dict[pathlib.Path, tuple[Config, Record]] = {}
    for config in configs:
        frozen = registry.frozen_method(config)
        if frozen:
            record = frozen(config).record()
            name = config.agent.name
        else:
            record = build(config).record()
            name = config.algorithm.name
        if config.eval.lengths and not frozen:
            by_length.plan(config)
        settings = {key: value for key, value in identity(record).items() if key != "seed"}
        suffix = f"-{digest(settings)}-seed{config.seed}"
        prefix = re.sub(r"\W+", "_", config.label)[:_LONGEST_PREFIX] or name.rpartition(":")[2]
        # A run that is already there keeps its folder when it gets another label.
        same = [run for run in [*planned, *sorted(folder.glob("[!.]*"))] if run.name.endswith(suffix)]
        run = same[0] if same else folder / f"{prefix}{suffix}"
        if run in planned and planned[run][0] != config:
            raise UserError("Two arms differ only in keys that change no step, such as steps. Keep one of them.")
        planned[run] = config, record
    return planned


def _train_and_evaluate(config: Config, record: Record, run: pathlib.Path) -> None:
    if not run.exists() and config.warm_start.steps:
        _fork(_warm_start(config, record, run.parent), run, record)
    if not _is_done(run, config.steps) or _is_kept_otherwise(run, config):
        train(config, run)
    if config.eval.lengths and checkpoints.finished(run):
        evaluate(overridden(config, {"model.name": run, "model.checkpoint": ""}))


def _warm_start(config: Config, record: Record, folder: pathlib.Path) -> pathlib.Path:
    settings = {key: value for key, value in identity(record).items() if not keys.has_trait(key, keys.RL)}
    warm = folder / "warm" / f"{digest(settings)}-seed{config.seed}"
    if not _is_done(warm, 0):
        if (warm / "run.json").exists():  # another arm began it
            with locked(warm):
                write_record(warm, record)
        train(overridden(config, {"steps": 0, "log.wandb_project": ""}), warm)
    return warm


def _fork(warm: pathlib.Path, run: pathlib.Path, record: Record) -> None:
    """Leaves `run` as its own warm start would have left it."""
    draft = run.with_name(f".{run.name}.partial")
    with locked(draft):
        try:
            shutil.copytree(warm, draft, ignore=shutil.ignore_patterns(".lock", "report.html"), dirs_exist_ok=True)
            write_record(draft, record)
            draft.rename(run)
        except OSError as error:
            raise UserError(f"Cannot copy {warm} to {run}: {error!s:.300}. Fix that, then run again.") from error


def _is_kept_otherwise(run: pathlib.Path, config: Config) -> bool:
    """Whether a key has changed that also acts on a finished run."""
    stored = Config(read_record(run)["config"])
    return any(stored[key] != config[key] for key in ("label", "thin_trajectories", "log.wandb_project"))


def _is_done(run: pathlib.Path, steps: int) -> bool:
    """A run writes its report last."""
    if not (run / "report.html").exists():
        return False
    saved = comparison.load_run(run)
    wanted = Position(steps, saved.record["config"]["warm_start"]["steps"])
    return any(Position.of(row) >= wanted for row in saved.evaluations)
