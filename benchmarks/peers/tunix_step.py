"""GRPO steps of Tunix's own learner, with its vanilla rollout and SmolLM2 loaded as its Llama 3."""

import functools
import itertools
import sys
import time
from typing import Any

import huggingface_hub
import jax
import numpy as np
import optax
import transformers
from flax import nnx
from tunix.models.llama3 import model as llama
from tunix.models.llama3 import params as llama_params
from tunix.rl import rl_cluster
from tunix.rl.grpo import grpo_learner
from tunix.rl.rollout import base_rollout

from benchmarks.peers import protocol


def load(name: str, mesh: jax.sharding.Mesh) -> Any:
    folder = huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    hub = transformers.AutoConfig.from_pretrained(folder)
    theta = hub.rope_parameters["rope_theta"]
    llama.apply_rope = functools.partial(llama.apply_rope, rope_theta=theta)  # its Llama does not pass the config's on
    config = llama.ModelConfig(
        num_layers=hub.num_hidden_layers,
        vocab_size=hub.vocab_size,
        embed_dim=hub.hidden_size,
        hidden_dim=hub.intermediate_size,
        num_heads=hub.num_attention_heads,
        head_dim=hub.head_dim,
        num_kv_heads=hub.num_key_value_heads,
        rope_theta=theta,
        norm_eps=hub.rms_norm_eps,
        weight_tying=hub.tie_word_embeddings,
    )
    return llama_params.create_model_from_safe_tensors(folder, config, mesh, dtype=jax.numpy.float32)


def main() -> None:
    job, mesh = protocol.read_job(), jax.sharding.Mesh([jax.devices()[:1]], ("fsdp", "tp"))
    # It masks by pad id, which in SmolLM2 is also the end of each message.
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"], pad_token="<empty_output>")
    # Its smallest micro-batch is a group, so groups are halved until one fits. The tokens are the same.
    group = min(job["rollouts"], job["micro_batch"])
    prompts = protocol.prompt_texts(job, tokenizer) * (job["rollouts"] // group)
    length, sampled = len(job["prompts"][0]), job["sampled_tokens"]
    config = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys([rl_cluster.Role.ACTOR, rl_cluster.Role.REFERENCE, rl_cluster.Role.ROLLOUT], mesh),
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-6)),
            eval_every_n_steps=10**6,
            max_steps=job["steps"] + 1,
            mini_batch_size=len(prompts),
            rollout_micro_batch_size=len(prompts),
            train_micro_batch_size=max(1, job["micro_batch"] // group),
        ),
        rollout_config=base_rollout.RolloutConfig(
            max_tokens_to_generate=sampled,
            max_prompt_length=length,
            kv_cache_size=length + sampled,
            temperature=1.0,
            eos_tokens=[tokenizer.pad_token_id],  # all but never sampled, so that replies take their whole budget
        ),
    )
    with jax.set_mesh(mesh):
        cluster = rl_cluster.RLCluster(actor=load(job["model"], mesh), tokenizer=tokenizer, cluster_config=config)
        learner = grpo_learner.GRPOLearner(
            cluster, grpo_learner.GRPOConfig(num_generations=group, beta=0.0), protocol.noise
        )
        times, run_step = [time.perf_counter()], learner._run_global_step

        def timed_step(*args: Any) -> None:
            run_step(*args)
            jax.block_until_ready(nnx.state(cluster.actor_trainer.model))
            times.append(time.perf_counter())
            print(f"step {len(times) - 1}: {times[-1] - times[-2]:.1f} s", file=sys.stderr)

        learner._run_global_step = timed_step
        learner.train([{"prompts": np.array(prompts)}] * (job["steps"] + 1))
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    protocol.report(["google-tunix", "jax"], peak, seconds=[end - start for start, end in itertools.pairwise(times)])


if __name__ == "__main__":
    main()
