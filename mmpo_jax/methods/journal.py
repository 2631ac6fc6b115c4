"""Lets the work of a run with a frozen model survive an interruption."""

import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from tqdm.auto import tqdm

from mmpo_jax.banks import Bank
from mmpo_jax.process.runtime import limit_compiled_programs
from mmpo_jax.runs.files import to_line

Row = dict[str, Any]
Results = tuple[Row, list[Row]]  # metrics, and a row for each episode
_Item = TypeVar("_Item")


class Journal:
    """A batch's results are stored in the transaction that changes the bank, so each batch happens exactly once.

    Attributes:
        bank: the run's. `bank.of(name)` gives a part of it for one variant.
    """

    def __init__(self, bank: Bank, seed: int) -> None:
        self.bank = bank
        self._own = bank.of("run")
        self._seed = seed

    def reached(self, variant: str) -> int:
        """The last step of a variant that was begun."""
        return self._own.state(f"{variant}/step", 0)

    def begin(self, variant: str, step: int) -> None:
        """Records that a variant has come to `step`."""
        self._own.set_state(f"{variant}/step", step)

    def batches(
        self, name: str, step: int, items: Sequence[_Item], size: int, work: Callable[[Sequence[_Item], int], list[Row]]
    ) -> Iterator[Row]:
        """Works through `items`, and skips the batches that are done. Only the latest step's results are kept.

        Args:
            name: `VARIANT/WHAT`, such as `mine/train`.
            step: of the run.
            items: what to work on.
            size: items in a batch.
            work: takes a batch and a seed, may change the bank, and gives rows of JSON data.

        Yields:
            The rows of each batch in turn.
        """
        for start in tqdm(range(0, len(items), size), desc=f"{name}, step {step}", unit="batch", leave=False, delay=2):
            key = f"{name}/{start}"
            with self.bank.transaction():
                stored = self._own.state(key, {})
                if stored.get("step") != step:
                    limit_compiled_programs()
                    # Variants share their seeds, so that the same prompt gets the same reply.
                    seed = zlib.crc32(f"{self._seed} {step} {key.partition('/')[2]}".encode())
                    stored = json.loads(to_line({"step": step, "rows": work(items[start : start + size], seed)}))
                    self._own.set_state(key, stored)
            yield from stored["rows"]
