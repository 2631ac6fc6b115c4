"""What `doctor` found."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Check:
    """One check: whether it passed, a sentence on what it found, and its numbers."""

    name: str
    ok: bool
    detail: str
    figures: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def line(self) -> str:
        """As the command prints it."""
        return f"{'ok    ' if self.ok else 'FAILED'} {self.name}: {self.detail}"


@dataclasses.dataclass(frozen=True)
class Report:
    """All checks of one device, and what to set."""

    device: str
    setting: Mapping[str, Any]  # the model, the kernels taken, and the versions
    checks: Sequence[Check]
    advice: Sequence[str]

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)

    def summary(self) -> str:
        """The verdict and the advice, as text."""
        failed = sum(not check.ok for check in self.checks)
        verdict = f"{failed} of {len(self.checks)} checks FAILED" if failed else f"All {len(self.checks)} checks passed"
        setting = ", ".join(f"{name} {value}" for name, value in self.setting.items())
        advice = [f"- {line}" for line in self.advice] or ["Nothing needs to be set."]
        return "\n".join(["", f"{verdict} on {self.device} ({setting}).", *advice])

    def as_json(self) -> dict[str, Any]:
        """What `--out` writes."""

        def as_row(check: Check) -> dict[str, Any]:
            figures = {name: value if math.isfinite(value) else None for name, value in check.figures.items()}
            return {"name": check.name, "ok": check.ok, "detail": check.detail, **figures}

        checks = [as_row(check) for check in self.checks]
        return {"device": self.device, "ok": self.ok, **self.setting, "checks": checks, "advice": list(self.advice)}
