"""The run folder: its record, metrics, checkpoints and trajectories."""

from mmpo_jax import moved

__all__ = ["model_config", "open_backend", "run_config"]
__getattr__ = moved.lazy_names(__name__, dict.fromkeys(__all__, "experiment.settings"))
