"""Scores a model or runs by method and context length. Run the same command again to resume.

example: python -m mmpo_jax.evaluate --workdir runs/a runs/b --config.eval.lengths=50,100,200
"""

from collections.abc import Sequence

from mmpo_jax import cli
from mmpo_jax.process.terminal import say


def main(argv: Sequence[str] | None = None) -> None:
    with cli.command(on_hosts=True):
        configs, out = cli.parse_scoring("evaluate", __doc__, argv)
        from mmpo_jax.evaluation import evaluate
        from mmpo_jax.experiment.registry import frozen_method
        from mmpo_jax.reporting import tables

        scores = []
        for config in configs:
            rows = evaluate(config, out)
            if not frozen_method(config):  # such a run prints its own tables
                scores += rows
        for table in tables.of_scores(scores):
            say("\n" + table.markdown())


if __name__ == "__main__":
    main()
