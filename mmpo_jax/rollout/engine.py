"""The local backend: answers a round of requests with the model."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Annotated

import jax
import numpy as np

from mmpo_jax.kernels.arrays import HostArray
from mmpo_jax.models import Decoder
from mmpo_jax.models.sharding import row_shards
from mmpo_jax.models.weights import Tree
from mmpo_jax.rollout.blocks import Block, PoolShape, Request, admit, plan
from mmpo_jax.rollout.cache import empty_cache
from mmpo_jax.rollout.codec import Codec
from mmpo_jax.rollout.decode import Cursors, decode, rollout_copy
from mmpo_jax.rollout.episodes import CallRecord
from mmpo_jax.rollout.prefill import prefill
from mmpo_jax.rollout.rescoring import micro_batches, pack_evenly, score_rows
from mmpo_jax.rollout.reuse import Pool, Seat
from mmpo_jax.rollout.sampling import Sampling

# Stop strings need the tokenizer, so the loop returns to the host this often while a request has any.
_STOP_STRING_STEPS = 16


class Engine:
    """Samples from one set of weights. Compiled programs outlive it, so make a new one when the weights change.

    With several hosts, each gives it the same requests and gets all replies.
    """

    can_score = True

    def __init__(
        self,
        model: Decoder,
        variables: Tree,
        codec: Codec,
        *,
        max_rows: int = 64,
        row_tokens: int = 2048,
        context: int = 0,
    ) -> None:
        """Each shard decodes up to `max_rows` calls, and prefills about `row_tokens` tokens, at once."""
        self.model, self.variables, self.codec = model, variables, codec
        self.max_rows, self.row_tokens = max_rows, row_tokens
        self.context = context or model.architecture.max_positions
        self._weights = rollout_copy(model, variables)
        self._pool: Pool | None = None

    def respond(self, requests: Sequence[Request], sampling: Sampling) -> list[CallRecord]:
        records: dict[int, CallRecord] = {}
        for closed, method in ((False, self._generate), (True, self._choose)):
            if indices := [index for index, request in enumerate(requests) if bool(request.choices) == closed]:
                records.update(zip(indices, method([requests[index] for index in indices], sampling), strict=True))
        return [records[index] for index in range(len(requests))]

    def _generate(self, requests: Sequence[Request], sampling: Sampling) -> list[CallRecord]:
        blocks, shape = plan(requests, self.max_rows, shards := row_shards(self.model.mesh))
        each = shape.blocks // shards
        # The last pool is freed before the next is made, unless a call goes on from it.
        earlier = self._pool if self._pool and any(r.extends in self._pool.seats for r in requests) else None
        self._pool, last_seated = None, dict[int, Block]()
        waiting, seated = collections.deque(blocks), dict[int, Block]()
        caches, cursors = empty_cache(self.model, shape), idle_cursors(shape)
        max_steps = _STOP_STRING_STEPS if any(request.stop for request in requests) else shape.own
        records: dict[int, CallRecord] = {}
        while waiting or seated:
            free = [place for place in range(shape.blocks) if place not in seated]
            if coming := [waiting.popleft() for _ in free[: len(waiting)]]:
                homes = [
                    earlier.home(requests[index] for index in block.members) if earlier else None for block in coming
                ]
                admitted = admit(coming, homes, free, each)
                caches = prefill(
                    self.model, self.variables, caches, shape, requests, admitted, self.row_tokens, earlier
                )
                for place, block in admitted.items():
                    _seat(cursors, place, block, requests)
                seated |= admitted
                last_seated |= admitted
                earlier = earlier if waiting else None
            # A prefill costs a pass over the weights, so waiting blocks come in when an eighth of the pool is free.
            min_blocks = shape.blocks - shape.blocks // 8 if waiting else 1
            caches, advanced = decode(
                self.model,
                self._weights,
                caches,
                cursors,
                stop_ids=tuple(sorted(self.codec.stop_ids)),
                temperature=np.float32(sampling.temperature),
                top_p=sampling.top_p,
                top_k=sampling.top_k,
                max_steps=np.int32(max_steps),
                min_blocks=np.int32(min_blocks),
            )
            cursors = jax.tree.map(np.array, advanced)
            for place, block in list(seated.items()):
                for row, index in enumerate(block.members):
                    if index not in records and (record := self._finished(requests[index], cursors, (place, row))):
                        records[index] = record
                        cursors.running[place, row] = False
                if not cursors.running[place].any():
                    del seated[place]
        seats: dict[tuple[int, ...] | None, Seat] = {
            requests[index].seed: Seat(
                *divmod(place, each), row, block.shared, _cached(requests[index], records[index])
            )
            for place, block in last_seated.items()
            for row, index in enumerate(block.members)
        }
        self._pool = Pool(caches, seats)
        return [records[index] for index in range(len(requests))]

    def _finished(self, request: Request, cursors: Cursors, seat: tuple[int, int]) -> CallRecord | None:
        ids = cursors.ids[seat][: cursors.count[seat]]
        cut = self._stop_string_end(ids, request.stop)
        if cursors.running[seat] and not cut:
            return None
        ids = ids[:cut].copy()
        logprobs, entropy = cursors.logprobs[seat][: len(ids)].copy(), cursors.entropies[seat][: len(ids)].mean()
        return CallRecord(request.prompt, ids, logprobs, float(entropy), self.codec.reply(ids, stopped=bool(cut)))

    def _stop_string_end(self, ids: Annotated[HostArray, "L"], stops: Sequence[str]) -> int | None:
        def completes(length: int) -> bool:
            text = self.codec.decode(ids[:length])
            return any(stop in text for stop in stops)

        if not stops or not completes(len(ids)):
            return None
        return next(filter(completes, range(max(1, len(ids) - _STOP_STRING_STEPS), len(ids) + 1)), len(ids))

    def _choose(self, requests: Sequence[Request], sampling: Sampling) -> list[CallRecord]:
        """Draws among the choices by the probability of writing each and then stopping."""
        prompts = [request.prompt for request in requests for _ in request.choices]
        replies = [self.codec.encode_reply(choice) for request in requests for choice in request.choices]
        shards = row_shards(self.model.mesh)
        scores: dict[int, tuple[HostArray, float]] = {}
        for rows in micro_batches(pack_evenly(prompts, replies, self.row_tokens, shards), shards):
            logprobs, entropy = jax.device_get(
                score_rows(self.model, self.variables, rows, sampling.temperature or 1.0)
            )
            for branch in np.unique(rows.sequence[rows.mask]).tolist():
                entries = rows.mask & (rows.sequence == branch)
                scores[branch] = logprobs[entries], float(entropy[entries].mean())
        records, first = [], 0
        for request in requests:
            totals = np.array([scores[first + offset][0].sum() for offset in range(len(request.choices))])
            noise = np.random.default_rng(request.seed).gumbel(size=len(totals)) if sampling.temperature else 0
            chosen = int(np.argmax(totals + noise))
            ids = replies[first + chosen]
            reply = dataclasses.replace(self.codec.reply(ids), text=request.choices[chosen])
            records.append(CallRecord(request.prompt, ids, *scores[first + chosen], reply, trained=False))
            first += len(totals)
        return records


def _cached(request: Request, record: CallRecord) -> Annotated[HostArray, "C"]:
    """A reply's last token is never read, and a row that has used its budget idles on the slot before that."""
    read = min(len(record.ids), request.max_tokens - 1)
    return np.concatenate([request.prompt, record.ids])[: len(request.prompt) - 1 + read]


def idle_cursors(shape: PoolShape) -> Cursors:
    rows, slots = (shape.blocks, shape.rows), (shape.blocks, shape.rows, shape.reply)
    return Cursors(
        shared_length=np.zeros(shape.blocks, np.int32),
        start=np.zeros(rows, np.int32),
        budget=np.ones(rows, np.int32),
        uniform=np.zeros((*slots, 2), np.float32),
        token=np.zeros(rows, np.int32),
        count=np.zeros(rows, np.int32),
        running=np.zeros(rows, bool),
        ids=np.zeros(slots, np.int32),
        logprobs=np.zeros(slots, np.float32),
        entropies=np.zeros(slots, np.float32),
    )


def _seat(cursors: Cursors, place: int, block: Block, requests: Sequence[Request]) -> None:
    cursors.shared_length[place] = block.shared
    for row, index in enumerate(block.members):
        request, seat = requests[index], (place, row)
        cursors.start[seat] = len(request.prompt) - 1 - block.shared
        cursors.budget[seat], cursors.token[seat] = request.max_tokens, request.prompt[-1]
        cursors.count[seat], cursors.running[seat] = 0, True
        draws = np.random.default_rng(request.seed).random((request.max_tokens, 2), np.float32)
        cursors.uniform[seat][: request.max_tokens] = draws
