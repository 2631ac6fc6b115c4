"""RMM: a frozen model files conversations by topic, and a reranker learns from its answers what to show it.

    python -m mmpo_jax.train --config=configs/rmm.py[:preset] [--config.task.eval_data=locomo10.json]

The default runs the paper's ablation with SmolLM2-360M on one conversation, which is generated unless you name a file.
It shows the machinery, and docs/results.md has the results of `locomo`.

    locomo  SmolLM2-135M learns on eight conversations of LoCoMo's file, and is scored on the last two
    smoke   a tiny model and hashed words, with no download
    chat    what `python -m mmpo_jax.chat` uses
    paper   all conversations of a file, with the paper's reranker, for a large or served model. It has never run
"""

from mmpo_jax.config import Config, from_preset

_METHODS = ("no_memory", "full_context", "rag", "topics_only", "reranker_only", "rmm")
_TOPICS = (
    "{chunk}\n\nList what is worth remembering about {speakers}. Write one line for each topic: a short sentence, "
    "then the numbers of its turns in brackets. If there is nothing, write: none"
)
_ANSWER = "From earlier conversations:\n{memory}\n\nQuestion: {question}\nAnswer in a few words, or say 'unknown'."


def get_config(preset: str = "default") -> Config:
    presets = {"default": _default, "locomo": _locomo, "smoke": _smoke, "chat": _chat, "paper": _paper}
    return from_preset("rmm", preset, presets)


def _chat(config: Config) -> None:
    config.model.update(name="HuggingFaceTB/SmolLM2-360M-Instruct")
    config.task.update(name="conversations", chunk_tokens=512)
    config.agent.update(name="reflective", memory_tokens=96, observation_tokens=128, answer_tokens=128)
    config.eval.update(methods=_METHODS)


def _default(config: Config) -> None:
    _chat(config)
    config.update(steps=4)
    config.model.update(context=2048)
    config.task.update(sessions=24, options={"conversations": 1})
    config.agent.update(answer_tokens=16, answer_prompt=_ANSWER)
    config.algorithm.update(problems=4)
    config.eval.update(every=0, problems=4)


def _locomo(config: Config) -> None:
    _default(config)
    config.update(steps=50)
    config.model.update(name="HuggingFaceTB/SmolLM2-135M-Instruct")
    config.task.update(headline="recall", chunk_tokens=256, options={"conversations": 0, "held_out_conversations": 2})
    config.agent.update(memory_tokens=48, observation_tokens=96, answer_tokens=12, memory_prompt=_TOPICS)
    # The speakers' names alone make two texts similar by about 0.4, so both thresholds are above their defaults.
    config.agent.update(options={"covers": 0.6, "merges": 0.8})
    config.agent.options.update(attribution="likelihood", margin=10.0, scale=40.0, found_by="turns")
    config.agent.options.update(unnumbered="first_sentence")
    config.algorithm.update(problems=16)
    config.eval.update(problems=400, methods=("rag", "topics_only", "reranker_only", "rmm"))


def _smoke(config: Config) -> None:
    _default(config)
    config.update(steps=2)
    config.model.update(name="tiny", context=1024)
    config.bank.update(encoder="words")
    config.task.update(sessions=4, chunk_tokens=256)
    config.agent.update(memory_tokens=8, observation_tokens=48, answer_tokens=8, options={"shown": 2, "batch": 2})
    config.algorithm.update(problems=2)
    config.eval.update(problems=2)


def _paper(config: Config) -> None:
    _default(config)
    config.update(steps=100)
    config.model.update(name="Qwen/Qwen2.5-7B-Instruct", dtype="bfloat16", context=0)
    config.task.update(chunk_tokens=4096, options={"conversations": 0})
    config.agent.update(memory_tokens=1024, observation_tokens=1024, answer_tokens=64)
    config.agent.update(options={"scale": 1.0, "baseline": "0.5", "rate": 1e-3, "decay": 0.0})
    config.eval.update(problems=100)
