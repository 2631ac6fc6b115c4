"""A policy in training, and the three things done with it: a warm-start step, an RL step and an evaluation."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from mmpo_jax.backends.engine.blocks import Workload
from mmpo_jax.backends.engine.engine import Engine
from mmpo_jax.evaluation import heldout, methods
from mmpo_jax.experiment import sizing
from mmpo_jax.experiment.building import Experiment
from mmpo_jax.experiment.models import learner_model
from mmpo_jax.experiment.setup import Groups
from mmpo_jax.process import compiling
from mmpo_jax.rollout.requests import Sampling
from mmpo_jax.training import batches
from mmpo_jax.training.learner import Learner
from mmpo_jax.training.update import Objective, Optimizer
from mmpo_jax.training.warm_start import Teacher
from mmpo_jax.training.weights import engine_variables, importance_cap, starting_weights

_ALL_COMPILED_BY = 5  # this RL step compiles every shape that has not come up. A shorter run is spared that


class Trainer:
    def __init__(self, experiment: Experiment, before_round: Callable[[], None] = lambda: None) -> None:
        """Reads the weights. `before_round` may raise to abandon a step; the state is then as before it."""
        self.experiment, self._before_round = experiment, before_round
        config = experiment.config
        model = learner_model(config, experiment.model)
        frozen, trained = starting_weights(experiment, model)
        objective, optimizer = Objective.from_config(config), Optimizer.from_config(config)
        row_tokens = config.learner.row_tokens
        self._supervised = Learner(model, frozen, Objective(supervised=True), optimizer, row_tokens)
        self._reinforced = Learner(model, frozen, objective, optimizer, row_tokens, importance_cap(config, model))
        self._compiled_ahead = False
        self.learner = self._supervised
        self.state = self.learner.start(trained)

    def begin_rl(self) -> None:
        """Once: resets the optimiser, and fixes the reference policy as the warm start left it."""
        if self.learner is self._supervised:
            trained = self.state.trained
            del self.state  # frees the old moments before the new ones exist
            self.learner = self._reinforced
            self.state = self.learner.start(trained)

    def warm_step(self, step: int) -> dict[str, float]:
        started, options = time.perf_counter(), self.experiment.config.warm_start
        # Linear decay: the last steps settle the weights that RL starts from.
        learning_rate = options.learning_rate * min(1, 2 * (options.steps + 1 - step) / options.steps)
        samples, failed = Teacher(self.experiment).lesson(step)
        self.state, stats = self.learner.step(self.state, [[samples]], learning_rate)
        stats["failed_demonstrations"] = failed
        del stats["logprob_gap"]  # nothing was sampled
        return {
            f"warm_start/{name}": value for name, value in {**stats, "seconds": time.perf_counter() - started}.items()
        }

    def rl_step(self, step: int) -> tuple[dict[str, float], Groups]:
        with compiling.watch() as compiles:
            row, groups = self._rl_step(step)
        return {**row, "seconds/compile": compiles.seconds}, groups

    def _rl_step(self, step: int) -> tuple[dict[str, float], Groups]:
        self.begin_rl()
        experiment, config, started = self.experiment, self.experiment.config, time.perf_counter()
        compile_ahead = step >= _ALL_COMPILED_BY and not self._compiled_ahead
        seconds: dict[str, float] = {}
        with _phase("rollout", seconds):
            engine = self.engine()
            problems = batches.problems(experiment.task, config.algorithm.problems, (config.seed, 0), step)
            sampling = Sampling(config.rollout.temperature, config.rollout.top_p, config.rollout.top_k)
            seed, size = (batches.Stream.ROLLOUT, config.seed, step), config.algorithm.group_size
            groups = experiment.play(
                engine, problems, sampling, group_size=size, seed=seed, before_round=self._before_round
            )
        if experiment.credit.turn_bonus:
            self._before_round()
            with _phase("probe", seconds):
                experiment.probe.measure(groups, engine)
        if compile_ahead:
            engine.compile_ahead()
        del engine  # its copy of the weights makes room for the update
        self._before_round()
        with _phase("update", seconds):
            samples = experiment.credit.assign(groups, (batches.Stream.SHUFFLE, config.seed, step))
            mini_batches = batches.mini_batches(samples, config.algorithm.mini_batches, config.seed, step)
            learning_rate = config.learner.learning_rate * min(1, step / max(config.learner.warmup_steps, 1))
            self.state, stats = self.learner.step(self.state, mini_batches, learning_rate)
        if compile_ahead:
            longest_call = min(sizing.training_workload(config).call_tokens, experiment.context)
            self.learner.compile_ahead(self.state, config.algorithm.mini_batches, longest_call)
            self._compiled_ahead = True
        experiment.task.observe([episode for group in groups for episode in group])
        return {**stats, **_statistics(groups), "seconds": time.perf_counter() - started, **seconds}, groups

    def evaluate(self, progress: Callable[[], object] = lambda: None) -> tuple[dict[str, float], Groups]:
        def before_round() -> None:
            self._before_round()
            progress()

        config, started = self.experiment.config, time.perf_counter()
        # In the batches that the `evaluate` command takes, so that both round alike.
        problems = self.experiment.heldout
        size = methods.batch_size(self.experiment, "agent", problems[0])
        engine = self.engine(methods.workload(self.experiment, "agent", size))
        groups: Groups = []
        for first in range(0, len(problems), size):
            batch = problems[first : first + size]
            groups += self.experiment.play_heldout(engine, batch, first_group=first, before_round=before_round)
        summary = heldout.summarise([episode for (episode,) in groups], config.task.headline)
        if ":" in config.task.reward:  # with no gold answers, it is the only measure
            summary.setdefault("eval/reward", self.experiment.credit.mean_reward(groups))
        return {**summary, "eval/seconds": time.perf_counter() - started}, groups

    def engine(self, expected: Workload | None = None) -> Engine:
        """Samples from the weights as they are now. By default it expects the rounds of an RL step."""
        experiment = self.experiment
        variables = engine_variables(experiment.model, self.learner, self.state)
        return experiment.engine(variables, expected or sizing.training_workload(experiment.config), training=True)


@contextlib.contextmanager
def _phase(name: str, seconds: dict[str, float]) -> Iterator[None]:
    started = time.perf_counter()
    with jax.profiler.TraceAnnotation(name):
        yield
    seconds[f"seconds/{name}"] = time.perf_counter() - started


def _mean(values: Sequence[float]) -> float:
    return float(np.mean(values)) if values else np.nan


def _statistics(groups: Groups) -> dict[str, float]:
    episodes = [episode for group in groups for episode in group]
    calls = [call for episode in episodes for call in episode.calls]
    beliefs = [
        {"belief_entropy": turn.entropy} for episode in episodes for turn in episode.turns if turn.entropy is not None
    ]
    finished = [{**episode.stats, **episode.scores} for episode in episodes if episode.failure is None]
    return {
        "reward": _mean([episode.reward for episode in episodes if episode.reward is not None]),
        "varied_share": _mean([len({episode.reward for episode in group} - {None}) > 1 for group in groups]),
        **heldout.means(beliefs),
        "entropy": _mean([call.entropy for call in calls]),
        "truncated_share": _mean([call.reply.truncated for call in calls]),
        "failed_episodes": sum(episode.failure is not None for episode in episodes),
        "missing_rewards": sum(episode.failure is None and episode.reward is None for episode in episodes),
        **{f"train/{name}": value for name, value in heldout.means(finished).items()},
    }
