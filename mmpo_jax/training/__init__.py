"""Training: supervised fine-tuning as a warm start, then RL."""

from mmpo_jax.training.exporting import export
from mmpo_jax.training.loop import Result, train
from mmpo_jax.training.sweeping import sweep
from mmpo_jax.training.trainer import Trainer
from mmpo_jax.training.update import Objective, Optimizer, TrainState
from mmpo_jax.training.update import apply as optimizer_step
from mmpo_jax.training.update import gradient as gradient_step
from mmpo_jax.training.update import start as start_state

__all__ = [
    "Objective",
    "Optimizer",
    "Result",
    "TrainState",
    "Trainer",
    "export",
    "gradient_step",
    "optimizer_step",
    "start_state",
    "sweep",
    "train",
]
