"""The run folder: its record, metrics, checkpoints and trajectories."""

from mmpo_jax.runs.settings import model_config, open_backend, run_config

__all__ = ["model_config", "open_backend", "run_config"]
