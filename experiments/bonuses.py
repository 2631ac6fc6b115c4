"""Other turn bonuses than the paper's, for `algorithm.turn_bonus=experiments.bonuses:NAME`."""

import numpy as np

from mmpo_jax.rollout import Episode
from mmpo_jax.training.credit import belief_entropy


def entropy_change(episode: Episode) -> list[float]:
    """Rewards what a turn adds to the clarity of the turn before it."""
    return np.diff(belief_entropy(episode), prepend=0).tolist()
