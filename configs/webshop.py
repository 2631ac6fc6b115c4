"""MMPO with the consolidate agent (MEM1) in WebShop.

    python -m mmpo_jax.train --config=configs/webshop.py[:preset] [--config.task.train_data=FOLDER]

The catalogue is a small generated one unless task.train_data names WebShop's files. The default warm-starts
SmolLM2-135M with LoRA and takes a few steps on two cores. It shows the machinery, not a gain.

    smoke     a few steps of a tiny model, with no download
    laptop    the default's model with GRPO, for about an hour on one core. Its reward rises a little
    paper_7b  all weights of Qwen2.5-7B on people's instructions, for a pod. It needs the files, and has never run
"""

from mmpo_jax.config import Config, from_preset
from mmpo_jax.config.scales import pod_7b, tiny_actor, two_core_actor


def get_config(preset: str = "default") -> Config:
    presets = {"default": _default, "smoke": _smoke, "laptop": _laptop, "paper_7b": _paper_7b}
    return from_preset("webshop", preset, presets)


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


def _laptop(config: Config) -> None:
    _default(config)
    config.update(steps=36, checkpoint_every=4)
    # The warm start teaches the tools, so the prompt spends no tokens on them. A page shows its first few products.
    config.agent.update(task_prompt="{question}", calls="brackets", memory_tokens=48, observation_tokens=160)
    config.algorithm.update(name="grpo", problems=3, group_size=6, probe_tokens=2)
    config.learner.update(learning_rate=4e-4, warmup_steps=2, row_tokens=512)
    config.learner.update(schedule="linear", schedule_steps=36, final_share=0.2)
    config.warm_start.update(steps=36, problems=2, learning_rate=2e-3)
    config.rollout.temperature = 1.0
    config.eval.problems = 9


def _paper_7b(config: Config) -> None:
    _common(config)
    pod_7b(config)
    config.update(steps=500)
    config.task.options = {"goals": "human"}
    config.agent.memory_tokens = 1000
    config.eval.problems = 500
