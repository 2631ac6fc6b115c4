import math

import jax
import pytest

from benchmarks.pods import exported
from mmpo_jax import plan as command
from mmpo_jax.config import load_config
from mmpo_jax.errors import UserError
from mmpo_jax.experiment import sources
from mmpo_jax.experiment.building import build
from mmpo_jax.experiment.models import make_model
from mmpo_jax.kernels.pallas import gpu
from mmpo_jax.models import make_mesh
from mmpo_jax.models.known import KNOWN
from mmpo_jax.models.weights import describe
from mmpo_jax.planning import plan, planner
from mmpo_jax.planning.programs import programs
from mmpo_jax.planning.workload import workload
from mmpo_jax.training.trainer import Trainer
from tests import tiny


@pytest.fixture(autouse=True)
def no_gpu_compiler(monkeypatch):
    """`make gpus` plans with it. These tests are of the estimate, wherever they run."""
    monkeypatch.setattr(planner, "gpu_devices", lambda chip, count: [])


@pytest.mark.parametrize(("size", "billions"), [("0.5B", 0.49), ("3B", 3.09), ("7B", 7.61), ("14B", 14.7)])
def test_known_models_have_the_parameters_that_their_cards_state(size, billions):
    weights = jax.tree.leaves(describe(KNOWN[f"Qwen/Qwen2.5-{size}-Instruct"]))
    assert sum(math.prod(weight.shape) for weight in weights) / 1e9 == pytest.approx(billions, rel=0.01)


@pytest.mark.slow
def test_the_planned_arrays_are_those_of_a_real_trainer():
    config = tiny.smoke(mesh__fsdp=4, mesh__tensor=2, model__lora_rank=2, model__dtype="bfloat16")
    planned, trainer = plan(config, "h100:8").arrays, Trainer(build(config))
    trainer.begin_rl()
    state = trainer.state
    real = {
        "weights": (trainer.learner.frozen, state.trained, state.reference),
        "optimiser": state.optimizer,
        "rollout copy": trainer.engine()._weights,
    }
    for name, tree in real.items():
        assert planned[name] == sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(tree))


def test_a_paper_preset_is_estimated_with_no_download_and_told_what_to_change(monkeypatch, capsys):
    monkeypatch.setattr(sources, "open_source", None)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with pytest.raises(SystemExit, match="1"):
        command.main(
            ["--config=hotpot:paper_7b", "--topology=h100:2", "--config.mesh.tensor=1", "--config.mesh.fsdp=1"]
        )
    printed = capsys.readouterr().out
    for part in ("ESTIMATE", "does NOT fit", "rollout copy 14.19", "50% in decode", "mesh.tensor", "1 of the 2 chips"):
        assert part in printed


@pytest.mark.parametrize(
    ("preset", "overrides", "topology", "fits"),
    [
        ("hotpot:one_gpu", {}, "h100:1", True),
        ("hotpot:one_gpu", {"rollout.max_rows": 4096, "eval.problems": 4096}, "h200:1", True),  # the pool is cut to fit
        ("hotpot:one_gpu", {"model.remat": False}, "h100:1", False),
        ("hotpot:one_gpu", {}, "l4:1", False),
        ("hotpot:small", {}, "t4:1", True),
        ("hotpot:small", {}, "a100_40:1", True),
        ("hotpot:paper_7b", {"learner.tensor": 1}, "h100:16", True),
        ("hotpot:paper_7b", {}, "h100:16", True),
        ("memact:paper_7b", {}, "h100:16", True),
        ("memact:paper_14b", {}, "h100:32", True),
    ],
)
def test_the_presets_fit_by_the_estimate(preset, overrides, topology, fits):
    assert plan(load_config(preset, overrides), topology).fits == fits


@pytest.mark.parametrize(
    ("topology", "overrides", "named"),
    [
        ("v5e", {}, "such as v5e:8x8"),
        ("h10:8", {}, "Did you mean 'h100'"),
        ("h100:2", {}, "do not fit the 2"),
        ("h100:8", {"mesh.tensor": 8}, r"mesh.tensor=8 .* key/value heads \(4\)"),
        ("h100:8", {"learner.tensor": 3}, "learner.tensor=3 does not divide"),
        ("h100:12", {}, r"mesh.fsdp=3 .* width"),
        ("h100:8", {"agent.name": "tests.outside:appender"}, "nearest built-in"),
    ],
)
def test_mistakes(topology, overrides, named):
    with pytest.raises(UserError, match=named):
        plan(load_config("hotpot:paper_7b", overrides), topology)


@pytest.mark.parametrize(
    ("platform", "attention", "kernel"),
    [("gpu", "dense", ""), ("gpu", "pallas", "__gpu$xla.gpu.triton"), ("tpu", "auto", "tpu_custom_call")],
)
def test_the_steps_export_for_accelerators_with_the_right_kernel(platform, attention, kernel):
    config = tiny.smoke(model__attention=attention, model__dtype="bfloat16")
    if attention == "pallas" and not gpu.COMPILES:
        with pytest.raises(UserError, match="no Triton backend"):
            make_model(config, tiny.model()[0].architecture, make_mesh(2, 2, 2), compiled_for=platform)
        return
    model = make_model(config, tiny.model()[0].architecture, make_mesh(2, 2, 2), compiled_for=platform)
    for program in programs(config, model, workload(config)):
        text = exported(program, platform).mlir_module()
        found = [name for name in ("__gpu$xla.gpu.triton", "tpu_custom_call") if name in text]
        assert found == ([kernel] if kernel and program.name in ("prefill", "decode", "gradient") else [])
