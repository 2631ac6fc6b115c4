"""Puts memory, idle chips and time together, and says what to change."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping

import jax
from jax.sharding import AbstractMesh, AxisType
from tqdm.auto import tqdm

from mmpo_jax.config import Config, check
from mmpo_jax.evaluation.tables import Table
from mmpo_jax.models import Decoder, make_mesh
from mmpo_jax.models.known import KNOWN
from mmpo_jax.models.sharding import AXES, mesh_sizes, row_shards
from mmpo_jax.planning import estimates
from mmpo_jax.planning.hardware import GIB, read_topology, tpu_devices
from mmpo_jax.planning.programs import Program, arrays, bytes_on_a_chip, programs
from mmpo_jax.planning.workload import workload
from mmpo_jax.runs.policy import make_model
from mmpo_jax.runs.sources import open_source


@dataclasses.dataclass(frozen=True)
class Plan:
    """Sizes are bytes on one chip."""

    title: str
    compiled: bool  # if not, `working` is an estimate from shapes
    capacity: float
    arrays: Mapping[str, float]
    held: Mapping[str, float]  # by program: the arrays alive while it runs
    working: Mapping[str, float]  # by program: its own results, scratch space and code
    idle: Mapping[str, float]
    seconds: Mapping[str, float]
    remedies: tuple[str, ...] = ()

    @property
    def peaks(self) -> dict[str, float]:
        return {name: held + self.working[name] for name, held in self.held.items()}

    @property
    def fits(self) -> bool:
        return max(self.peaks.values()) <= self.capacity

    def markdown(self) -> str:
        source = "from the TPU compiler" if self.compiled else "an ESTIMATE from shapes"
        rows = [[n, *(_gib(part[n]) for part in (self.held, self.working, self.peaks))] for n in self.held]
        table = Table(f"GiB on each chip. Working memory is {source}.", ["Program", "Held", "Working", "Peak"], rows)
        verdict = ("It fits" if self.fits else "It does NOT fit") + ("" if self.compiled else ", by the estimate")
        lines = [
            "Held: " + ", ".join(f"{name} {_gib(size)}" for name, size in self.arrays.items()) + ".",
            "Idle chips: " + ", ".join(f"{share:.0%} in {name}" for name, share in self.idle.items()) + ".",
            f"A step of full-length replies takes at least {sum(self.seconds.values()):,.1f} s: "
            + ", ".join(f"{name} {seconds:,.1f}" for name, seconds in self.seconds.items())
            + ".",
            f"{verdict}: {_gib(max(self.peaks.values()))} of {_gib(self.capacity)} GiB.",
            *(f"- {remedy}" for remedy in self.remedies),
        ]
        return "\n".join([self.title, "", table.markdown(), *lines])


def plan(config: Config, topology: str) -> Plan:
    """`topology` is a TPU's, such as `v5e:8x8`, which is compiled for, or a number of GPUs, such as `h100:16`."""
    check(config)
    (chip, chips), work = read_topology(topology), workload(config)
    architecture = KNOWN.get(config.model.name) or open_source(config).architecture
    if compiled := chip.platform == "tpu":
        mesh = make_mesh(**config.mesh, devices=tpu_devices(topology))
    else:
        sizes = tuple(mesh_sizes(chips, **config.mesh))
        mesh = AbstractMesh(sizes, AXES, (AxisType.Auto,) * len(AXES))  # type: ignore[assignment]
    model = make_model(config, architecture, mesh, compiled_for=chip.platform)
    heldout = dataclasses.replace(work, groups=config.eval.problems, group_size=1)  # which share no prefix
    largest = max(work, heldout, key=lambda some: some.slots(config.rollout.max_rows, row_shards(mesh)))
    held, each = arrays(config, model, largest), list(programs(config, model, largest))
    resident = {program.name: bytes_on_a_chip(program.held) for program in each}
    if compiled:
        working = {p.name: _working_bytes(p, chip.memory - resident[p.name]) for p in tqdm(each, "compiling")}
    else:
        working = estimates.working_bytes(config, model, largest, held)
    named = {
        "weights": (held.frozen, held.state.trained, held.state.reference),
        "optimiser": held.state.optimizer,
        "gradients": held.state.trained,
        "rollout copy": held.copy,
        "KV cache": held.caches * (1 + work.appends),
    }
    result = Plan(
        title=f"{config.model.name} on {topology}, mesh {'x'.join(map(str, mesh.axis_sizes))}: {work.groups} groups of "
        f"{work.group_size}, {work.turns} turns of up to {work.call_tokens} tokens.",
        compiled=compiled,
        capacity=chip.memory,
        arrays={name: bytes_on_a_chip(tree) for name, tree in named.items()},
        held=resident,
        working=working,
        idle=estimates.idle_shares(config, model, work, chips),
        seconds=estimates.floor_seconds(config, model, work, arrays(config, model, work), chip),
    )
    return dataclasses.replace(result, remedies=tuple(_remedies(result, config, model, chips)))


def _working_bytes(program: Program, room: float) -> float:
    if room < 0:  # the compiler would take minutes to say the same
        return math.inf
    try:
        with jax.default_matmul_precision(None):
            used = program.function.lower(*program.arguments, **program.options).compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if not re.search(r"RESOURCE_EXHAUSTED.*hbm", str(error), re.IGNORECASE | re.DOTALL):
            raise
        return math.inf
    made = used.output_size_in_bytes - used.alias_size_in_bytes
    return made + used.temp_size_in_bytes + used.generated_code_size_in_bytes


def _remedies(plan: Plan, config: Config, model: Decoder, chips: int) -> Iterator[str]:
    over = {name for name, peak in plan.peaks.items() if peak > plan.capacity}
    if over & {"prefill", "decode"} and config.rollout.max_rows > 1:
        yield f"Lower rollout.max_rows: the KV cache takes {_gib(plan.arrays['KV cache'])} GiB."
    if over & {"gradient"} and not model.remat:
        yield "Set model.remat=true, to store only each layer's input."
    if over & {"prefill", "gradient"}:
        yield "Lower learner.row_tokens, down to the longest call."
    if over and model.dtype == "float32":
        yield "Set model.dtype=bfloat16, which halves the rollout copy, the cache and the activations."
    if over and model.architecture.kv_heads > model.mesh.shape["tensor"]:
        yield f"Raise mesh.tensor, to a divisor of {model.architecture.kv_heads}: only it splits the rollout copy."
    if over:
        yield "Give mesh.fsdp more chips" + ("." if config.model.lora_rank else ", or set model.lora_rank.")
    if model.mesh.size < chips:
        advice = f"Take a multiple of {model.mesh.size}" if -1 in config.mesh.values() else "Set mesh.fsdp to -1"
        yield f"The mesh uses {model.mesh.size} of the {chips} chips, and several hosts need it to use all. {advice}."
    elif any(plan.idle.values()):
        yield "Raise algorithm.problems, or lower algorithm.mini_batches, to give every chip work."


def _gib(size: float) -> str:
    return f"{size / GIB:.2f}" if math.isfinite(size) else "too much"
