"""From finished episodes to rewards, and from rewards to each turn's advantage."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.special

from mmpo_jax import hosts, kernels
from mmpo_jax.backends.engine.blocks import bucket
from mmpo_jax.config import Config, resolve
from mmpo_jax.errors import UserError
from mmpo_jax.rollout import CallRecord, Episode

_TURN_STEP = 32  # turns are padded to a multiple of this, so that a new length rarely compiles

_turn_advantages = jax.jit(kernels.turn_advantages)
_group_advantages = jax.jit(kernels.group_advantages, static_argnames="scale")


class Sample(NamedTuple):
    call: CallRecord
    advantage: float = 1.0


def belief_entropy(episode: Episode) -> list[float]:
    """MMPO's bonus for each turn, `sigmoid(-H)`."""
    return scipy.special.expit(-np.array([turn.entropy for turn in episode.turns], float)).tolist()


def gated_entropy(episode: Episode) -> list[float]:
    """That bonus times the reward, so that a confident memory earns nothing unless the answer is right."""
    return [bonus * max(episode.reward or 0, 0) for bonus in belief_entropy(episode)]


_BONUSES = {"belief_entropy": belief_entropy, "gated_entropy": gated_entropy}


@dataclasses.dataclass(frozen=True)
class Credit:
    reward: Callable[[Episode], Any]
    turn_bonus: Callable[[Episode], Any] | None = None  # None: every turn gets the outcome's advantage
    alpha: float = 1.0
    scale: bool = True
    tie_floor: float = 0.0
    shuffle_bonus: bool = False
    segments: int = 0  # the most that a group trains, or 0 for all

    @classmethod
    def from_config(cls, config: Config, score_names: Sequence[str]) -> "Credit":
        if config.task.reward == "sub_em":
            raise UserError("task.reward cannot be sub_em, which a single letter would win. Use em or f1.")
        scores = {name: lambda episode, name=name: episode.scores[name] for name in score_names if name != "sub_em"}
        algorithm = config.algorithm
        bonus = resolve("algorithm.turn_bonus", algorithm.turn_bonus, _BONUSES, "episode")
        return cls(
            reward=resolve("task.reward", config.task.reward, scores, "episode"),
            turn_bonus=bonus if algorithm.name == "mmpo" else None,
            alpha=algorithm.alpha,
            scale=algorithm.name != "memagent",
            tie_floor=algorithm.tie_floor,
            shuffle_bonus=algorithm.shuffle_bonus,
            segments=algorithm.segments,
        )

    def assign(self, groups: Sequence[Sequence[Episode]], seed: tuple[int, ...] = ()) -> list[list[Sample]]:
        """Sets the episodes' rewards and advantages, and returns each group's calls to train.

        An episode counts once in its group's statistics, however many calls it made.
        """
        episodes = [episode for group in groups for episode in group]
        shape = len(groups), len(groups[0])
        judged = list(itertools.chain(*hosts.spread(self._judge, groups)))
        for episode, (reward, _) in zip(episodes, judged, strict=True):
            episode.reward = reward
        outcome = np.array([episode.reward for episode in episodes], np.float32).reshape(shape)
        of_answer = np.asarray(_group_advantages(outcome, scale=self.scale)).ravel()
        turns = np.array([len(episode.turns) for episode in episodes])
        mask = np.arange(bucket(int(turns.max()), _TURN_STEP)) < turns[:, None]
        of_turn = mask * of_answer[:, None]
        if self.turn_bonus:
            bonus = np.zeros(mask.shape, np.float32)
            for row, (_, own) in enumerate(judged):
                bonus[row, : turns[row]] = self.alpha * own
            if self.shuffle_bonus:
                rng, counted = np.random.default_rng(seed), mask & np.isfinite(outcome).reshape(-1, 1)
                for group, counts in zip(bonus.reshape(*shape, -1), counted.reshape(*shape, -1), strict=True):
                    for depth, rollouts in enumerate(counts.T):
                        group[rollouts, depth] = rng.permutation(group[rollouts, depth])
            by_group = _turn_advantages(
                bonus.reshape(*shape, -1), outcome, mask.reshape(*shape, -1), tie_floor=self.tie_floor
            )
            of_turn = np.asarray(by_group).reshape(mask.shape)
        for row, episode in enumerate(episodes):
            episode.advantages = [*of_turn[row, : turns[row]].tolist(), float(of_answer[row])]
        rng = np.random.default_rng([*seed, 1])
        return [_drawn([_segments(episode) for episode in group], self.segments, rng) for group in groups]

    def mean_reward(self, groups: Sequence[Sequence[Episode]]) -> float:
        """Over the episodes that have one."""
        judged = hosts.spread(dataclasses.replace(self, turn_bonus=None)._judge, groups)
        rewards = [reward for group in judged for reward, _ in group if reward is not None]
        return float(np.mean(rewards)) if rewards else math.nan

    def _judge(self, group: Sequence[Episode]) -> list[tuple[float | None, Any]]:
        """Each episode's reward and turn bonuses. One host asks: a user's function may vary from call to call."""
        for episode in group:
            episode.reward = None if episode.failure is not None else self._reward(episode)
        return [
            (e.reward, _checked_bonus(self.turn_bonus(e), e) if self.turn_bonus and e.reward is not None else 0)
            for e in group
        ]

    def _reward(self, episode: Episode) -> float | None:
        value = self.reward(episode)
        try:
            return None if value is None or not math.isfinite(value) else float(value) - episode.penalty
        except TypeError:
            raise UserError(f"task.reward returned {value!r:.60}. Return a number, or None for no reward.") from None


def _checked_bonus(bonus: Any, episode: Episode) -> np.ndarray:
    try:
        values = np.array(bonus, float)
        if values.shape == (len(episode.turns),) and np.isfinite(values).all():
            return values
    except (TypeError, ValueError):
        pass
    raise UserError(
        f"The turn bonus of problem {episode.problem.id!r} is {bonus!r:.80}. "
        f"Make algorithm.turn_bonus return one finite number for each of its {len(episode.turns)} turns."
    )


def _segments(episode: Episode) -> list[list[Sample]]:
    """The calls of each turn. An edit belongs to the segment that it closes."""
    trained = [call for call in episode.calls if call.trained and episode.reward is not None]
    turns = itertools.groupby(trained, lambda call: call.turn)
    return [[Sample(call, episode.advantages[call.turn]) for call in calls] for _, calls in turns]


def _drawn(trajectories: Sequence[Sequence[list[Sample]]], budget: int, rng: np.random.Generator) -> list[Sample]:
    """With a budget, a random segment of each trajectory in turn, until it is spent."""
    if not budget:
        return [sample for segments in trajectories for segment in segments for sample in segment]
    shuffled = [[segments[i] for i in rng.permutation(len(segments))] for segments in trajectories]
    rounds = itertools.zip_longest(*(shuffled[i] for i in rng.permutation(len(shuffled))))
    return [sample for segment in list(filter(None, itertools.chain(*rounds)))[:budget] for sample in segment]
