"""Builds a list of problems, sharing the work between hosts."""

import pickle
from collections.abc import Sequence

import numpy as np

from mmpo_jax import hosts
from mmpo_jax.rollout import Problem
from mmpo_jax.tasks.interface import Reading, Task


def build_problems(task: Task, split: str, indices: Sequence[int], seeds: Sequence[int | list[int]]) -> list[Problem]:
    """The problem of each index, drawn with its seed. Every host must call this, and gets all of them.

    Only a `Reading` that can be pickled is sent. Another problem may hold an environment, so each host builds it.
    """

    def build(number: int) -> Problem:
        return task.problem(split, indices[number], np.random.default_rng(seeds[number]))

    numbers = range(len(indices))
    if hosts.count() == 1:
        return [build(number) for number in numbers]
    sent = dict(hosts.spread(lambda number: (number, _pickled(build(number))), numbers))
    problems = []
    for number in numbers:
        data = sent.get(number)
        problems.append(build(number) if data is None else pickle.loads(data))
    return problems


def _pickled(problem: Problem) -> bytes | None:
    if not isinstance(problem, Reading):
        return None
    try:
        return pickle.dumps(problem)
    except Exception:  # a task's own fields can fail to pickle with any error
        return None
