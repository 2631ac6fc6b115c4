"""MemAct's agent (Zhang et al., arXiv 2510.12635): its context is a list of records, which it edits with a tool."""

import functools
from collections.abc import Sequence

import numpy as np

from mmpo_jax.agents.acting import ASSUMED_TURNS, Actor, Visit
from mmpo_jax.agents.context import Context
from mmpo_jax.agents.prune_baselines import choose_baseline
from mmpo_jax.agents.syntax import BadCall
from mmpo_jax.backends.engine.blocks import TASK_TOKENS, Workload
from mmpo_jax.config import Config
from mmpo_jax.errors import UserError
from mmpo_jax.rollout import Act, Demonstration, Memory, Steps, Template, assistant, user
from mmpo_jax.rollout.codec import Codec
from mmpo_jax.rollout.prompts import Content
from mmpo_jax.tasks import Action, Mission, Tool

PRUNE = Tool(
    "prune_context",
    "Deletes the results with these ids, and their calls. The memory stays in their place.",
    {"memory": str, "delete_ids": list},
)
_TASK = "{tools}Call one tool in each reply. Each result starts with its id.\n\n{question}"
_OBSERVATION = "[{id}] {observation}"
_SUMMARISE = "All results are about to be deleted. Write down what you still need of them."


class Prune(Actor):
    """Calls one tool a turn: one of the task's, or `prune_context`, which replaces records with a summary.

    The warm start prunes on the schedule of `agent.prune_every`, or with `agent.prune_chance` at random, which leaves
    the timing to RL.

    With `algorithm.name=mmpo`, which is our addition, each segment is a turn, and the probe reads the records left
    after its prune. A trajectory's advantage then depends on the others' bonuses, and so on their prunes. The
    window's drops are not probed.

    Args:
        config: The run's config. Unless `agent.pruning` is `learned`, a rule from `prune_baselines.py` takes the
            place of the prune tool.
        codec: The model's tokenizer and chat template.
    """

    reads = (
        *Actor.reads,
        "agent.memory_prompt",
        "agent.pruning",
        "agent.prune_every",
        "agent.prune_chance",
        "agent.live_tokens",
        "agent.limit_penalty",
    )

    def __init__(self, config: Config, codec: Codec) -> None:
        super().__init__(config, codec, _TASK, _OBSERVATION, "id")
        request = Template(self.options.memory_prompt or _SUMMARISE).check("agent.memory_prompt", [])
        self._learned = self.options.pruning == "learned"
        self._baseline = choose_baseline(self.options.pruning, self.options.prune_every, user(request.fill()))

    def __call__(self, mission: Mission) -> Steps:
        """Runs one episode: yields a `Call` each turn, an `Act` for each task tool and a `Memory` for each prune.

        Returns:
            The `Outcome`, which carries `agent.limit_penalty` if the episode broke a limit.
        """
        tools = self.tools(mission)
        visit = Visit(mission, "edits")
        penalised = functools.partial(visit.outcome, penalty=self.options.limit_penalty)
        turns = self.options.max_turns or 2 * mission.turns
        opening = yield from self.begin(mission, visit)
        context = Context(self, opening, tools)
        pruned = False

        for turn in range(1, turns + 1):
            call = self._baseline.next_call(context, turn)
            if call is None:
                return penalised(limit="over_tokens")
            if pruned:
                # This closes a segment, the unit that DCPO draws for training (mmpo_jax/algorithms/dcpo.py).
                yield Memory(context.text())
                pruned = False

            # Sample a reply.
            try:
                reply = yield call
            except UserError:  # the call does not fit the model's context window
                return penalised(limit="over_tokens")
            if context.edited:  # an edit counts only once the model has seen it
                visit.counts["edits"] += 1
                context.edited = False

            # Its action either edits the context or goes to the environment.
            try:
                action = self._action(reply.text, tools, context, turn)
                if action is None:
                    return penalised(limit="no_action")
                if action.tool == PRUNE.name:
                    _prune(context, action.arguments["delete_ids"])
                    pruned = True
                    result = "ok"
                else:
                    observation = yield Act(visit.step, (action,))
                    if observation.done:
                        return visit.outcome(observation.text)
                    result = observation.text
            except BadCall as error:
                visit.counts["bad_calls"] += 1
                result = f"Error: {error}."

            # The reply and its result become a record, so a summary can itself be pruned later.
            context.records[str(turn)] = assistant(reply), self.observed(result, visit, id=turn, turns=turns - turn)
        return penalised(limit="over_turns")

    def _action(self, reply: str, tools: Sequence[Tool], context: Context, turn: int) -> Action | None:
        """The reply's tool call, or None if it has none. A summary that the baseline asked for prunes every record."""
        if self._baseline.is_summary(turn):
            return Action(PRUNE.name, {"memory": reply, "delete_ids": list(context.records)})
        parsed = self.syntax.read(reply, tools)
        return parsed.action if parsed else None

    @staticmethod
    def workload(config: Config) -> Workload:
        """The sizes of the largest batch of calls in an RL step under `config`, for `plan`."""
        agent = config.agent
        turns = agent.max_turns or ASSUMED_TURNS
        unpruned = turns * (agent.memory_tokens + agent.observation_tokens)
        return Workload(
            groups=config.algorithm.problems,
            group_size=config.algorithm.group_size,
            turns=turns,
            shared=TASK_TOKENS,
            own=min(unpruned, agent.live_tokens or unpruned),
            reply=agent.memory_tokens,
            appends=True,
        )

    def tools(self, mission: Mission) -> Sequence[Tool]:
        """The mission's tools, and `prune_context` if pruning is learned."""
        own = super().tools(mission)
        if any(tool.name == PRUNE.name for tool in own):
            raise UserError(f"The task has a tool named {PRUNE.name}, which the prune agent keeps. Rename it.")
        return [*own, PRUNE] if self._learned else own

    def demonstrate(self, mission: Mission) -> Demonstration | None:
        """The replies of the mission's teacher, for SFT, or None if it has no teacher.

        With learned or scheduled pruning, its notes replace all records after every `agent.prune_every` actions.
        With `agent.prune_chance`, the times of learned pruning are random, which shows how to prune but not when.
        """
        rng = np.random.default_rng(list(f"{mission.id} {mission.question}".encode()))
        replies: list[Content] = []
        probe_replies: list[str] = []
        oldest = 1  # the id of the oldest record left
        for number, (notes, action) in enumerate(mission.teacher()):
            if number > 0 and self._teacher_prunes(number, rng):
                ids = [str(turn) for turn in range(oldest, len(replies) + 1)]
                fitted = self.fitted(notes, without=self._summary("", ids))
                replies.append(self._summary(fitted, ids))
                probe_replies.append(self.probe_reply(mission, notes))
                oldest = len(replies)
            replies.append(self.syntax.spell(action))
        return Demonstration(replies, probe_replies) if replies else None

    def _teacher_prunes(self, actions: int, rng: np.random.Generator) -> bool:
        if self._learned and self.options.prune_chance:
            return rng.random() < self.options.prune_chance
        summarises = self._learned or self._baseline.asks_for_summaries
        return summarises and actions % self.options.prune_every == 0

    def _summary(self, notes: str, ids: list[str]) -> Content:
        """The reply that replaces the records `ids` with `notes`."""
        if self._learned:
            return self.syntax.spell(Action(PRUNE.name, {"memory": notes, "delete_ids": ids}))
        return notes


def _prune(context: Context, ids: Sequence[str]) -> None:
    """Deletes the named records, or raises `BadCall` and deletes none."""
    if not ids:
        raise BadCall("name at least one id")
    if any(id not in context.records for id in ids):
        raise BadCall(f"nothing was deleted. The ids are: {', '.join(context.records) or 'none yet'}")
    context.delete(ids)
