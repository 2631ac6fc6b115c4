"""Stores transformers' logits in tests/models/expected/, so that the tests need no torch.

Run it with torch and transformers installed: python tests/models/make_expected.py
"""

import json
import pathlib
import shutil

import numpy as np
import torch
import transformers

FOLDER = pathlib.Path(__file__).parent / "expected"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {
    "vocab_size": 48,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCH}
MODELS = {
    "llama2": ("llama", {"num_key_value_heads": 4, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "llama3": ("llama", {"head_dim": 16, "tie_word_embeddings": True, "rope_parameters": LLAMA3}),
    "llama_biased": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 1e-2}),
    "qwen2": ("qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "qwen2_yarn": (
        "qwen2",
        {"hidden_size": 48, "rope_parameters": {"rope_type": "yarn", "rope_theta": 50.0, **STRETCH}},
    ),
    "qwen3": ("qwen3", {"head_dim": 8, "tie_word_embeddings": True}),
}


def store_random(name, family, options):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SIZES | options))
    for key, weight in model.named_parameters():  # biases start at 0 and norms at 1, which would hide mistakes
        weight.normal_("norm" in key, 0.3)
    model.save_pretrained(FOLDER / name, max_shard_size="12KB" if name == "qwen2" else "1GB")
    (FOLDER / name / "generation_config.json").unlink()
    ids = torch.randint(SIZES["vocab_size"], (2, 40))
    np.savez(FOLDER / name / "logits.npz", ids=ids, logits=model(ids).logits)


def store_real():
    chat = [{"role": "user", "content": "Which river flows through Cairo, and into which sea?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    logits = model(ids).logits[0]
    columns = torch.cat([torch.arange(0, logits.shape[1], 199), logits.argmax(-1)])
    greedy = model.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :]
    np.savez(FOLDER / "smollm2.npz", ids=ids, columns=columns, logits=logits[:, columns], greedy=greedy)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    shutil.rmtree(FOLDER, ignore_errors=True)
    for name, (family, options) in MODELS.items():
        store_random(name, family, options)
    store_real()
    versions = {"transformers": transformers.__version__, "torch": torch.__version__}
    (FOLDER / "versions.json").write_text(json.dumps(versions) + "\n")
