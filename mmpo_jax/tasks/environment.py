"""The environment interface: what an agent that acts is given."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mmpo_jax.rollout import Problem


@dataclasses.dataclass(frozen=True)
class Tool:
    """A function that the model can call.

    Its name and description are trusted like a prompt template: do not build them from data.

    Attributes:
        name: One word, by which the model calls it.
        description: What it does, for the model to read.
        parameters: Each parameter's type: `str`, or `list` for a list of strings. All are required.
        find_argument: For `agent.calls=plain`, takes an argument that may run over several lines from the start of
            a reply with no fenced block. Without it, the argument is the first line.
    """

    name: str
    description: str
    parameters: Mapping[str, type]
    find_argument: Callable[[str], str] | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not self.name.isidentifier() or not set(self.parameters.values()) <= {str, list}:
            raise ValueError(f"the tool {self.name!r} needs a name of one word, and parameters of type str or list")

    def schema(self) -> dict[str, Any]:
        """The tool as a JSON function schema, which chat templates and OpenAI-compatible endpoints take."""
        kinds: dict[type, Any] = {str: {"type": "string"}, list: {"type": "array", "items": {"type": "string"}}}
        properties = {name: kinds[kind] for name, kind in self.parameters.items()}
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


class Action(NamedTuple):
    """A parsed tool call.

    Attributes:
        tool: The tool's name.
        arguments: A value for each of the tool's parameters, and no others.
    """

    tool: str
    arguments: Mapping[str, Any]


class Observation(NamedTuple):
    """An environment's response to an action.

    Attributes:
        text: What the model is shown. When `done`, the episode's answer.
        done: Whether the episode ends here.
        invalid: Whether the action made no sense here and changed nothing. It counts in the stat `bad_calls`.
    """

    text: str
    done: bool = False
    invalid: bool = False


class Environment(abc.ABC):
    """One episode's world: implement `step`. Its methods run in threads, beside those of other episodes."""

    grades_unfinished = False  # whether `reward` also counts when the experience agent runs out of turns

    def reset(self) -> str:
        """Starts the episode, and returns the first observation, which is shown after the question."""
        return ""

    @abc.abstractmethod
    def step(self, action: Action) -> Observation:
        """Carries out one action.

        Raise only if the environment itself is at fault: the episode then fails, and is not trained on.

        Args:
            action: A call of one of the mission's tools, whose arguments are already checked.

        Returns:
            Its result. For a mistake of the model's, an observation that says so and is marked `invalid`.
        """

    def reward(self) -> float | None:
        """The finished episode's reward, kept as `episode.stats["reward"]`. None if only the answer is scored."""
        return None


class Move(NamedTuple):
    """One step of a scripted teacher, from which SFT demonstrations are made.

    Attributes:
        notes: What is worth remembering of everything observed before the action.
        action: The tool call to make.
    """

    notes: str
    action: Action


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mission(Problem):
    """A problem that is solved by calling tools in an environment.

    Attributes:
        tools: The tools that the model may call.
        environment: Makes a new environment for each episode.
        turns: The number of actions allowed, unless `agent.max_turns` is set.
        teacher: Returns the moves of a solution, for SFT. By default there are none.
    """

    tools: Sequence[Tool]
    environment: Callable[[], Environment]
    turns: int = 10
    teacher: Callable[[], Sequence[Move]] = tuple


# For missions that end with an answer. The environment responds with `Observation(text, done=True)`.
ANSWER = Tool("answer", "Gives the final answer, and ends the task.", {"text": str})
