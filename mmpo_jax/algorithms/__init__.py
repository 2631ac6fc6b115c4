"""From rollouts to advantages. Each algorithm is one file, and uses only what one outside the package can."""

from mmpo_jax.algorithms.base import Advantage, Algorithm, Group, outcome_advantages
from mmpo_jax.algorithms.dcpo import DCPO, draw_segments
from mmpo_jax.algorithms.grpo import GRPO
from mmpo_jax.algorithms.memagent import MemAgent
from mmpo_jax.algorithms.mmpo import MMPO
from mmpo_jax.algorithms.probe import Probe

__all__ = [
    "DCPO",
    "GRPO",
    "MMPO",
    "Advantage",
    "Algorithm",
    "Group",
    "MemAgent",
    "Probe",
    "draw_segments",
    "outcome_advantages",
]
