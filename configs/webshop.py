"""MMPO with the consolidate agent (MEM1) in WebShop.

    python -m mmpo_jax.train --config=configs/webshop.py[:preset] [--config.task.train_data=FOLDER]

The catalogue is a small generated one unless task.train_data names WebShop's files. The default warm-starts
SmolLM2-135M with LoRA and takes a few steps on two cores. It shows the machinery, not a gain.

    smoke     a few steps of a tiny model, with no download
    paper_7b  all weights of Qwen2.5-7B on people's instructions, for a pod. It needs the files, and has never run
"""

from mmpo_jax.config import Config, from_preset
from mmpo_jax.config.scales import pod_7b, tiny_actor, two_core_actor


def get_config(preset: str = "default") -> Config:
    return from_preset("webshop", preset, {"default": _default, "smoke": _smoke, "paper_7b": _paper_7b})


def _common(config: Config) -> None:
    config.task.update(name="webshop", reward="reward", headline="reward", documents=0)
    config.agent.name = "consolidate"
    config.eval.methods = ("agent",)


def _default(config: Config) -> None:
    _common(config)
    two_core_actor(config)
    config.agent.update(observation_tokens=512, max_turns=6)


def _smoke(config: Config) -> None:
    _common(config)
    tiny_actor(config)


def _paper_7b(config: Config) -> None:
    _common(config)
    pod_7b(config)
    config.update(steps=500)
    config.task.options = {"goals": "human"}
    config.agent.memory_tokens = 1000
    config.eval.problems = 500
