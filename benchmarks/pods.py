"""Compiles the paper presets for the TPUs of docs/scaling.md. Fails unless all fit.

JAX_PLATFORMS=cpu python -m benchmarks.pods
"""

import sys

import jax

from mmpo_jax.config import load_config
from mmpo_jax.planning import plan
from mmpo_jax.planning.programs import Program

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
    sys.exit(not all(fits))


if __name__ == "__main__":
    main()
