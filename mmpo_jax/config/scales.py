"""The sizes that the configs of acting agents share."""

from mmpo_jax.config.schema import Config


def tiny_actor(config: Config) -> None:
    config.update(steps=2, checkpoint_every=1)
    config.agent.update(memory_tokens=64, observation_tokens=32, task_prompt="{question}")
    config.algorithm.update(problems=2, group_size=4, probe_tokens=8, kl=0.0)
    config.learner.update(learning_rate=1e-3, row_tokens=1024)
    config.warm_start.update(steps=3, problems=2, learning_rate=1e-2)
    config.eval.update(every=0, problems=4)


def two_core_actor(config: Config) -> None:
    config.update(steps=3, checkpoint_every=2)
    config.model.update(name="HuggingFaceTB/SmolLM2-135M-Instruct", lora_rank=8)
    config.agent.update(memory_tokens=64, observation_tokens=96, system_prompt="You use tools.")
    config.algorithm.update(problems=2, group_size=4, anchor="direct", probe_tokens=16, kl=0.0)
    config.rollout.update(temperature=0.7)
    config.learner.update(learning_rate=5e-5, row_tokens=1024)
    config.warm_start.update(steps=20, problems=1, learning_rate=3e-3)
    config.eval.update(every=0, problems=8)


def pod_7b(config: Config) -> None:
    config.mesh.update(fsdp=-1, tensor=4)
    config.model.update(name="Qwen/Qwen2.5-7B-Instruct", dtype="bfloat16", remat=True)
    config.algorithm.update(problems=128, group_size=8, probe_tokens=128)
    config.learner.update(learning_rate=1e-6, row_tokens=16384)
