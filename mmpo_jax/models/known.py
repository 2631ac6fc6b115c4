"""The architectures of the models that presets name, so that they can be planned for with no download."""

from mmpo_jax.models.architecture import Architecture
from mmpo_jax.models.rope import Rope


def _qwen(width: int, mlp_width: int, layers: int, heads: int, kv_heads: int, *, tied: bool = False) -> Architecture:
    sizes = 151_936 if tied else 152_064, width, mlp_width, layers, heads, kv_heads, width // heads
    return Architecture(*sizes, max_positions=32_768, rope=Rope(theta=1e6), tied=tied, biased=("q", "k", "v"))


KNOWN = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": Architecture(
        49_152, 576, 1536, 30, 9, 3, 64, max_positions=8192, rope=Rope(theta=1e5), norm_epsilon=1e-5, tied=True
    ),
    "Qwen/Qwen2.5-0.5B-Instruct": _qwen(896, 4864, 24, 14, 2, tied=True),
    "Qwen/Qwen2.5-3B-Instruct": _qwen(2048, 11_008, 36, 16, 2, tied=True),
    "Qwen/Qwen2.5-7B-Instruct": _qwen(3584, 18_944, 28, 28, 4),
    "Qwen/Qwen2.5-14B-Instruct": _qwen(5120, 13_824, 48, 40, 8),
}
