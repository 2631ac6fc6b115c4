"""A whole run, from wherever its folder left off."""

import contextlib
import dataclasses
import os
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import jax

from mmpo_jax.config import Config, check
from mmpo_jax.config.loading import overridden
from mmpo_jax.errors import Interrupted, UserError
from mmpo_jax.experiment import registry
from mmpo_jax.experiment.building import Experiment, build
from mmpo_jax.experiment.unread import note_unread_keys
from mmpo_jax.process import compiling
from mmpo_jax.process.runtime import configure_process
from mmpo_jax.process.terminal import announce, say
from mmpo_jax.reporting import report
from mmpo_jax.runs import checkpoints, trajectories
from mmpo_jax.runs.files import as_json_data, as_path
from mmpo_jax.runs.folder import claim
from mmpo_jax.runs.metrics import Metrics, read_metrics
from mmpo_jax.runs.position import Position
from mmpo_jax.runs.record import default_folder, predates_auto_importance
from mmpo_jax.training import interrupts
from mmpo_jax.training.display import Display
from mmpo_jax.training.trainer import Trainer
from mmpo_jax.training.update import TrainState
from mmpo_jax.training.warm_start import warm_start_steps

_NON_FINITE = "the gradient is not finite. Start a new run with a lower learning rate, or with model.dtype=float32."
_NOTHING_TO_TRAIN = "no episode has a reward and a sampled token. See `failure` in trajectories/, and task.reward."
_NOTHING_SHOWN = "the environment failed in every demonstration. Mend it, then run the same command."


@dataclasses.dataclass(frozen=True)
class Result:
    """What `train` leaves: the run's folder, and its metrics."""

    workdir: pathlib.Path
    metrics: list[dict[str, Any]]  # the rows of metrics.jsonl


def train(config: Config, workdir: str | os.PathLike[str] | None = None) -> Result:
    """Evaluates, warm-starts and trains by RL up to `config.steps`. Resumes the run that `workdir` holds, if any.

    With a frozen model it is the bank that learns, once for each of `eval.methods`.

    Args:
        config: from `load_config`.
        workdir: the run's folder. The default, under `runs/`, follows from the config.

    Returns:
        That folder, and the rows of its metrics.jsonl.
    """
    folder = None if workdir is None else as_path(workdir)
    check(config)
    configure_process(config.compile_cache)
    frozen = registry.frozen_method(config)
    if frozen:
        folder = frozen(config).run(folder)
        return Result(folder, read_metrics(folder))
    experiment = build(config)
    warm_steps = warm_start_steps(experiment)
    record = experiment.record()
    folder = folder or default_folder(record)
    with claim(folder, record), interrupts.deferred() as check_signals:
        display = Display(config.task.headline, generated=experiment.task.generated)
        announce(record, experiment.task.notes)
        note_unread_keys(config)
        if predates_auto_importance(folder):
            experiment = dataclasses.replace(
                experiment, config=overridden(config, {"algorithm.auto_importance": False})
            )
        run = _Run(experiment, folder, warm_steps, display, check_signals)
        with contextlib.closing(run.metrics):
            try:
                with compiling.watch(display.compiling):
                    run.finish()
            except Interrupted:
                run.save()
                raise
        report([folder])
        examples = trajectories.read(folder, f"eval_{run.position.label}")
        display.closing(list(run.metrics.evaluations.values()), examples, folder)
    return Result(folder, run.metrics.rows)


class _Run:
    """Each step logs, then saves, then evaluates. So a checkpoint lacks no row but its own evaluation."""

    def __init__(
        self,
        experiment: Experiment,
        folder: pathlib.Path,
        warm_steps: int,
        display: Display,
        check_signals: Callable[[], None],
    ) -> None:
        self.config = experiment.config
        self.task = experiment.task
        self.folder = folder
        self.warm_steps = warm_steps
        self.display = display
        self.check_signals = check_signals
        self.labels = {"generated_data": True} if self.task.generated else {}
        self.trainer = Trainer(experiment, check_signals)
        self.position = Position()
        self.skipped_in_a_row = 0
        saved = checkpoints.finished(folder)
        if saved:
            self._restore(saved[-1])
        self.saved = self.position
        self.metrics = Metrics(folder, self.position, self.labels)

    def finish(self) -> None:
        config = self.config
        self._evaluate_if_due()
        bar = self.display.bar("warm start", self.position.warm_step, self.warm_steps)
        for step in bar:
            self.check_signals()
            row = self.trainer.warm_step(step)
            bar.set_postfix(loss=f"{row['warm_start/loss']:.3f}", refresh=False)
            self._advance(Position(0, step), row, row["warm_start/skipped_updates"], last=step == self.warm_steps)
        bar = self.display.bar(config.algorithm.name, self.position.step, config.steps)
        for step in bar:
            profiled = step == config.profile_step
            with jax.profiler.trace(str(self.folder / "tensorboard")) if profiled else contextlib.nullcontext():
                row, groups = self.trainer.rl_step(step)
            bar.set_postfix(reward=f"{row['reward']:.3f}", refresh=False)
            self.display.advise(
                step, row, [episode.failure for group in groups for episode in group if episode.failure]
            )
            position = Position(step, self.warm_steps)
            if config.saved_groups:
                trajectories.write(self.folder, position.label, groups, self.labels, config.saved_groups)
            trajectories.write_audit(self.folder, position.label, groups)
            self._advance(position, row, row["skipped_updates"], last=step == config.steps)

    def save(self) -> None:
        if self.saved != self.position:
            progress = {
                "task": as_json_data(self.task.state, "The task's state"),
                "skipped_in_a_row": self.skipped_in_a_row,
            }
            checkpoints.save(
                self.folder, self.position, vars(self.trainer.state), progress, self.config.keep_checkpoints
            )
            self.saved = self.position

    def _restore(self, path: pathlib.Path) -> None:
        progress = checkpoints.read_progress(path)
        self.position = Position.of(progress)
        self.task.state = progress["task"]
        self.skipped_in_a_row = progress["skipped_in_a_row"]
        if self.position.step:
            self.trainer.begin_rl()
        self.trainer.state = TrainState(**checkpoints.restore(path, vars(self.trainer.state)))
        say(f"resuming from {path}")
        if self.position.step > self.config.steps:
            say(f"note: this run is already past steps={self.config.steps}, so it is left as it is.")

    def _advance(self, position: Position, row: Mapping[str, float], skipped: float, *, last: bool) -> None:
        self.position = position
        self.metrics.add(position, row)
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
        if self.skipped_in_a_row >= self.config.learner.max_skipped:
            empty = _NOTHING_TO_TRAIN if position.step else _NOTHING_SHOWN
            cause = _NON_FINITE if row["tokens_trained" if position.step else "warm_start/tokens_trained"] else empty
            raise UserError(f"{self.skipped_in_a_row} steps in a row, up to {position.label}, skipped updates: {cause}")
        if last or (position.step or position.warm_step) % self.config.checkpoint_every == 0:
            self.save()
        self._evaluate_if_due()

    def _evaluation_is_due(self) -> bool:
        step, warm_step = self.position
        if step == 0:
            return warm_step in (0, self.warm_steps)
        every = self.config.eval.every
        return step >= self.config.steps or (every > 0 and step % every == 0)

    def _evaluate_if_due(self) -> None:
        if self._evaluation_is_due() and self.position not in self.metrics.evaluations:
            with self.display.rounds() as bar:
                row, groups = self.trainer.evaluate(bar.update)
            trajectories.write(self.folder, f"eval_{self.position.label}", groups, self.labels)
            trajectories.write_audit(self.folder, f"eval_{self.position.label}", groups)
            self.metrics.add(self.position, row)
            self.display.evaluation(self.metrics.rows[-1])
