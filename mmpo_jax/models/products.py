"""A layer's matrix products, with and without a low-rank adapter."""

import functools
from typing import Annotated, Protocol

import jax
import jax.numpy as jnp

from mmpo_jax.kernels.arrays import Array


class Linear(Protocol):
    def __call__(self, x: Array, matrix: Array, *, wide: bool = False) -> Array: ...


def linear(
    x: Annotated[Array, "N I"], matrix: Annotated[Array, "O I"], *, wide: bool = False
) -> Annotated[Array, "N O"]:
    """The product in the precision of `x`. With `wide`, the float32 sums are not rounded back to it."""
    if wide and x.dtype != jnp.float32:
        return _wide(x, matrix.astype(x.dtype))
    return jnp.einsum("ni,oi->no", x, matrix.astype(x.dtype))


def cpu_linear(
    x: Annotated[Array, "N I"], matrix: Annotated[Array, "O I"], *, wide: bool = False
) -> Annotated[Array, "N O"]:
    """`linear` for a CPU, whose bfloat16 instructions XLA uses only where the result is float32."""
    if wide or x.dtype == jnp.float32:
        return linear(x, matrix, wide=wide)
    return _through_float32("ni,oi->no", x, matrix.astype(x.dtype))


def linear_for(platform: str) -> Linear:
    return cpu_linear if platform == "cpu" else linear


def adapted(
    linear: Linear,
    x: Annotated[Array, "N I"],
    matrix: Annotated[Array, "O I"],
    a: Annotated[Array, "R I"],
    b: Annotated[Array, "O R"],
) -> Annotated[Array, "N O"]:
    """`x (matrix + b a)^T`, rounded once. Added to a product that is already in bfloat16, a small update vanishes."""
    return (linear(x, matrix, wide=True) + linear(linear(x, a), b, wide=True)).astype(x.dtype)


def _through_float32(subscripts: str, left: Array, right: Array) -> Array:
    """Takes subscripts, because on a CPU XLA turns a transposed bfloat16 operand into a float32 copy."""
    return jnp.einsum(subscripts, left, right, preferred_element_type=jnp.float32).astype(left.dtype)


def _narrow(subscripts: str, left: Array, right: Array) -> Array:
    """A product that is rounded to the operands' precision, in the fastest form for the platform."""
    return jax.lax.platform_dependent(
        left,
        right,
        cpu=functools.partial(_through_float32, subscripts),
        default=functools.partial(jnp.einsum, subscripts),
    )


@jax.custom_vjp
def _wide(x: Array, matrix: Array) -> Array:
    return jnp.einsum("ni,oi->no", x, matrix, preferred_element_type=jnp.float32)


def _wide_gradients(saved: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
    """JAX's own rule would multiply in float32, at half the speed or less."""
    x, matrix = saved
    d_out = d_out.astype(x.dtype)
    return _narrow("no,oi->ni", d_out, matrix), _narrow("no,ni->oi", d_out, x)


_wide.defvjp(lambda x, matrix: (_wide(x, matrix), (x, matrix)), _wide_gradients)
