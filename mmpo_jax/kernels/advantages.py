"""Advantages within a group of G rollouts of one problem."""

from typing import Annotated

import chex
import jax
import jax.numpy as jnp

from mmpo_jax.kernels.arrays import Array

_EPSILON = 1e-6


def group_advantages(
    rewards: Annotated[Array, "... G"],
    mask: Annotated[Array, "... G"] | None = None,
    scale: bool = True,
    *,
    min_std: float | Array = 0.0,
) -> Annotated[Array, "... G"]:
    """GRPO's advantage: `(r - mean) / (max(std, min_std) + 1e-6)`, with the sample standard deviation of the group.

    Args:
        rewards: one for each of a group's G rollouts.
        mask: the rollouts that count. By default all do.
        scale: False gives `r - mean`, which is Dr. GRPO's advantage.
        min_std: the minimum standard deviation.

    Returns:
        Each rollout's advantage. A masked or non-finite reward is left out, and gets 0 and no gradient. If a group's
        rewards are all equal, or fewer than two count, all its advantages are exactly 0.

    >>> group_advantages(jnp.array([1.0, 0.0, jnp.nan]), scale=False).tolist()
    [0.5, -0.5, 0.0]
    """
    rewards = jnp.asarray(rewards, jnp.float32)
    counted = jnp.isfinite(rewards)
    if mask is not None:
        chex.assert_equal_shape([rewards, jnp.asarray(mask)])
        counted &= jnp.asarray(mask, bool)
    count = counted.sum(-1, keepdims=True)
    # Subtract the maximum first, so that equal rewards become exactly 0. Their mean has a rounding error, which the
    # division by a tiny standard deviation would blow up.
    origin = jnp.max(rewards, -1, keepdims=True, where=counted, initial=-jnp.inf)
    shifted = jnp.where(counted, rewards - jax.lax.stop_gradient(origin), 0)
    centred = jnp.where(counted, shifted - shifted.sum(-1, keepdims=True) / jnp.maximum(count, 1), 0)
    if not scale:
        return centred
    variance = jnp.square(centred).sum(-1, keepdims=True) / jnp.maximum(count - 1, 1)
    std = jnp.sqrt(jnp.where(variance > 0, variance, 1))
    return jnp.where(variance > 0, centred / (jnp.maximum(std, min_std) + _EPSILON), 0)


def turn_advantages(
    bonus: Annotated[Array, "... G T"],
    outcome: Annotated[Array, "... G"],
    mask: Annotated[Array, "... G T"],
    *,
    tie_floor: float = 0.0,
) -> Annotated[Array, "... G T"]:
    """`A_t = mean(Z_t .. Z_T)` over a rollout's own turns, where `Z_k` standardises `bonus_k + outcome` in the group.

    A rollout that lacks turn `k` stays in that turn's statistics with the mean bonus of those that have it, so length
    itself earns nothing.

    Args:
        bonus: the reward of each of the T turns of each of a group's G rollouts.
        outcome: each rollout's final reward. A rollout with a non-finite one is left out.
        mask: the turns that each rollout has, which come first.
        tie_floor: the minimum standard deviation in a group whose outcomes are all equal.

    Returns:
        Each turn's advantage. Masked turns, and rollouts that are left out, get 0 and no gradient.

    >>> round(turn_advantages(jnp.array([[1.0], [0.0]]), jnp.zeros(2), jnp.ones((2, 1), bool))[0].item(), 3)
    0.707
    """
    bonus = jnp.asarray(bonus, jnp.float32)
    outcome = jnp.asarray(outcome, jnp.float32)
    mask = jnp.asarray(mask, bool)
    chex.assert_equal_shape([bonus, mask])
    chex.assert_shape(outcome, bonus.shape[:-1])
    scored = jnp.isfinite(outcome)
    mask &= scored[..., None]
    # Centring the two terms separately keeps small bonuses from being rounded away by the outcome,
    # and gives a missing turn the mean bonus, which is then 0.
    by_depth = group_advantages(bonus.swapaxes(-1, -2), mask.swapaxes(-1, -2), scale=False)
    centred_outcome = group_advantages(outcome, scale=False)[..., None, :]
    tied = jnp.all(centred_outcome == 0, axis=-1, keepdims=True)
    counted = jnp.broadcast_to(scored[..., None, :], by_depth.shape)
    z = group_advantages(by_depth + centred_outcome, counted, min_std=tied * tie_floor).swapaxes(-1, -2)
    total_ahead = jax.lax.cumsum(jnp.where(mask, z, 0), axis=z.ndim - 1, reverse=True)
    turns_ahead = jax.lax.cumsum(mask.astype(jnp.float32), axis=z.ndim - 1, reverse=True)
    return jnp.where(mask, total_ahead / jnp.maximum(turns_ahead, 1), 0)


def mmpo_advantages(
    entropy: Annotated[Array, "... G T"],
    outcome: Annotated[Array, "... G"],
    mask: Annotated[Array, "... G T"],
    alpha: float | Array = 1.0,
    *,
    tie_floor: float = 0.0,
) -> Annotated[Array, "... G T"]:
    """`turn_advantages` with the bonus `alpha * sigmoid(-entropy)` of MMPO (Liu et al., arXiv 2605.30159).

    Args:
        entropy: the belief entropy after each of the T turns of each of a group's G rollouts.
        outcome: each rollout's final reward.
        mask: the turns that each rollout has, which come first.
        alpha: the weight of the bonus. With 0 the result equals GRPO's.
        tie_floor: the minimum standard deviation in a group whose outcomes are all equal.

    Returns:
        Each turn's advantage. Masked turns get 0 and no gradient.

    >>> (mmpo_advantages(jnp.array([[0.5], [2.0]]), jnp.ones(2), jnp.ones((2, 1), bool)) > 0).tolist()
    [[True], [False]]
    """
    entropy = jnp.where(jnp.asarray(mask, bool), jnp.asarray(entropy, jnp.float32), 0)
    return turn_advantages(alpha * jax.nn.sigmoid(-entropy), outcome, mask, tie_floor=tie_floor)
