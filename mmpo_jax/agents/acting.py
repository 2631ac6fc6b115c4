"""What the tool-calling agents share: their prompts, and how they run an environment."""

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

# Each limit that can end an episode: the name of its stat, and the config key that sets it.
# A tool call cut off by `agent.memory_tokens` counts as no action.
LIMITS = {"no_action": "agent.memory_tokens", "over_turns": "agent.max_turns", "over_tokens": "agent.live_tokens"}
ASSUMED_TURNS = 10  # in a workload, unless agent.max_turns is set
_COUNTS = ("tool_calls", "bad_calls", "cut_observations")


class Visit:
    """One episode's environment, counters and reward.

    Agents call the environment through `yield Act(visit.step, ...)`, so that an error in it fails only this episode.
    """

    def __init__(self, mission: Mission, *counted: str) -> None:
        self.counts = collections.Counter(dict.fromkeys((*_COUNTS, *counted), 0))
        self._mission = mission
        self._reward: dict[str, float] = {}
        self._environment: Environment

    def begin(self) -> str:
        """Makes the environment, and returns its first observation."""
        self._environment = self._mission.environment()
        text = self._environment.reset()
        if not isinstance(text, str):
            raise TypeError(f"the environment's reset gave {text!r:.60}, not text")
        return text

    def step(self, action: Action) -> Observation:
        """Runs one action and counts it. If it ends the episode, the reward is recorded."""
        observation = self._environment.step(action)
        if not (isinstance(observation, Observation) and isinstance(observation.text, str)):
            raise TypeError(f"the environment's step gave {observation!r:.60}, not an Observation with text")
        self.grade(done=observation.done)
        self.counts.update(tool_calls=1, bad_calls=int(observation.invalid))
        return observation

    def grade(self, done: bool = True) -> None:
        """Records the environment's reward, if the episode is `done` and there is one."""
        reward = self._environment.reward() if done else None
        if reward is not None:
            self._reward = {"reward": float(reward)}

    def give_up(self) -> None:
        """Ends an unfinished episode. Some environments still reward it."""
        self.grade(self._environment.grades_unfinished)

    def outcome(self, answer: str = "", *, limit: str = "", penalty: float = 0.0) -> Outcome:
        """The episode's result. `limit` is the one of `LIMITS` that ended it, if any."""
        limits = {"broke_limit": bool(limit), **{name: name == limit for name in LIMITS}}
        return Outcome(answer, {**self.counts, **limits, **self._reward}, penalty)


class Actor(abc.ABC):
    """The base class of agents that solve a `Mission` by calling its tools."""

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
        """Checks the prompts, and chooses the syntax of tool calls.

        Args:
            config: The run's config.
            codec: The model's tokenizer and chat template.
            task_prompt: The default for `agent.task_prompt`.
            observation_prompt: The default for `agent.observation_prompt`.
            *needed: Placeholders that the observation prompt must have, besides `{observation}`.
        """
        self.options = config.agent
        self.codec = codec
        self._anchor = config.algorithm.anchor
        self.syntax = choose_syntax(self.options.calls, codec)
        self._task_prompt = Template(self.options.task_prompt or task_prompt)
        self._task_prompt.check("agent.task_prompt", ["question"], ["tools"])
        self._observation_prompt = Template(self.options.observation_prompt or observation_prompt)
        optional = sorted({"turns", "id"} - set(needed))
        self._observation_prompt.check("agent.observation_prompt", ["observation", *needed], optional)

    @abc.abstractmethod
    def __call__(self, mission: Mission) -> Steps:
        """Runs one episode: yields model calls, acts and memories, and returns the `Outcome`."""

    @abc.abstractmethod
    def demonstrate(self, mission: Mission) -> Demonstration | None:
        """The replies of the mission's teacher, for SFT, or None if it has no teacher."""

    def check_context(self, context: int) -> None:
        """Raises `UserError` unless two replies and an observation fit a context window of `context` tokens.

        The dry run before training cannot check this: it stops at the first `Act`, before any model call.
        """
        if 2 * self.options.memory_tokens + self.options.observation_tokens > context:
            raise UserError(
                f"Two replies and a result do not fit the model's context of {context}. "
                "Lower agent.memory_tokens or agent.observation_tokens."
            )

    def replay(self, transcript: Transcript, example: Mission) -> tuple[Mission, Demonstration]:
        """Turns a recorded chat into SFT data.

        Args:
            transcript: The task, then assistant messages with one tool result after each.
            example: Any mission of the task. It supplies the tools.

        Returns:
            A mission whose environment repeats the recorded results, and the replies in this agent's syntax.
        """
        from mmpo_jax.agents.replay import replay  # it imports this module

        return replay(self, transcript, example)

    def tools(self, mission: Mission) -> Sequence[Tool]:
        """The tools that the model may call in `mission`. Raises `UserError` for any other kind of problem."""
        if not isinstance(mission, Mission):
            raise UserError(
                f"The {self.options.name} agent acts, and the task gives a {type(mission).__name__}. "
                "Make its problems mmpo_jax.tasks.Mission, or set agent.name."
            )
        return mission.tools

    def begin(self, mission: Mission, visit: Visit) -> Generator[Act, Any, list[Message]]:
        """Starts the environment, and returns the messages that open every call: the system prompt and the task."""
        manual = "" if self.syntax.native else f"Tools:\n{self.syntax.manual(self.tools(mission))}\n\n"
        task = self._task_prompt.fill(question=mission.question, tools=Template(manual))
        first_observation = yield Act(visit.begin)
        told = self._cut(first_observation, visit)
        opening = [system(Template(self.options.system_prompt))] if self.options.system_prompt else []
        return [*opening, user(task, f"\n\n{told}" if told else "")]

    def call(self, messages: Sequence[Message], tools: Sequence[Tool]) -> Call:
        """The model call for `messages`. It carries the tools' schemas if the chat template lists tools."""
        schemas = [tool.schema() for tool in tools] if self.syntax.native else []
        return Call(messages, self.options.memory_tokens, tools=schemas)

    def observed(self, text: str, visit: Visit, **places: int) -> Message:
        """The message that shows a tool's result, cut to `agent.observation_tokens`. `places` fill its prompt."""
        numbers = {name: str(number) for name, number in places.items()}
        content = self._observation_prompt.fill(observation=self._cut(text, visit), **numbers)
        return Message("tool" if self.syntax.native else "user", content)

    def fitted(self, notes: str, without: Content) -> str:
        """Drops the start of `notes` until they fit a reply. `without` is that reply with no notes in it."""
        room = self.options.memory_tokens - self.codec.count(plain_text(without)) - 2
        while notes and self.codec.count(notes) > room:
            first_tokens = self.codec.split(notes, 4)[0]
            notes = notes[len(first_tokens) :]
        return notes.strip()

    def probe_reply(self, mission: Mission, notes: str) -> str:
        """The SFT target for MMPO's probe: the gold answer with the `direct` anchor, and otherwise `notes`.

        Training on the gold answer, even before it can be known, teaches a calibrated guess. A model that copies its
        notes has low entropy however poor they are.
        """
        return mission.answers[0] if self._anchor == "direct" and mission.answers else notes

    def _cut(self, text: str, visit: Visit) -> str:
        first, *rest = self.codec.split(text, self.options.observation_tokens) or [""]
        if rest:
            visit.counts["cut_observations"] += 1
        return first
