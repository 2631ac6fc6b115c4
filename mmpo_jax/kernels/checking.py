"""Runs an attention kernel on a small case, and compares it with NumPy in float64."""

import functools
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mmpo_jax.kernels.arrays import AnyArray, Array, HostArray
from mmpo_jax.kernels.attention import forest_attention
from mmpo_jax.kernels.cached import PIECE, cached_attention
from mmpo_jax.kernels.forest import fold

# Relative errors. Rounding to bfloat16 gives about 0.004, and a wrong mask or scale more than 0.1.
_TOLERANCES = {"bfloat16": 2e-2, "float32": 1e-4}


class Heads(NamedTuple):
    """The attention heads on one device: their numbers, width and dtype."""

    heads: int
    kv_heads: int
    width: int
    dtype: str


class Verdict(NamedTuple):
    ok: bool
    detail: str  # completes a sentence that starts with "The kernel"
    errors: dict[str, float]  # the norm of each result's error, over the norm of the right result


def check(use: str, kernel: str, heads: Heads, *, interpret: bool = False) -> Verdict:
    """`use` is `forest`, whose gradients are checked too, or `cached`."""
    compare = {"forest": _forest_errors, "cached": _cached_errors}[use]
    dtype = "bfloat16" if heads.dtype == "bfloat16" else "float32"
    try:
        with jax.default_matmul_precision("highest" if dtype == "float32" else None):
            errors = compare(kernel, heads._replace(dtype=dtype), interpret)
    except Exception as error:  # each compiler and library raises its own kinds
        cause = " ".join(str(error).split())
        return Verdict(False, f"does not run here ({type(error).__name__}: {cause:.300})", {})
    worst = np.max(list(errors.values()))
    if worst <= _TOLERANCES[dtype]:
        return Verdict(True, f"agrees with float64 to {worst:.1e}", errors)
    return Verdict(False, f"is wrong here, by {worst:.1e} of the right result", errors)


def _forest_errors(kernel: str, heads: Heads, interpret: bool) -> dict[str, float]:
    """Two trees with three branches each, of sizes that no block divides. Then every third query alone."""
    sequences = [[tree] * trunk + [2 + n] * (45 + 30 * n) for tree, trunk in enumerate((150, 37)) for n in range(3)]
    ends: AnyArray = fold(sequences).subtree_end
    slots: AnyArray = np.arange(len(ends))
    sizes = heads.heads, heads.kv_heads, heads.kv_heads, heads.heads
    q, k, v, d_out = _random([(len(ends), size, heads.width) for size in sizes], heads.dtype)
    attend = functools.partial(forest_attention, subtree_end=ends, kernel=kernel, interpret=interpret)

    @jax.jit
    def run(q: Array, k: Array, v: Array, d_out: Array) -> list[Array]:
        out, pull_back = jax.vjp(jax.vmap(attend), q[None], k[None], v[None])  # the decoder maps it over rows too
        return [out[0], *(x[0] for x in pull_back(d_out[None])), attend(q[::3], k, v, query_slots=slots[::3])]

    def by_query_head(array: HostArray) -> Annotated[HostArray, "H T D"]:
        return np.repeat(array.astype(np.float64), heads.heads // array.shape[1], axis=1).swapaxes(0, 1)

    def by_key_head(array: Annotated[HostArray, "H T D"]) -> Annotated[HostArray, "T K D"]:
        return array.reshape(heads.kv_heads, -1, *array.shape[1:]).sum(1).swapaxes(0, 1)

    queries, keys, values, pulled = map(by_query_head, (q, k, v, d_out))
    weights, _ = _softmax(queries, keys, (slots <= slots[:, None]) & (slots[:, None] < ends))
    out = weights @ values
    d_scores = weights * (pulled @ values.mT - (pulled * out).sum(-1, keepdims=True)) * heads.width**-0.5
    expected = {
        "value": out.swapaxes(0, 1),
        "gradient of q": (d_scores @ keys).swapaxes(0, 1),
        "gradient of k": by_key_head(d_scores.mT @ queries),
        "gradient of v": by_key_head(weights.mT @ pulled),
        "value at some slots": out.swapaxes(0, 1)[::3],
    }
    return _errors(run(q, k, v, d_out), expected)


def _cached_errors(kernel: str, heads: Heads, interpret: bool) -> dict[str, float]:
    """Cached sequences that are full, empty, and that end in the first or the second piece."""
    length = np.array([2 * PIECE, 0, 1, PIECE + 77, 200], np.int32)
    sizes = heads.heads // heads.kv_heads, 2 * PIECE, 2 * PIECE
    q, k, v = _random([(len(length), heads.kv_heads, size, heads.width) for size in sizes], heads.dtype)
    attend = jax.jit(functools.partial(cached_attention, kernel=kernel, interpret=interpret))
    out, log_total = jax.device_get(attend(q, k, v, length))

    used = length > 0
    queries, keys, values = (array[used].astype(np.float64) for array in (q, k, v))
    weights, right_total = _softmax(queries, keys, np.arange(2 * PIECE) < length[used, None, None, None])
    # The share of an empty run, once merged, must vanish and leave no NaN.
    share = np.exp(log_total - np.insert(right_total, 1, 0, axis=0)) + 0 * out[..., :1]
    right_share = np.broadcast_to(used[:, None, None, None], share.shape)
    return _errors([out[used], share], {"value": weights @ values, "share": right_share.astype(np.float64)})


def _random(shapes: list[tuple[int, ...]], dtype: str) -> list[HostArray]:
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(jnp.dtype(dtype)) for shape in shapes]


def _softmax(q: HostArray, k: HostArray, visible: HostArray) -> tuple[HostArray, HostArray]:
    """The attention weights, and the log-sum-exp of the scores."""
    weights = np.exp(q @ k.mT * q.shape[-1] ** -0.5) * visible
    total = weights.sum(-1, keepdims=True)
    return weights / total, np.log(total)


def _errors(results: list[Array], expected: dict[str, HostArray]) -> dict[str, float]:
    return {
        name: float(np.linalg.norm(np.asarray(result, np.float64) - right) / np.linalg.norm(right))
        for result, (name, right) in zip(results, expected.items(), strict=True)
    }
