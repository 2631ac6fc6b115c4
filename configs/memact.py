"""DCPO with the prune agent (MemAct) on several HotpotQA questions at once, searched with BM25.

    python -m mmpo_jax.train --config=configs/memact.py[:preset]

The default cold-starts SmolLM2-135M with LoRA and takes a few steps on two cores. It shows the machinery, not a gain,
and its reward is F1, since so small a model never answers everything. `agent.pruning` chooses a baseline.

    smoke      a few steps of a tiny model on generated questions, with no download
    laptop     four questions at once, for half an hour on one core. It prunes as taught, and F1 is about 0.1
    paper_7b   all weights of Qwen2.5-7B, for a pod. It has never run
    paper_14b  the same for Qwen2.5-14B
"""

from mmpo_jax.config import Config, from_preset
from mmpo_jax.config.scales import pod_7b, tiny_actor, two_core_actor


def get_config(preset: str = "default") -> Config:
    presets = {"default": _default, "smoke": _smoke, "laptop": _laptop}
    return from_preset("memact", preset, presets | {"paper_7b": _paper_7b, "paper_14b": _paper_14b})


def _common(config: Config) -> None:
    config.task.update(name="multi_qa", objectives=2, reward="success", headline="mean_em")
    config.agent.update(name="prune", prune_every=2)
    config.algorithm.name = "dcpo"
    config.eval.update(lengths=(2, 4), methods=("agent",))


def _default(config: Config) -> None:
    _common(config)
    two_core_actor(config)
    config.task.update(reward="mean_f1", headline="mean_f1", fallback=True, options={"top_k": 1})
    config.agent.live_tokens = 768


def _smoke(config: Config) -> None:
    _common(config)
    tiny_actor(config)
    config.task.source = "generated"
    config.eval.lengths = (1, 2)


def _laptop(config: Config) -> None:
    _default(config)
    config.update(steps=16, checkpoint_every=4)
    config.task.update(objectives=4, fallback=False)
    # The warm start teaches the tools, so the prompt spends no tokens on them.
    config.agent.update(task_prompt="{question}", calls="brackets", observation_tokens=160, prune_every=1)
    config.algorithm.update(problems=2, group_size=4, probe_tokens=2)
    config.learner.update(learning_rate=2e-4, warmup_steps=2)
    config.warm_start.update(steps=60, problems=2, learning_rate=2e-3)
    config.eval.update(problems=64, lengths=())


def _paper_7b(config: Config) -> None:
    _common(config)
    pod_7b(config)
    config.agent.update(memory_tokens=1024, max_turns=40)
    config.algorithm.update(segments=16)
    config.rollout.update(temperature=0.7, max_rows=16)
    config.eval.lengths = (2, 4, 6, 8)
    config.learner.row_tokens = 24576
    config.warm_start.update(steps=338, problems=16)  # about six epochs' worth of 900 demonstrations


def _paper_14b(config: Config) -> None:
    _paper_7b(config)
    config.model.name = "Qwen/Qwen2.5-14B-Instruct"
    config.mesh.tensor = 8
