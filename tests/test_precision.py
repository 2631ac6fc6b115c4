"""At the precision that users get. Other tests force true float32 products, which no accelerator takes by default."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mmpo_jax import checkup
from mmpo_jax.backends.engine import cache
from mmpo_jax.backends.engine.engine import Engine
from mmpo_jax.kernels import choosing, logprobs_and_entropy
from mmpo_jax.models import products
from mmpo_jax.rollout.requests import Sampling
from mmpo_jax.rollout.runner import run_episodes
from mmpo_jax.training import update
from mmpo_jax.training.weights import importance_cap
from tests import tiny
from tests.rollout.test_reuse import PROBLEMS, appender
from tests.training.test_update import begin, random_groups

CHIP = choosing.local_chip()
SETTINGS = {"gpu": "pallas", "tpu": "pallas"}
KERNELS = [
    (dtype, kernel) for dtype in ("float32", "bfloat16") for kernel in choosing.candidates("forest", CHIP, dtype)
]


@pytest.fixture(autouse=True)
def default_precision():
    with jax.default_matmul_precision(None):
        yield


@pytest.mark.parametrize(("dtype", "kernel"), KERNELS)
def test_prefill_extension_and_decode_stay_near_true_float32(dtype, kernel):
    assert_near_true_float32(dtype, kernel)


def test_so_they_do_with_the_bfloat16_cache_of_an_accelerator(monkeypatch):
    monkeypatch.setattr(cache, "cache_dtype", lambda model: model.dtype)
    cache.empty_cache.clear_cache()
    try:
        assert_near_true_float32("bfloat16", "portable")
    finally:
        cache.empty_cache.clear_cache()


@pytest.mark.parametrize(("platform", "sums"), [("cpu", "f32"), ("cuda", "bf16"), ("tpu", "bf16")])
def test_only_a_cpu_takes_bfloat16_gradients_through_float32(platform, sums):
    x = jnp.ones((8, 8), "bfloat16")
    gradient = jax.jit(jax.grad(lambda x, matrix: products.linear(x, matrix, wide=True).sum(), (0, 1)))
    text = gradient.trace(x, x).lower(lowering_platforms=(platform,)).as_text()
    signatures = [line.rpartition(" : ")[2] for line in text.splitlines() if "dot_general" in line]
    assert signatures == [f"(tensor<8x8xbf16>, tensor<8x8xbf16>) -> tensor<8x8x{sums}>"] * 2


def head_loss(hidden, unembed):
    return logprobs_and_entropy(hidden, unembed, jnp.zeros(len(hidden), int), dtype="bfloat16")[0].sum()


def wide_loss(x, matrix):
    return products.linear(x, matrix, wide=True).sum()


@pytest.mark.parametrize("function", [products.cpu_linear, jax.grad(wide_loss, (0, 1)), jax.grad(head_loss, (0, 1))])
def test_no_bfloat16_operand_is_transposed_which_a_cpu_would_do_in_a_float32_copy(function):
    operands = jnp.ones((8, 16), "bfloat16"), jnp.ones((32, 16), "bfloat16")
    text = jax.jit(function).trace(*operands).lower(lowering_platforms=("cpu",)).as_text()
    assert any("dot_general" in line and "xbf16>" in line for line in text.splitlines())
    assert not any("stablehlo.transpose" in line and "xbf16>" in line for line in text.splitlines())


def test_a_cpus_bfloat16_product_is_rounded_once_and_has_a_forward_derivative():
    x, matrix = jnp.array(np.random.default_rng(0).normal(size=(2, 32, 64)), "bfloat16")
    right = np.float64(x) @ np.float64(matrix).T
    for actual in jax.jvp(lambda x: products.cpu_linear(x, matrix), (x,), (x,)):
        assert actual.dtype == jnp.bfloat16
        np.testing.assert_allclose(np.float64(actual), right, rtol=2**-8, atol=1e-5)


def assert_near_true_float32(dtype, kernel):
    exact, variables = tiny.model(lora=True)
    model = exact.clone(dtype=dtype, attention=SETTINGS.get(kernel, kernel))
    assert model.kernel("forest") == kernel
    groups = run_episodes(appender, PROBLEMS, Engine(model, variables, tiny.codec(())), Sampling(), group_size=4)
    gaps = []
    for call in (call for group in groups for episode in group for call in episode.calls):
        with jax.default_matmul_precision("highest"):
            right = np.asarray(tiny.plain_logprobs(exact, variables, call.prompt, call.ids))
        gaps += list(np.abs(call.logprobs - right[np.arange(len(call.ids)), call.ids]))
    assert np.mean(gaps) < (0.1 if dtype == "bfloat16" or CHIP.platform == "tpu" else 0.02)


@pytest.mark.parametrize(("dtype", "kernel"), KERNELS)
def test_the_gradient_stays_near_true_float32(dtype, kernel):
    def gradient(**options):
        learner, state = begin(update.Objective(supervised=True), lora=True, **options)
        gradients, _ = learner.gradients(state, learner.fold(random_groups(0)))
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(gradients)])

    actual, right = gradient(dtype=dtype, attention=SETTINGS.get(kernel, kernel)), gradient(precision="highest")
    assert np.linalg.norm(actual - right) < 0.2 * np.linalg.norm(right)


def test_matmul_precision_reaches_every_product_of_the_gradient():
    def products_at(precision):
        learner, state = begin(precision=precision, attention="portable")
        rows = learner.fold(random_groups(0)).rows[0]
        text = update.gradient.lower(learner.model, learner.objective, state, {}, rows, np.float32(1)).as_text()
        return ["HIGHEST" in line for line in text.splitlines() if "dot_general" in line]

    assert all(products_at("highest")) and not any(products_at("default"))


def test_highest_makes_the_sampler_and_the_trainer_agree_on_any_device():
    report = checkup.examine(tiny.smoke(model__matmul_precision="highest", compile_cache=""))
    [check] = [check for check in report.checks if check.name == "sampler against trainer"]
    assert check.figures["logprob_gap"] < 1e-4


def test_a_small_adapter_survives_its_addition_in_bfloat16():
    rng = np.random.default_rng(0)
    x, matrix, a, b = (
        jnp.array(rng.normal(size=shape), "bfloat16") for shape in [(512, 64), (256, 64), (4, 64), (256, 4)]
    )
    b *= 1e-4
    right = np.float64(x) @ np.float64(a).T @ np.float64(b).T
    adapted = jax.jit(lambda b: products.adapted(products.linear, x, matrix, a, b))
    change = np.float64(adapted(b)) - np.float64(adapted(0 * b))
    assert np.vdot(change, right) / np.vdot(right, right) == pytest.approx(1, abs=0.1)
    # Added to the rounded product, most of it is lost.
    rounded = np.asarray(products.linear(x, matrix))
    change = np.float64(rounded + right.astype(rounded.dtype)) - np.float64(rounded)
    assert np.vdot(change, right) / np.vdot(right, right) < 0.5


@pytest.mark.parametrize(
    ("platform", "overrides", "cap"),
    [
        ("cpu", {}, 0),
        ("cpu", {"model__dtype": "bfloat16"}, 2),
        ("gpu", {}, 2),
        ("tpu", {"model__matmul_precision": "highest"}, 0),
        ("tpu", {"algorithm__auto_importance": False}, 0),
        ("cpu", {"algorithm__importance_cap": 5.0}, 5),
    ],
)
def test_importance_weights_are_on_where_the_sampler_and_the_trainer_differ(platform, overrides, cap):
    config = tiny.smoke(**overrides)
    options = {"dtype": config.model.dtype, "precision": config.model.matmul_precision, "compiled_for": platform}
    assert importance_cap(config, dataclasses.replace(tiny.model()[0], **options)) == cap
