"""RoMeRL against its baselines: a step is an epoch over the same tasks."""

import dataclasses
import functools
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mmpo_jax.backends.direct import replies
from mmpo_jax.backends.endpoint import raise_outages
from mmpo_jax.banks import ExperienceMemory
from mmpo_jax.banks.experience import similarity_threshold
from mmpo_jax.config import Config
from mmpo_jax.config.loading import read_options
from mmpo_jax.errors import UserError
from mmpo_jax.evaluation.heldout import finite, means
from mmpo_jax.experiment.problems import heldout_problems
from mmpo_jax.experiment.setup import prepare
from mmpo_jax.kernels.slots import SLOTS
from mmpo_jax.methods.base import Journal, Results, Row, Study
from mmpo_jax.methods.romerl.agent import Experience
from mmpo_jax.reporting.frozen import heldout_metrics
from mmpo_jax.rollout import Episode, Problem, Reply
from mmpo_jax.rollout.requests import Sampling
from mmpo_jax.runs.trajectories import as_row

_OPTIONS: dict[str, Sequence[Any]] = {
    **{name: (getattr(ExperienceMemory, name),) for name in ("neighbours", "shown", "rate", "initial_q")},
    **dict.fromkeys(SLOTS, (True,)),
    "percentile": (80.0,),
    "failure_reward": (0.0,),
}
_RULES: dict[str, tuple[str, Callable[[float], bool]]] = {
    **dict.fromkeys(("neighbours", "shown"), ("at least 1", lambda x: x >= 1)),
    "rate": ("above 0 and at most 1", lambda x: 0 < x <= 1),
    "percentile": ("from 0 to 100", lambda x: 0 <= x <= 100),
    **dict.fromkeys(("initial_q", "failure_reward"), ("below 1", lambda x: x < 1)),
}


class ExperienceStudy(Study):
    def __init__(self, config: Config) -> None:
        self._config, self._options = config, read_options("agent.options", config.agent.options, _OPTIONS)
        for name, (rule, holds) in _RULES.items():
            if not (np.isfinite(value := self._options[name]) and holds(value)):
                raise UserError(f"agent.options.{name} is {value}. Make it {rule}.")
        self._setup = setup = prepare(config)
        setup.rehearse("train", probed=False)
        self.inputs = {**setup.inputs(), "task.train_data": setup.task.describe("train")}
        self.generated, self.notes = setup.task.generated, setup.task.notes
        self.has_heldout = len({self.inputs[f"task.{split}_data"]["fingerprint"] for split in ("train", "eval")}) > 1
        self._tasks = heldout_problems(setup.task, config.eval.problems, split="train")
        self._backend, self._sampling = (
            functools.cache(setup.backend),
            Sampling(config.eval.temperature, config.eval.top_p),
        )
        self._threshold: float | None = None

    def learns(self, method: str) -> bool:
        return True

    def learn(self, journal: Journal, method: str, step: int) -> Results:
        memory = self._memory(journal, method)
        order = np.random.default_rng([self._config.seed, step]).permutation(len(self._tasks)).tolist()

        def work(numbers: Sequence[int], seed: int) -> list[Row]:
            rows = self._play(memory, [self._tasks[number] for number in numbers], seed, learning=True)
            solved = {
                *memory.bank.state("solved", []),
                *(n for n, r in zip(numbers, rows, strict=True) if r["success"]),
            }
            memory.bank.set_state("solved", sorted(solved))
            return rows

        rows = list(journal.batches(f"{method}/train", step, order, self._config.algorithm.problems, work))
        metrics = {
            **means([finite(row["scores"]) for row in rows]),
            "success": np.mean([row["success"] for row in rows]).item(),
            "cumulative_success": len(memory.bank.state("solved")) / len(rows),
            **memory.stats(),
            "llm_calls": sum(row["llm_calls"] for row in rows),
            "n": len(rows),
            "failed": sum(row["failure"] is not None for row in rows),
        }
        return metrics, rows

    def evaluate(self, journal: Journal, method: str, step: int, folder: pathlib.Path) -> Results:
        work = functools.partial(self._play, self._memory(journal, method), learning=False)
        problems = heldout_problems(self._setup.task, self._config.eval.problems)
        rows = list(journal.batches(f"{method}/eval", step, problems, self._config.algorithm.problems, work))
        return heldout_metrics(rows, self._config.task.headline), rows

    def _memory(self, journal: Journal, method: str) -> ExperienceMemory:
        if self._threshold is None:
            vectors = journal.bank.embed([task.question for task in self._tasks])
            self._threshold = similarity_threshold(vectors, self._options["percentile"])
        options = {name: value for name, value in self._options.items() if hasattr(ExperienceMemory, name)}
        slots = [slot for slot in SLOTS if self._options[slot]]
        return ExperienceMemory(journal.bank.of(method), method, threshold=self._threshold, slots=slots, **options)

    def _play(self, memory: ExperienceMemory, tasks: Sequence[Problem], seed: int, *, learning: bool) -> list[Row]:
        """All of a batch see the same bank, which then changes in episode order."""
        agent, headline = self._setup.agent, self._config.task.headline
        assert isinstance(agent, Experience)
        shown = {id(task): memory.recall(task.question) for task in tasks}
        setup = dataclasses.replace(self._setup, agent=lambda task: agent(task, shown[id(task)]))
        episodes = [episode for [episode] in setup.play(self._backend(), tasks, self._sampling, seed=(seed,))]
        raise_outages(episode.failure for episode in episodes)
        if len(episodes) > 1 and all(episode.act_failed for episode in episodes):
            raise UserError(f"A whole batch failed: {episodes[0].failure}. Mend that, then run the same command.")

        def outcome(episode: Episode) -> tuple[bool, int]:
            return episode.scores[headline] >= 1, len(episode.turns)

        taught = [episode for episode in episodes if learning and not episode.act_failed]
        kept = [episode for episode in taught if memory.would_keep(episode.problem.question, *outcome(episode))]
        reviews = replies(
            [agent.review(one, outcome(one)[0]) for one in kept], self._backend(), self._sampling, (seed, 1)
        )
        raise_outages(reviews)
        # With no review, the attempt itself is still a lesson.
        texts = (review.text if isinstance(review, Reply) else "" for review in reviews)
        lessons = {id(episode): agent.lesson(episode, text) for episode, text in zip(kept, texts, strict=True)}
        for episode in taught:
            (success, steps), task, lowest = outcome(episode), episode.problem, self._options["failure_reward"]
            reward = lowest + (1 - lowest) * episode.scores[headline]
            memory.learn(task.question, shown[id(task)], success, lessons.get(id(episode)), steps=steps, reward=reward)
        return [
            {
                **as_row(episode),
                "success": outcome(episode)[0],
                "shown": [dataclasses.asdict(lesson) for lesson in shown[id(episode.problem)]],
                "lesson": lessons.get(id(episode)),
                "llm_calls": len(episode.calls) + (id(episode) in lessons),
            }
            for episode in episodes
        ]
