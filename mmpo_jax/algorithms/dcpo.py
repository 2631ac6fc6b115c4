"""MemAct's DCPO. Each edit of the context cuts a trajectory, and a group trains a fixed number of the segments."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from mmpo_jax.algorithms.base import Advantage, Algorithm, Group, outcome_advantages
from mmpo_jax.rollout import Episode


class DCPO(Algorithm):
    """Standardises the reward over whole trajectories, however many segments each has, and draws segments to train."""

    reads = ("algorithm.segments",)

    def advantages(self, group: Group) -> Sequence[Sequence[Advantage]]:
        outcomes = outcome_advantages(group, self.config.algorithm.group_size)
        return [[outcome] * (len(episode.turns) + 1) for episode, outcome in zip(group, outcomes, strict=True)]

    def select(self, groups: Sequence[Group]) -> Sequence[Group]:
        return draw_segments(groups, self.config.algorithm.segments, self.seed)


def draw_segments(groups: Sequence[Group], budget: int, seed: tuple[int, ...]) -> Sequence[Group]:
    """Draws a random segment of each trajectory in turn, without replacement, until a group has `budget` of them.

    Args:
        groups: episodes with rewards and advantages.
        budget: the most segments of a group, or 0 to keep the groups as they are.
        seed: decides the draws.

    Returns:
        For each group, its drawn segments. A segment is a copy of its episode with the calls of one turn alone.
    """
    if not budget:
        return groups
    rng = np.random.default_rng([*seed, 1])
    drawn = []
    for group in groups:
        trajectories = [_shuffled(_segments(episode), rng) for episode in group]
        rounds = itertools.zip_longest(*_shuffled(trajectories, rng))
        in_turn = [segment for one_of_each in rounds for segment in one_of_each if segment is not None]
        drawn.append(in_turn[:budget])
    return drawn


def _segments(episode: Episode) -> list[Episode]:
    """An edit closes a turn, and belongs to the segment that it closes."""
    if episode.reward is None:
        return []
    trained = [call for call in episode.calls if call.trained]
    by_turn = itertools.groupby(trained, lambda call: call.turn)
    return [dataclasses.replace(episode, calls=list(calls)) for _, calls in by_turn]


def _shuffled(items: list, rng: np.random.Generator) -> list:
    return [items[index] for index in rng.permutation(len(items))]
