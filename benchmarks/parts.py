"""Measures one part of the trainer, and ends with a line of JSON.

example: python -m benchmarks.parts fold
"""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import environments, measure, workloads
from mmpo_jax import kernels, models
from mmpo_jax.backends.engine.engine import Engine
from mmpo_jax.kernels.arrays import Array, HostArray, Scalar
from mmpo_jax.models.tokenizer import load_tokenizer
from mmpo_jax.process.runtime import configure_process
from mmpo_jax.rollout.codec import Codec
from mmpo_jax.rollout.requests import Request, Sampling

Result = dict[str, Any]


def decode(model: str = workloads.MODEL, sampled: int = 32) -> Result:
    """Sampled tokens a second, prefill included, after 16-token prompts that share nothing."""
    engine, result = _engine(model, max_rows=64), {}
    for rows in (16, 64):
        requests = _unshared([sampled] * rows)
        job = {"model": model, "prompts": [r.prompt.tolist() for r in requests], "sampled_tokens": sampled, "steps": 3}
        theirs = np.median(environments.run("trl", "generate", job)["seconds"][1:])
        result[str(rows)] = {"ours": _throughput(engine, requests), "transformers": rows * sampled / theirs}
    return result


def uneven(model: str = workloads.MODEL, calls: int = 64, rows: int = 16) -> Result:
    """Sampled tokens a second with replies of 8 to 256 tokens, and with as many tokens in replies of one length."""
    engine = _engine(model, rows)
    lengths = np.random.default_rng(0).permutation(np.linspace(8, 256, calls).round().astype(int)).tolist()
    even, mixed = _unshared([132] * calls), _unshared(lengths)
    result: Result = {"calls": calls, "rows": rows}
    for name, requests in {"even": even, "uneven": mixed}.items():
        # Only the longest round's first wave runs twice, to compile; the whole round is a minute's work.
        warm = sorted(requests, key=lambda request: -request.max_tokens)[:1] + _unshared([2] * (2 * rows))
        engine.respond(warm, Sampling())
        engine.compile_decode()
        started = time.perf_counter()
        tokens = sum(len(record.ids) for record in engine.respond(requests, Sampling()))
        result[name] = tokens / (time.perf_counter() - started)
    return result


def logprobs(tokens: int = 8192, vocabulary: int = 151_936, width: int = 896) -> Result:
    """The bytes that the compiler plans for the value and gradient: inputs, outputs and temporaries."""

    def plain(hidden: Array, unembed: Array, targets: Array) -> tuple[Array, Array]:
        everything = jax.nn.log_softmax(hidden @ unembed.T)
        return everything[jnp.arange(tokens), targets], -(jnp.exp(everything) * everything).sum(-1)

    def planned(kernel: Callable[..., tuple[Array, Array]]) -> int:
        def loss(hidden: Array, unembed: Array, targets: Array) -> Scalar:
            return jnp.stack(kernel(hidden, unembed, targets)).sum()

        shapes = [jax.ShapeDtypeStruct((size, width), jnp.float32) for size in (tokens, vocabulary)]
        return _planned_bytes(jax.value_and_grad(loss, (0, 1)), *shapes, jax.ShapeDtypeStruct((tokens,), jnp.int32))

    return {"ours": planned(kernels.logprobs_and_entropy), "plain": planned(plain)}


def attention(sizes: Sequence[int] = (2000, 20_000), block: int = 256) -> Result:
    """Forward and backward with SmolLM2's heads, on trees of 2,000 tokens and on one trunk with short branches."""
    gradient = jax.grad(lambda *inputs: kernels.forest_attention(*inputs, block_size=block).sum(), (0, 1, 2))
    compiled, rng, result = jax.jit(gradient), np.random.default_rng(0), {}
    for size in sizes:
        q, k, v = (jnp.asarray(rng.normal(size=(size, heads, 64)), jnp.float32) for heads in (9, 3, 3))
        trees = max(1, size // 2000)
        shapes = {"small trees": _groups(trees, 10, size // trees // 2, size // trees // 20)}
        if trees > 1:
            shapes["one tree"] = _groups(1, size * 3 // 400, size // 4, 100)
        for name, sequences in shapes.items():
            ends = kernels.fold(sequences).subtree_end
            last_seen_by = np.maximum.reduceat(ends - 1, np.arange(0, size, block)) // block
            result[f"{size:,} tokens, {name}"] = {
                "tokens": size,
                "blocks": int((last_seen_by + 1 - np.arange(len(last_seen_by))).sum()),
                "seconds": measure.median_seconds(compiled, q, k, v, ends),
                "bytes": _planned_bytes(gradient, q, k, v, ends),
            }
    return result


def fold(groups: int = 56) -> Result:
    """Groups of 16 calls with 1,000 shared tokens and 128 of their own."""
    sequences = _groups(groups, 16, 1000, 128)
    return {"tokens": sum(map(len, sequences)), "seconds": measure.median_seconds(kernels.fold, sequences)}


PARTS: dict[str, Callable[[], Result]] = {part.__name__: part for part in (decode, uneven, logprobs, attention, fold)}


def _engine(model: str, max_rows: int) -> Engine:
    codec = Codec(load_tokenizer(model)._replace(stop_ids=frozenset()))
    return Engine(*models.load(model), codec, max_rows=max_rows)


def _unshared(lengths: Sequence[int]) -> list[Request]:
    prompts = np.random.default_rng(0).integers(20, 250, (len(lengths), 16), np.int32)
    return [Request(prompts[index], length, (index,)) for index, length in enumerate(lengths)]


def _throughput(engine: Engine, requests: Sequence[Request]) -> float:
    return sum(request.max_tokens for request in requests) / measure.median_seconds(
        engine.respond, requests, Sampling()
    )


def _groups(count: int, calls: int, shared: int, own: int) -> list[Annotated[HostArray, "L"]]:
    """Each trunk and branch starts with an id of its own, so the forest has exactly the size asked for."""
    rng, sequences = np.random.default_rng(0), []
    for group in range(count):
        trunk = [group, *rng.integers(49_152, size=shared - 1)]
        sequences += [np.array([*trunk, call, *rng.integers(49_152, size=own - 1)]) for call in range(calls)]
    return sequences


def _planned_bytes(function: Callable[..., Any], *inputs: Any) -> int:
    plan: Any = jax.jit(function).lower(*inputs).compile().memory_analysis()
    return plan.argument_size_in_bytes + plan.output_size_in_bytes + plan.temp_size_in_bytes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=PARTS)
    part = PARTS[parser.parse_args().part]
    configure_process(compile_cache="")
    print(json.dumps(part()))
