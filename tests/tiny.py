"""The tiny model and its configs, shared by the tests."""

import dataclasses
import functools
import math

import jax
import numpy as np
import pytest

from mmpo_jax.backends.engine.engine import Engine
from mmpo_jax.config import defaults, load_config
from mmpo_jax.experiment.building import make_credit
from mmpo_jax.experiment.sources import open_source
from mmpo_jax.models import Decoder, init_lora, make_mesh
from mmpo_jax.models.tokenizer import tiny_tokenizer
from mmpo_jax.rollout.codec import Codec


@functools.cache
def model(mesh=(1, 1, 1), lora=False, **options):
    if math.prod(mesh) > jax.device_count():
        pytest.skip(f"this accelerator has fewer than {math.prod(mesh)} devices")
    config = defaults()
    config.model.tiny.width = 32
    source = open_source(config)
    decoder = Decoder(source.architecture, make_mesh(*mesh), **options)
    variables = source.weights(decoder, "float32")
    # At its initial scale the model only repeats its last token.
    variables["params"]["layers"] = jax.tree.map(lambda w: 4 * w if w.ndim == 3 else w, variables["params"]["layers"])
    if lora:
        adapters = init_lora(jax.random.key(1), decoder.architecture, 2, decoder.mesh)
        variables["lora"] = {name: weight + 0.05 for name, weight in adapters.items()}
    return decoder, variables


def codec(stop_ids=None):
    chat = tiny_tokenizer()
    return Codec(chat if stop_ids is None else chat._replace(stop_ids=frozenset(stop_ids)))


def engine(stop_ids=None, mesh=(1, 1, 1), lora=False, **options):
    return Engine(*model(mesh, lora), codec(stop_ids), **options)


def plain_logprobs(decoder, variables, prompt, ids, temperature=1.0):
    """The whole distribution before each of `ids`, from the call as a sequence of its own."""
    sequence = np.concatenate([prompt, ids]).astype(np.int32)
    logits = _apply(decoder, variables, np.pad(sequence, (0, -len(sequence) % 128))[None])[0]
    return jax.nn.log_softmax(logits / temperature)[len(prompt) - 1 : len(sequence) - 1]


_apply = jax.jit(lambda decoder, variables, ids: decoder.apply(variables, ids), static_argnums=0)


def smoke(config="hotpot", **overrides):
    return load_config(f"{config}:smoke", {key.replace("__", "."): value for key, value in overrides.items()})


def samples(groups, reward, seed=(), **overrides):
    """Credits the groups by a reward, with GRPO unless `overrides` say otherwise. Returns the calls to train."""
    config = smoke(**{"algorithm__name": "grpo", **overrides})
    credit = dataclasses.replace(make_credit(config, ["f1"]), reward=reward)
    credit.begin_step(seed)
    credit.assign(groups)
    return credit.samples(groups)
