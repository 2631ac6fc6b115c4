"""Says whether a config fits on TPUs or GPUs that are not here, with no weights and no data.

example: python -m mmpo_jax.plan --config=configs/hotpot.py:paper_7b --topology=v5e:8x8
"""

import os
import sys
from collections.abc import Sequence

from mmpo_jax import cli
from mmpo_jax.config import load_config


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.make_parser("plan", __doc__)
    cli.add_config(parser)
    parser.add_argument("--topology", required=True, metavar="CHIP:SIZE", help="such as v5e:8x8, v5p:2x4x4 or h100:16")
    with cli.command():
        flags, overrides = cli.parse(parser, argv)
        config = load_config(flags.config, overrides)
        os.environ["JAX_PLATFORMS"] = "cpu"  # it takes no accelerator, even where there is one
        from mmpo_jax.planning import plan

        result = plan(config, flags.topology)
        print(result.markdown())
    sys.exit(0 if result.fits else 1)


if __name__ == "__main__":
    main()
