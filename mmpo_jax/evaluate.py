"""Scores a model or runs by method and context length. Run the same command again to resume.

example: python -m mmpo_jax.evaluate --workdir runs/a runs/b --config.eval.lengths=50,100,200
"""

from collections.abc import Sequence

from mmpo_jax import cli
from mmpo_jax.config.schema import FROZEN
from mmpo_jax.process.terminal import say


def main(argv: Sequence[str] | None = None) -> None:
    with cli.command(on_hosts=True):
        configs, out = cli.parse_scoring("evaluate", __doc__, argv)
        from mmpo_jax.evaluation import evaluate
        from mmpo_jax.reporting import tables

        scores = [row for config in configs for row in evaluate(config, out) if config.agent.name not in FROZEN]
        for table in tables.of_scores(scores):  # a frozen model's run prints its own
            say("\n" + table.markdown())


if __name__ == "__main__":
    main()
