"""Eight virtual devices against one."""

import functools
import math
import re

import jax
import numpy as np
import pytest

from mmpo_jax.backends.engine.blocks import Block, admit
from mmpo_jax.backends.engine.scoring import pack_evenly
from mmpo_jax.config import load_config
from mmpo_jax.experiment.building import build
from mmpo_jax.models import Decoder, make_mesh
from mmpo_jax.planning.programs import programs
from mmpo_jax.planning.workload import workload
from mmpo_jax.rollout.requests import GREEDY
from mmpo_jax.training.trainer import Trainer
from tests import tiny
from tests.rollout.test_engine import STOP_IDS, ids_of, requests
from tests.training.test_update import assert_close, begin, random_groups


@functools.cache
def measured(mesh):
    learner, state = begin(mesh=mesh)
    gradients, stats = learner.gradients(state, learner.fold(random_groups(0)))
    sizes = [
        sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(tree))
        for tree in (state.trained, state.optimizer)
    ]
    return (
        ids_of(tiny.engine(STOP_IDS, mesh=mesh).respond(requests(), GREEDY)),
        stats["loss"],
        gradients,
        np.array(sizes),
    )


@pytest.mark.parametrize(
    "mesh", [(2, 2, 2), *(pytest.param(mesh, marks=pytest.mark.slow) for mesh in [(8, 1, 1), (1, 8, 1), (1, 4, 2)])]
)
def test_a_mesh_gives_one_devices_tokens_loss_and_gradients_from_a_share_of_the_bytes(mesh):
    (ids, loss, gradients, sizes), alone = measured(mesh), measured((1, 1, 1))
    assert ids == alone[0]
    assert loss == pytest.approx(alone[1], rel=1e-4)
    assert_close(gradients, alone[2])
    assert alone[3] / sizes == pytest.approx(mesh[1] * mesh[2], rel=0.05)  # the norms' weights are not split


def moved(program):
    """The element type and shape of each array that devices send each other."""
    text = program.function.lower(*program.arguments, **program.options).compile().as_text()
    results = re.findall(r"= (.*?) (?:all-gather|all-to-all|all-reduce|collective-permute)[\w-]*\(", text)
    return {
        (kind, tuple(map(int, re.findall(r"\d+", shape))))
        for kind, shape in re.findall(r"(\w+)\[(.*?)\]", " ".join(results))
    }


def test_decode_moves_no_weights_or_cache_and_the_gradient_no_other_shards_tokens():
    config = load_config("hotpot:smoke", {"algorithm.problems": 4, "algorithm.group_size": 3})
    model = Decoder(tiny.model()[0].architecture, make_mesh(1, 4, 2))
    each = {program.name: program for program in programs(config, model, workload(config))}
    a, cursors = model.architecture, {x.size for x in each["decode"].arguments[-1]}
    activations = {3 * a.width, 3 * a.vocabulary, 1}  # of a shard's three rows
    assert {math.prod(shape) for _, shape in moved(each["decode"])} - cursors == activations
    assert max(math.prod(shape) for _, shape in moved(each["gradient"])) == config.learner.row_tokens * a.width
    assert any(a.mlp_width // 2 in shape for _, shape in moved(each["rollout copy"]))


def test_blocks_go_home_and_otherwise_spread_over_the_shards():
    blocks = [Block([number], 0) for number in range(4)]
    places = admit(blocks, [None, 2, 2, 2], [0, 1, 2, 3, 4, 5], each=2)
    assert {place: block.members[0] for place, block in places.items()} == {4: 1, 5: 2, 0: 3, 2: 0}


@pytest.mark.parametrize(("calls", "shards", "lengths"), [(8, 1, [80]), (8, 4, [20] * 4), (24, 4, [60] * 4)])
def test_rows_are_shortened_until_every_shard_has_one(calls, shards, lengths):
    rows = pack_evenly([np.full(10, call) for call in range(calls)], [np.zeros(1)] * calls, 100, shards)
    assert rows.length.tolist() == lengths


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2])
def test_the_update_may_take_another_split_than_decode(rank):
    def steps(**mesh):
        trainer = Trainer(build(tiny.smoke(model__lora_rank=rank, task__reward="tests.outside:low_ids", **mesh)))
        rows = [trainer.rl_step(step)[0] for step in (1, 2)]
        return trainer, [row[name] for row in rows for name in ("reward", "grad_norm")]

    trainer, split = steps(mesh__tensor=2, learner__tensor=1)
    assert (trainer.engine().model.mesh.axis_sizes, trainer.learner.model.mesh.axis_sizes) == ((1, 1, 2), (1, 2, 1))
    assert split == pytest.approx(steps()[1], rel=1e-3) and min(split) > 0
