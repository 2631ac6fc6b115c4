"""Builds everything that a config names, and refuses what cannot work before any weight is read."""

import dataclasses
import hashlib
import json
from typing import Any

from mmpo_jax.algorithms.credit import Credit
from mmpo_jax.config import Config
from mmpo_jax.data.transcripts import Transcript, read_transcripts
from mmpo_jax.errors import UserError
from mmpo_jax.experiment.models import refuse_endpoint, refuse_frozen
from mmpo_jax.experiment.problems import heldout_problems
from mmpo_jax.experiment.setup import Setup, prepare
from mmpo_jax.rollout import Problem
from mmpo_jax.runs.files import as_json_data
from mmpo_jax.runs.record import Record, make_record


@dataclasses.dataclass(frozen=True)
class Experiment(Setup):
    credit: Credit
    heldout: list[Problem]
    transcripts: list[Transcript]

    def record(self) -> Record:
        inputs: dict[str, Any] = {**self.inputs(), "task.train_data": self.task.describe("train")}
        if self.transcripts:
            digest = hashlib.sha256(json.dumps(self.transcripts).encode()).hexdigest()[:16]
            inputs["warm_start.transcripts"] = {"source": self.config.warm_start.transcripts, "fingerprint": digest}
        return make_record(self.config, inputs, generated=self.task.generated)


def build(config: Config) -> Experiment:
    refuse_frozen(config, "A sweep or a plan")
    refuse_endpoint(config, "Training")
    setup = prepare(config)
    transcripts = read_transcripts(config.warm_start.transcripts) if config.warm_start.transcripts else []
    if transcripts and not config.warm_start.steps:
        raise UserError("warm_start.transcripts is set, but warm_start.steps is 0. Give it steps, or unset it.")
    as_json_data(setup.task.state, "The task's state")
    credit = Credit.from_config(config, setup.score_names)
    for split in ("train", "eval"):
        setup.rehearse(split, probed=credit.turn_bonus is not None)
    heldout = heldout_problems(setup.task, config.eval.problems)
    return Experiment(**vars(setup), credit=credit, heldout=heldout, transcripts=transcripts)
