"""Finds out whether belief entropy tracks the quality of a memory, before any RL is spent on it.

example: python -m mmpo_jax.probe --config=configs/hotpot.py --config.eval.problems=64
"""

from collections.abc import Sequence

from mmpo_jax import cli
from mmpo_jax.runs.terminal import say


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.make_parser("probe", __doc__)
    cli.add_config(parser, or_runs=True)
    parser.add_argument("--out", metavar="DIR", help="where results go (default: evaluations/, in the run or in runs/)")
    with cli.command():
        flags, overrides = cli.parse(parser, argv)
        for config in cli.configs(flags, overrides):
            from mmpo_jax.evaluation import probe

            say("\n" + probe(config, flags.out).markdown())


if __name__ == "__main__":
    main()
