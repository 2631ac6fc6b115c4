"""A model, an agent and a task together: what training, evaluation and the probe all start from."""

import dataclasses
import inspect
import itertools
from collections.abc import Collection, Sequence
from typing import Any

from mmpo_jax import hosts
from mmpo_jax.algorithms import Probe
from mmpo_jax.backends.scripted import rehearse
from mmpo_jax.config import Config, check
from mmpo_jax.config.loading import overridden
from mmpo_jax.errors import UserError, suggest
from mmpo_jax.experiment import registry
from mmpo_jax.experiment.models import Model, open_model, refuse_endpoint
from mmpo_jax.experiment.problems import heldout_problems, rehearsed_problems
from mmpo_jax.models import Decoder
from mmpo_jax.process.runtime import limit_compiled_programs
from mmpo_jax.rollout import Agent, Backend, Codec, Episode, Problem, Sampling, run_episodes
from mmpo_jax.tasks import Mission, Task

Groups = list[list[Episode]]

HELD_OUT = 0  # in a seed; training's streams count from 1
EVALUATION_METHODS = ("agent", "full_context", "no_memory", "best_of_n", "gold_memory")
_SUMMARY_NAMES = frozenset({"accuracy", "standard_error", "n", "failed", "seconds", "judged"})
# With a built-in task that does not read one of these, a value is refused. Other unread keys get a note.
_DATA_KEYS = ("task.objectives", "task.corpus", "task.retrieval_url", "task.sessions")


@dataclasses.dataclass(frozen=True)
class Setup:
    config: Config
    opened: Model
    agent: Agent
    task: Task
    probe: Probe
    score_names: list[str]

    @property
    def model(self) -> Decoder:
        return self.opened.model

    @property
    def codec(self) -> Codec:
        return self.opened.codec

    @property
    def context(self) -> int:
        return self.opened.context

    def inputs(self) -> dict[str, Any]:
        return {"model.name": self.opened.describe(), "task.eval_data": self.task.describe("eval")}

    def rehearse(self, split: str, *, probed: bool) -> None:
        """Tries the agent on a few problems with replies of full length, to find calls that would not fit."""
        probe = self.probe.call if probed else None
        for problem in rehearsed_problems(self.task, split):
            rehearse(self.agent, problem, probe, self.codec, self.context)

    def play(self, backend: Backend, problems: Sequence[Problem], sampling: Sampling, **options: Any) -> Groups:
        """Rolls out and scores a group for each problem. `options` are those of `run_episodes`."""
        callers_hook = options.get("before_round", lambda: None)

        def before_round() -> None:
            limit_compiled_programs()
            callers_hook()

        options["before_round"] = before_round
        options["act_seconds"] = self.config.rollout.act_seconds
        options["wait_for_acts"] = self.config.rollout.wait_for_acts
        audit = self.config.audit and any(isinstance(problem, Mission) for problem in problems)
        groups = run_episodes(self.agent, problems, backend, sampling, audit=audit, **options)
        scored = hosts.spread(lambda group: [self._scores(episode) for episode in group], groups)
        for episode, scores in zip(itertools.chain(*groups), itertools.chain(*scored), strict=True):
            episode.scores = scores
        return groups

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

    def _scores(self, episode: Episode) -> dict[str, float]:
        return {name: float(value) for name, value in self.task.score(episode).items()}


def make_agent(config: Config, opened: Model, factory: Any = None) -> Agent:
    """The agent that `factory` makes, by default that of `agent.name`."""
    factory = factory or registry.agent_factory(config)
    takes_codec = "codec" in inspect.signature(factory).parameters
    agent = factory(config, codec=opened.codec) if takes_codec else factory(config)
    if not callable(agent):
        raise UserError(
            f"agent.name={config.agent.name!r} gave a {type(agent).__name__}, not an agent. Name a function that takes "
            "the config and returns the function that plays a problem."
        )
    if hasattr(agent, "check_context"):
        agent.check_context(opened.context)
    return agent


def prepare(config: Config, agent_factory: Any = None) -> Setup:
    """Reads no weight. A frozen-model method gives the factory of its own agent."""
    check(config)
    make_task = registry.task_factory(config)
    _refuse_unread_data(config)
    if agent_factory is None:
        agent_factory = registry.agent_factory(config)
        check_methods(config, EVALUATION_METHODS)
    probe = Probe.from_config(config)
    opened = open_model(config)
    agent = make_agent(config, opened, agent_factory)
    task = make_task(config, opened.codec)
    if not isinstance(task, Task):
        raise UserError(f"task.name={config.task.name!r} gave a {type(task).__name__}. Give an mmpo_jax.tasks.Task.")
    if not (task.size("train") and task.size("eval")):
        raise UserError(f"The task {config.task.name!r} has an empty split. Give it train and eval problems.")
    return Setup(config, opened, agent, task, probe, _score_names(task, config.task.headline))


def prepare_heldout(config: Config, *, probed: bool) -> Setup:
    """For commands that train nothing. With a held-out file named, no training data is fetched or read."""
    registry.refuse_frozen(config, "This command")
    if probed:
        refuse_endpoint(config, "Belief entropy, which `probe` and best_of_n use,")
    needs_train_data = registry.own_attribute(registry.task_factory(config), "evaluation_needs_train_data")
    if config.task.eval_data and needs_train_data and not needs_train_data(config):
        config = overridden(config, {"task.train_data": config.task.eval_data})
    setup = prepare(config)
    setup.rehearse("eval", probed=probed)
    return setup


def check_methods(config: Config, known: Collection[str]) -> None:
    for method in config.eval.methods or [""]:
        if method not in known:
            raise UserError(f"eval.methods cannot hold {method!r}. {suggest(str(method), known)}")


def _refuse_unread_data(config: Config) -> None:
    task = registry.TASKS.get(config.task.name)
    for key in _DATA_KEYS:
        if task and config[key] and key not in task.reads:
            readers = [name for name, other in registry.TASKS.items() if key in other.reads]
            raise UserError(
                f"The task {config.task.name!r} does not use {key}. Unset it, or use {' or '.join(readers)}."
            )


def _score_names(task: Task, headline: str) -> list[str]:
    [problem] = heldout_problems(task, 1)
    names = list(task.score(Episode(problem)))
    if headline not in names:
        raise UserError(f"task.headline cannot be {headline!r}. {suggest(headline, names)}")
    for name in sorted(names):
        if name in _SUMMARY_NAMES and not name == headline == "accuracy":
            raise UserError(f"The task has a score named {name!r}, which evaluations use themselves. Rename it.")
    return names
