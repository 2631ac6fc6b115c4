"""A whole run with a frozen model, from wherever its folder left off."""

import contextlib
import os
import pathlib

from mmpo_jax import hosts
from mmpo_jax.banks import Bank
from mmpo_jax.banks.embedding import open_embedding
from mmpo_jax.config import Config
from mmpo_jax.config.loading import overridden
from mmpo_jax.config.schema import FROZEN
from mmpo_jax.errors import UserError
from mmpo_jax.methods.base import Journal, Results, Row, Study
from mmpo_jax.methods.rmm.method import ReflectiveStudy
from mmpo_jax.methods.romerl.method import ExperienceStudy
from mmpo_jax.process.runtime import configure_process
from mmpo_jax.process.terminal import announce, say
from mmpo_jax.reporting import comparison
from mmpo_jax.reporting import frozen as summary
from mmpo_jax.reporting import page as reporting
from mmpo_jax.runs import trajectories
from mmpo_jax.runs.files import as_path, in_bucket
from mmpo_jax.runs.folder import claim
from mmpo_jax.runs.metrics import Metrics, read_metrics
from mmpo_jax.runs.position import Position
from mmpo_jax.runs.record import default_folder, make_record, read_record


def run_frozen(config: Config, folder: pathlib.Path | None) -> pathlib.Path:
    if hosts.count() > 1 or (folder and in_bucket(folder)):
        raise UserError("A bank is one local file. Run this in one process, in a local folder.")
    configure_process(config.compile_cache)
    study = ReflectiveStudy(config) if config.agent.name == "reflective" else ExperienceStudy(config)
    encoder, record = open_embedding(config.bank.encoder), make_record(config, study.inputs, generated=study.generated)
    with claim(folder := folder or default_folder(record), record), Bank(folder / "bank.sqlite", encoder) as bank:
        announce(record, study.notes)
        with contextlib.closing(Metrics(folder, None, {"generated_data": True} if study.generated else {})) as metrics:
            for method in dict.fromkeys(config.eval.methods):
                _finish(config, study, Journal(bank, config.seed), metrics, method, folder)
        for table in summary.tables([comparison.load_run(folder)]):
            say("\n" + table.markdown())
        say(f"report: {reporting.report([folder])}")
    return folder


def evaluate_frozen(config: Config, out: str | os.PathLike[str] | None) -> list[Row]:
    """If `model.name` is such a run, as `--workdir` makes it, that run goes on."""
    folder, run = as_path(out) if out else None, as_path(config.model.name)
    if (run / "run.json").exists() and (own := read_record(run)["config"])["agent"]["name"] in FROZEN:
        config, folder = overridden(config, {"model.name": own["model"]["name"]}), folder or run
    return list({row["method"]: row for row in read_metrics(run_frozen(config, folder))}.values())


def _finish(
    config: Config, study: Study, journal: Journal, metrics: Metrics, method: str, folder: pathlib.Path
) -> None:
    def log(step: int, results: Results) -> None:
        row = {"method": method, "step": step, **results[0]}
        labels = {"method": method, "generated_data": study.generated}
        trajectories.write_rows(folder, summary.episodes_name(row), [labels | episode for episode in results[1]])
        metrics.put(Position(step), row)
        say(summary.line(row))

    first, every = journal.reached(method), config.eval.every
    last = max(first, config.steps * study.learns(method))
    for step in range(first, last + 1):
        journal.begin(method, step)
        if step:
            log(step, study.learn(journal, method, step))
        if study.has_heldout and (step == last or (step and every and step % every == 0)):
            log(step, study.evaluate(journal, method, step, folder))
