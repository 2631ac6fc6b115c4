"""Questions about long conversations, split into those that a reranker learns from and those held out."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mmpo_jax.config import Config
from mmpo_jax.data import read_conversations
from mmpo_jax.data.dialogues import Conversation, Question, Session
from mmpo_jax.data.questions import choose_asked
from mmpo_jax.errors import UserError
from mmpo_jax.tasks.supersede.stories import NONE, Difficulty, tell
from mmpo_jax.tasks.supersede.wording import TOPICS, part

_GENERATED = 8  # conversations


class Asking(NamedTuple):
    user: str  # the conversation's key in a memory bank; its own id may not be unique
    conversation: Conversation
    question: Question


class Splits(NamedTuple):
    train: Sequence[Asking]
    heldout: Sequence[Asking]
    inputs: Mapping[str, Any]
    generated: bool


def split_questions(config: Config, kind: str, most: int, apart: int = 0) -> Splits:
    """Splits the questions. A held-out one is never trained on, even if the training file repeats it.

    Args:
        config: Names the files. The first `eval.problems` questions of a fixed shuffle are held out.
        kind: The kind of question to keep.
        most: The number of conversations to use from the start of each file, or 0 for all.
        apart: If above 0, held-out questions come from the last so many conversations, which are never trained on.
    """
    if most < 0:
        raise UserError(f"task.options.conversations is {most}. Make it at least 1, or 0 for all.")
    task = config.task
    inputs = {}
    shuffled: dict[str, list[Asking]] = {}
    paths = {"eval": task.eval_data or task.train_data, "train": task.train_data or task.eval_data}
    for split, path in paths.items():
        if split == "eval" or path != paths["eval"]:
            read = read_conversations(path) if path else _generated(task.sessions)
            asked = choose_asked(path or "generated conversations", _with_questions(read[: most or None]), kind)
            numbers = {key: n for n, key in enumerate(dict.fromkeys(id(own) for own, _ in asked.questions))}
            every = [Asking(f"{split}-{numbers[id(own)]}", own, question) for own, question in asked.questions]
            shuffled[split] = [every[index] for index in np.random.default_rng(0).permutation(len(every))]
        inputs[f"task.{split}_data"] = asked.describe()
    kept_apart = _last_conversations(shuffled["eval"], apart)
    heldout = [one for one in shuffled["eval"] if one.user in kept_apart or not apart][: config.eval.problems]
    candidates = shuffled.get("train", shuffled["eval"])
    candidates = [one for one in candidates if one.conversation.sessions not in kept_apart.values()]
    taken = {(one.question.question, one.conversation.sessions) for one in heldout}
    train = [one for one in candidates if (one.question.question, one.conversation.sessions) not in taken]
    order = np.random.default_rng(config.seed).permutation(len(train))
    return Splits([train[index] for index in order], heldout, inputs, generated=not paths["eval"])


def _last_conversations(asked: Sequence[Asking], count: int) -> dict[str, Sequence[Session]]:
    """The sessions of the last `count` conversations that have questions, by their keys."""
    sessions = {one.user: one.conversation.sessions for one in asked}
    if not 0 <= count <= len(sessions):
        raise UserError(
            f"task.options.held_out_conversations is {count}, and {len(sessions)} are in use. "
            "Make it 0 or more and below that, or raise task.options.conversations."
        )
    return {f"eval-{number}": sessions[f"eval-{number}"] for number in range(len(sessions) - count, len(sessions))}


def _with_questions(conversations: Sequence[Conversation]) -> Sequence[Conversation]:
    """If a file has no questions, as MSC has none, the task is to predict each conversation's last reply."""
    if any(conversation.questions for conversation in conversations):
        return conversations
    return list(map(_last_reply, conversations))


def _last_reply(conversation: Conversation) -> Conversation:
    *earlier, last = conversation.sessions
    if len(last.turns) < 2:
        raise UserError(
            f"The conversation {conversation.id} has no question, and no reply in its last session. Add one."
        )
    *before, reply = last.turns
    # The four turns before the reply move out of the history and into the question.
    prompt = "\n".join([*map(str, before[-4:]), f"{reply.speaker}:"])
    question = Question(conversation.id, prompt, (reply.text,))
    shortened = dataclasses.replace(last, turns=tuple(before[:-4]))
    return Conversation(conversation.id, (*earlier, shortened), (question,))


def _generated(sessions: int) -> list[Conversation]:
    if sessions < 2:
        raise UserError("Name a file of conversations in task.eval_data, or set task.sessions to 2 or more.")
    conversations = []
    for number in range(_GENERATED):
        story = tell(Difficulty(sessions, len(TOPICS)), "test", np.random.default_rng(number))
        questions = []
        for topic, value in story.truths[-1].items():
            last_change = max(n for n, before in enumerate([{}, *story.truths[:-1]]) if before.get(topic) != value)
            answers = () if value == NONE else (value,)
            evidence = (story.sessions[last_change].turns[0].id,)
            questions.append(Question(f"{number}-{topic}", part(TOPICS[topic].questions, "test")[0], answers, evidence))
        conversations.append(Conversation(str(number), tuple(story.sessions), tuple(questions)))
    return conversations
