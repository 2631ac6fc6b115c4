"""A rollout and a gradient of the prune agent, whose episodes are uneven. Tests run it alone and under a launcher."""

import pathlib
import pickle
import sys

import jax
import numpy as np

from mmpo_jax import cli, hosts
from mmpo_jax.experiment.building import build
from mmpo_jax.models.sharding import WHOLE, constrain
from mmpo_jax.rollout.requests import GREEDY, Sampling
from mmpo_jax.training import batches
from mmpo_jax.training.trainer import Trainer
from tests.agents.test_fractured import Dice
from tests.tiny import smoke


def measure(**mesh):
    sizes = {"agent__max_turns": 4, "agent__memory_tokens": 4, "algorithm__name": "mmpo", "algorithm__probe_tokens": 4}
    experiment = build(smoke("lookup", task__reward="tests.outside:low_ids", **sizes, **mesh))
    experiment.agent.syntax = Dice()
    trainer = Trainer(experiment)
    trainer.begin_rl()
    engine, problems = trainer.engine(), batches.problems(experiment.task, 3, (0,), 1)
    greedy = experiment.play(engine, problems[:1], GREEDY, group_size=4)  # leaves a second host with nothing
    groups = experiment.play(engine, problems, Sampling(), group_size=4)
    experiment.probe.measure(groups, engine)
    experiment.credit.assign(groups)
    gradients, stats = trainer.learner.gradients(trainer.state, trainer.learner.fold(experiment.credit.samples(groups)))
    return {
        "ids": [[call.ids.tolist() for call in episode.calls] for group in greedy + groups for episode in group],
        "loss": stats["loss"],
        "gradients": jax.tree.map(np.array, constrain(experiment.model.mesh, WHOLE, gradients)),
    }


if __name__ == "__main__":
    with cli.command(on_hosts=True):
        sizes = [0, 2000, 5 << 20]
        measured = {"gathered": [list(map(len, hosts.gather(b"x" * (size * hosts.index())))) for size in sizes]}
        measured |= measure(mesh__fsdp=2, mesh__tensor=2)
        pathlib.Path(sys.argv[1], str(hosts.index())).write_bytes(pickle.dumps(measured))
