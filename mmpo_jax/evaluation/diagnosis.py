"""Which signals track the quality of a memory, for this model on this task? And does belief entropy, in particular?

Each question gets five memories: the supporting sentences (`gold`), their first half (`partial`), other sentences of
like length (`distractor`), the `empty` memory, and the gold one with another question's answer put in and asserted
(`wrong`). Data with no supporting sentences gets only the correlations.

The verdict is `yes` if one anchor ranks gold before both empty and distractor memories, and has lower entropy in the
better rollouts of the same question, which is the comparison that RL makes. Each must hold over its whole interval,
on at least 10 questions. With only some it is `in part`. With none it is `no` if one is refuted, and otherwise
`cannot tell`.
"""

import dataclasses
import os
from collections.abc import Mapping, Sequence

import numpy as np

from mmpo_jax.algorithms.probe import ANCHORS, Probe
from mmpo_jax.config import Config
from mmpo_jax.config.loading import overridden
from mmpo_jax.config.schema import length_unit
from mmpo_jax.evaluation import measuring, ranking, statistics
from mmpo_jax.evaluation.measuring import Question
from mmpo_jax.evaluation.memories import KINDS
from mmpo_jax.evaluation.statistics import FEWEST, Estimate
from mmpo_jax.evaluation.table import Table
from mmpo_jax.experiment.problems import heldout_problems
from mmpo_jax.experiment.setup import Setup, prepare_heldout
from mmpo_jax.process.terminal import announce, say
from mmpo_jax.runs.files import write_json, write_text
from mmpo_jax.runs.record import make_record
from mmpo_jax.runs.results import claim_results

_WITHIN = "r(last entropy, score), within a question"
_FINDINGS = {1: "It is shown", 0: "It is not shown", -1: "It is refuted"}


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    measures: Mapping[str, Mapping[str, Estimate]]  # by anchor, then by name
    verdict: str
    caption: str
    signals: ranking.Ranking = dataclasses.field(default_factory=dict)  # the best first, then by the measure's name
    recommendation: str = ""  # names the algorithm to train with

    def markdown(self) -> str:
        columns = list(self.measures.values())
        rows = [[name, str(first.n), *(c[name].text(2) for c in columns)] for name, first in columns[0].items()]
        text = f"{Table(self.caption, ['Measure', 'n', *self.measures], rows).markdown()}\n{self.verdict}\n"
        if self.signals:
            text += f"\n{ranking.table(self.signals).markdown()}"
        if self.recommendation:
            text += f"\n{self.recommendation}\n"
        return text


def probe(config: Config, out: str | os.PathLike[str] | None = None) -> Diagnosis:
    """Ranks memories of known quality, and `eval.samples` rollouts, for each of `eval.problems` questions.

    If it is stopped, the same call goes on after the last batch of questions that it finished.

    Args:
        config: of a local model.
        out: the folder under which results go. By default they go into the run, or under `runs/`.

    Returns:
        Belief entropy's measures for each anchor with a verdict, the ranking of all signals, and the algorithm to use.
        Its `markdown()` is what the command prints.
    """
    setup = prepare_heldout(config, probed=True)
    record = make_record(config, setup.inputs(), generated=setup.task.generated)
    announce(record)
    problems = heldout_problems(setup.task, config.eval.problems)
    probes = _probes(setup)
    name = f"probe_{config.task[length_unit(config.task)]}_n{len(problems)}"
    with claim_results(record, out) as folder:
        progress = measuring.progress_file(setup, probes, folder / name)
        questions = measuring.measure(setup, probes, problems, progress)
        measures = {anchor: _rankings(questions, anchor) | _correlations(questions, anchor) for anchor in probes}
        signals = ranking.rank(questions)
        caption = _caption(setup, questions)
        diagnosis = Diagnosis(measures, verdict(measures), caption, signals, ranking.recommendation(signals))
        write_text(folder / f"{name}.md", diagnosis.markdown())
        tables = {"measures": _as_dicts(measures), "signals": _as_dicts(signals)}
        write_json(folder / f"{name}.json", vars(diagnosis) | tables)
        measuring.forget(progress)
    say(f"results: {folder}")
    return diagnosis


def verdict(measures: Mapping[str, Mapping[str, Estimate]]) -> str:
    """A claim is shown or refuted only if its whole interval lies on one side."""

    def side(estimate: Estimate, chance: float) -> int:
        return 0 if estimate.n < FEWEST else (estimate.low > chance) - (estimate.high < chance)

    def claims(row: Mapping[str, Estimate]) -> dict[str, int]:
        ranked = {kind: row[_lower(kind)] for kind in ("empty", "distractor") if _lower(kind) in row}
        found = {f"is lower for gold memories than for {kind} ones": side(e, 0.5) for kind, e in ranked.items()}
        return found | {"is lower in a question's better rollouts": -side(row[_WITHIN], 0)}

    best = max(measures, key=lambda a: (sum(claims(measures[a]).values()), -np.nan_to_num(measures[a][_WITHIN].mean)))
    row = measures[best]
    lines = [f"Verdict: {_in_a_word(set(claims(row).values()))}."]
    if len(measures) > 1:
        lines[0] += f" The best anchor is {best}."
    lines += [f"- {_FINDINGS[found]} that its entropy {claim}." for claim, found in claims(row).items()]
    if row[_WITHIN].n < FEWEST:
        lines.append(
            "- Too few questions have rollouts that differ. Raise eval.problems; if nearly all fail, warm-start the "
            "model, and if nearly all succeed, make the task harder."
        )
    wrong = row.get(_lower("wrong"))
    if wrong and side(wrong, 0.5) < 1:
        lines.append("- A confidently wrong memory is not shown to rank behind the gold one, so RL may reward it.")
    return "\n".join(lines)


def _as_dicts(table: Mapping[str, Mapping[str, Estimate]]) -> dict[str, dict[str, dict[str, float]]]:
    return {column: {name: value._asdict() for name, value in row.items()} for column, row in table.items()}


def _in_a_word(sides: set[int]) -> str:
    if sides == {1}:
        return "yes"
    if 1 in sides:
        return "in part"
    return "no" if -1 in sides else "cannot tell"


def _probes(setup: Setup) -> dict[str, Probe]:
    """`eval.anchors`, or the three and the config's own. A prompt with no place for an anchor has only one form."""
    own = {setup.config.algorithm.anchor: setup.probe}
    if "{anchor}" not in setup.probe.prompt.text:
        return {"probe_prompt": setup.probe}
    if setup.config.eval.anchors:
        names = map(str, setup.config.eval.anchors)
        return {name: Probe.from_config(overridden(setup.config, {"algorithm.anchor": name})) for name in names}
    return {name: dataclasses.replace(setup.probe, anchor=anchor) for name, anchor in ANCHORS.items()} | own


def _caption(setup: Setup, questions: Sequence[Question]) -> str:
    score = np.mean([question["scores"] for question in questions])
    label = ", on GENERATED DATA" if setup.task.generated else ""
    caption = (
        f"Belief entropy in nats [95% interval]{label}. The score is {setup.config.task.headline}, "
        f"with a mean of {score:.3f} over {setup.config.eval.samples} rollouts a question."
    )
    # A rollout that fails under one anchor stays failed, so the last anchor lacks the most.
    last_anchor = list(questions[0]["entropies"])[-1]
    unprobed = sum(question["entropies"][last_anchor]["last"].count(None) for question in questions)
    if unprobed:
        caption += f" The correlations leave out {unprobed} that failed or wrote no memory."
    return caption


def _lower(kind: str) -> str:
    return f"share with gold lower than {kind}"


def _rankings(questions: Sequence[Question], anchor: str) -> dict[str, Estimate]:
    known = [question["entropies"][anchor]["known"] for question in questions]
    table = np.array([[by_kind.get(kind) for kind in KINDS] for by_kind in known], float)
    measured = zip(KINDS, table.T, np.isfinite(table.T), strict=True)
    kinds = {kind: (column, has) for kind, column, has in measured if has.any()}
    means = {f"entropy of {kind}": statistics.estimate(column[has]) for kind, (column, has) in kinds.items()}
    return means | {
        _lower(kind): statistics.estimate((np.sign(column - table[:, 0])[has] + 1) / 2)  # a tie counts half
        for kind, (column, has) in kinds.items()
        if kind != "gold"
    }


def _correlations(questions: Sequence[Question], anchor: str) -> dict[str, Estimate]:
    score = np.array([question["scores"] for question in questions])
    first = np.array([question["entropies"][anchor]["first"] for question in questions], float)
    last = np.array([question["entropies"][anchor]["last"] for question in questions], float)
    measures = {
        _WITHIN: statistics.correlation(last, score, within=True),
        "r(last entropy, score)": statistics.correlation(last, score),
        "r(last less first entropy, score)": statistics.correlation(last - first, score),
    }
    if questions[0]["uncertainty"]:
        exact = np.array([question["uncertainty"] for question in questions], float)
        measures["r(last entropy, exact uncertainty)"] = statistics.correlation(last, exact)
    return measures
