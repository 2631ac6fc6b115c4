"""GRPO: every turn of a rollout gets its reward, standardised within the group."""

from collections.abc import Sequence

from mmpo_jax.algorithms.base import Advantage, Algorithm, Group, outcome_advantages
from mmpo_jax.algorithms.dcpo import draw_segments


class GRPO(Algorithm):
    """`A = (r - mean) / std` for all turns and the answer."""

    reads: tuple[str, ...] = ("algorithm.segments",)
    scale = True  # whether to divide by the standard deviation

    def advantages(self, group: Group) -> Sequence[Sequence[Advantage]]:
        outcomes = outcome_advantages(group, self.config.algorithm.group_size, scale=self.scale)
        return [[outcome] * (len(episode.turns) + 1) for episode, outcome in zip(group, outcomes, strict=True)]

    def select(self, groups: Sequence[Group]) -> Sequence[Group]:
        """All groups, within DCPO's budget if `algorithm.segments` sets one."""
        return draw_segments(groups, self.config.algorithm.segments, self.seed)
