"""A config's model, ready to be checked before any weight is read.

The adapters of a run or a PEFT folder stay apart from the weights, in float32, because adding a small update to a
bfloat16 weight rounds it away. A new run that starts there with LoRA freezes them and trains new ones beside them, so
it ends with the sum of their ranks. One with `model.lora_rank=0` merges them into the float32 weights that it trains.
Of a run that trained all weights, only the norms' scales stay in float32.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax.sharding import Mesh

from mmpo_jax.backends import Policy
from mmpo_jax.backends.endpoint import UNLIMITED, Endpoint, EstimatingCodec
from mmpo_jax.backends.engine.blocks import Workload
from mmpo_jax.backends.engine.engine import Engine
from mmpo_jax.backends.engine.weights import unstack
from mmpo_jax.config import Config, check
from mmpo_jax.errors import UserError
from mmpo_jax.experiment import sizing
from mmpo_jax.experiment.sources import Source, open_source
from mmpo_jax.models import Architecture, Decoder, make_mesh
from mmpo_jax.models.sharding import check_divisible, resplit
from mmpo_jax.models.weights import Tree
from mmpo_jax.process import memory
from mmpo_jax.process.runtime import configure_process
from mmpo_jax.rollout.codec import Codec


@dataclasses.dataclass(frozen=True)
class Model:
    config: Config
    source: Source
    model: Decoder
    codec: Codec
    context: int

    def weights(self) -> Tree:
        configure_process(self.config.compile_cache)
        return self.source.weights(self.model, self.model.dtype)

    def describe(self) -> dict[str, str]:
        used = {"source": self.source.name, "fingerprint": self.source.fingerprint()}
        if self.source.checkpoint:
            used["checkpoint"] = self.source.checkpoint
        if self.source.has_adapters and self.model.dtype == "bfloat16":
            used["adapters"] = "apart"  # stored results without this come from a merged model, and are not reused
        return used

    def engine_weights(self) -> Tree:
        """`weights`, in the form that an engine needs no copy of."""
        return unstack(self.model, self.weights())

    def engine(
        self, variables: Tree | None = None, expected: Workload | None = None, *, training: bool = False
    ) -> Engine:
        """Samples from `variables`, or else from the weights that `model.name` holds.

        With `training`, the KV cache leaves room for the optimiser's state.
        """
        config = self.config
        if self.model.platform == "cpu":
            cache_bytes = sizing.cpu_cache_bytes(config, self.model, memory.machine_bytes(), training=training)
        else:
            cache_bytes = sizing.cache_bytes(config, self.model, sizing.device_memory(self.model), training=training)
        return Engine(
            self.model,
            variables or self.engine_weights(),
            self.codec,
            max_rows=config.rollout.max_rows,
            row_tokens=config.learner.row_tokens,
            context=self.context,
            cache_bytes=cache_bytes,
            expected=expected,
            draft_tokens=config.rollout.draft_tokens,
        )

    def backend(self, weights: Callable[[], Tree] | None = None, expected: Workload | None = None) -> Policy:
        """The config's endpoint, or else the engine."""
        url = self.config.endpoint.url
        if url:
            return open_endpoint(self.config, url, self.config.model.name, context=self.context)
        return self.engine(weights() if weights else None, expected)


def open_endpoint(config: Config, url: str, model: str, **options: Any) -> Endpoint:
    return Endpoint(**config.endpoint.to_dict() | {"url": url, "model": model}, **options)


def refuse_endpoint(config: Config, what: str) -> None:
    if config.endpoint.url:
        raise UserError(
            f"{what} needs the model's whole next-token distribution, which an endpoint does not give. "
            "Unset endpoint.url, and name a local model."
        )


def make_model(config: Config, architecture: Architecture, mesh: Mesh, compiled_for: str = "") -> Decoder:
    check_divisible(architecture, mesh)
    options = config.model
    model = Decoder(
        architecture,
        mesh,
        options.dtype,
        options.remat,
        options.attention,
        compiled_for,
        precision=options.matmul_precision,
    )
    if model.attention == "pallas" and model.platform not in ("tpu", "gpu"):
        raise UserError(f"model.attention=pallas needs a TPU or a GPU, and this is a {model.platform}. Set it to auto.")
    if model.attention == "cudnn" and (model.platform, model.dtype) != ("gpu", "bfloat16"):
        raise UserError("model.attention=cudnn needs a GPU and model.dtype=bfloat16. Set it to auto.")
    if model.attention == "pallas" and model.platform == "gpu":
        from mmpo_jax.kernels.pallas import gpu

        if not gpu.COMPILES:
            raise UserError(f"model.attention=pallas: {gpu.NO_BACKEND}")
    return model


def learner_model(config: Config, model: Decoder) -> Decoder:
    """The model on the split of the devices that the update takes."""
    if config.learner.tensor in (0, model.mesh.shape["tensor"]):
        return model
    mesh = resplit(model.mesh, config.learner.tensor)
    check_divisible(model.architecture, mesh)
    return model.clone(mesh=mesh)


def open_model(config: Config) -> Model:
    check(config)
    source = open_source(config)
    codec = EstimatingCodec() if config.endpoint.url else Codec(source.chat)
    model = make_model(config, source.architecture, make_mesh(**config.mesh))
    limit = UNLIMITED if config.endpoint.url else model.architecture.max_positions
    if config.model.context > limit:
        raise UserError(f"model.context is {config.model.context}, but the model has {limit} positions. Lower it.")
    return Model(config, source, model, codec, config.model.context or limit)
