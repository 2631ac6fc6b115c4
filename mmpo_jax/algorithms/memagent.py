"""MemAgent's advantage, which is Dr. GRPO's: GRPO without the division by the standard deviation."""

from mmpo_jax.algorithms.grpo import GRPO


class MemAgent(GRPO):
    """`A = r - mean` for all turns and the answer."""

    reads = GRPO.reads
    scale = False
