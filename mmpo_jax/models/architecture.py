"""A decoder's sizes and options, as a checkpoint's config.json states them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mmpo_jax.errors import UserError
from mmpo_jax.models.rope import Rope

FAMILIES = ("llama", "qwen2", "qwen3")


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A decoder's sizes and options.

    Attributes:
        vocabulary: the number of token ids.
        width: the hidden size.
        mlp_width: the MLP's intermediate size.
        layers: the number of transformer layers.
        heads: the number of query heads.
        kv_heads: the number of key/value heads.
        head_width: the size of each head.
        max_positions: the longest context, in tokens.
        rope: the rotary position embedding.
        norm_epsilon: RMSNorm's epsilon.
        tied: whether the input embedding is also the output head.
        biased: the names of the projections that have a bias.
        qk_norm: whether queries and keys are normalised, as in Qwen3.
    """

    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    max_positions: int
    rope: Rope = dataclasses.field(default_factory=Rope)
    norm_epsilon: float = 1e-6
    tied: bool = False
    biased: tuple[str, ...] = ()
    qk_norm: bool = False

    @classmethod
    def from_hub_config(cls, config: Mapping[str, Any], name: str) -> "Architecture":
        """The architecture that a transformers config describes, with transformers' defaults for missing keys.

        Args:
            config: the content of config.json.
            name: the model's name, for error messages.

        Raises:
            UserError: if a size is missing, or an option that would change the logits is not supported.
        """
        family = config.get("model_type")
        if family not in FAMILIES:
            raise UserError(f"Model {name!r} has model_type {family!r}. Choose a model of type {', '.join(FAMILIES)}.")
        unsupported = {
            "hidden_act": config.get("hidden_act", "silu") not in ("silu", "swish"),
            "layer_types": set(config.get("layer_types") or ()) - {"full_attention"},
            "quantization_config": config.get("quantization_config"),
            "rope_interleaved": config.get("rope_interleaved"),
            "use_sliding_window": config.get("use_sliding_window"),
        }
        for key, refused in unsupported.items():
            if refused:
                raise UserError(f"Model {name!r} sets {key}={config[key]!r}, which is not supported. Choose another.")
        attention_biases = ("q", "k", "v", "o") if config.get("attention_bias") else ()
        mlp_biases = ("gate", "up", "down") if family == "llama" and config.get("mlp_bias") else ()
        try:
            heads = config["num_attention_heads"]
            width = config["hidden_size"]
            max_positions = config.get("max_position_embeddings", 2048 if family == "llama" else 32768)
            rope = Rope.from_hub_config(config, max_positions, name)
            return cls(
                vocabulary=config["vocab_size"],
                width=width,
                mlp_width=config["intermediate_size"],
                layers=config["num_hidden_layers"],
                heads=heads,
                kv_heads=config.get("num_key_value_heads") or heads,
                head_width=config.get("head_dim") or (128 if family == "qwen3" else width // heads),
                max_positions=max(max_positions, rope.reach),
                rope=rope,
                norm_epsilon=config.get("rms_norm_eps", 1e-6),
                tied=config.get("tie_word_embeddings", False),
                biased=("q", "k", "v") if family == "qwen2" else attention_biases + mlp_biases,
                qk_norm=family == "qwen3",
            )
        except KeyError as error:
            raise UserError(f"The config.json of model {name!r} lacks {error}. Save the model again.") from None

    def to_hub_config(self) -> dict[str, Any]:
        """The content of a config.json from which transformers builds this architecture."""
        if self.qk_norm:
            family = "qwen3"
        elif self.biased == ("q", "k", "v"):
            family = "qwen2"
        else:
            family = "llama"
        return {
            "architectures": [f"{family.title()}ForCausalLM"],
            "model_type": family,
            "vocab_size": self.vocabulary,
            "hidden_size": self.width,
            "intermediate_size": self.mlp_width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_width,
            "max_position_embeddings": self.max_positions,
            "rms_norm_eps": self.norm_epsilon,
            "tie_word_embeddings": self.tied,
            "attention_bias": "o" in self.biased,
            "mlp_bias": "up" in self.biased,
            **self.rope.to_hub_config(),
        }
