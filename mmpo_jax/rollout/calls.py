"""The agent protocol. An agent is a generator that yields a `Call`, an `Act` or a `Memory`, and returns its answer."""

import dataclasses
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, TypeAlias

from mmpo_jax.rollout.prompts import Content, Message


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """What an agent is asked. Tasks subclass it to add what their agents need."""

    id: str
    question: str
    answers: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Call:
    """What an agent yields to ask the model. It gets a `Reply` back."""

    messages: Sequence[Message]
    max_tokens: int = 256  # the stop token counts
    stop: Sequence[str] = ()  # the reply ends with the token that completes one of these
    choices: Sequence[str] = ()  # if given, the reply is one of these, and RL does not train it
    tools: Sequence[Mapping[str, Any]] = ()  # JSON schemas, for a chat template that lists tools

    def __post_init__(self) -> None:
        if not self.messages or self.max_tokens < 1:
            raise ValueError("a Call needs at least one message and a max_tokens of at least 1")
        if isinstance(self.stop, str) or isinstance(self.choices, str) or "" in self.stop:
            raise ValueError("a Call's stop and choices are lists of strings, and a stop string is not empty")


@dataclasses.dataclass(frozen=True)
class Act:
    """Runs `function(*args)`, such as an environment's step, beside other episodes' acts. The agent gets the result.

    If it raises, the error is raised in the agent; if the agent does not catch it, that episode fails.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()


@dataclasses.dataclass(frozen=True)
class Memory:
    """Closes a turn. The belief probe reads `content`, and the turn's calls share its advantage."""

    content: Content


@dataclasses.dataclass(frozen=True)
class Outcome:
    """An answer together with numbers for the task's scores, such as an environment's reward."""

    answer: str
    stats: Mapping[str, float] = dataclasses.field(default_factory=dict)
    penalty: float = 0.0  # subtracted from the reward in training


@dataclasses.dataclass(frozen=True)
class Demonstration:
    """What an agent's optional `demonstrate(problem)` returns: the targets of supervised fine-tuning (warm start)."""

    replies: Sequence[Content]  # one for each call
    probe_replies: Sequence[str] = ()  # one for each memory, or none


# One running episode: it yields calls, acts and memories, is sent their results, and returns the answer.
Steps: TypeAlias = Generator[Call | Act | Memory, Any, str | Outcome]
# Takes a `Problem` and starts an episode.
Agent: TypeAlias = Callable[[Any], Steps]
