"""RULER's generated tasks, with the overwrite agent.

    python -m mmpo_jax.evaluate --config=configs/ruler.py[:preset] --config.task.options.kind=multi_key

The kinds are single, multi_key, multi_value, multi_query, variable_tracking and frequent_words. The presets, their
models and their costs are those of hotpot.py, whose runs are scored on these tasks with --config.model.name=RUN.
"""

from mmpo_jax.config import Config, defaults, load_config
from mmpo_jax.errors import UserError, suggest

_PRESETS = ("default", "smoke", "small", "one_gpu", "paper_7b", "paper_14b")


def get_config(preset: str = "default") -> Config:
    if preset not in _PRESETS:
        raise UserError(f"The config ruler has no preset {preset!r}. {suggest(preset, _PRESETS)}")
    config = load_config(f"hotpot:{preset}")
    config.name = defaults().name
    config.task.update(name="ruler", reward="f1", headline="found")
    if preset != "smoke":  # room for four UUIDs
        config.agent.answer_tokens = max(config.agent.answer_tokens, 160)
    return config
