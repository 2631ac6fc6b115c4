"""The prune agent's context: the task, then records that can be deleted."""

import itertools
from collections.abc import Iterable, Sequence

from mmpo_jax.agents.acting import Actor
from mmpo_jax.rollout import Call, Message
from mmpo_jax.rollout.prompts import Content
from mmpo_jax.tasks import Tool


class Context:
    """One episode's context. The opening messages (the system prompt and the task) have no id, and always stay."""

    def __init__(self, agent: Actor, opening: Sequence[Message], tools: Sequence[Tool]) -> None:
        self._agent = agent
        self._opening = opening
        self._tools = tools
        self.records: dict[str, Sequence[Message]] = {}  # by id, oldest first: a reply and its result
        self.edited = False  # whether a record was deleted since the model last replied

    def delete(self, ids: Iterable[str]) -> None:
        for id in set(ids):
            del self.records[id]
            self.edited = True

    def call(self, *request: Message) -> Call | None:
        """The model call that shows the context and then `request`, or None if it exceeds `agent.live_tokens`."""
        call = self._agent.call([*self._opening, *itertools.chain(*self.records.values()), *request], self._tools)
        limit = self._agent.options.live_tokens
        if limit > 0 and len(self._agent.codec.encode(call.messages, call.tools)) > limit:
            return None
        return call

    def text(self) -> Content:
        """The records' messages, with a newline after each."""
        return tuple((message.content, "\n") for record in self.records.values() for message in record)
