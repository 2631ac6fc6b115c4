"""Builds everything that a config names, and refuses what cannot work before any weight is read."""

import dataclasses
import hashlib
import json
from typing import Any

import numpy as np

from mmpo_jax.agents import Overwrite
from mmpo_jax.config import Config, check, resolve
from mmpo_jax.data.transcripts import Transcript, read_transcripts
from mmpo_jax.errors import UserError, suggest
from mmpo_jax.evaluation.heldout import SUMMARY_NAMES, heldout_problems
from mmpo_jax.models import Decoder, make_mesh
from mmpo_jax.models.sharding import check_divisible
from mmpo_jax.rollout import Agent, Episode, Problem
from mmpo_jax.rollout.belief import Probe
from mmpo_jax.rollout.codec import Codec
from mmpo_jax.rollout.scripted import rehearse
from mmpo_jax.runs.files import as_json_data
from mmpo_jax.runs.record import Record, make_record
from mmpo_jax.runs.sources import Source, open_source
from mmpo_jax.tasks import Task
from mmpo_jax.tasks.hotpot import Hotpot
from mmpo_jax.training.credit import Credit

_AGENTS = {"overwrite": Overwrite}
_TASKS = {"hotpot": Hotpot}
_REHEARSED_PROBLEMS = 8


@dataclasses.dataclass(frozen=True)
class Experiment:
    config: Config
    source: Source
    model: Decoder
    codec: Codec
    context: int
    task: Task
    agent: Agent
    probe: Probe
    credit: Credit
    heldout: list[Problem]
    transcripts: list[Transcript]

    def record(self) -> Record:
        inputs: dict[str, Any] = {
            "model.name": {"source": self.source.name, "fingerprint": self.source.fingerprint()},
            "task.train_data": self.task.describe("train"),
            "task.eval_data": self.task.describe("eval"),
        }
        if self.transcripts:
            digest = hashlib.sha256(json.dumps(self.transcripts).encode()).hexdigest()[:16]
            inputs["warm_start.transcripts"] = {"source": self.config.warm_start.transcripts, "fingerprint": digest}
        return make_record(self.config, inputs, generated=self.task.generated)


def build(config: Config) -> Experiment:
    check(config)
    make_task = resolve("task.name", config.task.name, _TASKS, "config", "codec")
    agent, probe = resolve("agent.name", config.agent.name, _AGENTS, "config")(config), Probe.from_config(config)
    if not callable(agent):
        raise UserError(
            f"agent.name={config.agent.name!r} gave a {type(agent).__name__}, not an agent. Name a function that takes "
            "the config and returns the function that plays a problem."
        )
    transcripts = read_transcripts(config.warm_start.transcripts) if config.warm_start.transcripts else []
    if transcripts and not config.warm_start.steps:
        raise UserError("warm_start.transcripts is set, but warm_start.steps is 0. Give it steps, or unset it.")
    source = open_source(config)
    model = Decoder(source.architecture, make_mesh(**config.mesh), config.model.dtype, config.model.remat)
    check_divisible(model.architecture, model.mesh)
    limit = model.architecture.max_positions
    if config.model.context > limit:
        raise UserError(f"model.context is {config.model.context}, but the model has {limit} positions. Lower it.")
    codec, context = Codec(source.chat), config.model.context or limit

    task = make_task(config, codec)
    if not isinstance(task, Task):
        raise UserError(f"task.name={config.task.name!r} gave a {type(task).__name__}. Give an mmpo_jax.tasks.Task.")
    as_json_data(task.state, "The task's state")
    if not (task.size("train") and task.size("eval")):
        raise UserError(f"The task {config.task.name!r} has an empty split. Give it train and eval problems.")
    heldout = heldout_problems(task, config.eval.problems)
    score_names = list(task.score(Episode(heldout[0])))
    if config.task.headline not in score_names:
        raise UserError(
            f"task.headline cannot be {config.task.headline!r}. {suggest(config.task.headline, score_names)}"
        )
    if taken := sorted(set(score_names) & (SUMMARY_NAMES - ({config.task.headline} & {"accuracy"}))):
        raise UserError(f"The task has a score named {taken[0]!r}, which evaluations use themselves. Rename it.")
    credit = Credit.from_config(config, score_names)
    for split in ("train", "eval"):
        for index in sorted({*task.longest(split), *range(min(task.size(split), _REHEARSED_PROBLEMS))}):
            problem = task.problem(split, index, np.random.default_rng(index))
            rehearse(agent, problem, probe if credit.turn_bonus else None, codec, context)
    return Experiment(config, source, model, codec, context, task, agent, probe, credit, heldout, transcripts)
