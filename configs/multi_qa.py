"""MMPO with the consolidate agent (MEM1) on several HotpotQA questions at once, searched with BM25.

    python -m mmpo_jax.train --config=configs/multi_qa.py[:preset]

The default warm-starts SmolLM2-135M with LoRA and takes a few steps on two cores. It shows the machinery, not a gain.

    smoke     a few steps of a tiny model on generated questions, with no download
    paper_7b  all weights of Qwen2.5-7B, for a pod. It has never run. Set task.retrieval_url for the paper's retriever
"""

from mmpo_jax.config import Config, from_preset
from mmpo_jax.config.scales import pod_7b, tiny_actor, two_core_actor


def get_config(preset: str = "default") -> Config:
    return from_preset("multi_qa", preset, {"default": _default, "smoke": _smoke, "paper_7b": _paper_7b})


def _common(config: Config) -> None:
    config.task.update(name="multi_qa", objectives=2, reward="em", headline="mean_em")
    config.agent.name = "consolidate"
    config.eval.update(lengths=(2, 4), methods=("agent",))


def _default(config: Config) -> None:
    _common(config)
    two_core_actor(config)
    config.task.update(reward="f1", headline="mean_f1", fallback=True, options={"top_k": 1})


def _smoke(config: Config) -> None:
    _common(config)
    tiny_actor(config)
    config.task.source = "generated"
    config.eval.lengths = (1, 2)


def _paper_7b(config: Config) -> None:
    _common(config)
    pod_7b(config)
    config.update(steps=500)
    config.agent.memory_tokens = 1000
    config.eval.lengths = (2, 8, 16)
