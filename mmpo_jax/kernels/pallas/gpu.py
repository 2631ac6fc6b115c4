"""The GPU's loop, through Triton. Each program holds one outer block, and loads the inner ones that it meets."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from mmpo_jax.kernels.arrays import Array
from mmpo_jax.kernels.choosing import HAS_TRITON
from mmpo_jax.kernels.pallas.sweep import Sweep, Tiles

BLOCK, SMALLEST_BLOCK = 64, 16
COMPILES = HAS_TRITON
NO_BACKEND = f"JAX {jax.__version__} has no Triton backend for the GPU kernel. Use auto, or JAX 0.10 or 0.11."


def run(sweep: Sweep, interpret: bool) -> Tiles:
    outers, inputs = len(sweep.outer), len(sweep.outer) + len(sweep.inner)

    def kernel(order: Any, counts: Any, *refs: Any) -> None:
        outer, held = pl.program_id(1), [ref[...] for ref in refs[:outers]]

        def visit(number: Array, sums: Tiles) -> Tiles:
            inner = order[outer, number]
            span = pl.ds(inner * sweep.size, sweep.size)
            loaded = [ref[:, span] if ref.shape[0] == 1 else ref[span, :] for ref in refs[outers:inputs]]
            return list(sweep.add(outer, inner, held, loaded, sums))

        for ref, value in zip(
            refs[inputs:], jax.lax.fori_loop(0, counts[outer], visit, sweep.first_sums()), strict=True
        ):
            ref[...] = value

    def own(arrays: Any) -> list[pl.BlockSpec]:
        return [sweep.tile(array, lambda outer: outer) for array in arrays]

    call = pl.pallas_call(
        kernel,
        sweep.results(),
        grid=(sweep.heads, len(sweep.meets)),
        in_specs=[pl.BlockSpec(), pl.BlockSpec(), *own(sweep.outer), *(sweep.tile(a, None) for a in sweep.inner)],
        out_specs=own(sweep.results()),
        compiler_params=None if interpret else triton_params(),
        interpret=interpret,
        name="forest_attention",
    )
    return call(jnp.argsort(~sweep.meets), sweep.meets.sum(-1), *sweep.outer, *sweep.inner)


def triton_params() -> Any:
    if not COMPILES:
        raise ValueError(NO_BACKEND)
    from jax.experimental.pallas import triton

    return triton.CompilerParams(num_warps=4, num_stages=2)
