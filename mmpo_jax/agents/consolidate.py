"""MEM1's agent: each turn rewrites an internal state and acts, and sees only its last turn."""

from mmpo_jax.agents.acting import ASSUMED_TURNS, Actor, Visit
from mmpo_jax.agents.syntax import BadCall
from mmpo_jax.backends.engine.blocks import TASK_TOKENS, Workload
from mmpo_jax.config import Config
from mmpo_jax.rollout import Act, Demonstration, Memory, Message, Steps, assistant
from mmpo_jax.rollout.codec import Codec
from mmpo_jax.tasks import Mission

_TASK = (
    "{tools}Each turn you see only your last reply and its result. "
    "So first write notes with all that you still need, then call one tool.\n\n{question}"
)
_OBSERVATION = "{observation}\n\nTurns left: {turns}"


class Consolidate(Actor):
    """Writes notes and then one tool call in each reply. The next prompt is the task, that reply and its result.

    Args:
        config: The run's config.
        codec: The model's tokenizer and chat template.
    """

    reads = Actor.reads

    def __init__(self, config: Config, codec: Codec) -> None:
        super().__init__(config, codec, _TASK, _OBSERVATION)

    def __call__(self, mission: Mission) -> Steps:
        """Runs one episode. Each turn yields a `Call`, the reply's notes as a `Memory`, and an `Act`.

        Returns:
            The `Outcome`. A reply with no valid tool call ends the episode.
        """
        tools = self.tools(mission)
        visit = Visit(mission)
        last_turn: list[Message] = []
        opening = yield from self.begin(mission, visit)
        turns = self.options.max_turns or mission.turns
        for turn in range(1, turns + 1):
            reply = yield self.call([*opening, *last_turn], tools)
            try:
                parsed = self.syntax.read(reply.text, tools)
            except BadCall:
                visit.counts["bad_calls"] += 1
                parsed = None
            if parsed is None:
                return visit.outcome(limit="no_action")
            yield Memory(parsed.before)
            observation = yield Act(visit.step, (parsed.action,))
            if observation.done:
                return visit.outcome(observation.text)
            last_turn = [assistant(reply), self.observed(observation.text, visit, id=turn, turns=turns - turn)]
        return visit.outcome(limit="over_turns")

    @staticmethod
    def workload(config: Config) -> Workload:
        """The sizes of the largest batch of calls in an RL step under `config`, for `plan`."""
        agent = config.agent
        return Workload(
            groups=config.algorithm.problems,
            group_size=config.algorithm.group_size,
            turns=agent.max_turns or ASSUMED_TURNS,
            shared=TASK_TOKENS,
            own=agent.memory_tokens + agent.observation_tokens,
            reply=agent.memory_tokens,
        )

    def demonstrate(self, mission: Mission) -> Demonstration | None:
        """The teacher's notes and action for each turn, for SFT, or None if the mission has no teacher."""
        moves = mission.teacher()
        if not moves:
            return None
        replies = []
        for notes, action in moves:
            fitted = self.fitted(notes, without=self.syntax.spell(action))
            replies.append(self.syntax.write(fitted, action))
        return Demonstration(replies, [self.probe_reply(mission, notes) for notes, _ in moves])
