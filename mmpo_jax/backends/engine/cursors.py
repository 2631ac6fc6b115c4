"""What the host tells the decode loop of each row of the pool: its prompt, its budget and its random numbers."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from mmpo_jax.backends.engine.blocks import Block, PoolShape
from mmpo_jax.backends.engine.drafting import NO_TOKEN
from mmpo_jax.kernels.arrays import HostArray
from mmpo_jax.rollout.requests import Request


class Cursors(NamedTuple):
    """Where each row of the pool stands. The host fills these in, and the loop advances them."""

    shared_length: Annotated[Any, "B"]
    start: Annotated[Any, "B R"]  # the own slot of the prompt's last token
    budget: Annotated[Any, "B R"]
    uniform: Annotated[Any, "B R L 2"]  # the random numbers of each token to come
    count: Annotated[Any, "B R"]  # tokens sampled so far
    running: Annotated[Any, "B R"]
    ids: Annotated[Any, "B R L"]
    logprobs: Annotated[Any, "B R L"]
    entropies: Annotated[Any, "B R L"]


def idle_cursors(shape: PoolShape) -> Cursors:
    rows = shape.blocks, shape.rows
    slots = *rows, shape.reply
    return Cursors(
        shared_length=np.zeros(shape.blocks, np.int32),
        start=np.zeros(rows, np.int32),
        budget=np.ones(rows, np.int32),
        uniform=np.zeros((*slots, 2), np.float32),
        count=np.zeros(rows, np.int32),
        running=np.zeros(rows, bool),
        ids=np.zeros(slots, np.int32),
        logprobs=np.zeros(slots, np.float32),
        entropies=np.zeros(slots, np.float32),
    )


def empty_prompts(shape: PoolShape) -> Annotated[HostArray, "B R T"]:
    return np.full((shape.blocks, shape.rows, shape.shared + shape.own + 1), NO_TOKEN, np.int32)


def start_block(
    cursors: Cursors, prompts: Annotated[HostArray, "B R T"], place: int, block: Block, requests: Sequence[Request]
) -> None:
    """Sets the rows of the pool's block number `place` running, in place."""
    cursors.shared_length[place] = block.shared
    prompts[place] = NO_TOKEN
    for row, index in enumerate(block.members):
        request = requests[index]
        prompts[place, row, -len(request.prompt) :] = request.prompt
        cursors.start[place, row] = len(request.prompt) - 1 - block.shared
        cursors.budget[place, row] = request.max_tokens
        cursors.count[place, row] = 0
        cursors.running[place, row] = True
        draws = np.random.default_rng(request.seed).random((request.max_tokens, 2), np.float32)
        cursors.uniform[place, row, : request.max_tokens] = draws
