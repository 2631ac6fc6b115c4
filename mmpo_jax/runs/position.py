"""How far a run has come."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Position(NamedTuple):
    """Positions compare in the order in which a run reaches them."""

    step: int = 0  # RL steps done
    warm_step: int = 0  # warm-start steps done

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> "Position":
        return cls(row["step"], row["warm_step"])

    @property
    def stage(self) -> str:
        return "rl" if self.step else "warm_start" if self.warm_step else "start"

    @property
    def label(self) -> str:
        return f"step_{self.step:06d}" if self.step else f"warm_{self.warm_step:06d}" if self.warm_step else "start"
