"""How far a run has come."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Position(NamedTuple):
    """Positions compare in the order in which a run reaches them."""

    step: int = 0  # RL steps done
    warm_step: int = 0  # steps of supervised fine-tuning (the warm start) done

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> "Position":
        return cls(row["step"], row["warm_step"])

    @property
    def stage(self) -> str:
        if self.step:
            return "rl"
        if self.warm_step:
            return "warm_start"
        return "start"

    @property
    def label(self) -> str:
        if self.step:
            return f"step_{self.step:06d}"
        if self.warm_step:
            return f"warm_{self.warm_step:06d}"
        return "start"
