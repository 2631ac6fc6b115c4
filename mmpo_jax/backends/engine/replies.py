"""Reads finished replies off the decode loop's cursors, on the host."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from mmpo_jax.backends.engine.blocks import Block
from mmpo_jax.backends.engine.cursors import Cursors
from mmpo_jax.kernels.arrays import HostArray
from mmpo_jax.rollout.codec import Codec
from mmpo_jax.rollout.episodes import CallRecord
from mmpo_jax.rollout.requests import Request


class Sampled(NamedTuple):
    ids: Annotated[HostArray, "L"]
    logprobs: Annotated[HostArray, "L"]
    entropy: float
    stopped: bool  # by a stop string


def collect(
    codec: Codec,
    requests: Sequence[Request],
    cursors: Cursors,
    checked: Annotated[HostArray, "B R"],
    seated: dict[int, Block],
    replies: dict[int, Sampled],
) -> None:
    """Adds those that have ended to `replies`, and takes the blocks that have no other out of `seated`.

    The first `checked` tokens of each row are known to complete no stop string.
    """
    for place, block in list(seated.items()):
        for row, index in enumerate(block.members):
            if index in replies:
                continue
            seat = place, row
            ids = cursors.ids[seat][: cursors.count[seat]]
            cut = _stop_string_end(codec, ids, checked[seat], requests[index].stop)
            if cut or not cursors.running[seat]:
                kept = slice(cut or len(ids))
                entropy = float(cursors.entropies[seat][kept].mean())
                replies[index] = Sampled(ids[kept].copy(), cursors.logprobs[seat][kept].copy(), entropy, bool(cut))
                cursors.running[seat] = False
        if not cursors.running[place].any():
            del seated[place]


def as_records(codec: Codec, requests: Sequence[Request], sampled: Sequence[Sampled]) -> list[CallRecord]:
    texts = codec.replies([one.ids for one in sampled], stopped=[one.stopped for one in sampled])
    return [
        CallRecord(request.prompt, one.ids.copy(), one.logprobs.copy(), one.entropy, text)
        for request, one, text in zip(requests, sampled, texts, strict=True)
    ]


def _stop_string_end(codec: Codec, ids: Annotated[HostArray, "L"], checked: int, stops: Sequence[str]) -> int | None:
    def completes(length: int) -> bool:
        text = codec.decode(ids[:length])
        return any(stop in text for stop in stops)

    if not stops or not completes(len(ids)):
        return None
    return next(filter(completes, range(checked + 1, len(ids))), len(ids))
