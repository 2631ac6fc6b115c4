"""What a run with a frozen model asks of RMM or RoMeRL, and how its work survives an interruption."""

import abc
import json
import pathlib
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from tqdm.auto import tqdm

from mmpo_jax.banks import Bank
from mmpo_jax.process.runtime import limit_compiled_programs
from mmpo_jax.runs.files import to_line

Row = dict[str, Any]
Results = tuple[Row, list[Row]]  # metrics, and a row for each episode
_Item = TypeVar("_Item")


class Journal:
    """A batch's results are stored in the transaction that changes the bank, so each batch happens exactly once."""

    def __init__(self, bank: Bank, seed: int) -> None:
        self.bank, self._own, self._seed = bank, bank.of("run"), seed

    def reached(self, method: str) -> int:
        """The last step that was begun."""
        return self._own.state(f"{method}/step", 0)

    def begin(self, method: str, step: int) -> None:
        self._own.set_state(f"{method}/step", step)

    def batches(
        self, name: str, step: int, items: Sequence[_Item], size: int, work: Callable[[Sequence[_Item], int], list[Row]]
    ) -> Iterator[Row]:
        """The rows of `work(batch, seed)` for each batch in order. Only the latest step's are kept."""
        for start in tqdm(range(0, len(items), size), desc=f"{name}, step {step}", unit="batch", leave=False, delay=2):
            with self.bank.transaction():
                if (stored := self._own.state(key := f"{name}/{start}", {})).get("step") != step:
                    limit_compiled_programs()
                    # Methods share their seeds, so that the same prompt gets the same reply.
                    seed = zlib.crc32(f"{self._seed} {step} {key.partition('/')[2]}".encode())
                    stored = json.loads(to_line({"step": step, "rows": work(items[start : start + size], seed)}))
                    self._own.set_state(key, stored)
            yield from stored["rows"]


class Study(abc.ABC):
    inputs: Mapping[str, Any]  # for run.json
    generated: bool
    notes: Sequence[str]
    has_heldout: bool

    @abc.abstractmethod
    def learns(self, method: str) -> bool:
        """If not, the method has only step 0."""

    @abc.abstractmethod
    def learn(self, journal: Journal, method: str, step: int) -> Results: ...

    @abc.abstractmethod
    def evaluate(self, journal: Journal, method: str, step: int, folder: pathlib.Path) -> Results:
        """Leaves what the bank has learnt as it is."""
