"""Every config key, with its default and its allowed values. docs/configs.md explains them."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import ml_collections

from mmpo_jax.config.addresses import check_address
from mmpo_jax.errors import UserError, suggest

Config: TypeAlias = ml_collections.ConfigDict

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"

_DEFAULTS = {
    "name": "run",
    "seed": 0,
    "steps": 100,
    "checkpoint_every": 10,
    "keep_checkpoints": 2,
    "saved_groups": 8,
    "audit": True,
    "profile_step": 0,
    "compile_cache": "~/.cache/mmpo_jax/compiled",
    "mesh": {"data": 1, "fsdp": 1, "tensor": 1},
    "model": {
        "name": "tiny",
        "dtype": "float32",
        "lora_rank": 0,
        "remat": False,
        "attention": "auto",
        "matmul_precision": "default",
        "context": 0,
        "tiny": {"layers": 2, "width": 64, "heads": 4, "kv_heads": 2},
    },
    "endpoint": {"url": "", "concurrency": 8, "seconds": 120.0, "retries": 4, "reasoning_tokens": 0},
    "judge": {"url": "", "model": "", "temperature": 0.0},
    "bank": {"encoder": ENCODER},
    "task": {
        "name": "hotpot",
        "train_data": "",
        "eval_data": "",
        "source": "hotpotqa",
        "fallback": False,
        "reward": "f1",
        "headline": "f1",
        "first_answer_only": False,
        "documents": 10,
        "chunk_tokens": 512,
        "objectives": 0,
        "sessions": 0,
        "corpus": "",
        "retrieval_url": "",
        "options": {},
    },
    "agent": {
        "name": "overwrite",
        "layout": "shared",
        "memory_tokens": 128,
        "memory_chars": 0,
        "answer_tokens": 32,
        "system_prompt": "",
        "memory_prompt": "",
        "answer_prompt": "",
        "answer_after": "",
        "empty_memory": "Nothing yet.",
        "task_prompt": "",
        "observation_prompt": "",
        "observation_tokens": 1000,
        "calls": "auto",
        "max_turns": 0,
        "pruning": "learned",
        "prune_every": 5,
        "live_tokens": 20_000,
        "limit_penalty": 0.1,
        "options": {},
    },
    "algorithm": {
        "name": "mmpo",
        "problems": 8,
        "group_size": 8,
        "mini_batches": 1,
        "segments": 0,
        "turn_bonus": "belief_entropy",
        "alpha": 1.0,
        "tie_floor": 0.0,
        "shuffle_bonus": False,
        "anchor": "progress_gap",
        "probe_prompt": "",
        "probe_tokens": 32,
        "clip_low": 0.2,
        "clip_high": 0.2,
        "dual_clip": 3.0,
        "kl": 0.001,
        "importance_cap": 0.0,
        "auto_importance": True,
    },
    "rollout": {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "max_rows": 64, "act_seconds": 60.0},
    "learner": {
        "learning_rate": 1e-6,
        "warmup_steps": 0,
        "weight_decay": 0.01,
        "clip_norm": 1.0,
        "row_tokens": 2048,
        "tensor": 0,
        "max_skipped": 3,
    },
    "warm_start": {"steps": 0, "problems": 8, "learning_rate": 1e-5, "transcripts": ""},
    "eval": {
        "every": 10,
        "problems": 128,
        "temperature": 0.0,
        "top_p": 1.0,
        "lengths": (),
        "memory_sizes": (),
        "methods": ("agent", "full_context", "no_memory"),
        "samples": 5,
        "yarn_factor": 0.0,
    },
}
_METHODS = ("agent", "full_context", "no_memory", "best_of_n")
EXPERIENCE_METHODS = ("romerl", "memrl", "rag", "no_memory")
# The agents whose model stays frozen while a bank learns, and the methods that their runs compare.
FROZEN = {
    "reflective": ("rmm", "reranker_only", "topics_only", "rag", "full_context", "no_memory"),
    "experience": EXPERIENCE_METHODS,
}

_CHOICES = {
    "agent.layout": ("shared", "paper"),
    "agent.calls": ("auto", "json", "brackets", "letters", "plain"),
    "agent.pruning": ("learned", "none", "window", "scheduled"),
    "algorithm.name": ("mmpo", "grpo", "memagent", "dcpo"),
    "model.attention": ("auto", "portable", "dense", "cudnn", "pallas"),
    "model.matmul_precision": ("default", "highest"),
    "model.dtype": ("float32", "bfloat16"),
    "task.source": ("hotpotqa", "generated"),
}

# Any other number must be at least 0.
_RANGES: list[tuple[str, Callable[[float], bool], str]] = [
    ("at least 2, since a rollout is judged against the others of its group", lambda x: x >= 2, "algorithm.group_size"),
    ("above 0 and at most 1", lambda x: 0 < x <= 1, "rollout.top_p eval.top_p"),
    ("above 1, or 0 for none", lambda x: x > 1 or x == 0, "algorithm.dual_clip eval.yarn_factor"),
    ("at least 2", lambda x: x >= 2, "eval.samples"),
    ("above 0, or -1 for all remaining devices", lambda x: x > 0 or x == -1, "mesh.data mesh.fsdp mesh.tensor"),
    ("from 0 to 4294967295", lambda x: 0 <= x < 2**32, "seed"),
    (
        "above 0",
        lambda x: x > 0,
        "checkpoint_every keep_checkpoints model.tiny.layers model.tiny.width model.tiny.heads model.tiny.kv_heads "
        "task.chunk_tokens agent.memory_tokens agent.answer_tokens algorithm.problems algorithm.mini_batches "
        "algorithm.probe_tokens rollout.temperature rollout.max_rows rollout.act_seconds learner.clip_norm "
        "learner.row_tokens learner.max_skipped warm_start.problems eval.problems "
        "agent.observation_tokens agent.prune_every endpoint.concurrency endpoint.seconds",
    ),
]


def defaults() -> Config:
    """A config with every key. `task.options` and `agent.options` take keys of your own."""
    return Config(_DEFAULTS)


def flatten(config: Config | Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Config | Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def check(config: Config) -> None:
    """Refuses unknown keys and impossible values."""
    values, known = dict(flatten(config)), dict(flatten(_DEFAULTS))
    for key in values:
        if key not in known and not is_option(key):
            raise UserError(f"The config has no key {key!r}. {suggest(key, known)}")
    for key, default in known.items():
        if (value := values.get(key)) is None:
            raise UserError(f"The config lacks {key}. Start from mmpo_jax.config.defaults(), and set no key to None.")
        if key in _CHOICES and value not in _CHOICES[key]:
            raise UserError(f"{key} cannot be {value!r}. {suggest(value, _CHOICES[key])}")
        if type(default) in (int, float):
            rules = ((rule, holds) for rule, holds, keys in _RANGES if key in keys.split())
            rule, holds = next(rules, ("at least 0", lambda x: x >= 0))
            if not (math.isfinite(value) and holds(value)):
                raise UserError(f"{key} is {value}. Make it {rule}.")
    if config.algorithm.mini_batches > config.algorithm.problems:
        raise UserError("algorithm.mini_batches is above algorithm.problems, and a group is never split. Lower it.")
    for key in ("eval.lengths", "eval.memory_sizes"):
        if not all(type(size) is int and size > 0 for size in values[key]):
            raise UserError(f"{key} is {values[key]}. Give whole numbers above 0, such as 50,100,200.")
    if config.eval.memory_sizes and not config.agent.memory_chars:
        raise UserError("eval.memory_sizes varies agent.memory_chars, which is 0. Set that, or give no sizes.")
    for method in config.eval.methods or [""]:
        if method not in (methods := FROZEN.get(config.agent.name, _METHODS)):
            raise UserError(f"eval.methods cannot hold {method!r}. {suggest(str(method), methods)}")
    for key in ("endpoint.url", "judge.url"):
        if values[key]:
            check_address(key, values[key], "/v1")
    if bool(config.judge.url) != bool(config.judge.model):
        raise UserError("A judge needs both judge.url and judge.model. Set both, or neither.")
    tiny = config.model.tiny
    if tiny.width % (2 * tiny.heads) or tiny.heads % tiny.kv_heads:
        raise UserError("model.tiny.width must be a multiple of twice its heads, and its heads one of its kv_heads.")


def length_unit(task: Config | Mapping[str, Any]) -> str:
    """The key of `task` that `eval.lengths` varies."""
    return next((unit for unit in ("objectives", "sessions") if task[unit]), "documents")


def is_option(key: str) -> bool:
    return key.startswith(("task.options.", "agent.options."))
