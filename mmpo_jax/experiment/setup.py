"""A policy together with its task: what training, evaluation and the probe all start from."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from mmpo_jax import hosts
from mmpo_jax.algorithms.probe import Probe
from mmpo_jax.backends.scripted import rehearse
from mmpo_jax.config import Config, resolve
from mmpo_jax.config.loading import overridden
from mmpo_jax.errors import UserError, suggest
from mmpo_jax.experiment.models import Policy, open_policy, refuse_endpoint, refuse_frozen
from mmpo_jax.experiment.problems import heldout_problems, rehearsed_problems
from mmpo_jax.process.runtime import limit_compiled_programs
from mmpo_jax.rollout import Episode, Problem
from mmpo_jax.rollout.requests import Backend, Sampling
from mmpo_jax.rollout.runner import run_episodes
from mmpo_jax.tasks import Mission, Task
from mmpo_jax.tasks.alfworld import AlfWorld
from mmpo_jax.tasks.database import Database
from mmpo_jax.tasks.documents import Documents
from mmpo_jax.tasks.hotpot import Hotpot
from mmpo_jax.tasks.lab import Lab
from mmpo_jax.tasks.lookup import Lookup
from mmpo_jax.tasks.multi_qa import MultiQa
from mmpo_jax.tasks.ruler import Ruler
from mmpo_jax.tasks.supersede import Supersede
from mmpo_jax.tasks.webshop import WebShop

Groups = list[list[Episode]]

_TASKS = {
    "hotpot": Hotpot,
    "documents": Documents,
    "lab": Lab,
    "ruler": Ruler,
    "multi_qa": MultiQa,
    "lookup": Lookup,
    "webshop": WebShop,
    "supersede": Supersede,
    "database": Database,
    "alfworld": AlfWorld,
}
_USED_BY = {
    "objectives": ("multi_qa", "lookup"),
    "corpus": ("multi_qa", "webshop", "hotpot", "documents"),
    "retrieval_url": ("multi_qa",),
    "sessions": ("supersede",),
}
SUMMARY_NAMES = frozenset({"accuracy", "standard_error", "n", "failed", "seconds", "judged"})
HELD_OUT = 0  # in a seed; training's streams count from 1


@dataclasses.dataclass(frozen=True)
class Setup(Policy):
    task: Task
    probe: Probe
    score_names: list[str]

    def inputs(self) -> dict[str, Any]:
        return {"model.name": self.describe(), "task.eval_data": self.task.describe("eval")}

    def rehearse(self, split: str, *, probed: bool) -> None:
        for problem in rehearsed_problems(self.task, split):
            rehearse(self.agent, problem, self.probe.call if probed else None, self.codec, self.context)

    def play(self, backend: Backend, problems: Sequence[Problem], sampling: Sampling, **options: Any) -> Groups:
        """Scored episodes. `options` are those of `run_episodes`."""
        callers = options.get("before_round", lambda: None)

        def before_round() -> None:
            limit_compiled_programs()
            callers()

        options["before_round"] = before_round
        seconds = self.config.rollout.act_seconds
        audit = self.config.audit and any(isinstance(problem, Mission) for problem in problems)
        groups = run_episodes(self.agent, problems, backend, sampling, act_seconds=seconds, audit=audit, **options)
        scored = hosts.spread(lambda group: [self._scores(episode) for episode in group], groups)
        for episode, scores in zip(itertools.chain(*groups), itertools.chain(*scored), strict=True):
            episode.scores = scores
        return groups

    def _scores(self, episode: Episode) -> dict[str, float]:
        return {name: float(value) for name, value in self.task.score(episode).items()}

    def play_heldout(
        self, backend: Backend, problems: Sequence[Problem], *, several: bool = False, **options: Any
    ) -> Groups:
        """One episode of each problem, or `eval.samples`. Greedy ones would all agree, so several are sampled."""
        config = self.config
        sampling = Sampling(config.eval.temperature, config.eval.top_p)
        if several and not sampling.temperature:
            sampling = Sampling(config.rollout.temperature, config.rollout.top_p, config.rollout.top_k)
        size = config.eval.samples if several else 1
        return self.play(backend, problems, sampling, group_size=size, seed=(HELD_OUT, config.seed), **options)


def prepare(config: Config) -> Setup:
    make_task = resolve("task.name", config.task.name, _TASKS, "config", "codec")
    for key, users in _USED_BY.items():
        if config.task[key] and config.task.name in _TASKS.keys() - set(users):
            raise UserError(f"The task {config.task.name!r} does not use task.{key}. Unset it, or use {users[0]}.")
    probe, policy = Probe.from_config(config), open_policy(config)
    task = make_task(config, policy.codec)
    if not isinstance(task, Task):
        raise UserError(f"task.name={config.task.name!r} gave a {type(task).__name__}. Give an mmpo_jax.tasks.Task.")
    if not (task.size("train") and task.size("eval")):
        raise UserError(f"The task {config.task.name!r} has an empty split. Give it train and eval problems.")
    names, headline = list(task.score(Episode(heldout_problems(task, 1)[0]))), config.task.headline
    if headline not in names:
        raise UserError(f"task.headline cannot be {headline!r}. {suggest(headline, names)}")
    if taken := sorted(set(names) & (SUMMARY_NAMES - ({headline} & {"accuracy"}))):
        raise UserError(f"The task has a score named {taken[0]!r}, which evaluations use themselves. Rename it.")
    return Setup(**vars(policy), task=task, probe=probe, score_names=names)


def prepare_heldout(config: Config, *, probed: bool) -> Setup:
    """For commands that train nothing. With a held-out file named, no training data is fetched or read."""
    refuse_frozen(config, "This command")
    if probed:
        refuse_endpoint(config, "Belief entropy, which `probe` and best_of_n use,")
    task = config.task  # WebShop's training files may hold its catalogue
    if task.eval_data and (
        task.name in ("hotpot", "documents", "multi_qa") or (task.name == "webshop" and not task.train_data)
    ):
        config = overridden(config, {"task.train_data": task.eval_data})
    setup = prepare(config)
    setup.rehearse("eval", probed=probed)
    return setup
