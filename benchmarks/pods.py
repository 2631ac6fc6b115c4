"""Compiles the paper presets for the TPUs of docs/scaling.md, and lowers them for CUDA. Fails unless all fit.

JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=8 python -m benchmarks.pods
"""

import sys

import jax

from mmpo_jax.config import load_config
from mmpo_jax.kernels.pallas import gpu
from mmpo_jax.models import make_mesh
from mmpo_jax.models.known import KNOWN
from mmpo_jax.planning import plan
from mmpo_jax.planning.programs import Program, programs
from mmpo_jax.planning.workload import workload
from mmpo_jax.runs.policy import make_model

TOPOLOGIES = {"hotpot:paper_7b": "v5e:8x8", "hotpot:paper_14b": "v6e:8x8"}


def exported(program: Program, platform: str) -> jax.export.Exported:
    unstable = [jax.export.DisabledSafetyCheck.custom_call("__gpu$xla.gpu.triton")]  # across versions of JAX
    export = jax.export.export(
        program.function, platforms=[{"gpu": "cuda"}.get(platform, platform)], disabled_checks=unstable
    )
    return export(*program.arguments, **program.options)


def main() -> None:
    fits = []
    for name, topology in TOPOLOGIES.items():
        config = load_config(name)
        print((result := plan(config, topology)).markdown(), flush=True)
        fits.append(result.fits)
        for config.model.attention in ("portable", "pallas") if gpu.COMPILES else ("portable",):
            model = make_model(config, KNOWN[config.model.name], make_mesh(**config.mesh), compiled_for="gpu")
            lowered = [exported(program, "gpu").fun_name for program in programs(config, model, workload(config))]
            print(f"Lowered for CUDA with {config.model.attention} attention: {', '.join(lowered)}.", flush=True)
    sys.exit(not all(fits))


if __name__ == "__main__":
    main()
