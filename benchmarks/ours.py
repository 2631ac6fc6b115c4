"""Times the product's own training step, and counts the FLOPs that it cannot avoid."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from benchmarks import measure
from mmpo_jax.checkup.roofline import Work, forward_work
from mmpo_jax.experiment.building import Experiment
from mmpo_jax.models import Architecture
from mmpo_jax.process import compiling
from mmpo_jax.rollout import Episode
from mmpo_jax.training.trainer import Trainer


def time_steps(experiment: Experiment, steps: int) -> dict[str, Any]:
    """One step that compiles, then `steps` steady ones. With none, the first stands in, compile time and all."""
    trainer, rows = Trainer(experiment), []
    for step in range(1, steps + 2):
        host_started = time.thread_time()
        with compiling.watch() as compiles:
            row, groups = trainer.rl_step(step)  # it returns the gradient norm, so the update has finished
        rows.append({**row, "host": time.thread_time() - host_started, "programs": len(compiles.programs)})
    first, *steady = rows
    median = {name: statistics.median(row[name] for row in steady or rows) for name in first}
    config, architecture = experiment.config, experiment.model.architecture
    episodes = [episode for group in groups for episode in group]
    passes = {"all_weights": not config.model.lora_rank, "reference": config.algorithm.kl > 0}
    result = {
        "seconds": median["seconds"],
        "steps": [row["seconds"] for row in steady],
        "first_step_seconds": first["seconds"],
        "compile_seconds": sum(row["seconds/compile"] for row in rows),
        "compiles_when_warm": sum(row["programs"] for row in steady),
        "peak_bytes": measure.peak_bytes(),
        "host_seconds": median["host"],
        **{name: value for name, value in median.items() if name.startswith(("seconds/", "tokens_", "logprob_gap"))},
        "flops": counted_flops(architecture, episodes),
        "update_flops": _forward_work(architecture, episodes).of_update(**passes),
        "versions": {"jax": jax.__version__, "device": jax.devices()[0].device_kind},
    }
    return {**result, "ceiling": measure.matrix_ceiling()}


def counted_flops(architecture: Architecture, episodes: Sequence[Episode]) -> int:
    """Matrix FLOPs of a step, the probe aside, if each distinct prefix is run once to sample and once, with its
    backward pass, to train. Padding, recomputation and the optimiser are not counted."""
    return round(4 * sum(_forward_work(architecture, episodes)))


def _forward_work(architecture: Architecture, episodes: Sequence[Episode]) -> Work:
    calls = [call for episode in episodes for call in episode.calls]
    sequences = [np.concatenate([call.prompt, call.ids[:-1]]) for call in calls]
    return forward_work(architecture, sequences, sum(len(call.ids) for call in calls))
