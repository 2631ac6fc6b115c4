"""Compiles the GPU presets for their cards with XLA's GPU compiler. It needs JAX's CUDA plugin and ptxas, and no card.

JAX_PLATFORMS=cpu python -m benchmarks.gpus [PRESET@TOPOLOGY ...]

It fails if a preset does not fit, if a loop other than decode's own waits for the host, or if the token loop copies a
weight or the cache.
"""

import math
import sys
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from benchmarks import hlo
from mmpo_jax.config import Config, load_config
from mmpo_jax.kernels import choosing
from mmpo_jax.models import Decoder
from mmpo_jax.models.sharding import on
from mmpo_jax.models.weights import PROJECTIONS
from mmpo_jax.planning import plan
from mmpo_jax.planning.planner import model_for
from mmpo_jax.planning.programs import Program, lower, programs
from mmpo_jax.planning.workload import workload

TARGETS = ["hotpot:small@t4:1", "hotpot:small@l4:1", "hotpot:one_gpu@h100:1", "hotpot:paper_7b@h100:16"]


def faults(program: Program, compiled: Any) -> list[str]:
    text = compiled.as_text()
    loops = hlo.waiting_loops(text)
    if len(loops) != (1 if program.name == "decode" else 0):
        return [f"{program.name} has {len(loops)} loops that wait for the host"]
    if program.name != "decode":
        return []
    _, weights, caches, *_ = program.arguments
    matrices = [weights["embed"], *(weights["layers"][0][name] for name in PROJECTIONS)]
    shapes = {matrix.sharding.shard_shape(matrix.shape) for matrix in matrices}
    copies = hlo.copies_in_loop(text, loops[0], shapes)
    found = [f"the token loop copies a weight in {len(copies)} places, such as {copies[0]!s:.300}"] if copies else []
    # A second set of the cache, or weights copied before the loop, would show as scratch space.
    cache_bytes = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(caches))
    if compiled.memory_analysis().temp_size_in_bytes > cache_bytes / 2:
        found.append("decode's scratch space is over half of its cache")
    return found


def check_the_checks(model: Decoder) -> None:
    """A loop of unknown length that moves its weights must be caught on both counts."""

    def slow(matrix: jax.Array, x: jax.Array, rounds: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, rounds, lambda i, x: x @ jnp.roll(matrix, i, axis=0), x)

    shapes = [((2048, 2048), "float32"), ((8, 2048), "float32"), ((), "int32")]
    inputs = [jax.ShapeDtypeStruct(*shape, sharding=on(model.mesh)) for shape in shapes]
    text = jax.jit(slow).lower(*inputs).compile().as_text() or ""
    loops = hlo.waiting_loops(text)
    if len(loops) != 1 or not hlo.copies_in_loop(text, loops[0], [(2048, 2048)]):
        sys.exit("This compiler's text is not read rightly: a slow program passed.")


def lower_with_cudnn(config: Config, model: Decoder) -> list[str]:
    """Lowering asks for cuDNN's version and the card's, so both are supplied."""
    model = model.clone(attention="cudnn")
    with mock.patch.multiple(cudnn, check_cudnn_version=lambda: 91200, check_compute_capability=lambda _: True):
        return [one.name for one in programs(config, model, workload(config)) if "__cudnn$" in lower(one).as_text()]


def check(preset: str, topology: str) -> list[str]:
    config, found = load_config(preset), []
    model = model_for(config, topology)
    if isinstance(model.mesh, jax.sharding.AbstractMesh):
        sys.exit("JAX's CUDA plugin is not installed. Run: make gpus")
    check_the_checks(model)
    result = plan(config, topology, lambda program, compiled: found.extend(faults(program, compiled)))
    print(result.markdown(), flush=True)
    if not result.fits:
        found.append("it does not fit")
    if "cudnn" in choosing.candidates("forest", model.chip, model.dtype):
        lowered = lower_with_cudnn(config, model)
        print(f"Lowered with cuDNN, and not compiled: {', '.join(lowered)}.")
        if lowered != ["prefill", "decode", "gradient"]:
            found.append("cuDNN is missing from a program")
    print(f"JAX {jax.__version__} takes the {model.kernel('forest')} kernel here.\n", flush=True)
    return [f"{preset} on {topology}: {fault}" for fault in found]


def main() -> None:
    found = [fault for target in sys.argv[1:] or TARGETS for fault in check(*target.split("@"))]
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main()
