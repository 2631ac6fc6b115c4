"""Takes the measurements that `probe` sums up, a batch of questions at a time, so that a stopped probe resumes."""

import itertools
import pathlib
from collections.abc import Mapping, Sequence
from typing import TypedDict, cast

from tqdm.auto import tqdm

from mmpo_jax import hosts
from mmpo_jax.algorithms import signal_value
from mmpo_jax.algorithms.probe import Probe
from mmpo_jax.algorithms.signals import KINDS
from mmpo_jax.backends import Policy
from mmpo_jax.evaluation import methods
from mmpo_jax.evaluation.memories import known_memories
from mmpo_jax.experiment import registry
from mmpo_jax.experiment.setup import Groups, Setup
from mmpo_jax.rollout import Episode, Problem, Turn
from mmpo_jax.runs.files import read_lines, write_lines
from mmpo_jax.runs.record import digest


class Entropies(TypedDict):
    """One anchor's belief entropies for one question. A rollout that failed or wrote no memory has None."""

    known: dict[str, float | None]  # of the memories of known quality, by kind
    first: list[float | None]  # of each rollout's first memory
    last: list[float | None]  # of each rollout's last memory


class Signals(TypedDict):
    """One question's signals by name, each from 0 to 1 with more for a better memory."""

    known: dict[str, dict[str, float]]  # of the memories of known quality, by kind
    last: list[dict[str, float]]  # of each rollout's last memory


class Question(TypedDict):
    """All that is measured of one question."""

    scores: list[float]  # each rollout's `task.headline`
    entropies: dict[str, Entropies]  # by anchor
    signals: Signals
    uncertainty: list[float | None]  # what each last memory leaves open. It is empty unless the problem knows that


def progress_file(setup: Setup, probes: Mapping[str, Probe], stem: pathlib.Path) -> pathlib.Path:
    """Its name covers the settings that decide a measurement and that the folder's name leaves out."""
    anchors = [[name, prober.anchor] for name, prober in probes.items()]
    settings = {"anchors": anchors, "samples": setup.config.eval.samples, "headline": setup.config.task.headline}
    return stem.with_name(f"{stem.name}_{digest(settings)}.unfinished.jsonl")


def measure(
    setup: Setup, probes: Mapping[str, Probe], problems: Sequence[Problem], progress: pathlib.Path
) -> list[Question]:
    """Measures the problems that the file `progress` lacks, and saves it after each batch."""
    questions = cast(list[Question], read_lines(progress))
    if len(questions) == len(problems):
        return questions
    engine = setup.opened.engine()
    size = methods.batch_size(setup, "best_of_n", problems[0])
    with tqdm(desc="probing", total=len(problems), initial=len(questions), unit="question") as bar:
        for first in range(len(questions), len(problems), size):
            batch = problems[first : first + size]
            known = [_known_turns(setup, problems, first + offset) for offset in range(len(batch))]
            rollouts = setup.play_heldout(
                engine, batch, several=True, first_group=first, keep_calls=False, before_round=bar.refresh
            )
            questions += _measure_batch(setup, probes, engine, known, rollouts)
            write_lines(progress, questions)
            bar.update(len(batch))
    return questions


@hosts.once
def forget(progress: pathlib.Path) -> None:
    """A finished probe leaves no measurements, so the next one sees any change to the user's own code."""
    progress.unlink()


def _known_turns(setup: Setup, problems: Sequence[Problem], index: int) -> dict[str, Turn]:
    others = [*problems[index + 1 :], *problems[:index]]
    memories = known_memories(problems[index], others, setup.config.agent.empty_memory)
    return {kind: Turn(memory) for kind, memory in memories.items()}


def _measure_batch(
    setup: Setup, probes: Mapping[str, Probe], policy: Policy, known: Sequence[Mapping[str, Turn]], rollouts: Groups
) -> list[Question]:
    built = [
        [Episode(group[0].problem, turns=list(turns.values()))] for turns, group in zip(known, rollouts, strict=True)
    ]
    _measure_labelled(setup, policy, built, rollouts)
    signals: list[Signals] = []
    entropies: list[dict[str, Entropies]] = [{} for _ in rollouts]
    for anchor, prober in probes.items():
        prober.measure(built, policy)
        prober.measure(rollouts, policy, turns=_first_and_last)
        if not signals or prober == setup.probe:  # training would use the config's own anchor
            signals = list(map(_signals, known, rollouts))
        for by_anchor, turns, (episode,), group in zip(entropies, known, built, rollouts, strict=True):
            by_anchor[anchor] = _entropies(turns if episode.failure is None else {}, group)
    return [
        Question(
            scores=[episode.scores[setup.config.task.headline] for episode in group],
            entropies=by_anchor,
            signals=own_signals,
            uncertainty=_uncertainty(group),
        )
        for group, by_anchor, own_signals in zip(rollouts, entropies, signals, strict=True)
    ]


def _measure_labelled(setup: Setup, policy: Policy, built: Groups, rollouts: Groups) -> None:
    """Sets the signals that need a label, on the built memories and on each rollout's last."""
    # As the only turn of an episode, a memory counts as written after the whole text.
    singles = [Episode(episode.problem, turns=[turn]) for (episode,) in built for turn in episode.turns]
    finished = [episode for episode in itertools.chain(*rollouts) if episode.failure is None]
    singles += [Episode(episode.problem, turns=episode.turns[-1:]) for episode in finished]
    for name, kind in KINDS.items():
        signal = registry.make_signal(name, setup.config, setup.agent, required=False)
        if kind.needs and signal:
            signal([singles], policy)


def _first_and_last(turns: list[Turn]) -> list[Turn]:
    return turns[:1] + turns[-1:]


def _has_memory(episode: Episode) -> bool:
    return episode.failure is None and bool(episode.turns)


def _entropies(known: Mapping[str, Turn], group: Sequence[Episode]) -> Entropies:
    return Entropies(
        known={kind: turn.entropy for kind, turn in known.items()},
        first=[episode.turns[0].entropy if _has_memory(episode) else None for episode in group],
        last=[episode.turns[-1].entropy if _has_memory(episode) else None for episode in group],
    )


def _signals(known: Mapping[str, Turn], group: Sequence[Episode]) -> Signals:
    def values(turn: Turn) -> dict[str, float]:
        return {name: signal_value(turn, name) for name in KINDS if name in turn.signals}

    return Signals(
        known={kind: values(turn) for kind, turn in known.items()},
        last=[values(episode.turns[-1]) if _has_memory(episode) else {} for episode in group],
    )


def _uncertainty(group: Sequence[Episode]) -> list[float | None]:
    uncertainty = getattr(group[0].problem, "uncertainty", None)
    if uncertainty is None:
        return []
    return [float(uncertainty(episode.turns[-1].memory)) if _has_memory(episode) else None for episode in group]
