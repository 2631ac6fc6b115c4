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
from mmpo_jax.tasks.supersede.stories import NONE, PLOTS, VALUES, Difficulty, Story, tell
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
    "even_plots": (False,),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class History(Reading):
    stale: tuple[str, ...] | None = None  # real data labels none
    level: int | None = None  # of the curriculum
    trained_on: bool = False


class Supersede(Task):
    """Questions about a user's facts, which later sessions update or retract (Patel, arXiv 2606.27472).

    Args:
        config: The run's config. A split with no data file is generated, and for training it follows a curriculum.
        codec: The model's tokenizer, which splits long sessions into chunks.
    """

    reads = ("task.sessions", "task.options")

    def __init__(self, config: Config, codec: Codec) -> None:
        task = config.task
        options = read_options("task.options", task.options, _OPTIONS)
        self._options = options
        self._codec = codec
        self._empty = config.agent.empty_memory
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
        self.generated = "eval" not in self._real
        self.has_lengths = self.generated
        if list(self._real) == ["eval"]:
            self.notes = ["The training conversations are generated. Only the held-out ones are real."]
        elif len(self._real) == 2:
            both = len(_question_keys(self._real["train"]) & _question_keys(self._real["eval"]))
            self.notes = [f"{both} question(s) stand in both the training and the evaluation data."] if both else []
        self._plot = options["kind"] if self.generated and options["kind"] in PLOTS else ""
        if self._plot:
            changes, _ = PLOTS[self._plot]
            if len(changes) >= task.sessions:
                self.notes = [f"task.options.kind is ignored: a {self._plot} needs {len(changes) + 1} sessions."]
                self._plot = ""
        elif options["kind"] and not self._real:
            self.notes = [f"task.options.kind is ignored: the generated kinds are {', '.join(PLOTS)}."]
        self.state = dict(curriculum.START)

    def result_files(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, list[dict[str, Any]]]:
        """The file `hypotheses`: each row's id and answer, in the form that LongMemEval's own scorer reads."""
        return {"hypotheses": [{"question_id": row["id"], "hypothesis": row["answer"]} for row in rows]}

    def size(self, split: str) -> int:
        """The number of questions in the file of `split`, or a fixed large number if the split is generated."""
        return len(self._real[split].questions) if split in self._real else _SIZES[split]

    def problem(self, split: str, index: int, rng: np.random.Generator) -> History:
        """Question `index` of the file of `split`, or else a conversation drawn with `rng`.

        Generated training conversations are as hard as the curriculum's level, and at level 0 carry a demonstration.
        """
        if split in self._real:
            return self._recorded(self._real[split], index, split)
        name = split if split == "train" else self._options["held_out"]
        level = self.state["level"] if split == "train" else None
        difficulty = self._full
        if level is not None:
            difficulty = curriculum.difficulty(level, self._full)
            difficulty = dataclasses.replace(difficulty, even_plots=self._options["even_plots"])
        rng = np.random.default_rng([*name.encode(), rng.integers(2**63)])
        story = tell(difficulty, name, rng)
        while split == "eval" and self._plot and story.plot != self._plot:
            story = tell(difficulty, name, rng)
        chunks = self._chunks(story.sessions)
        return History(
            id=f"{name}-{index}-{story.plot}",
            question=story.question,
            answers=ABSTENTIONS if story.current == NONE else (story.current,),
            chunks=chunks,
            answer_lead=f"{story.topic}: ",
            stale=story.stale,
            level=level,
            trained_on=split == "train",
            demonstration=self._teach(story, rng) if level == 0 and len(chunks) == len(story.sessions) else None,
        )

    def score(self, episode: Episode) -> Mapping[str, float]:
        """Scores whether the episode's answer gives the fact's current value.

        Returns:
            `correct`, and `net`: that minus the penalties for stale answers and truncated memories. Generated
            conversations add `stale`, `ambiguous` and `dropped`, and in training the curriculum's `level`.
        """
        history = episode.problem
        assert isinstance(history, History)
        # Without a penalty for exceeding the memory's length limit, RL lets the notes decay into repetition.
        overrun = self._options["cut_penalty"] * episode.stats.get("cuts", 0) / max(1, len(episode.turns))
        golds = history.answers or ABSTENTIONS
        candidates = () if history.stale is None else (*VALUES, *ABSTENTIONS)
        verdict = currency(episode.answer, golds, history.stale or (), candidates)
        if verdict == "correct" and history.trained_on and not only_states(episode.answer, golds, TOPICS):
            verdict = "ambiguous"
        correct = float(verdict == "correct")
        if history.stale is None:
            return {"correct": correct, "net": correct - overrun}
        stale = float(verdict == "stale")
        ambiguous = float(verdict == "ambiguous")
        dropped = float(verdict == "wrong")
        net = correct - self._options["stale_penalty"] * (stale + ambiguous) - overrun
        level = {} if history.level is None else {"level": history.level}
        return {"correct": correct, "net": net, "stale": stale, "ambiguous": ambiguous, "dropped": dropped, **level}

    def observe(self, episodes: Sequence[Episode]) -> None:
        """Advances the curriculum by a training step's scored episodes, if the training data is generated."""
        if "train" not in self._real:
            correct = sum(int(episode.scores["correct"]) for episode in episodes)
            self.state = curriculum.advance(self.state, correct, len(episodes), self._full, self._options["promote_at"])

    def describe(self, split: str) -> Mapping[str, Any]:
        """The `source` of `split`, its number of `examples`, and a `fingerprint` of its file or of the wording."""
        if split in self._real:
            return self._real[split].describe()
        name = split if split == "train" else self._options["held_out"]
        fingerprint = hashlib.sha256(repr((TOPICS, FRAMES)).encode()).hexdigest()[:16]
        if split == "eval" and self._plot:
            name += f", {self._plot} only"
        return {"source": f"generated conversations, {name}", "examples": _SIZES[split], "fingerprint": fingerprint}

    def _recorded(self, asked: Asked, index: int, split: str) -> History:
        conversation, question = asked.questions[index]
        chunks = self._chunks(conversation.sessions)
        return History(
            id=question.id,
            question=question.dated(),
            answers=question.answers,
            chunks=chunks,
            answer_lead="",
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

        A model that has never seen a value replaced does not try it, and then RL has nothing to reward:
        GRPO learns to append until the notes overflow.
        """
        noted: dict[str, str] = {}
        notes = []
        for before, truth in itertools.pairwise([{}, *story.truths]):
            for topic, value in truth.items():
                if topic not in before or (value != before[topic] and rng.random() < self._options["care"]):
                    noted[topic] = value
            notes.append("; ".join(f"{topic}: {value}" for topic, value in noted.items()) or self._empty)
        return Demonstration([*notes, f"{story.topic}: {noted[story.topic]}"])


def _question_keys(asked: Asked) -> set[tuple[Sequence[Session], str]]:
    """Each question's sessions and text, which identify it across files."""
    return {(conversation.sessions, question.question) for conversation, question in asked.questions}
