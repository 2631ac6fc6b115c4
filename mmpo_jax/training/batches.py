"""What each step trains on: a function of the seed and the step alone, so a resumed run sees the same."""

import enum
import functools
from collections.abc import Sequence
from typing import Annotated, TypeVar

import numpy as np

from mmpo_jax.kernels.arrays import HostArray
from mmpo_jax.rollout import Problem
from mmpo_jax.tasks import Task
from mmpo_jax.tasks.building import build_problems

_Item = TypeVar("_Item")


class Stream(enum.IntEnum):
    """Keeps the random numbers of different purposes apart. Held-out episodes have 0."""

    ORDER = 1
    PROBLEM = 2
    ROLLOUT = 3
    MINI_BATCH = 4
    SHUFFLE = 5


def indices(size: int, count: int, seed: tuple[int, ...], step: int) -> list[int]:
    """The `count` indices of a step (from 1), out of an endless run of shuffled epochs."""
    places = (divmod(place, size) for place in range((step - 1) * count, step * count))
    return [int(_epoch(size, seed, epoch)[offset]) for epoch, offset in places]


def problems(task: Task, count: int, seed: tuple[int, ...], step: int) -> list[Problem]:
    seeds = [[Stream.PROBLEM, *seed, step, number] for number in range(count)]
    return build_problems(task, "train", indices(task.size("train"), count, seed, step), seeds)


def mini_batches(groups: Sequence[_Item], count: int, seed: int, step: int) -> list[list[_Item]]:
    order = np.random.default_rng([Stream.MINI_BATCH, seed, step]).permutation(len(groups))
    return [[groups[index] for index in share] for share in np.array_split(order, count)]


@functools.lru_cache(maxsize=4)
def _epoch(size: int, seed: tuple[int, ...], epoch: int) -> Annotated[HostArray, "N"]:
    return np.random.default_rng([Stream.ORDER, *seed, epoch]).permutation(size)
