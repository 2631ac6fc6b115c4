"""Writes a model as a folder that transformers loads."""

import json
import pathlib

import jax
import numpy as np
import safetensors.numpy

from mmpo_jax.models.architecture import Architecture
from mmpo_jax.models.lora import merge_lora
from mmpo_jax.models.tokenizer import ChatTokenizer
from mmpo_jax.models.weights import Tree, describe


def save(folder: pathlib.Path, architecture: Architecture, variables: Tree, chat: ChatTokenizer) -> None:
    """Adapters are merged into the weights, and a tied head stays tied."""
    params, tensors = merge_lora(variables)["params"], dict[str, np.ndarray]()
    for weight, array in zip(jax.tree.leaves(describe(architecture)), jax.tree.leaves(params), strict=True):
        if "{}" in weight.hub_name:
            tensors |= {weight.hub_name.format(index): layer for index, layer in enumerate(np.asarray(array))}
        else:
            tensors[weight.hub_name] = np.asarray(array)
    config = {
        **architecture.to_hub_config(),
        "dtype": params["embed"].dtype.name,
        "eos_token_id": sorted(chat.stop_ids),
    }
    chat.tokenizer.save_pretrained(folder)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
