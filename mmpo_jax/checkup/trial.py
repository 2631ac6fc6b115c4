"""One turn of an RL step at a config's sizes, through the trainer's own engine and update, on random tokens."""

import dataclasses
import functools
import sys
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from mmpo_jax.algorithms.credit import Sample
from mmpo_jax.backends.engine.blocks import Workload
from mmpo_jax.backends.engine.cache import slot_bytes
from mmpo_jax.backends.engine.engine import Engine
from mmpo_jax.checkup.findings import Check
from mmpo_jax.checkup.roofline import Roofline, forward_work, roofline
from mmpo_jax.experiment import sizing
from mmpo_jax.experiment.models import Model, learner_model
from mmpo_jax.models.sharding import row_shards
from mmpo_jax.models.weights import describe
from mmpo_jax.planning import estimates
from mmpo_jax.planning.hardware import GIB
from mmpo_jax.process import compiling
from mmpo_jax.rollout import CallRecord
from mmpo_jax.rollout.requests import GREEDY, Request, Sampling
from mmpo_jax.training.learner import Learner
from mmpo_jax.training.update import Objective, Optimizer
from mmpo_jax.training.weights import engine_variables, has_exact_products, importance_cap, starting_weights

_Result = TypeVar("_Result")

_TYPICAL_SHARE = 0.3  # of its budget, which a memory takes
_MEASURABLE_SHARE = 0.1  # of a round; a smaller difference between two timings is noise
_DRAFTED_REPLY = 24  # tokens
_ADAPTER_SCALE = 1e-3  # of the adapters' second matrices, which start a run at zero
# The mean gap between the sampler's and the trainer's log-probabilities. A wrong mask or position gives over 0.1.
_EXACT_GAP, _ROUNDED_GAP = 1e-3, 5e-2


class _Timing(NamedTuple):
    seconds: float
    compile_seconds: float


class Trial:
    """Each check makes what it needs of the earlier ones, so that one can fail and the others still run."""

    def __init__(self, opened: Model, work: Workload) -> None:
        self.opened, self.config, self.model = opened, opened.config, opened.model
        shards = row_shards(self.model.mesh)
        blocks = work.pool(self.config.rollout.max_rows, shards).blocks
        self.work = dataclasses.replace(work, groups=min(work.groups, blocks))
        self.requests = _requests(self.work, self.model.architecture.vocabulary, opened.context)
        self._engine: Engine | None = None

    def prefill(self) -> Check:
        _, timing = self._first_tokens
        prompts = [request.prompt for request in self.requests]
        work = forward_work(self.model.architecture, prompts, len(prompts))
        tokens = work.projections / forward_work(self.model.architecture, [[0]], 0).projections
        return self._timed("prefill", timing, round(tokens), sum(work) / self._roofline.flops / self.model.mesh.size)

    def decode(self) -> Check:
        records, both = self._replies
        tokens = sum(len(record.ids) - 1 for record in records)
        seconds = both.seconds - self._first_tokens[1].seconds
        if seconds >= _MEASURABLE_SHARE * both.seconds:
            return self._timed("decode", both._replace(seconds=seconds), tokens, self._decode_floor(records))
        check = self._timed("decode", both, tokens, self._decode_floor(records))
        return dataclasses.replace(check, detail=f"{check.detail}; too short to tell from prefill, which is included")

    def drafting(self) -> Check:
        """A group's greedy replies, in which random weights repeat themselves, with and without drafts."""
        group = self.requests[: self.work.group_size]
        requests = [dataclasses.replace(request, max_tokens=min(self.work.reply, _DRAFTED_REPLY)) for request in group]
        engine = self._sampler(draft_tokens=0)
        plain = engine.respond(requests, GREEDY)
        plain_passes = max(len(record.ids) for record in plain)
        engine = self._sampler(self.config.rollout.draft_tokens)
        before = engine.decode_passes
        drafted = engine.respond(requests, GREEDY)
        passes = engine.decode_passes - before
        gap = float(np.concatenate(list(map(_gaps, plain, drafted))).mean())
        detail = f"{passes} passes in place of {plain_passes}, and log-probabilities that differ by {gap:.1e}"
        return Check("drafting", gap <= self._largest_gap, detail, {"logprob_gap": gap, "decode_passes": passes})

    def update(self) -> Check:
        stats, timing = self._updated
        calls = [sample.call for group in self._groups for sample in group]
        sequences = [np.concatenate([call.prompt, call.ids[:-1]]) for call in calls]
        work = forward_work(self.model.architecture, sequences, sum(len(call.ids) for call in calls))
        flops = work.of_update(all_weights=not self.config.model.lora_rank, reference=self.config.algorithm.kl > 0)
        floor = flops / self._roofline.flops / self.model.mesh.size
        check = self._timed("update", timing, int(stats["tokens_folded"]), floor)
        if not 0 < stats["grad_norm"] < np.inf:
            return dataclasses.replace(check, ok=False, detail=f"the gradient's norm is {stats['grad_norm']}")
        return check

    def sampler_against_trainer(self) -> Check:
        gap = self._updated[0]["logprob_gap"]
        most = self._largest_gap
        detail = f"their log-probabilities differ by {gap:.1e} on average, and may by {most:.0e}"
        return Check("sampler against trainer", bool(gap <= most), detail, {"logprob_gap": gap})

    def memory(self) -> Check:
        limit = sizing.device_memory(self.model)
        planned = estimates.peak_bytes(self.config, self.model, self.work, limit)
        if limit:
            peak = max(device.memory_stats()["peak_bytes_in_use"] for device in self.model.mesh.local_devices)
            detail = f"a device peaked at {peak / GIB:.2f} of {limit / GIB:.2f} GiB"
        else:
            peak = _process_peak()
            detail = f"the process, with Python and the compiler, peaked at {peak / GIB:.2f} GiB"
        detail += f"; plan estimates {planned / GIB:.2f} for this trial's arrays"
        return Check("memory", True, detail, {"peak_bytes": peak, "planned_bytes": planned, "limit_bytes": limit})

    @property
    def _largest_gap(self) -> float:
        return _EXACT_GAP if has_exact_products(self.model) else _ROUNDED_GAP

    @functools.cached_property
    def _roofline(self) -> Roofline:
        return roofline(self.model)

    @functools.cached_property
    def _learner(self) -> Learner:
        config = self.config
        model = learner_model(config, self.model)
        frozen, trained = starting_weights(self.opened, model)
        if config.model.lora_rank:
            trained = {"lora": _as_if_trained(trained["lora"])}
        objective, optimizer = Objective.from_config(config), Optimizer.from_config(config)
        learner = Learner(model, frozen, objective, optimizer, config.learner.row_tokens, importance_cap(config, model))
        self._state = learner.start(trained)
        return learner

    def _sampler(self, draft_tokens: int) -> Engine:
        if self._engine is None:
            variables = engine_variables(self.model, self._learner, self._state)
            self._engine = self.opened.engine(variables, self.work, training=True)
        self._engine.draft_tokens = draft_tokens
        return self._engine

    def _respond(self, requests: list[Request]) -> list[CallRecord]:
        """With no drafts, since the roofline counts a pass for each token."""
        rollout = self.config.rollout
        sampling = Sampling(rollout.temperature, rollout.top_p, rollout.top_k)
        return self._sampler(draft_tokens=0).respond(requests, sampling)

    @functools.cached_property
    def _first_tokens(self) -> tuple[list[CallRecord], _Timing]:
        requests = [dataclasses.replace(request, max_tokens=1) for request in self.requests]
        return _time(lambda: self._respond(requests))

    @functools.cached_property
    def _replies(self) -> tuple[list[CallRecord], _Timing]:
        return _time(lambda: self._respond(self.requests))

    @functools.cached_property
    def _groups(self) -> list[list[Sample]]:
        size = self.work.group_size
        samples = [Sample(record, (-1.0) ** number) for number, record in enumerate(self._replies[0])]
        return [samples[first : first + size] for first in range(0, len(samples), size)]

    @functools.cached_property
    def _updated(self) -> tuple[dict[str, float], _Timing]:
        groups = self._groups
        self._engine = None

        def step() -> dict[str, float]:
            # A rate of 0 keeps the weights that sampled.
            self._state, stats = self._learner.step(self._state, [groups], learning_rate=0.0)
            return stats

        return _time(step)

    def _decode_floor(self, records: list[CallRecord]) -> float:
        """Each pass reads the weights and the running rows' cache, or multiplies for those rows if that is slower."""
        model, size = self.model, self.work.group_size
        description = describe(model.architecture)
        weights = sizing.parameters(description["layers"]) + sizing.parameters({"head": description["embed"]})
        weight_bytes = weights * np.dtype(model.dtype).itemsize / model.mesh.shape["tensor"]
        lengths = np.array([len(record.ids) for record in records])
        own = np.array([len(record.prompt) for record in records]) - self.work.shared
        seconds = 0.0
        for position in range(1, lengths.max()):
            running = position < lengths
            slots = running.reshape(-1, size).any(-1).sum() * self.work.shared + (own + position)[running].sum()
            reading = (weight_bytes + slots * slot_bytes(model) / row_shards(model.mesh)) / self._roofline.bandwidth
            seconds += max(reading, 2 * weights * running.sum() / self._roofline.flops / model.mesh.size)
        return float(seconds)

    def _timed(self, name: str, timing: _Timing, tokens: int, floor: float) -> Check:
        seconds = timing.seconds
        detail = (
            f"{tokens:,} tokens in {seconds:.2f} s, {floor / seconds:.0%} of the roofline ({self._roofline.source})"
        )
        if timing.compile_seconds >= 0.5:
            detail += f", after {timing.compile_seconds:.0f} s of compiling"
        return Check(name, True, detail, {"tokens": tokens, **timing._asdict(), "roofline_share": floor / seconds})


def _gaps(first: CallRecord, second: CallRecord) -> list[float]:
    """Between two replies' log-probabilities, up to and with the token at which rounding made them part."""
    gaps = []
    for index in range(min(len(first.ids), len(second.ids))):
        gaps.append(abs(first.logprobs[index] - second.logprobs[index]))
        if first.ids[index] != second.ids[index]:
            break
    return gaps


def _time(function: Callable[[], _Result]) -> tuple[_Result, _Timing]:
    """Runs it again if it compiled."""
    with compiling.watch() as compiles:
        started = time.perf_counter()
        result = function()
    if compiles.programs:
        started = time.perf_counter()
        result = function()
    return result, _Timing(time.perf_counter() - started, compiles.seconds)


def _requests(work: Workload, vocabulary: int, context: int) -> list[Request]:
    """The calls of a turn. Memories and replies are uneven: lognormal around a typical share of their budget."""
    rng = np.random.default_rng(0)

    def uneven(most: int) -> int:
        return int(np.clip(rng.lognormal(np.log(_TYPICAL_SHARE * most), 0.6), min(2, most), most))

    requests = []
    for group in range(work.groups):
        prefix = rng.integers(vocabulary, size=work.shared)
        for rollout in range(work.group_size):
            unwritten = work.reply - uneven(work.reply)
            rest = rng.integers(vocabulary, size=max(1, work.own - unwritten))
            prompt = np.concatenate([prefix, rest]).astype(np.int32)[: max(1, context - work.reply)]
            requests.append(Request(prompt, uneven(work.reply), (group, rollout), group))
    return requests


@jax.jit
def _as_if_trained(adapters: dict[str, jax.Array]) -> dict[str, jax.Array]:
    key = jax.random.key(0)
    return {name: x + _ADAPTER_SCALE * jax.random.normal(key, x.shape) for name, x in adapters.items()}


def _process_peak() -> int:
    import resource  # not on Windows

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
