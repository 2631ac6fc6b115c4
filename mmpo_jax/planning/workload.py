"""The largest calls that a config allows, from its sizes alone: no tokenizer and no data."""

import dataclasses

import numpy as np

from mmpo_jax.config import Config
from mmpo_jax.errors import UserError
from mmpo_jax.rollout import blocks
from mmpo_jax.rollout.blocks import PoolShape, Request

TASK_TOKENS = 256  # assumed for the chat template, the instructions and the question
DOCUMENT_TOKENS = 140  # assumed for each of task.documents, as in HotpotQA
_TURNS = 10  # assumed for an agent that acts, unless agent.max_turns is set


@dataclasses.dataclass(frozen=True)
class Workload:
    groups: int
    group_size: int
    turns: int
    shared: int  # the tokens of a prompt that its whole group has in common
    own: int  # the rest of it
    reply: int
    appends: bool = False  # a call goes on from the last, so two pools are alive and a token is run only once

    def pool(self, max_rows: int, shards: int) -> PoolShape:
        """As the engine would plan this round."""
        prompts = [np.repeat([-1, row], [self.shared, self.own]) for row in range(self.group_size)]
        requests = [Request(prompt, self.reply, group=group) for group in range(self.groups) for prompt in prompts]
        return blocks.plan(requests, max_rows, shards)[1]

    def slots(self, max_rows: int, shards: int) -> int:
        pool = self.pool(max_rows, shards)
        return pool.blocks * (pool.shared + pool.rows * pool.own)

    @property
    def call_tokens(self) -> int:
        return self.shared + self.own + self.reply

    @property
    def folded_tokens(self) -> int:
        """A step's tokens, with what a group shares counted once."""
        return (
            self.groups
            * (1 if self.appends else self.turns)
            * (self.shared + self.group_size * (self.own + self.reply))
        )


def workload(config: Config) -> Workload:
    agent, chunk, memory = config.agent, config.task.chunk_tokens, config.agent.memory_tokens
    sizes, turns = (config.algorithm.problems, config.algorithm.group_size), agent.max_turns or _TURNS
    if agent.name == "overwrite":
        turns, shared = -(-max(config.task.documents, 1) * DOCUMENT_TOKENS // chunk), chunk * (agent.layout == "shared")
        return Workload(*sizes, turns, TASK_TOKENS + shared, chunk - shared + memory, max(memory, agent.answer_tokens))
    if agent.name == "consolidate":
        return Workload(*sizes, turns, TASK_TOKENS, memory + agent.observation_tokens, memory)
    if agent.name == "prune":
        grown = turns * (memory + agent.observation_tokens)
        return Workload(*sizes, turns, TASK_TOKENS, min(grown, agent.live_tokens or grown), memory, appends=True)
    raise UserError(
        f"plan cannot know the calls of the agent {agent.name!r}. Set agent.name to the nearest built-in one."
    )
