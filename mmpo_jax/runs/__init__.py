"""The run folder: its record, metrics, checkpoints and trajectories."""

from mmpo_jax.runs.settings import model_config, run_config

__all__ = ["model_config", "run_config"]
