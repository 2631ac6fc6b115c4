"""MemAct's agent: its context is a list of records, which it edits with a tool. Also its three baselines."""

import functools
import itertools
from collections.abc import Sequence

from mmpo_jax.agents.acting import ASSUMED_TURNS, Actor, Visit
from mmpo_jax.agents.syntax import BadCall
from mmpo_jax.backends.engine.blocks import TASK_TOKENS, Workload
from mmpo_jax.config import Config
from mmpo_jax.errors import UserError
from mmpo_jax.rollout import Act, Call, Demonstration, Memory, Message, Steps, Template, assistant, user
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
_PRUNED = "ok"

Records = dict[str, Sequence[Message]]  # by id: a reply, and what came of it


class Prune(Actor):
    reads = (
        *Actor.reads,
        "agent.memory_prompt",
        "agent.pruning",
        "agent.prune_every",
        "agent.live_tokens",
        "agent.limit_penalty",
    )

    def __init__(self, config: Config, codec: Codec) -> None:
        super().__init__(config, codec, _TASK, _OBSERVATION, "id")
        request = Template(self.options.memory_prompt or _SUMMARISE).check("agent.memory_prompt", [])
        self._summarise = user(request.fill())

    def __call__(self, mission: Mission) -> Steps:
        tools, visit, records = self.tools(mission), Visit(mission, "edits"), Records()
        opening = yield from self.begin(mission, visit)
        turns, pruned = self.options.max_turns or 2 * mission.turns, False
        ended = functools.partial(visit.outcome, penalty=self.options.limit_penalty)
        for turn in range(1, turns + 1):
            scheduled, before = self._is_scheduled(turn), len(records)
            while self._overflows(call := self._call(opening, records, tools, scheduled)):
                if self.options.pruning != "window" or len(records) < 2:
                    return ended(limit="over_tokens")
                del records[next(iter(records))]
            if pruned:
                yield Memory(tuple((message.content, "\n") for record in records.values() for message in record))
            try:
                reply = yield call
            except UserError:  # the model's own context is a limit too
                return ended(limit="over_tokens")
            visit.counts["edits"] += pruned or len(records) < before
            doomed, result = list(records) if scheduled else [], _PRUNED
            try:
                if not scheduled:
                    if not (parsed := self.syntax.read(reply.text, tools)):
                        return ended(limit="no_action")
                    if parsed.action.tool == PRUNE.name:
                        doomed = _checked_ids(parsed.action.arguments["delete_ids"], records)
                    else:
                        observation = yield Act(visit.step, (parsed.action,))
                        if observation.done:
                            return visit.outcome(observation.text)
                        result = observation.text
            except BadCall as error:
                visit.counts["bad_calls"] += 1
                result = f"Error: {error}."
            records, pruned = {id: record for id, record in records.items() if id not in doomed}, bool(doomed)
            records[str(turn)] = assistant(reply), self.observed(result, visit, id=turn, turns=turns - turn)
        return ended(limit="over_turns")

    @staticmethod
    def workload(config: Config) -> Workload:
        """The largest round of an RL step."""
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
        own = super().tools(mission)
        if any(tool.name == PRUNE.name for tool in own):
            raise UserError(f"The task has a tool named {PRUNE.name}, which the prune agent keeps. Rename it.")
        return [*own, PRUNE] if self.options.pruning == "learned" else own

    def demonstrate(self, mission: Mission) -> Demonstration | None:
        """After every `agent.prune_every` actions, the teacher's notes replace all records."""
        replies, kept, oldest = list[Content](), list[str](), 1
        for number, (notes, action) in enumerate(mission.teacher()):
            if number and number % self.options.prune_every == 0 and self.options.pruning in ("learned", "scheduled"):
                ids = [str(turn) for turn in range(oldest, len(replies) + 1)]
                replies.append(self._summary(self.fitted(notes, self._summary("", ids)), ids))
                kept, oldest = [*kept, self.probe_reply(mission, notes)], len(replies)
            replies.append(self.syntax.spell(action))
        return Demonstration(replies, kept) if replies else None

    def _summary(self, notes: str, ids: list[str]) -> Content:
        action = Action(PRUNE.name, {"memory": notes, "delete_ids": ids})
        return self.syntax.spell(action) if self.options.pruning == "learned" else notes

    def _is_scheduled(self, turn: int) -> bool:
        return self.options.pruning == "scheduled" and turn % (self.options.prune_every + 1) == 0

    def _call(self, opening: Sequence[Message], records: Records, tools: Sequence[Tool], scheduled: bool) -> Call:
        return self.call([*opening, *itertools.chain(*records.values()), *[self._summarise] * scheduled], tools)

    def _overflows(self, call: Call) -> bool:
        return 0 < self.options.live_tokens < len(self.codec.encode(call.messages, call.tools))


def _checked_ids(ids: list[str], records: Records) -> list[str]:
    """The system prompt and the task have no id, so they cannot be named."""
    if not ids:
        raise BadCall("name at least one id")
    if any(id not in records for id in ids):
        raise BadCall(f"nothing was deleted. The ids are: {', '.join(records) or 'none yet'}")
    return ids
