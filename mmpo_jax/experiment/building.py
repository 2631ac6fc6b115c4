"""Builds everything that training needs, and refuses what cannot work before any weight is read."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mmpo_jax.algorithms import Algorithm
from mmpo_jax.algorithms.credit import Credit, Signal
from mmpo_jax.algorithms.signals import KINDS, has_label
from mmpo_jax.config import Config, resolve
from mmpo_jax.config.loading import overridden
from mmpo_jax.config.schema import length_unit
from mmpo_jax.data.transcripts import Transcript, read_transcripts
from mmpo_jax.errors import UserError, suggest
from mmpo_jax.experiment import registry
from mmpo_jax.experiment.models import refuse_endpoint
from mmpo_jax.experiment.problems import heldout_problems
from mmpo_jax.experiment.setup import Setup, make_agent, prepare
from mmpo_jax.process import memory
from mmpo_jax.rollout import Agent, Episode, Problem
from mmpo_jax.runs.files import as_json_data
from mmpo_jax.runs.record import Record, make_record
from mmpo_jax.tasks import Task
from mmpo_jax.tasks.building import build_problems

_SEARCHED = 64  # training problems that are tried for a signal's label


@dataclasses.dataclass(frozen=True)
class Experiment(Setup):
    credit: Credit
    heldout: list[Problem]
    transcripts: list[Transcript]
    other_lengths: Mapping[int, Task] = dataclasses.field(default_factory=dict)  # the task, for SFT and the curriculum

    @property
    def sft_task(self) -> Task:
        return self.other_lengths.get(self.config.warm_start.length, self.task)

    @functools.cached_property
    def sft_agent(self) -> Agent:
        """The agent that plays the demonstrations."""
        if self.config.warm_start.within_limits:
            return self.agent
        return make_agent(overridden(self.config, {"agent.live_tokens": 0, "agent.max_turns": 0}), self.opened)

    def rl_task(self, step: int) -> Task:
        """The task at the curriculum's length for a step, which counts from 1."""
        keys = self.config.task
        stage = (step - 1) // keys.curriculum_steps
        if stage >= len(keys.curriculum):
            return self.task
        return self.other_lengths[keys.curriculum[stage]]

    def record(self) -> Record:
        inputs: dict[str, Any] = {**self.inputs(), "task.train_data": self.task.describe("train")}
        if self.transcripts:
            digest = hashlib.sha256(json.dumps(self.transcripts).encode()).hexdigest()[:16]
            inputs["warm_start.transcripts"] = {"source": self.config.warm_start.transcripts, "fingerprint": digest}
        return make_record(self.config, inputs, generated=self.task.generated)


def build(config: Config) -> Experiment:
    registry.refuse_frozen(config, "A Trainer")
    refuse_endpoint(config, "Training")
    if config.learner.use_spare_memory:
        memory.share_one_heap()
    setup = prepare(config)
    transcripts = read_transcripts(config.warm_start.transcripts) if config.warm_start.transcripts else []
    if transcripts and not config.warm_start.steps:
        raise UserError("warm_start.transcripts is set, but warm_start.steps is 0. Give it steps, or unset it.")
    as_json_data(setup.task.state, "The task's state")
    credit = make_credit(config, setup.score_names, setup.agent)
    _check_labels(setup.task, credit.algorithm.signals)
    if config.algorithm.drop_known and not hasattr(setup.agent, "answer"):
        raise UserError("algorithm.drop_known needs an agent with an answer(reading, memory) method. Unset it.")
    for split in ("train", "eval"):
        setup.rehearse(split, probed="belief_entropy" in credit.algorithm.signals)
    heldout = heldout_problems(setup.task, config.eval.problems)
    others = _other_lengths(setup)
    return Experiment(**vars(setup), credit=credit, heldout=heldout, transcripts=transcripts, other_lengths=others)


def make_credit(config: Config, score_names: Sequence[str], agent: Agent | None = None) -> Credit:
    """The config's reward, algorithm and signals. `score_names` are the task's."""
    algorithm = _make_algorithm(config)
    signals: dict[str, Signal] = {}
    for name in dict.fromkeys([*algorithm.signals, *config.algorithm.diagnostics]):
        required = name in algorithm.signals
        if name not in KINDS:
            source = "The algorithm's signals" if required else "algorithm.diagnostics"
            raise UserError(f"{source} cannot hold {name!r}. {suggest(str(name), KINDS)}")
        signal = registry.make_signal(name, config, agent, required=required)
        if signal is None:
            key = "algorithm.signal" if required else "algorithm.diagnostics"
            raise UserError(f"{name} needs an agent with an answer(reading, memory) method. Choose another {key}.")
        signals[name] = signal
    reward = _reward(config, score_names)
    return Credit(reward, algorithm, signals, config.task.reward_concurrency, config.task.reward_seconds)


def _check_labels(task: Task, signals: Sequence[str]) -> None:
    """Some problems may lack a signal's label, and are then credited by the outcome alone. Not all may."""
    count = min(task.size("train"), _SEARCHED)
    indices = [number * task.size("train") // count for number in range(count)]
    for name in signals:
        problems = (build_problems(task, "train", [index], [index])[0] for index in indices)
        if KINDS[name].needs and not any(has_label(name, problem) for problem in problems):
            raise UserError(
                f"{name} needs {KINDS[name].needs}, and none of {count} training problems has any. "
                "Choose another algorithm.signal."
            )


def _other_lengths(setup: Setup) -> dict[int, Task]:
    config = setup.config
    lengths = {*config.task.curriculum, config.warm_start.length} - {0}
    if lengths and (not setup.task.has_lengths or setup.task.state is not None):
        raise UserError(
            f"The task {config.task.name!r} decides the length of its training problems itself. "
            "Unset task.curriculum and warm_start.length."
        )
    make_task = registry.task_factory(config)
    key = f"task.{length_unit(config.task)}"
    tasks = {length: make_task(overridden(config, {key: length}), setup.codec) for length in sorted(lengths)}
    for task in tasks.values():
        dataclasses.replace(setup, task=task).rehearse("train", probed=False)
    return tasks


def _make_algorithm(config: Config) -> Algorithm:
    factory = registry.algorithm_factory(config)
    named = f"algorithm.name={config.algorithm.name!r}"
    missing = sorted(getattr(factory, "__abstractmethods__", ()))
    if missing:
        raise UserError(f"{named} has no method {missing[0]}. Define it.")
    algorithm = factory(config)
    if not isinstance(algorithm, Algorithm):
        raise UserError(f"{named} gave a {type(algorithm).__name__}. Subclass mmpo_jax.algorithms.Algorithm.")
    if isinstance(algorithm.signals, str):
        raise UserError(f"The signals of {named} are one string. Give a tuple: ({algorithm.signals!r},).")
    return algorithm


def _reward(config: Config, score_names: Sequence[str]) -> Callable[[Episode], Any]:
    if config.task.reward == "sub_em":
        raise UserError("task.reward cannot be sub_em, which a single letter would win. Use em or f1.")

    def score(name: str) -> Callable[[Episode], float]:
        return lambda episode: episode.scores[name]

    scores = {name: score(name) for name in score_names if name != "sub_em"}
    return resolve("task.reward", config.task.reward, scores, "episode")
