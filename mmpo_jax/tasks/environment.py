"""The environment interface: what an agent that acts is given."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mmpo_jax.rollout import Problem


@dataclasses.dataclass(frozen=True)
class Tool:
    """Its name and description are your own text, and may reach the prompt as a template's would."""

    name: str
    description: str
    parameters: Mapping[str, type]  # each `str`, or `list` for a list of strings; all are required

    def __post_init__(self) -> None:
        if not self.name.isidentifier() or not set(self.parameters.values()) <= {str, list}:
            raise ValueError(f"the tool {self.name!r} needs a name of one word, and parameters of type str or list")

    def schema(self) -> dict[str, Any]:
        kinds: dict[type, Any] = {str: {"type": "string"}, list: {"type": "array", "items": {"type": "string"}}}
        properties = {name: kinds[kind] for name, kind in self.parameters.items()}
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


class Action(NamedTuple):
    tool: str
    arguments: Mapping[str, Any]  # exactly the tool's parameters


class Observation(NamedTuple):
    text: str  # when `done`, the episode's answer
    done: bool = False
    invalid: bool = False  # the action made no sense here, and changed nothing


class Environment(abc.ABC):
    """One episode's world. Its methods run in threads, beside those of other episodes."""

    grades_unfinished = False  # whether `reward` also counts when the experience agent runs out of turns

    def reset(self) -> str:
        """What the agent is told at the start, after the question."""
        return ""

    @abc.abstractmethod
    def step(self, action: Action) -> Observation:
        """Raise only if the environment itself is at fault: the episode then fails, and is not trained."""

    def reward(self) -> float | None:
        """Asked once it is done, and kept as `episode.stats["reward"]`. None if the answer alone is scored."""
        return None


class Move(NamedTuple):
    """One step of a scripted teacher."""

    notes: str  # what is worth keeping of all that was observed before the action
    action: Action


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mission(Problem):
    """A question that is answered by acting."""

    tools: Sequence[Tool]
    environment: Callable[[], Environment]  # makes a new one for each episode
    turns: int = 10  # the actions allowed, unless `agent.max_turns` is set
    teacher: Callable[[], Sequence[Move]] = tuple  # moves for the warm start, or none


ANSWER = Tool("answer", "Gives the final answer, and ends the task.", {"text": str})
