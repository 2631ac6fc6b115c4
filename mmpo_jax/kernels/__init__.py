"""Pure building blocks that need only jax, numpy and chex.

The array kernels compute in float32 and work under `jit`, `vmap`, `grad`, `pmap` and `shard_map`.
`fold` and `pack` run on the host.
"""

from mmpo_jax.kernels.advantages import group_advantages, mmpo_advantages, turn_advantages
from mmpo_jax.kernels.attention import forest_attention, segment_mask
from mmpo_jax.kernels.entropy import belief_entropy, logprobs_and_entropy, token_entropy
from mmpo_jax.kernels.forest import Forest, fold
from mmpo_jax.kernels.losses import clipped_loss, kl
from mmpo_jax.kernels.packing import Rows, pack

__all__ = [
    "Forest",
    "Rows",
    "belief_entropy",
    "clipped_loss",
    "fold",
    "forest_attention",
    "group_advantages",
    "kl",
    "logprobs_and_entropy",
    "mmpo_advantages",
    "pack",
    "segment_mask",
    "token_entropy",
    "turn_advantages",
]
