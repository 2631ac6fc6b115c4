"""One loader for commands, notebooks and sweeps. It imports no JAX, so that a typo is refused at once."""

from mmpo_jax.config.loading import from_preset, load_config, resolve
from mmpo_jax.config.schema import Config, check, defaults

__all__ = ["Config", "check", "defaults", "from_preset", "load_config", "resolve"]
