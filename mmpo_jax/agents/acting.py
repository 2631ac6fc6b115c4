"""What the agents that act have in common: their prompts, and their dealings with an environment."""

import abc
import collections
from collections.abc import Generator, Sequence
from typing import Any

from mmpo_jax.agents.syntax import choose_syntax
from mmpo_jax.config import Config
from mmpo_jax.data.transcripts import Transcript
from mmpo_jax.errors import UserError
from mmpo_jax.rollout import Act, Call, Demonstration, Message, Outcome, Steps, Template, system, user
from mmpo_jax.rollout.codec import Codec
from mmpo_jax.rollout.prompts import Content, plain_text
from mmpo_jax.tasks import Action, Environment, Mission, Observation, Tool

# The stat of each limit, and the key that sets it. A call that the budget cuts off is no action.
LIMITS = {"no_action": "agent.memory_tokens", "over_turns": "agent.max_turns", "over_tokens": "agent.live_tokens"}
ASSUMED_TURNS = 10  # in a workload, unless agent.max_turns is set
_COUNTS = ("tool_calls", "bad_calls", "cut_observations")


class Visit:
    """One episode in an environment. Each of its methods is run as an act, so a fault costs only this episode."""

    def __init__(self, mission: Mission, *counted: str) -> None:
        self.counts = collections.Counter(dict.fromkeys((*_COUNTS, *counted), 0))
        self._mission, self._reward = mission, dict[str, float]()
        self._environment: Environment

    def begin(self) -> str:
        self._environment = self._mission.environment()
        if not isinstance(text := self._environment.reset(), str):
            raise TypeError(f"the environment's reset gave {text!r:.60}, not text")
        return text

    def step(self, action: Action) -> Observation:
        observation = self._environment.step(action)
        if not (isinstance(observation, Observation) and isinstance(observation.text, str)):
            raise TypeError(f"the environment's step gave {observation!r:.60}, not an Observation with text")
        self.grade(done=observation.done)
        self.counts.update(tool_calls=1, bad_calls=int(observation.invalid))
        return observation

    def grade(self, done: bool = True) -> None:
        if done and (reward := self._environment.reward()) is not None:
            self._reward = {"reward": float(reward)}

    def give_up(self) -> None:
        self.grade(self._environment.grades_unfinished)

    def outcome(self, answer: str = "", *, limit: str = "", penalty: float = 0.0) -> Outcome:
        limits = {"broke_limit": bool(limit), **{name: name == limit for name in LIMITS}}
        return Outcome(answer, {**self.counts, **limits, **self._reward}, penalty)


class Actor(abc.ABC):
    problem_type = Mission
    limits = LIMITS
    reads: tuple[str, ...] = (
        "agent.task_prompt",
        "agent.observation_prompt",
        "agent.observation_tokens",
        "agent.calls",
        "agent.max_turns",
    )

    def __init__(self, config: Config, codec: Codec, task_prompt: str, observation_prompt: str, *needed: str) -> None:
        """The prompts are the agent's own, for keys left empty. `needed` are further places of an observation."""
        self.options, self.codec = config.agent, codec
        self._anchor = config.algorithm.anchor
        self.syntax = choose_syntax(self.options.calls, codec)
        self._task_prompt = Template(self.options.task_prompt or task_prompt)
        self._task_prompt.check("agent.task_prompt", ["question"], ["tools"])
        self._observation_prompt = Template(self.options.observation_prompt or observation_prompt)
        self._observation_prompt.check(
            "agent.observation_prompt", ["observation", *needed], sorted({"turns", "id"} - set(needed))
        )

    @abc.abstractmethod
    def __call__(self, mission: Mission) -> Steps: ...

    @abc.abstractmethod
    def demonstrate(self, mission: Mission) -> Demonstration | None: ...

    def check_context(self, context: int) -> None:
        """The trial before a run stops at the first act, so it never reaches this agent's calls."""
        if 2 * self.options.memory_tokens + self.options.observation_tokens > context:
            raise UserError(
                f"Two replies and a result do not fit the model's context of {context}. "
                "Lower agent.memory_tokens or agent.observation_tokens."
            )

    def replay(self, transcript: Transcript, example: Mission) -> tuple[Mission, Demonstration]:
        """A user's transcript as a mission and its demonstration. `example` gives the tools."""
        from mmpo_jax.agents.replay import replay  # it imports this module

        return replay(self, transcript, example)

    def tools(self, mission: Mission) -> Sequence[Tool]:
        if not isinstance(mission, Mission):
            raise UserError(
                f"The {self.options.name} agent acts, and the task gives a {type(mission).__name__}. "
                "Make its problems mmpo_jax.tasks.Mission, or set agent.name."
            )
        return mission.tools

    def begin(self, mission: Mission, visit: Visit) -> Generator[Act, Any, list[Message]]:
        """The messages that every call opens with."""
        manual = "" if self.syntax.native else f"Tools:\n{self.syntax.manual(self.tools(mission))}\n\n"
        task = self._task_prompt.fill(question=mission.question, tools=Template(manual))
        told = self._cut((yield Act(visit.begin)), visit)
        opening = [system(Template(self.options.system_prompt))] if self.options.system_prompt else []
        return [*opening, user(task, f"\n\n{told}" if told else "")]

    def call(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Call:
        schemas = [tool.schema() for tool in tools] if self.syntax.native else []
        return Call(messages, self.options.memory_tokens, tools=schemas)

    def observed(self, text: str, visit: Visit, **places: int) -> Message:
        numbers = {name: str(number) for name, number in places.items()}
        content = self._observation_prompt.fill(observation=self._cut(text, visit), **numbers)
        return Message("tool" if self.syntax.native else "user", content)

    def fitted(self, notes: str, without: Content) -> str:
        """As much of the end of a teacher's notes as fits a reply, which is `without` them otherwise."""
        room = self.options.memory_tokens - self.codec.count(plain_text(without)) - 2
        while notes and self.codec.count(notes) > room:
            notes = notes[len(self.codec.split(notes, 4)[0]) :]
        return notes.strip()

    def probe_reply(self, mission: Mission, notes: str) -> str:
        """The true answer, known yet or not, teaches a calibrated guess. Copied notes are certain however poor."""
        return mission.answers[0] if self._anchor == "direct" and mission.answers else notes

    def _cut(self, text: str, visit: Visit) -> str:
        first, *rest = self.codec.split(text, self.options.observation_tokens) or [""]
        visit.counts["cut_observations"] += bool(rest)
        return first
