"""The values of stored experience, and RoMeRL's four slots for each task."""

from typing import Annotated, NamedTuple

import chex
import jax
import jax.numpy as jnp

from mmpo_jax.kernels.arrays import Array

SLOTS = ("best_success", "recovery", "best_failure", "last_failure")
EMPTY = -1
_BEST_SUCCESS, _RECOVERY, _BEST_FAILURE, _LAST_FAILURE = range(4)


class Slots(NamedTuple):
    """The last axis is in the order of `SLOTS`."""

    episode: Annotated[Array, "... 4"]  # whose lesson the slot holds, or -1
    q: Annotated[Array, "... 4"]
    updates: Annotated[Array, "... 4"]  # since its lesson was admitted
    fewest_steps: Annotated[Array, "..."]  # of the best success
    has_failed: Annotated[Array, "..."]


def empty_slots(shape: tuple[int, ...] = (), initial_q: float = 0.5) -> Slots:
    each = (*shape, len(SLOTS))
    return Slots(
        jnp.full(each, EMPTY, jnp.int32),
        jnp.full(each, initial_q, jnp.float32),
        jnp.zeros(each, jnp.int32),
        jnp.zeros(shape, jnp.int32),
        jnp.zeros(shape, bool),
    )


@jax.jit
def update_q(
    q: Annotated[Array, "..."], shown: Annotated[Array, "..."], reward: float | Array, rate: float = 0.3
) -> Annotated[Array, "..."]:
    """`Q += rate * (reward - Q)` for what was shown."""
    chex.assert_equal_shape([q, shown])
    q = q.astype(jnp.float32)
    return jnp.where(shown, q + rate * (reward - q), q)


@jax.jit
def reward_slots(
    slots: Slots,
    shown: Annotated[Array, "... 4"],
    reward: float | Array,
    rate: float = 0.3,
    initial_q: float = 0.5,
    enabled: tuple[bool, ...] | Annotated[Array, "4"] = (True,) * 4,
) -> Slots:
    """Updates Q. Then the last failure is promoted, with its Q, if that beats the initial value and the incumbent."""
    shown &= slots.episode != EMPTY
    episode, q, updates = slots.episode, update_q(slots.q, shown, reward, rate), slots.updates + shown
    to_beat = jnp.maximum(initial_q, jnp.where(episode[..., _BEST_FAILURE] == EMPTY, -jnp.inf, q[..., _BEST_FAILURE]))
    promoted = enabled[_BEST_FAILURE] & (episode[..., _LAST_FAILURE] != EMPTY) & (q[..., _LAST_FAILURE] > to_beat)
    target = promoted[..., None] & (jnp.arange(len(SLOTS)) == _BEST_FAILURE)
    episode, q, updates = (jnp.where(target, x[..., _LAST_FAILURE, None], x) for x in (episode, q, updates))
    return slots._replace(episode=episode, q=q, updates=updates)


@jax.jit
def admit_to_slots(
    slots: Slots,
    episode: int | Annotated[Array, "..."],
    success: bool | Annotated[Array, "..."],
    steps: int | Annotated[Array, "..."],
    enabled: tuple[bool, ...] | Annotated[Array, "4"] = (True,) * 4,
) -> Slots:
    """Puts an episode in each slot that it earns. It inherits the slot's Q, and a tie keeps the incumbent."""
    empty, success = slots.episode == EMPTY, jnp.broadcast_to(success, slots.has_failed.shape).astype(bool)
    best = success & (empty[..., _BEST_SUCCESS] | (steps < slots.fewest_steps))
    recovery = success & slots.has_failed & empty[..., _RECOVERY]
    earned = jnp.stack([best, recovery, jnp.zeros_like(success), ~success], axis=-1) & jnp.asarray(enabled)
    return Slots(
        jnp.where(earned, jnp.asarray(episode)[..., None], slots.episode),
        slots.q,
        jnp.where(earned, 0, slots.updates),
        jnp.where(best, steps, slots.fewest_steps),
        slots.has_failed | ~success,
    )
