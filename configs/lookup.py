"""A tiny model learns from scratch to search and to curate its context, on generated pages.

    python -m mmpo_jax.train --config=configs/lookup.py[:preset]

The default is the prune agent with DCPO, whose context holds two of its four pages. The warm start teaches the format
and a poor habit, and RL has to mend it.

    uneven       pages differ in length and use, and the teacher prunes at random, so RL has to learn when to prune
    consolidate  the consolidate agent with MMPO, on two objectives
    words        SmolLM2-135M is taught to consolidate up to 4 objectives, and is scored on up to 16. It is downloaded
    smoke        a few steps
"""

from mmpo_jax.config import Config, from_preset


def get_config(preset: str = "default") -> Config:
    presets = {"default": _default, "uneven": _uneven, "consolidate": _consolidate, "words": _words, "smoke": _smoke}
    return from_preset("lookup", preset, presets)


def _task(config: Config) -> None:
    config.update(steps=40, checkpoint_every=500, saved_groups=2)
    config.task.update(name="lookup", reward="mean_em", headline="success", objectives=4, chunk_tokens=56)
    config.agent.update(calls="letters", memory_tokens=16, task_prompt="{question}")
    config.algorithm.update(problems=8, group_size=8, kl=0.0, probe_prompt="{question}~{memory}", probe_tokens=9)
    config.rollout.update(max_rows=128)
    config.learner.update(learning_rate=3e-4, warmup_steps=5, row_tokens=1024)
    config.warm_start.update(steps=800, problems=8, learning_rate=3e-3)
    config.eval.update(every=20, problems=256, temperature=1.0, methods=("agent",))


def _default(config: Config) -> None:
    _task(config)
    config.agent.update(name="prune", live_tokens=192, prune_every=1)
    config.agent.update(observation_prompt="{id}:{observation}", memory_prompt="!")
    config.algorithm.update(name="dcpo")


def _uneven(config: Config) -> None:
    _default(config)
    config.update(steps=160)
    # Three of five pages are long, and the context holds one of those. The turns leave room for two prunes.
    config.task.update(chunk_tokens=72, options={"misses": 1, "short_pages": 2, "care": 1.0})
    config.agent.update(memory_tokens=24, max_turns=8, prune_every=2, prune_chance=0.4)
    config.warm_start.update(steps=1200, within_limits=False)
    # Partial credit or a penalty for breaking a limit teaches the model to give up early, with a guess.
    config.task.update(reward="success")
    config.agent.update(limit_penalty=0.0)


def _words(config: Config) -> None:
    _task(config)
    config.update(steps=0, checkpoint_every=20)
    config.model.update(name="HuggingFaceTB/SmolLM2-135M-Instruct", lora_rank=8)
    config.task.update(headline="mean_em", chunk_tokens=2, options={"wording": "words", "fewest": 2, "care": 1.0})
    config.agent.update(name="consolidate", calls="brackets", memory_tokens=160, system_prompt="Search.")
    config.agent.update(observation_prompt="{observation}", observation_tokens=32)
    config.algorithm.update(name="grpo", problems=4, probe_tokens=2)
    config.learner.update(learning_rate=1e-4, warmup_steps=2, row_tokens=512)
    config.warm_start.update(steps=120, problems=3, learning_rate=1.5e-3)
    config.eval.update(every=0, problems=32, temperature=0.0, lengths=(4, 8, 16))


def _consolidate(config: Config) -> None:
    _default(config)
    config.task.update(reward="em", headline="mean_em", objectives=2, chunk_tokens=8)
    config.agent.update(name="consolidate", memory_tokens=68, observation_prompt="{observation}")
    config.algorithm.update(name="mmpo", anchor="direct", problems=16)
    config.warm_start.update(problems=16)
    config.eval.update(lengths=(2, 8, 16))


def _smoke(config: Config) -> None:
    _default(config)
    config.update(steps=2)
    config.task.update(objectives=2, chunk_tokens=8)
    config.algorithm.update(problems=2, group_size=4)
    config.warm_start.update(steps=3, problems=2)
    config.eval.update(problems=8)
