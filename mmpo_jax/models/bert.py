"""The BERT encoder. Its modules bear the names that transformers gives their weights."""

from typing import Annotated

import flax.linen as nn
import jax
import jax.numpy as jnp

from mmpo_jax.kernels.arrays import Array


class Bert(nn.Module):
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    positions: int
    token_types: int
    epsilon: float
    first_position: int = 0  # RoBERTa's positions start at its pad id + 1

    @nn.compact
    def __call__(self, ids: Annotated[Array, "B T"], mask: Annotated[Array, "B T"]) -> Annotated[Array, "B T D"]:
        def embed(name: str, size: int, rows: Annotated[Array, "..."]) -> Annotated[Array, "... D"]:
            return nn.Embed(size, self.width, name=f"embeddings.{name}_embeddings")(rows)

        def dense(name: str, width: int, x: Annotated[Array, "B T X"]) -> Annotated[Array, "B T Y"]:
            return nn.Dense(width, name=name)(x)

        def norm(name: str, x: Annotated[Array, "B T D"]) -> Annotated[Array, "B T D"]:
            return nn.LayerNorm(self.epsilon, use_fast_variance=False, name=f"{name}.LayerNorm")(x)

        counted = mask & (ids != self.first_position - 1)  # RoBERTa also skips a pad token in the text
        places = jnp.maximum(self.first_position - 1 + counted * counted.cumsum(1), 0)
        x = embed("word", self.vocabulary, ids) + embed("position", self.positions, places)
        x = norm("embeddings", x + embed("token_type", self.token_types, jnp.zeros_like(ids)))
        for layer in (f"encoder.layer.{number}" for number in range(self.layers)):
            q, k, v = (
                dense(f"{layer}.attention.self.{name}", self.width, x).reshape(*ids.shape, self.heads, -1)
                for name in ("query", "key", "value")
            )
            mixed = jax.nn.dot_product_attention(q, k, v, mask=mask[:, None, None, :]).reshape(x.shape)
            x = norm(f"{layer}.attention.output", x + dense(f"{layer}.attention.output.dense", self.width, mixed))
            wide = nn.gelu(dense(f"{layer}.intermediate.dense", self.mlp_width, x), approximate=False)
            x = norm(f"{layer}.output", x + dense(f"{layer}.output.dense", self.width, wide))
        return x
