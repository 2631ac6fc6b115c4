"""Times the product's own training step, and counts the FLOPs that it cannot avoid."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax

from benchmarks import measure
from mmpo_jax import kernels
from mmpo_jax.kernels.arrays import HostArray
from mmpo_jax.models import Architecture
from mmpo_jax.rollout import Episode
from mmpo_jax.training.experiment import Experiment
from mmpo_jax.training.trainer import Trainer


def time_steps(experiment: Experiment, steps: int) -> dict[str, Any]:
    """One step that compiles, then `steps` steady ones. With none, the first stands in, compile time and all."""
    clock, trainer, rows = measure.CompileClock(), Trainer(experiment), []
    for step in range(1, steps + 2):
        programs, host_started = clock.programs, time.thread_time()
        row, groups = trainer.rl_step(step)  # it returns the gradient norm, so the update has finished
        rows.append({**row, "host": time.thread_time() - host_started, "programs": clock.programs - programs})
    first, *steady = rows
    median = {name: statistics.median(row[name] for row in steady or rows) for name in first}
    result = {
        "seconds": median["seconds"],
        "steps": [row["seconds"] for row in steady],
        "first_step_seconds": first["seconds"],
        "compile_seconds": clock.seconds,
        "compiles_when_warm": sum(row["programs"] for row in steady),
        "peak_bytes": measure.peak_bytes(),
        "host_seconds": median["host"],
        **{name: value for name, value in median.items() if name.startswith(("seconds/", "tokens_", "logprob_gap"))},
        "flops": counted_flops(experiment.model.architecture, [episode for group in groups for episode in group]),
        "versions": {"jax": jax.__version__, "device": jax.devices()[0].device_kind},
    }
    return {**result, "ceiling": measure.matrix_ceiling()}


def counted_flops(architecture: Architecture, episodes: Sequence[Episode]) -> int:
    """Matrix FLOPs of a step, the probe aside, if each distinct prefix is run once to sample and once, with its
    backward pass, to train. Padding, recomputation and the optimiser are not counted."""
    a, calls = architecture, [call for episode in episodes for call in episode.calls]
    sequences: list[Any] = [[*call.prompt, *call.ids[:-1]] for call in calls]
    depths: HostArray = kernels.fold(sequences).positions
    weights = a.layers * a.width * (2 * (a.heads + a.kv_heads) * a.head_width + 3 * a.mlp_width)
    attention = 2 * a.layers * a.heads * a.head_width * int((depths.astype(int) + 1).sum())
    head = a.vocabulary * a.width * sum(len(call.ids) for call in calls)
    return 4 * 2 * (len(depths) * weights + attention + head)
