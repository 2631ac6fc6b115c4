"""One decoder for the Llama, Qwen2 and Qwen3 families, and a sentence encoder."""

from mmpo_jax.models.architecture import Architecture
from mmpo_jax.models.decoder import Decoder
from mmpo_jax.models.loading import load
from mmpo_jax.models.lora import init_lora, merge_lora
from mmpo_jax.models.sentences import SentenceEncoder
from mmpo_jax.models.sharding import make_mesh

__all__ = ["Architecture", "Decoder", "SentenceEncoder", "init_lora", "load", "make_mesh", "merge_lora"]
