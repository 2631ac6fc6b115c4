"""The task: read dated sessions one by one, then say what is true now."""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mmpo_jax.config import Config
from mmpo_jax.config.loading import read_options
from mmpo_jax.data.dialogues import Session
from mmpo_jax.data.questions import Asked, read_asked
from mmpo_jax.errors import UserError
from mmpo_jax.rollout import Demonstration, Episode
from mmpo_jax.rollout.codec import Codec
from mmpo_jax.scoring import currency
from mmpo_jax.scoring.facts import ABSTENTIONS, only_states
from mmpo_jax.tasks.interface import Reading, Task
from mmpo_jax.tasks.supersede import curriculum
from mmpo_jax.tasks.supersede.stories import NONE, VALUES, Difficulty, Story, tell
from mmpo_jax.tasks.supersede.wording import FRAMES, TOPICS

_SIZES = {"train": 100_000, "eval": 10_000}
_OPTIONS: dict[str, Sequence[Any]] = {
    "held_out": ("validation", "test"),
    "facts": (3,),
    "asides": (1,),
    "stale_penalty": (0.1,),
    "cut_penalty": (0.1,),
    "care": (0.3,),
    "promote_at": (0.8,),
    "kind": ("",),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class History(Reading):
    stale: tuple[str, ...] | None = None  # real data labels none
    level: int | None = None  # of the curriculum
    trained_on: bool = False


class Supersede(Task):
    reads = ("task.sessions", "task.options")

    def __init__(self, config: Config, codec: Codec) -> None:
        task, self._codec, self._empty = config.task, codec, config.agent.empty_memory
        self._options = options = read_options("task.options", task.options, _OPTIONS)
        self._chunk_tokens = task.chunk_tokens
        self._full = Difficulty(task.sessions, options["facts"], asides_each=options["asides"])
        if task.sessions < 2:
            raise UserError(f"task.sessions is {task.sessions}, and a fact needs 2 to change. Raise it.")
        for key, low, high in (("facts", 1, len(TOPICS)), ("asides", 1, 1000), ("promote_at", 0, 1), ("care", 0, 1)):
            if not low <= options[key] <= high:
                raise UserError(f"task.options.{key} is {options[key]}. Make it from {low} to {high}.")
        for key in ("stale_penalty", "cut_penalty"):
            if not 0 <= options[key] < np.inf:
                raise UserError(f"task.options.{key} is {options[key]}. Make it at least 0.")
        paths = {"train": task.train_data, "eval": task.eval_data}
        self._real = {split: read_asked(path, options["kind"]) for split, path in paths.items() if path}
        self.generated = self.has_lengths = "eval" not in self._real
        if list(self._real) == ["eval"]:
            self.notes = ["The training conversations are generated. Only the held-out ones are real."]
        elif len(self._real) == 2:
            train, held_out = (
                {(own.sessions, one.question) for own, one in real.questions} for real in self._real.values()
            )
            both = len(train & held_out)
            self.notes = [f"{both} question(s) stand in both the training and the evaluation data."] * bool(both)
        self.state = dict(curriculum.START)

    def result_files(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, list[dict[str, Any]]]:
        """The answers in the form that LongMemEval's own scorer reads."""
        return {"hypotheses": [{"question_id": row["id"], "hypothesis": row["answer"]} for row in rows]}

    def size(self, split: str) -> int:
        return len(self._real[split].questions) if split in self._real else _SIZES[split]

    def problem(self, split: str, index: int, rng: np.random.Generator) -> History:
        if split in self._real:
            return self._recorded(self._real[split], index, split)
        name, level = ("train", self.state["level"]) if split == "train" else (self._options["held_out"], None)
        rng = np.random.default_rng([*name.encode(), rng.integers(2**63)])
        story = tell(self._full if level is None else curriculum.difficulty(level, self._full), name, rng)
        chunks = self._chunks(story.sessions)
        return History(
            id=f"{name}-{index}-{story.plot}",
            question=story.question,
            answers=ABSTENTIONS if story.current == NONE else (story.current,),
            chunks=chunks,
            stale=story.stale,
            level=level,
            trained_on=split == "train",
            demonstration=self._teach(story, rng) if level == 0 and len(chunks) == len(story.sessions) else None,
        )

    def score(self, episode: Episode) -> Mapping[str, float]:
        history = episode.problem
        assert isinstance(history, History)
        # If running on past the cap were free, RL would let the notes decay into repetition.
        overrun = self._options["cut_penalty"] * episode.stats.get("cuts", 0) / max(1, len(episode.turns))
        golds, candidates = history.answers or ABSTENTIONS, () if history.stale is None else (*VALUES, *ABSTENTIONS)
        verdict = currency(episode.answer, golds, history.stale or (), candidates)
        if verdict == "correct" and history.trained_on and not only_states(episode.answer, golds, TOPICS):
            verdict = "ambiguous"
        if history.stale is None:
            return {"correct": float(verdict == "correct"), "net": (verdict == "correct") - overrun}
        correct, stale, ambiguous, dropped = (float(verdict == v) for v in ("correct", "stale", "ambiguous", "wrong"))
        net = correct - self._options["stale_penalty"] * (stale + ambiguous) - overrun
        level = {} if history.level is None else {"level": history.level}
        return {"correct": correct, "net": net, "stale": stale, "ambiguous": ambiguous, "dropped": dropped, **level}

    def observe(self, episodes: Sequence[Episode]) -> None:
        if "train" not in self._real:
            correct = sum(int(episode.scores["correct"]) for episode in episodes)
            self.state = curriculum.advance(self.state, correct, len(episodes), self._full, self._options["promote_at"])

    def describe(self, split: str) -> Mapping[str, Any]:
        if split in self._real:
            return self._real[split].describe()
        name = split if split == "train" else self._options["held_out"]
        fingerprint = hashlib.sha256(repr((TOPICS, FRAMES)).encode()).hexdigest()[:16]
        return {"source": f"generated conversations, {name}", "examples": _SIZES[split], "fingerprint": fingerprint}

    def _recorded(self, asked: Asked, index: int, split: str) -> History:
        conversation, question = asked.questions[index]
        chunks = self._chunks(conversation.sessions)
        return History(
            id=question.id,
            question=question.dated(),
            answers=question.answers,
            chunks=chunks,
            trained_on=split == "train",
        )

    def _chunks(self, sessions: Iterable[Session]) -> tuple[str, ...]:
        """A session that is too long is split, and each piece bears the date."""
        return tuple(
            f"{session.date:%Y-%m-%d}\n{piece}\n"
            for session in sessions
            for piece in self._codec.split("\n".join(map(str, session.turns)), self._chunk_tokens)
        )

    def _teach(self, story: Story, rng: np.random.Generator) -> Demonstration:
        """A teacher who notes every new fact, but a change only with the probability `care`.

        A model that has never seen a value replaced does not try it, and then RL has nothing to reward.
        """
        noted, notes = dict[str, str](), []
        for before, truth in itertools.pairwise([{}, *story.truths]):
            for topic, value in truth.items():
                if topic not in before or (value != before[topic] and rng.random() < self._options["care"]):
                    noted[topic] = value
            notes.append("; ".join(f"{topic}: {value}" for topic, value in noted.items()) or self._empty)
        return Demonstration([*notes, f"{story.topic}: {noted[story.topic]}"])
