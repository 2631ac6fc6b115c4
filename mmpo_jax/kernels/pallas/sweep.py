"""What a platform's loop computes: for each head and each outer block, a sum over the inner blocks that it meets."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from mmpo_jax.kernels.arrays import Array

Tiles = Sequence[Annotated[Array, "B X"]]


class Sweep(NamedTuple):
    """One pass over the pairs of blocks that the mask leaves.

    An array has an entry for each head, for each group of heads, or one for all. An inner array may have its tokens
    on the last axis, `[H, 1, T]`.
    """

    heads: int
    meets: Annotated[Array, "M N"]  # outer by inner; each outer block meets at least one
    outer: Sequence[Annotated[Array, "H T X"]]
    inner: Sequence[Annotated[Array, "H T X"]]
    sums: Sequence[tuple[int, float]]  # each result's width and first value
    add: Callable[[Array, Array, Tiles, Tiles, Tiles], Tiles]  # (both blocks' numbers and tiles, sums) -> sums

    @property
    def size(self) -> int:
        return self.outer[0].shape[1] // len(self.meets)

    def results(self) -> list[jax.ShapeDtypeStruct]:
        like = self.outer[0]
        varying = jax.typeof(like).manual_axis_type
        return [
            jax.ShapeDtypeStruct((self.heads, like.shape[1], width), jnp.float32, manual_axis_type=varying)
            for width, _ in self.sums
        ]

    def first_sums(self) -> Tiles:
        return [jnp.full((self.size, width), value, jnp.float32) for width, value in self.sums]

    def tile(self, array: Any, number: Callable[..., Any] | None) -> pl.BlockSpec:
        """The block of `array` that a grid step reads: the one that `number(step)` gives, or with None all blocks."""
        group, lying = self.heads // array.shape[0], array.shape[1] == 1

        def index(head: Array, *step: Any) -> tuple[Any, ...]:
            block = number(*step) if number else 0
            return jax.lax.div(head, group), *((0, block) if lying else (block, 0))

        size = self.size if number else self.size * self.meets.shape[1]
        return pl.BlockSpec((None, 1, size) if lying else (None, size, array.shape[2]), index)
