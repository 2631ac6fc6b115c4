"""MMPO (Liu et al., arXiv 2605.30159): each memory is also rewarded for how clear a belief it leaves.

bonus_t = alpha * sigmoid(-H_t), where H_t is the belief entropy of memory t
Z_t     = bonus_t + reward, standardised over the group's rollouts at turn t
A_t     = the mean of Z_t .. Z_T. The answer gets GRPO's advantage
"""

import math
from collections.abc import Sequence
from typing import Annotated

import jax
import numpy as np
import scipy.special

from mmpo_jax import kernels
from mmpo_jax.algorithms.base import Advantage, Group, outcome_advantages
from mmpo_jax.algorithms.grpo import GRPO
from mmpo_jax.config import Config, resolve
from mmpo_jax.errors import UserError
from mmpo_jax.kernels.arrays import HostArray
from mmpo_jax.rollout import Episode

_TURN_STEP = 32  # turns are padded to a multiple of this, so that a new length rarely compiles

_turn_advantages = jax.jit(kernels.turn_advantages)


def belief_entropy(episode: Episode) -> list[float]:
    """The paper's bonus for each turn, `sigmoid(-H)`."""
    entropies = np.array([turn.entropy for turn in episode.turns], float)
    return scipy.special.expit(-entropies).tolist()


def gated_entropy(episode: Episode) -> list[float]:
    """That bonus times the reward, so that a confident memory earns nothing unless the answer is right."""
    return [bonus * max(episode.reward or 0, 0) for bonus in belief_entropy(episode)]


class MMPO(GRPO):
    """Credits each turn by the outcome and by `algorithm.turn_bonus`, looking ahead to the later turns."""

    reads = (*GRPO.reads, "algorithm.turn_bonus", "algorithm.alpha", "algorithm.tie_floor", "algorithm.shuffle_bonus")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        built_in = {"belief_entropy": belief_entropy, "gated_entropy": gated_entropy}
        self.bonus = resolve("algorithm.turn_bonus", config.algorithm.turn_bonus, built_in, "episode")
        # A user's bonus may read the entropy, unless it says otherwise.
        self.signals = tuple(getattr(self.bonus, "signals", ["belief_entropy"]))

    def advantages(self, group: Group) -> Sequence[Sequence[Advantage]]:
        keys = self.config.algorithm
        longest = max(1, *(len(episode.turns) for episode in group))
        shape = max(len(group), keys.group_size), _TURN_STEP * math.ceil(longest / _TURN_STEP)
        bonus = np.zeros(shape, np.float32)
        has_turn = np.zeros(shape, bool)
        rewards = np.full(shape[0], np.nan, np.float32)
        for row, episode in enumerate(group):
            bonus[row, : len(episode.turns)] = keys.alpha * self._checked_bonus(episode)
            has_turn[row, : len(episode.turns)] = True
            rewards[row] = episode.reward

        if keys.shuffle_bonus:  # a control: the same bonuses, given to other rollouts
            for turn, rollouts in enumerate(has_turn.T):
                bonus[rollouts, turn] = self.rng.permutation(bonus[rollouts, turn])

        of_turns = np.asarray(_turn_advantages(bonus, rewards, has_turn, tie_floor=keys.tie_floor))
        of_answers = outcome_advantages(group, keys.group_size)
        return [[*of_turns[row, has_turn[row]].tolist(), answer] for row, answer in enumerate(of_answers)]

    def _checked_bonus(self, episode: Episode) -> Annotated[HostArray, "T"]:
        bonus = self.bonus(episode)
        try:
            values = np.array(bonus, float)
        except (TypeError, ValueError):
            values = np.array(np.nan)
        if values.shape != (len(episode.turns),) or not np.isfinite(values).all():
            raise UserError(
                f"The turn bonus of problem {episode.problem.id!r} is {bonus!r:.80}. "
                f"Make algorithm.turn_bonus return one finite number for each of its {len(episode.turns)} turns."
            )
        return values
