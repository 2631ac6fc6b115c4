"""MMPO with the overwrite agent on RULER-HotpotQA.

    python -m mmpo_jax.train --config=configs/hotpot.py[:preset]

The default warm-starts SmolLM2-135M with LoRA and takes a few MMPO steps, in under 10 minutes and 8 GB on two cores.
Expect the warm start to teach the format. So few steps and questions show the machinery, not a gain in F1.

    smoke      a few steps of a tiny model on generated questions, with no download
    documents  the default's model on your own files, which docs/data.md describes
    laptop     the default's model learns to keep its best answer so far: about two hours on two cores
    small      Qwen2.5-0.5B with LoRA, for a Colab GPU or TPU
    one_gpu    Qwen2.5-7B with LoRA over a frozen bfloat16 base, for one 80 GB GPU
    paper_7b   all weights of Qwen2.5-7B in the paper's layout, for a pod
    paper_14b  the same for Qwen2.5-14B
    memagent   for `evaluate`: the released MemAgent model by its own protocol, with prompt files that you supply

The last five have never run on an accelerator. MMPO's hyperparameters are unknown to us, so the paper presets
borrow MemAgent's.

`memagent` samples its answers, and scores them by `sub_em` against the first gold one. Put MemAgent's own texts in
memagent/memory_prompt.txt, answer_prompt.txt and empty_memory.txt; their `{prompt}` is read as `{question}`. The
published scores do not compare with ours: they are on other readings, and leave out the questions that Qwen2.5-7B
answers with no context.
"""

from mmpo_jax.config import Config, from_preset


def get_config(preset: str = "default") -> Config:
    return from_preset("hotpot", preset, _PRESETS)


def _default(config: Config) -> None:
    config.update(steps=3, checkpoint_every=2)
    config.model.update(name="HuggingFaceTB/SmolLM2-135M-Instruct", lora_rank=8)
    config.task.update(documents=3, chunk_tokens=256, fallback=True)
    config.agent.update(memory_tokens=64, answer_tokens=16, system_prompt="You keep notes.")
    config.algorithm.update(problems=2, group_size=4, probe_tokens=16, kl=0.0)
    config.rollout.update(temperature=0.7)
    config.learner.update(learning_rate=5e-5, row_tokens=1024)
    config.warm_start.update(steps=10, problems=2, learning_rate=2e-3)
    config.eval.update(every=0, problems=8)


def _smoke(config: Config) -> None:
    config.update(steps=3, checkpoint_every=1)
    config.task.update(source="generated", documents=2, chunk_tokens=128)
    config.agent.update(memory_tokens=24, answer_tokens=16)
    config.algorithm.update(problems=2, group_size=4, probe_tokens=8)
    config.learner.update(learning_rate=1e-3, row_tokens=1024)
    config.warm_start.update(steps=4, problems=2, learning_rate=1e-2)
    config.eval.update(every=2, problems=4)


def _documents(config: Config) -> None:
    _default(config)
    config.task.update(name="documents", fallback=False)


def _laptop(config: Config) -> None:
    _default(config)
    config.update(steps=160, checkpoint_every=10)
    config.task.fallback = False
    # The warm start teaches what to do, so the prompts spend few tokens on instructions.
    # A small model reads better with the question last, and confuses two prompts that end alike.
    config.agent.memory_prompt = "{chunk}\n\nNotes: {memory}\n\nQuestion: {question}"
    config.agent.answer_prompt = "Question: {question}\n\nNotes: {memory}\n\nBox it."
    # So small a model learns to copy sentences, but not to choose them. Its memory is its best answer so far.
    config.agent.update(taught_memory="answer", memory_tokens=16)
    config.algorithm.update(name="answer_value", problems=4, group_size=12)
    config.rollout.temperature = 1.0
    config.learner.update(learning_rate=5e-4, warmup_steps=2, row_tokens=512)
    config.learner.update(schedule="linear", schedule_steps=160, final_share=0.1)
    config.warm_start.steps = 36
    config.eval.problems = 100


def _small(config: Config) -> None:
    config.update(steps=100)
    config.model.update(name="Qwen/Qwen2.5-0.5B-Instruct", lora_rank=16, remat=True)
    config.task.update(documents=20, chunk_tokens=1000)
    config.agent.update(memory_tokens=192)
    config.learner.update(learning_rate=2e-5, warmup_steps=5, row_tokens=4096)
    config.warm_start.update(steps=50, learning_rate=5e-4)


def _one_gpu(config: Config) -> None:
    config.update(steps=200)
    config.model.update(name="Qwen/Qwen2.5-7B-Instruct", dtype="bfloat16", lora_rank=32, remat=True)
    config.task.update(documents=100, chunk_tokens=5000)
    config.agent.update(memory_tokens=1024, answer_tokens=256)
    config.algorithm.update(importance_cap=2.0)
    config.rollout.max_rows = 128
    config.learner.update(learning_rate=1e-5, warmup_steps=10, row_tokens=16384)


def _paper_7b(config: Config) -> None:
    config.update(steps=400)
    config.mesh.update(fsdp=-1, tensor=4)
    config.model.update(name="Qwen/Qwen2.5-7B-Instruct", dtype="bfloat16", remat=True)
    config.task.update(documents=200, chunk_tokens=5000, reward="em", headline="sub_em")
    config.agent.update(layout="paper", memory_tokens=1024, answer_tokens=1024)
    config.algorithm.update(problems=128, group_size=16, mini_batches=16, probe_tokens=128)
    config.rollout.max_rows = 48
    config.learner.update(learning_rate=1e-6, warmup_steps=20, row_tokens=16384)
    config.eval.update(temperature=0.7, top_p=0.95, yarn_factor=4.0, lengths=tuple(50 << n for n in range(10)))


def _paper_14b(config: Config) -> None:
    _paper_7b(config)
    config.model.name = "Qwen/Qwen2.5-14B-Instruct"
    config.mesh.tensor = 8
    config.algorithm.problems = 256


def _memagent(config: Config) -> None:
    _paper_7b(config)
    config.mesh.update(fsdp=1, tensor=1)
    config.model.name = "BytedTsinghua-SIA/RL-MemoryAgent-7B"
    config.task.first_answer_only = True
    config.agent.update({key: f"file:memagent/{key}.txt" for key in ("memory_prompt", "answer_prompt", "empty_memory")})
    config.agent.answer_after = "the answer is"
    config.eval.methods = ("agent",)


_PRESETS = {
    "default": _default,
    "smoke": _smoke,
    "documents": _documents,
    "laptop": _laptop,
    "small": _small,
    "one_gpu": _one_gpu,
    "paper_7b": _paper_7b,
    "paper_14b": _paper_14b,
    "memagent": _memagent,
}
