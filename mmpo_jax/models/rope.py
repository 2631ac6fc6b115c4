"""Rotary position embeddings, plain or stretched (linear, Llama 3, YaRN)."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np

from mmpo_jax.errors import UserError
from mmpo_jax.kernels.arrays import Array, HostArray

Rotation = tuple[Annotated[Array, "... 1 D/2"], Annotated[Array, "... 1 D/2"]]


@dataclasses.dataclass(frozen=True)
class Rope:
    theta: float = 10_000.0
    kind: str = "default"
    factor: float = 1.0
    trained_positions: int = 0
    # Over the trained positions, a frequency that turns fewer than `slow` times is divided by `factor`,
    # one that turns more than `fast` times is kept, and those between are blended.
    slow: float = 1.0
    fast: float = 32.0
    gain: float = 1.0

    @classmethod
    def from_hub_config(cls, config: Mapping[str, Any], max_positions: int, name: str) -> "Rope":
        """Reads both of transformers' formats: `rope_theta` with `rope_scaling`, and `rope_parameters`."""
        stated = {**config, **(config.get("rope_scaling") or config.get("rope_parameters") or {})}
        stated = {key: value for key, value in stated.items() if value is not None}
        kind = stated.get("rope_type", stated.get("type", "default"))
        theta = float(stated.get("rope_theta", cls.theta))
        for key, supported in {"partial_rotary_factor": 1, "truncate": True, "mscale_all_dim": 0}.items():
            if stated.get(key, supported) != supported:
                raise UserError(f"Model {name!r} sets {key}={stated[key]!r}, which is not supported. Choose another.")
        trained = stated.get("original_max_position_embeddings", max_positions)
        match kind:
            case "default":
                return cls(theta)
            case "linear":
                return cls(theta, kind, stated["factor"], trained)
            case "llama3":
                return cls(
                    theta, kind, stated["factor"], trained, stated["low_freq_factor"], stated["high_freq_factor"]
                )
            case "yarn":
                factor = stated.get("factor", max_positions / trained)
                gain = stated.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
                return cls(theta, kind, factor, trained, stated.get("beta_slow", 1), stated.get("beta_fast", 32), gain)
        raise UserError(f"Model {name!r} has rope_type {kind!r}. Choose one with default, linear, llama3 or yarn.")

    def with_yarn(self, factor: float, trained_positions: int) -> "Rope":
        stated = {"rope_theta": self.theta, "rope_type": "yarn", "factor": factor}
        return self.from_hub_config(stated, trained_positions, "")

    def to_hub_config(self) -> dict[str, Any]:
        """In the older format, which every version of transformers reads."""
        trained = {"original_max_position_embeddings": self.trained_positions}
        limits = {
            "llama3": {**trained, "low_freq_factor": self.slow, "high_freq_factor": self.fast},
            "yarn": {**trained, "beta_slow": self.slow, "beta_fast": self.fast, "attention_factor": self.gain},
        }
        scaling = {"rope_type": self.kind, "factor": self.factor, **limits.get(self.kind, {})}
        return {"rope_theta": self.theta, "rope_scaling": None if self.kind == "default" else scaling}

    @property
    def reach(self) -> int:
        """The context that YaRN stretches to, which configs leave out of `max_position_embeddings`."""
        return int(self.factor * self.trained_positions) if self.kind == "yarn" else 0

    def frequencies(self, head_width: int) -> Annotated[HostArray, "D/2"]:
        pairs = np.arange(head_width // 2)
        plain = self.theta ** (-2 * pairs / head_width)
        turns = self.trained_positions * plain / (2 * math.pi)
        kept = np.zeros_like(plain)
        if self.kind == "llama3":
            kept = np.interp(turns, [self.slow, self.fast], [0, 1])
        elif self.kind == "yarn":  # blends by pair index, between the whole indices around the two limits
            fast, slow = (head_width / 2 * math.log(turns[0] / limit, self.theta) for limit in (self.fast, self.slow))
            kept = np.interp(pairs, [max(math.floor(fast), 0), min(math.ceil(slow), head_width - 1)], [1, 0])
        return (plain * (kept + (1 - kept) / self.factor)).astype(np.float32)

    def rotation(self, positions: Annotated[Array, "..."], head_width: int) -> Rotation:
        angles = positions[..., None, None].astype(jnp.float32) * self.frequencies(head_width)
        return self.gain * jnp.cos(angles), self.gain * jnp.sin(angles)


def rotate(x: Annotated[Array, "... H D"], rotation: Rotation) -> Annotated[Array, "... H D"]:
    cos, sin = rotation
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
