"""Supersede: short notes on a user whose facts change, written before the question is known.

    python -m mmpo_jax.train --config=configs/supersede.py[:preset]

The default trains SmolLM2-135M with LoRA on generated conversations, in under an hour on one core. The warm start's
teacher misses most changes, and RL has to learn not to. docs/results.md has what to expect.

    even       `answer_value`, with a better teacher and all plots equally common, so that it learns retractions
    smoke      a few steps of a tiny model, with no download
    paper_3b   Qwen2.5-3B with LoRA and notes of 300 characters, for one GPU. It has never run on one

The results of `even` are from seeds 0 to 2, with `model.dtype=bfloat16` and `keep_checkpoints=40`. Each is scored
after RL, and with `--checkpoint=0`:

    TEST="--workdir RUN --config.task.options.held_out=test --config.eval.lengths=4 --config.eval.methods=agent"
    python -m mmpo_jax.evaluate $TEST --config.eval.problems=256
    python -m mmpo_jax.evaluate $TEST --config.eval.problems=64 --config.task.options.kind=kept
"""

from mmpo_jax.config import Config, from_preset

_ANCHOR = "What is true of the user now, and what is uncertain?"
_REWRITE = (
    "A new session with the user:\n{chunk}\nYour notes so far:\n{memory}\n\n"
    "Write your notes anew, in at most {limit} characters. You will later be asked about the user, and will have "
    "only these notes. Keep what still holds, and replace what has changed."
)
_ANSWER = "What you know of the user:\n{memory}\n\nThe user asks: {question}\nAnswer in a few words, or say 'unknown'."


def get_config(preset: str = "default") -> Config:
    presets = {"default": _default, "even": _even, "smoke": _smoke, "paper_3b": _paper_3b}
    return from_preset("supersede", preset, presets)


def _task(config: Config) -> None:
    config.task.update(name="supersede", reward="net", headline="correct", sessions=4)
    config.agent.update(memory_chars=72, memory_tokens=24, answer_tokens=8, empty_memory="none")
    config.agent.update(memory_prompt="{chunk}Notes: {memory}", answer_prompt="{question}\nNotes: {memory}")
    # GRPO without the division by the deviation, which would blow a small penalty up in groups with no right answer.
    config.algorithm.update(name="memagent", kl=0.0, anchor=_ANCHOR, probe_prompt="{anchor}\nNotes: {memory}")
    config.eval.update(methods=("agent", "full_context"))


def _default(config: Config) -> None:
    _task(config)
    config.update(steps=120, checkpoint_every=5)
    config.model.update(name="HuggingFaceTB/SmolLM2-135M-Instruct", lora_rank=8)
    config.agent.update(system_prompt="Note what is true of the user now.")
    config.algorithm.update(problems=4, group_size=8, probe_tokens=12)
    config.learner.update(learning_rate=2e-4, warmup_steps=3, row_tokens=512)
    config.warm_start.update(steps=80, problems=4, learning_rate=1.5e-3)
    config.eval.update(every=15, problems=64, lengths=(2, 4, 16, 48), memory_sizes=(72, 288))


def _even(config: Config) -> None:
    _default(config)
    config.steps = 45
    # A teacher that follows more changes shows how they differ from distractors, which RL is slow to find out.
    config.task.options = {"even_plots": True, "care": 0.6}
    config.algorithm.update(name="answer_value", problems=6, group_size=5)
    config.learner.learning_rate = 3e-4
    config.warm_start.steps = 100
    config.eval.update(every=0, lengths=(), memory_sizes=(), methods=("agent",))


def _smoke(config: Config) -> None:
    _task(config)
    config.update(steps=2, checkpoint_every=1)
    config.task.update(sessions=2)
    config.agent.update(memory_chars=16, memory_tokens=24)
    config.algorithm.update(name="mmpo", problems=2, group_size=4, probe_tokens=4)
    config.learner.update(learning_rate=1e-3, row_tokens=1024)
    config.warm_start.update(steps=2, problems=2, learning_rate=1e-2)
    config.eval.update(every=0, problems=4, lengths=(2, 3), memory_sizes=(8, 16))


def _paper_3b(config: Config) -> None:
    _task(config)
    config.update(steps=200)
    config.model.update(name="Qwen/Qwen2.5-3B-Instruct", dtype="bfloat16", lora_rank=32, remat=True)
    config.task.update(sessions=8, chunk_tokens=5000, options={"facts": 5, "asides": 4})
    config.agent.update(memory_chars=300, memory_tokens=128, answer_tokens=32)
    config.agent.update(memory_prompt=_REWRITE, answer_prompt=_ANSWER)
    config.algorithm.update(importance_cap=2.0)
    config.learner.update(learning_rate=1e-5, warmup_steps=10, row_tokens=8192)
    config.eval.update(every=config.checkpoint_every, lengths=(2, 8, 48), memory_sizes=(300, 7200))
