"""What a run says when the outcome teaches nothing."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmpo_jax.algorithms.signals import KINDS
from mmpo_jax.config.schema import length_unit
from mmpo_jax.experiment import registry
from mmpo_jax.experiment.building import Experiment

Row = Mapping[str, Any]  # of metrics.jsonl


def tied_step(experiment: Experiment, warm_steps: int, step: int, row: Row) -> str:
    """For a step in which every group's rewards were equal. It names only changes that this config allows."""
    signals = experiment.credit.algorithm.signals
    learnt = "so the outcome taught nothing"
    if signals and row["grad_norm"] > 0:
        learnt = f"so the model learnt from {' and '.join(signals)} alone"
        if _is_label_free(signals):
            learnt += ", which needs no label and does not know whether a memory is true"
    remedies = _remedies(experiment, warm_steps, too_easy=row.get(f"train/{experiment.config.task.headline}", 0) > 0.5)
    return f"Every group's outcomes were equal at step {step}, {learnt}. If this lasts: {'; '.join(remedies)}."


def label_free_steps(experiment: Experiment, rows: Sequence[Row]) -> str:
    """For the end of a run: how much of it learnt from a label-free signal alone. Empty if none did."""
    signals = experiment.credit.algorithm.signals
    steps = [row for row in rows if "varied_share" in row]
    alone = [row for row in steps if row["varied_share"] == 0 and (row["grad_norm"] or 0) > 0]
    if not (alone and _is_label_free(signals)):
        return ""
    return f"{len(alone)} of {len(steps)} RL steps learnt from {' and '.join(signals)} alone, with no label."


def _is_label_free(signals: Sequence[str]) -> bool:
    return bool(signals) and not any(KINDS[name].needs for name in signals)


def _remedies(experiment: Experiment, warm_steps: int, *, too_easy: bool) -> list[str]:
    config = experiment.config
    remedies = []
    if experiment.task.has_lengths:
        remedies.append(f"{'raise' if too_easy else 'lower'} task.{length_unit(config.task)}")
    if not too_easy:
        if warm_steps:
            remedies.append("raise warm_start.steps")
        elif config.warm_start.steps:  # it was skipped
            remedies.append("give a warm start with warm_start.transcripts")
        else:
            remedies.append("set warm_start.steps")
        if config.task.reward == "em" and "f1" in experiment.score_names:
            remedies.append("grade the answers with task.reward=f1")
        uses_labels = any(KINDS[name].needs for name in experiment.credit.algorithm.signals)
        if not uses_labels and hasattr(experiment.agent, "answer") and experiment.heldout[0].answers:
            remedies.append(f"credit each memory by the gold answer with {_gold_answer_setting(experiment)}")
    if not config.algorithm.dynamic_sampling:
        remedies.append("set algorithm.dynamic_sampling=true")
    return [*remedies, "raise algorithm.group_size or rollout.temperature"]


def _gold_answer_setting(experiment: Experiment) -> str:
    """A signal that the config names would outlast a change of algorithm, so then it is the one to change."""
    if experiment.config.algorithm.signal and experiment.credit.algorithm.signals:
        return "algorithm.signal=answer_likelihood"
    return f"algorithm.name={registry.BEST_WITH_A_SIGNAL}"
