"""Times the host's Python in a `hotpot:paper_7b` step and in a long evaluation. Fails if either misses its target.

    python -m benchmarks.host HOTPOTQA_FILE [HOTPOTQA_FILE ...]

Real: the task, agent, runner, codec, probe, credit, `Learner.fold`, `evaluate`, the pickling and copying in
`hosts.gather`, and in the step the engine's planner, packer and scheduler. Simulated:

- The device, by `StandIn`. Copies to and from it take no time.
- The pod. The first of 16 hosts is timed: its share of the work, plus all that every host repeats. The others run in
  threads while its clock is stopped. The network takes no time.
- The text, if the files hold too few documents: see `stretch`.

The device is taken to wait for all of that, except for what is done between launching a prefill and the next decode,
and for packing the mini-batches after the first, which a thread does during the update.
Targets are judged by CPU seconds, summed over threads, so that spare cores do not decide them.
"""

import argparse
import collections
import contextlib
import dataclasses
import itertools
import json
import pathlib
import queue
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any
from unittest import mock

import numpy as np
from jax.sharding import AbstractMesh

from benchmarks import work
from mmpo_jax import hosts
from mmpo_jax.backends.engine.cursors import Cursors
from mmpo_jax.config import Config, load_config
from mmpo_jax.data.qa import read_qa
from mmpo_jax.evaluation import evaluate
from mmpo_jax.experiment.building import Experiment, build
from mmpo_jax.experiment.models import Model
from mmpo_jax.experiment.problems import heldout_problems
from mmpo_jax.experiment.setup import Setup, prepare
from mmpo_jax.experiment.sources import open_source
from mmpo_jax.kernels.arrays import HostArray
from mmpo_jax.models.sharding import AXES
from mmpo_jax.rollout import CallRecord
from mmpo_jax.rollout.codec import Codec
from mmpo_jax.rollout.requests import Request, Sampling
from mmpo_jax.training import batches
from mmpo_jax.training.learner import Learner
from mmpo_jax.training.update import Objective, Optimizer

STEP_SECONDS = 15.0
EVALUATION_RATIO = 1.5
POD_HOSTS = 16
OVERLAPPED = "while the device works"
POD = "v5e:8x8"
POD_MESH = (1, 16, 4)


class Clock:
    """Charges CPU and wall seconds to the innermost phase that is open. The phase None is not counted."""

    def __init__(self) -> None:
        self.cpu: dict[str, float] = collections.defaultdict(float)
        self.wall: dict[str, float] = collections.defaultdict(float)
        self._open: list[str | None] = [None]
        self._since = time.process_time(), time.perf_counter()

    @contextlib.contextmanager
    def phase(self, name: str | None) -> Iterator[None]:
        self._charge()
        self._open.append(name)
        try:
            yield
        finally:
            self._charge()
            self._open.pop()

    def switch(self, name: str) -> None:
        """Renames the innermost phase from now on."""
        self._charge()
        self._open[-1] = name

    def show(self) -> None:
        print(f"{'':44}{'CPU s':>8}{'wall s':>8}")
        for name in self.cpu:
            print(f"{name:44}{self.cpu[name]:8.1f}{self.wall[name]:8.1f}")
        print(f"{'total':44}{sum(self.cpu.values()):8.1f}{sum(self.wall.values()):8.1f}")

    def _charge(self) -> None:
        cpu, wall = time.process_time(), time.perf_counter()
        name = self._open[-1]
        if name is not None:
            self.cpu[name] += cpu - self._since[0]
            self.wall[name] += wall - self._since[1]
        self._since = cpu, wall


class StandIn:
    """Replies with runs of real text: memories of lognormal length (median 300, sigma 0.6), others of about 40."""

    can_score = True
    collective = True

    def __init__(self, setup: Setup | Model, text_ids: Annotated[HostArray, "T"], clock: Clock) -> None:
        self.codec, self.context = setup.codec, setup.context
        self._text_ids, self._clock = text_ids, clock

    def respond(self, requests: Sequence[Request], sampling: Sampling) -> list[CallRecord]:
        with self._clock.phase(None):
            sampled = [self._sample(request) for request in requests]
        with self._clock.phase("decoding replies"):
            replies = self.codec.replies(sampled, stopped=[False] * len(sampled))
            return [
                CallRecord(request.prompt, ids, np.zeros(len(ids), np.float32), 1 / len(ids), reply)
                for request, ids, reply in zip(requests, sampled, replies, strict=True)
            ]

    def _sample(self, request: Request) -> Annotated[HostArray, "L"]:
        rng = np.random.default_rng(request.seed or len(request.prompt))
        if "answer the question." in self.codec.decode(request.prompt[-40:]):  # the end of a prompt for a memory
            length = rng.lognormal(np.log(300), 0.6)
        else:
            length = rng.lognormal(np.log(40), 0.2)
        start = rng.integers(len(self._text_ids) - request.max_tokens)
        ids = np.append(self._text_ids[start : start + int(length)], np.int32(self.codec.end_of_turn))
        return ids[: request.max_tokens]


class Replay:
    """The device as the other hosts see it: it gives the records that the first host got."""

    can_score = True
    collective = True

    def __init__(self, setup: Setup, rounds: Sequence[list[CallRecord]]) -> None:
        self.codec, self.context = setup.codec, setup.context
        self._rounds, self._number = rounds, itertools.count()

    def respond(self, requests: Sequence[Request], sampling: Sampling) -> list[CallRecord]:
        records = self._rounds[next(self._number)]
        return [dataclasses.replace(record, prompt=one.prompt) for record, one in zip(records, requests, strict=True)]


class Pod:
    """The caller is the first host. Whenever it gathers, each other host runs `program` up to the same gather."""

    def __init__(self, size: int, program: Callable[[], object], clock: Clock) -> None:
        self.size, self.gathered_bytes = size, 0
        self._program, self._clock = program, clock
        self._real_gather = hosts.gather
        self._thread = threading.local()
        self._inboxes = {host: queue.SimpleQueue[Any]() for host in range(1, size)}
        self._outbox = queue.SimpleQueue[Any]()
        self._last: list[Any] = []  # what the previous gather gave

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        for host in self._inboxes:
            threading.Thread(target=self._run, args=(host,), daemon=True).start()
        with mock.patch.multiple(hosts, count=self._count, index=self._index, gather=self._gather):
            yield

    def _count(self) -> int:
        return 1 if hosts._alone.get() else self.size

    def _index(self) -> int:
        return 0 if hosts._alone.get() else getattr(self._thread, "host", 0)

    def _run(self, host: int) -> None:
        self._thread.host = host
        self._inboxes[host].get()
        try:
            self._program()
            raise RuntimeError(f"host {host} finished before the first host's last gather")
        except Exception as error:
            self._outbox.put(error)

    def _gather(self, value: Any, known: Sequence[object] = ()) -> list[Any]:
        if self._count() == 1:
            return [value]
        if self._index():
            self._outbox.put(hosts._dump((self._index(), value), known))
            return self._inboxes[self._index()].get()
        with self._clock.phase(None):
            messages = [self._next_message(host) for host in self._inboxes]
        sent = 0

        def allgather(piece: Annotated[HostArray, "B"]) -> Annotated[HostArray, "H B"]:
            nonlocal sent
            with self._clock.phase(None):
                others = [message[sent : sent + len(piece)].ljust(len(piece)) for message in messages]
                sent += len(piece)
                self.gathered_bytes += self.size * len(piece)
                return np.stack([piece, *(np.frombuffer(other, np.uint8) for other in others)])

        network = mock.patch("jax.experimental.multihost_utils.process_allgather", allgather)
        with network, self._clock.phase("gathers: pickling and copying"):
            self._last = self._real_gather(value, known)
        return self._last

    def _next_message(self, host: int) -> bytes:
        self._inboxes[host].put(self._last)
        message = self._outbox.get()
        if isinstance(message, Exception):
            raise message
        return message


def stretch(files: Sequence[str], documents: int, path: pathlib.Path) -> str:
    """Writes the files' questions to `path`, copied until they hold `documents` different ones. Returns the real text.

    Each copy respells every word that occurs only once. So new words keep coming at the rate at which the files
    end, which in real text would fall: a cache of words gains nothing from the copying.
    """
    examples = list({example.question: example for file in files for example in read_qa(file)}.values())
    real = dict.fromkeys(document for example in examples for document in example.documents)
    text = "\n\n".join(document.text for document in real)
    occurrences = collections.Counter(text.split())

    def respelt(original: str, mark: str) -> str:
        return re.sub(r"\S+", lambda word: word[0] + mark * (occurrences[word[0]] == 1), original)

    copies = documents // len(real) + 1
    with path.open("w") as file:
        for copy, example in itertools.product(range(copies), examples):
            mark = np.base_repr(copy + 9, 36).lower() if copy else ""
            context = [[document.title + mark, [respelt(document.text, mark)]] for document in example.documents]
            record = {"id": example.id + mark, "question": example.question + mark, "answers": example.answers}
            print(json.dumps(record | {"context": context}), file=file)
    print(f"Text: {len(real):,} real documents" + (f", STRETCHED to {copies} copies." if copies > 1 else "."))
    return text


def schedule(rounds: Sequence[tuple[Sequence[Request], list[CallRecord]]], clock: Clock) -> None:
    """Takes the rounds through the real engine again, with replies of the same lengths in another order."""

    phase = "the engine's planning and packing"

    class Device(work.Counter):
        lengths = np.empty(0, int)

        def reply_lengths(self, prompts: HostArray, at: Cursors) -> HostArray:
            return self.lengths[(at.uniform[:, :, 0, 0] * len(self.lengths)).astype(int)]

        def fill(self, model: Any, weights: Any, caches: Any, *_: Any) -> Any:
            clock.switch(OVERLAPPED)
            return caches

        def decode(self, *arguments: Any, **options: Any) -> Any:
            clock.switch(phase)
            with clock.phase(None):
                return super().decode(*arguments, **options)

    config = load_config("hotpot:paper_7b")
    without_texts = mock.patch("mmpo_jax.backends.engine.engine.as_records")
    with work.simulated(config, POD, Device) as (engine, device), without_texts:
        for requests, records in rounds:
            device.lengths = np.array([len(record.ids) for record in records])
            with clock.phase(phase):
                engine._generate(requests, Sampling())


def play_step(experiment: Experiment, backend: Any, clock: Clock) -> list[Any]:
    """An RL step up to its update. Returns each group's samples."""
    config = experiment.config
    with clock.phase("building problems"):
        problems = batches.problems(experiment.task, config.algorithm.problems, (config.seed, 0), step=1)
    with clock.phase("agents, encoding prompts, scoring"):
        groups = experiment.play(backend, problems, Sampling(), group_size=config.algorithm.group_size, seed=(1,))
    with clock.phase("the probe's prompts"):
        experiment.probe.measure(groups, backend)
    with clock.phase("credit"):
        experiment.credit.assign(groups)
        return experiment.credit.samples(groups)


def time_step(config: Config, text_ids: Annotated[HostArray, "T"], pod_hosts: int = POD_HOSTS) -> float:
    """The first host's CPU seconds that the device waits for in a run's first step."""
    clock = Clock()
    first = build(config)
    others = build(config)  # with a task and a codec of their own, so that they fill none of the first host's caches
    device = StandIn(first, text_ids, clock)
    rounds: list[list[CallRecord]] = []
    asked: list[Sequence[Request]] = []
    respond = device.respond

    def respond_and_keep(requests: Sequence[Request], sampling: Sampling) -> list[CallRecord]:
        asked.append(requests)
        rounds.append(respond(requests, sampling))
        return rounds[-1]

    pod = Pod(pod_hosts, lambda: play_step(others, Replay(others, rounds), Clock()), clock)
    with pod.running(), mock.patch.object(device, "respond", respond_and_keep):
        samples = play_step(first, device, clock)
    schedule(list(zip(asked, rounds, strict=True)), clock)
    model = first.model.clone(mesh=AbstractMesh(POD_MESH, AXES))
    learner = Learner(
        model, {}, Objective.from_config(config), Optimizer.from_config(config), config.learner.row_tokens
    )
    with clock.phase("packing the first mini-batch"):
        mini_batches = batches.mini_batches(samples, config.algorithm.mini_batches, config.seed, step=1)
        folded = [learner.fold(mini_batches[0])]
    with clock.phase(OVERLAPPED):
        folded += [learner.fold(groups) for groups in mini_batches[1:]]
    print(
        f"\nA step on the first of {pod_hosts} hosts: {sum(map(len, samples)):,} calls, "
        f"{sum(batch.tokens_dense for batch in folded):,} tokens, {pod.gathered_bytes / 1e6:,.0f} MB gathered"
    )
    clock.show()
    return sum(clock.cpu.values()) - clock.cpu[OVERLAPPED]


def time_evaluation(config: Config, text_ids: Annotated[HostArray, "T"], out: pathlib.Path) -> float:
    """The CPU time of all of `evaluate` on one host, over that of tokenising each of its chunks once."""
    clock = Clock()
    stand_in = mock.patch.object(Model, "backend", lambda opened, *_: StandIn(opened, text_ids, clock))
    no_weights = mock.patch.object(Model, "describe", lambda opened: {"source": "stand-in", "fingerprint": "none"})
    with stand_in, no_weights, clock.phase("loading, building, counting, agents, saving"):
        evaluate(config, out)
    setup = prepare(config)
    tokenizer = setup.codec.tokenizer.backend_tokenizer
    problems: list[Any] = heldout_problems(setup.task, config.eval.problems)
    once = Clock()
    with once.phase("tokenising"):
        tokens = sum(len(tokenizer.encode(chunk)) for problem in problems for chunk in problem.chunks)
    print(
        f"\n`evaluate` on one host: {len(problems)} problems of {config.task.documents:,} documents, "
        f"{tokens:,} tokens, methods {', '.join(config.eval.methods)}"
    )
    clock.show()
    print(f"{'tokenising that text once':44}{once.cpu['tokenising']:8.1f}{once.wall['tokenising']:8.1f}")
    return sum(clock.cpu.values()) / once.cpu["tokenising"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", help="questions with their documents, in any form that `train` reads")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer to use")
    parser.add_argument("--documents", type=int, default=25_600, help="in each problem of the evaluation")
    parser.add_argument("--problems", type=int, default=2, help="in the evaluation; more would share its fixed costs")
    parser.add_argument("--only", choices=["step", "evaluation"])
    flags = parser.parse_args(argv)
    verdicts = {}
    with tempfile.TemporaryDirectory() as folder:
        data = pathlib.Path(folder, "questions.jsonl")
        text = stretch(flags.files, flags.documents, data)
        settings = {"model.name": flags.model, "task.train_data": data, "task.eval_data": data}
        settings |= {"mesh.fsdp": 1, "mesh.tensor": 1, "eval.problems": flags.problems}
        config = load_config("hotpot:paper_7b", settings)
        text_ids = Codec(open_source(config).chat).encode_reply(text[:1_000_000])[:-1]
        if flags.only != "evaluation":
            seconds = time_step(config, text_ids)
            verdicts[f"step: the device waits for {seconds:.1f} s, target {STEP_SECONDS:g}"] = seconds <= STEP_SECONDS
        if flags.only != "step":
            settings |= {"task.documents": flags.documents, "eval.lengths": (flags.documents,)}
            ratio = time_evaluation(load_config("hotpot:paper_7b", settings), text_ids, pathlib.Path(folder, "out"))
            verdicts[f"evaluation: {ratio:.2f} times, target {EVALUATION_RATIO:g}"] = ratio <= EVALUATION_RATIO
    print()
    for verdict, met in verdicts.items():
        print(f"{'met ' if met else 'MISS'} {verdict}")
    sys.exit(not all(verdicts.values()))


if __name__ == "__main__":
    main()
