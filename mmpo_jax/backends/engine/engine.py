"""The local backend: answers a round of requests with the model."""

import bisect
import collections
import dataclasses
import itertools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Annotated

import jax
import numpy as np

from mmpo_jax.backends.engine import drafting
from mmpo_jax.backends.engine.blocks import Block, PoolShape, Workload, admit, plan
from mmpo_jax.backends.engine.cache import LayerCache, empty_cache, slot_bytes
from mmpo_jax.backends.engine.cursors import Cursors, empty_prompts, idle_cursors, start_block
from mmpo_jax.backends.engine.decode import Progress, decode
from mmpo_jax.backends.engine.prefill import Batch, hidden_states, prefill
from mmpo_jax.backends.engine.prefill import compile_ahead as compile_prefill
from mmpo_jax.backends.engine.replies import Sampled, as_records, collect
from mmpo_jax.backends.engine.reuse import Pool, Seat
from mmpo_jax.backends.engine.scoring import blank_batches, micro_batches, pack_evenly, score_hidden
from mmpo_jax.backends.engine.weights import engine_weights, head
from mmpo_jax.backends.policy import Policy, Prompt, as_messages
from mmpo_jax.errors import UserError
from mmpo_jax.kernels import Rows
from mmpo_jax.kernels.arrays import Array, HostArray
from mmpo_jax.models import Decoder
from mmpo_jax.models.sharding import row_shards, spread
from mmpo_jax.models.weights import Tree
from mmpo_jax.rollout.codec import Codec
from mmpo_jax.rollout.episodes import CallRecord
from mmpo_jax.rollout.prompts import Content
from mmpo_jax.rollout.requests import Request, Sampling

# Stop strings need the tokenizer, so the loop returns to the host this often while a request has any.
_STOP_STRING_PASSES = 16


class Engine(Policy):
    """Samples from one set of weights. Compiled programs outlive it, so make a new one when the weights change.

    With several hosts, each gives it the same requests and gets all replies.

    Attributes:
        decode_passes: the forward passes that its decode loop has taken so far.
    """

    can_score = True
    collective = True
    batched = True

    def __init__(
        self,
        model: Decoder,
        variables: Tree,
        codec: Codec,
        *,
        max_rows: int = 64,
        row_tokens: int = 2048,
        context: int = 0,
        cache_bytes: int = 0,
        expected: Workload | None = None,
        draft_tokens: int = drafting.AUTO,
    ) -> None:
        """Each shard decodes up to `max_rows` calls, and prefills about `row_tokens` tokens, at once.

        Args:
            model: a decoder, with its mesh.
            variables: its `params`, and `lora` if it has adapters.
            codec: turns messages into ids, and knows the stop tokens.
            context: the most tokens in a call, or 0 for the model's own limit.
            cache_bytes: the most that the KV cache takes on a device, or 0 for no limit.
            expected: the largest round to come. Rounds within it share one compiled decode loop.
            draft_tokens: how many tokens each row guesses ahead. 0 is none, and -1 drafts where it pays. Replies are
                the same, to rounding.
        """
        if draft_tokens < drafting.AUTO:
            raise UserError(f"draft_tokens cannot be {draft_tokens}. Give a count, or -1 to draft where it pays.")
        self.model, self.variables, self.codec = model, variables, codec
        self.max_rows, self.row_tokens = max_rows, row_tokens
        self.context = context or model.architecture.max_positions
        self.expected = expected
        self.draft_tokens = draft_tokens
        self.decode_passes = 0
        self.max_slots = -(-cache_bytes // slot_bytes(model))
        self._weights = engine_weights(model, variables)
        self._pool: Pool | None = None
        self._shape: PoolShape | None = None  # of that pool
        self._has_extended = False
        self._samplings: list[Sampling] = []  # those that it has decoded with
        self._scored_temperatures: set[float] = set()

    def respond(self, requests: Sequence[Request], sampling: Sampling) -> list[CallRecord]:
        """A record for each request, in their order. A reply depends on its request's seed, and not on the others."""
        records: dict[int, CallRecord] = {}
        for closed, method in ((False, self._generate), (True, self._choose)):
            indices = [index for index, request in enumerate(requests) if bool(request.choices) == closed]
            if indices:
                records.update(zip(indices, method([requests[index] for index in indices], sampling), strict=True))
        return [records[index] for index in range(len(requests))]

    def logprobs(self, prompts: Sequence[Prompt], replies: Sequence[Content]) -> list[Annotated[HostArray, "L"]]:
        """See `Policy.logprobs`. Equal pairs are scored once, so that rounding cannot rank them."""
        if isinstance(replies, str) or len(prompts) != len(replies):
            raise UserError(f"logprobs got {len(prompts)} prompts. Give it a list with one reply for each.")
        pairs = [
            (self.codec.encode(as_messages(prompt)), self.codec.encode_reply(reply))
            for prompt, reply in zip(prompts, replies, strict=True)
        ]
        for number, (prompt_ids, reply_ids) in enumerate(pairs):
            if len(prompt_ids) + len(reply_ids) > self.context:
                raise UserError(
                    f"Prompt {number} of logprobs has {len(prompt_ids)} tokens and its reply {len(reply_ids)}, which "
                    f"do not fit the model's context of {self.context}. Shorten them."
                )
        keys = [(prompt_ids.tobytes(), reply_ids.tobytes()) for prompt_ids, reply_ids in pairs]
        distinct = dict(zip(keys, pairs, strict=True))
        scores = self._score_replies(
            [pair[0] for pair in distinct.values()], [pair[1] for pair in distinct.values()], 1.0
        )
        by_key = dict(zip(distinct, scores, strict=True))
        return [by_key[key][0].copy() for key in keys]

    def compile_ahead(self, between: Callable[[], None] = lambda: None) -> None:
        """Compiles what rounds like those so far would need at any other lengths. It changes no result.

        `between` is called before each kind of program, and may raise to stop.
        """
        if self._pool:
            between()
            sizes = self.row_tokens, self._longest_call
            compile_prefill(self.model, self._weights, self._pool, *sizes, extending=self._has_extended)
        self.compile_decode(between)
        for temperature in sorted(self._scored_temperatures):
            between()
            for rows in blank_batches(row_shards(self.model.mesh), self.row_tokens, self._longest_call):
                self._score(rows, temperature)

    def compile_decode(self, between: Callable[[], None] = lambda: None) -> None:
        """The part of `compile_ahead` that compiles the decode loop, at every width that the last round could take."""
        if not (self._pool and self._shape):
            return
        caches = self._pool.caches
        prompts = spread(self.model.mesh, empty_prompts(self._shape))
        widths = drafting.widths(self.model, self._shape, self.draft_tokens)
        for sampling, index in itertools.product(self._samplings, range(len(widths))):
            between()
            # No row is running, so the caches come back as they are.
            caches[:], _, _ = self._decode(caches, prompts, idle_cursors(self._shape), sampling, widths, index)

    @property
    def _longest_call(self) -> int:
        return min(self.expected.call_tokens, self.context) if self.expected else 0

    def _generate(self, requests: Sequence[Request], sampling: Sampling) -> list[CallRecord]:
        """Equal greedy requests are answered once."""
        answered_by = range(len(requests)) if sampling.temperature else _first_equal(requests)
        distinct = sorted(set(answered_by))
        replies, seats = self._sample([requests[index] for index in distinct], sampling)
        sampled = []
        for request, index in zip(requests, answered_by, strict=True):
            number = bisect.bisect_left(distinct, index)
            sampled.append(replies[number])
            if self._pool and number in seats:
                self._pool.seats[request.seed] = seats[number]
        return as_records(self.codec, requests, sampled)

    def _sample(self, requests: Sequence[Request], sampling: Sampling) -> tuple[dict[int, Sampled], dict[int, Seat]]:
        """Each request's reply by its index, and where the new pool holds those that it still does."""
        shards = row_shards(self.model.mesh)
        blocks, shape = plan(requests, self.max_rows, shards, self.max_slots, self.expected)
        each = shape.blocks // shards
        # The shards prefill in step, so blocks of like sizes should come in together.
        waiting = collections.deque(sorted(blocks, key=lambda block: -_prompt_slots(block, requests)))
        caches, earlier = self._take_pool(shape, requests)
        cursors = idle_cursors(shape)
        prompts = empty_prompts(shape)
        widths = drafting.widths(self.model, shape, self.draft_tokens)
        width_index = 0
        switching = False  # whether the loop returned only to change its width
        seated: dict[int, Block] = {}
        last_seated: dict[int, Block] = {}
        replies: dict[int, Sampled] = {}
        max_passes = _STOP_STRING_PASSES if any(request.stop for request in requests) else shape.own
        while waiting or seated:
            free = [] if switching else _even_places(seated, shards, each)
            coming = [waiting.popleft() for _ in free[: len(waiting)]]
            if coming:
                homes = [earlier.home(requests[i] for i in block.members) if earlier else None for block in coming]
                admitted = admit(coming, homes, free, each)
                caches = prefill(
                    self.model,
                    self._weights,
                    caches,
                    shape,
                    requests,
                    admitted,
                    self.row_tokens,
                    earlier,
                    self._longest_call,
                )
                for place, block in admitted.items():
                    start_block(cursors, prompts, place, block, requests)
                sent_prompts = spread(self.model.mesh, prompts)
                seated |= admitted
                last_seated |= admitted
            if not waiting:
                earlier = None
            # A prefill costs a pass over the weights, so waiting blocks come in when an eighth of every shard is free.
            min_blocks = each - each // 8 if waiting else 1
            checked = cursors.count
            caches, cursors, progress = self._decode(
                caches, sent_prompts, cursors, sampling, widths, width_index, max_passes, min_blocks
            )
            self.decode_passes += int(progress.passes)
            switching = int(progress.width_index) != width_index
            width_index = int(progress.width_index)
            collect(self.codec, requests, cursors, checked, seated, replies)

        seats: dict[int, Seat] = {}
        for place, block in last_seated.items():
            shard, own_place = divmod(place, each)
            for row, index in enumerate(block.members):
                # The last sampled token is never fed to the model.
                cached = np.concatenate([requests[index].prompt, replies[index].ids[:-1]])
                seats[index] = Seat(shard, own_place, own_place * shape.rows + row, block.shared, cached)
        self._pool, self._shape = Pool(caches, {}), shape
        if sampling not in self._samplings:
            self._samplings.append(sampling)
        return replies, seats

    def _decode(
        self,
        caches: list[LayerCache],
        prompts: Annotated[Array, "B R T"],
        cursors: Cursors,
        sampling: Sampling,
        widths: tuple[drafting.Width, ...],
        width_index: int,
        max_passes: int = 1,
        min_blocks: int = 1,
    ) -> tuple[list[LayerCache], Cursors, Progress]:
        """Runs the compiled loop, which consumes `caches`, and brings the rest to the host."""
        caches, cursors, progress = decode(
            self.model,
            self._weights,
            caches,
            prompts,
            cursors,
            widths=widths,
            width_index=width_index,
            stop_ids=tuple(sorted(self.codec.stop_ids)),
            temperature=np.float32(sampling.temperature),
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            max_passes=np.int32(max_passes),
            min_blocks=np.int32(min_blocks),
        )
        return caches, jax.tree.map(np.array, cursors), jax.device_get(progress)

    def _take_pool(self, shape: PoolShape, requests: Sequence[Request]) -> tuple[list[LayerCache], Pool | None]:
        """A cache for this round, and the last round's pool if a call goes on from it."""
        last, self._pool = self._pool, None
        if last and any(request.extends in last.seats for request in requests):
            self._has_extended = True
            return empty_cache(self.model, shape), last
        if last and shape == self._shape:
            return last.caches, None  # what it still holds is masked, and then overwritten
        del last  # frees it before the next is made
        return empty_cache(self.model, shape), None

    def _choose(self, requests: Sequence[Request], sampling: Sampling) -> list[CallRecord]:
        """Draws among the choices by the probability of writing each and then stopping."""
        prompts = [request.prompt for request in requests for _ in request.choices]
        replies = [self.codec.encode_reply(choice) for request in requests for choice in request.choices]
        scores = self._score_replies(prompts, replies, sampling.temperature or 1.0)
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

    def _score_replies(
        self, prompts: Sequence[HostArray], replies: Sequence[HostArray], temperature: float
    ) -> list[tuple[Annotated[HostArray, "L"], float]]:
        """Each reply's log-probabilities, and its mean entropy."""
        if not prompts:
            return []
        shards = row_shards(self.model.mesh)
        self._scored_temperatures.add(temperature)
        # A reply's entries are in order, but may go on in the next row or micro-batch.
        logprobs: list[list[HostArray]] = [[] for _ in replies]
        entropies: list[list[HostArray]] = [[] for _ in replies]
        for rows in micro_batches(pack_evenly(prompts, replies, self.row_tokens, shards), shards, self.row_tokens):
            of_entries, entropy = self._score(rows, temperature)
            for reply in np.unique(rows.sequence[rows.mask]).tolist():
                entries = rows.mask & (rows.sequence == reply)
                logprobs[reply].append(of_entries[entries])
                entropies[reply].append(entropy[entries])
        return [
            (np.concatenate(own), float(np.concatenate(entropy).mean()))
            for own, entropy in zip(logprobs, entropies, strict=True)
        ]

    def _score(self, rows: Rows, temperature: float) -> tuple[Annotated[HostArray, "R E"], Annotated[HostArray, "R E"]]:
        hidden = hidden_states(self.model, self._weights, Batch(rows.tokens, rows.positions, rows.subtree_end))
        return jax.device_get(score_hidden(self.model, hidden, head(self._weights), rows, temperature))


def _prompt_slots(block: Block, requests: Sequence[Request]) -> int:
    return block.shared + sum(len(requests[index].prompt) - block.shared for index in block.members)


def _even_places(seated: Collection[int], shards: int, each: int) -> list[int]:
    """Free places, as many on every shard as the fullest one has. A shard with more would prefill beside padding."""
    by_shard = [[p for p in range(shard * each, (shard + 1) * each) if p not in seated] for shard in range(shards)]
    fewest = min(map(len, by_shard))
    return [place for places in by_shard for place in places[:fewest]]


def _first_equal(requests: Sequence[Request]) -> list[int]:
    """For each request, the index of the first one that has the same greedy reply."""
    first: dict[Hashable, int] = {}
    keys = [(request.prompt.tobytes(), request.max_tokens, tuple(request.stop)) for request in requests]
    return [first.setdefault(key, index) for index, key in enumerate(keys)]
