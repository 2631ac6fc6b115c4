"""RoMeRL against its baselines: a step is an epoch over the same tasks.

Each epoch logs `success`, `cumulative_success` (ever solved), `cold_q_ratio`, `feedback_density`, `store_size`,
`q_mean`, `q_std` and its `llm_calls`. Keys:

- `agent.options.neighbours`, `.shown`, `.percentile`: tasks retrieved, lessons shown, and the percentile of task
  similarity that is the threshold.
- `agent.options.rate`, `.initial_q`, `.failure_reward`: the update of Q.
- `agent.options.best_success`, `.recovery`, `.best_failure`, `.last_failure`: `False` switches a slot off.
  `best_failure` is filled only from `last_failure`.
- `agent.options.lesson_form`: `reviews` keeps an attempt's actions with the model's plan or reflection, as the papers
  do. `examples` is for tasks of one action and small models, which repeat a failed action that they are shown. It
  keeps only the reply of a success, at no further call, and shows it as an earlier turn of the chat. So the slots for
  failures stay empty, and all methods make as many calls.
- `agent.memory_prompt`, `agent.answer_tokens`: the request for a lesson, with `{actions}`, `{question}` and
  `{request}`, and its reply.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mmpo_jax.backends.direct import replies
from mmpo_jax.backends.endpoint import raise_outages
from mmpo_jax.banks import Bank, ExperienceMemory
from mmpo_jax.banks.experience import EXPERIENCE_METHODS, similarity_threshold
from mmpo_jax.config import Config
from mmpo_jax.config.loading import read_options
from mmpo_jax.errors import UserError, note
from mmpo_jax.evaluation.table import Table
from mmpo_jax.kernels.slots import SLOTS
from mmpo_jax.methods import Journal, TaskMethod, episode_row
from mmpo_jax.methods.journal import Results, Row
from mmpo_jax.methods.romerl.agent import Experience
from mmpo_jax.reporting import frozen
from mmpo_jax.reporting.comparison import SavedRun
from mmpo_jax.rollout import Episode, Problem, Reply
from mmpo_jax.tasks import Mission

_OPTIONS: dict[str, Sequence[Any]] = {
    **{name: (getattr(ExperienceMemory, name),) for name in ("neighbours", "shown", "rate", "initial_q")},
    **dict.fromkeys(SLOTS, (True,)),
    "lesson_form": ("reviews", "examples"),
    "percentile": (80.0,),
    "failure_reward": (0.0,),
}
_RULES: dict[str, tuple[str, Callable[[float], bool]]] = {
    **dict.fromkeys(("neighbours", "shown"), ("at least 1", lambda x: x >= 1)),
    "rate": ("above 0 and at most 1", lambda x: 0 < x <= 1),
    "percentile": ("from 0 to 100", lambda x: 0 <= x <= 100),
    **dict.fromkeys(("initial_q", "failure_reward"), ("below 1", lambda x: x < 1)),
}
_EPOCH = ("success", "cumulative_success", "cold_q_ratio", "feedback_density", "store_size", "q_std")


class Romerl(TaskMethod):
    variants = EXPERIENCE_METHODS
    curves = (*_EPOCH, "llm_calls")
    reads = (*Experience.reads, "agent.memory_prompt", "agent.options")
    make_agent = Experience
    agent: Experience

    def __init__(self, config: Config) -> None:
        self._options = read_options("agent.options", config.agent.options, _OPTIONS)
        for name, (rule, holds) in _RULES.items():
            value = self._options[name]
            if not (np.isfinite(value) and holds(value)):
                raise UserError(f"agent.options.{name} is {value}. Make it {rule}.")
        super().__init__(config)
        self._threshold: float | None = None
        self._as_examples = self._options["lesson_form"] == "examples"
        if self._as_examples:
            self._check_examples()

    def attempt(self, bank: Bank, variant: str, problems: Sequence[Problem], seed: int, *, learning: bool) -> list[Row]:
        """All of a batch see the same bank, which then changes in episode order."""
        memory = self._memory(bank, variant)
        shown = {id(task): memory.recall(task.question) for task in problems}
        agent = functools.partial(self.agent, as_examples=True) if self._as_examples else self.agent
        episodes = self.play(problems, seed, lambda task: agent(task, shown[id(task)]))
        taught = [episode for episode in episodes if learning and not episode.act_failed]
        lessons = self._lessons(memory, taught, seed)
        lowest = self._options["failure_reward"]
        for episode in taught:
            memory.learn(
                episode.problem.question,
                shown[id(episode.problem)],
                self._succeeded(episode),
                lessons.get(id(episode)),
                steps=len(episode.turns),
                reward=lowest + (1 - lowest) * episode.scores[self.config.task.headline],
            )
        if learning:
            self._note_solved(bank, episodes)
        return [
            {
                **episode_row(episode),
                "success": self._succeeded(episode),
                "shown": [dataclasses.asdict(lesson) for lesson in shown[id(episode.problem)]],
                "lesson": lessons.get(id(episode)),
                "llm_calls": len(episode.calls) + (id(episode) in lessons and not self._as_examples),
            }
            for episode in episodes
        ]

    def learn(self, journal: Journal, variant: str, step: int) -> Results:
        metrics, rows = super().learn(journal, variant, step)
        bank = journal.bank.of(variant)
        metrics["success"] = np.mean([row["success"] for row in rows]).item()
        metrics["cumulative_success"] = len(bank.state("solved")) / len(rows)
        metrics["llm_calls"] = sum(row["llm_calls"] for row in rows)
        return metrics | self._memory(bank, variant).stats(), rows

    @classmethod
    def tables(cls, runs: Sequence[SavedRun]) -> list[Table]:
        cells = []
        for name, _, rows in frozen.by_variant(runs):
            epochs = [row for row in rows if "eval/accuracy" not in row]
            if epochs:
                values = [epochs[-1][key] for key in ("step", "n", "failed", *_EPOCH)]
                values.append(sum(row["llm_calls"] for row in epochs))
                cells.append([name, *map(frozen.number_text, values)])
        header = ["Method", "epochs", "tasks", "failed", *_EPOCH, "llm_calls"]
        return [Table("The last epoch, and the calls of all", header, cells)]

    def _check_examples(self) -> None:
        """An example is one reply, so it cannot hold several actions. No review is asked for."""
        agent = self.config.agent
        turns = agent.max_turns or max(task.turns for task in self.train_problems if isinstance(task, Mission))
        if turns > 1:
            raise UserError(
                f"agent.options.lesson_form=examples is for tasks of one action, and these have up to {turns}. "
                "Set agent.max_turns=1, or use lesson_form=reviews."
            )
        if agent.memory_prompt:
            note("agent.memory_prompt has no effect, since agent.options.lesson_form=examples asks for no review.")

    def _memory(self, bank: Bank, variant: str) -> ExperienceMemory:
        if self._threshold is None:
            vectors = bank.embed([task.question for task in self.train_problems])
            self._threshold = similarity_threshold(vectors, self._options["percentile"])
        options = {name: value for name, value in self._options.items() if hasattr(ExperienceMemory, name)}
        slots = [slot for slot in SLOTS if self._options[slot]]
        return ExperienceMemory(bank, variant, threshold=self._threshold, slots=slots, **options)

    def _succeeded(self, episode: Episode) -> bool:
        return episode.scores[self.config.task.headline] >= 1

    def _lessons(self, memory: ExperienceMemory, episodes: Sequence[Episode], seed: int) -> dict[int, str]:
        """The lessons of those episodes that the bank would keep, by the `id` of the episode."""
        kept = [
            episode
            for episode in episodes
            if memory.would_keep(episode.problem.question, self._succeeded(episode), len(episode.turns))
        ]
        if self._as_examples:
            return {id(episode): self.agent.example(episode) for episode in kept if self._succeeded(episode)}
        calls = [self.agent.review(episode, self._succeeded(episode)) for episode in kept]
        reviews = replies(calls, self.policy, self.sampling, (seed, 1))
        raise_outages(reviews)
        lessons = {}
        for episode, review in zip(kept, reviews, strict=True):
            # With no review, the attempt itself is still a lesson.
            lessons[id(episode)] = self.agent.lesson(episode, review.text if isinstance(review, Reply) else "")
        return lessons

    def _note_solved(self, bank: Bank, episodes: Sequence[Episode]) -> None:
        """Keeps the numbers of the tasks that were ever solved."""
        numbers = {id(task): number for number, task in enumerate(self.train_problems)}
        solved = {numbers[id(episode.problem)] for episode in episodes if self._succeeded(episode)}
        bank.set_state("solved", sorted(solved.union(bank.state("solved", []))))
