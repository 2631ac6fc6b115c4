"""The largest calls that a config allows, from its sizes alone: no tokenizer and no data."""

from mmpo_jax.backends.engine.blocks import Workload
from mmpo_jax.config import Config
from mmpo_jax.errors import UserError
from mmpo_jax.experiment.sizing import training_workload


def workload(config: Config) -> Workload:
    work = training_workload(config)
    if not work.call_tokens:
        raise UserError(
            f"plan cannot know the calls of the agent {config.agent.name!r}. "
            "Give it a workload(config) hook, or set agent.name to the nearest built-in one."
        )
    return work
