"""Episodes as people read them, one JSON line each."""

import itertools
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mmpo_jax import hosts
from mmpo_jax.rollout import Episode, Turn
from mmpo_jax.runs.files import read_lines, write_lines


def write(
    folder: pathlib.Path,
    name: str,
    groups: Sequence[Sequence[Episode]],
    labels: Mapping[str, Any],
    most: int | None = None,
) -> None:
    """The first `most` groups, or all."""
    rows = ({**labels, "group": number, **as_row(episode)} for number, episode in _played_here(groups, most))
    write_rows(folder, name, list(rows))


def write_rows(folder: pathlib.Path, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
    _write_parts(folder / "trajectories", name, rows)


def read(folder: pathlib.Path, name: str) -> list[dict[str, Any]]:
    return _read_parts(folder / "trajectories", name)


def write_audit(folder: pathlib.Path, name: str, groups: Sequence[Sequence[Episode]]) -> None:
    """A line for every episode, in the order of the trajectories."""
    if any(episode.audit for group in groups for episode in group):
        rows = [{"group": number, "id": e.problem.id, "audit": e.audit} for number, e in _played_here(groups)]
        _write_parts(folder / "audit", name, rows)


def read_audit(folder: pathlib.Path, name: str) -> list[dict[str, Any]]:
    return _read_parts(folder / "audit", name)


def _played_here(groups: Sequence[Sequence[Episode]], most: int | None = None) -> Iterator[tuple[int, Episode]]:
    for number in hosts.share(len(groups)):
        if most is None or number < most:
            yield from ((number, episode) for episode in groups[number])


def _parts(folder: pathlib.Path, name: str) -> list[pathlib.Path]:
    return [folder / f"{name}.jsonl", *sorted(folder.glob(f"{name}.host*.jsonl"))]


def _write_parts(folder: pathlib.Path, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Each host writes a file of its own, once those of an earlier try at this step are gone."""

    def write_own(host: int) -> None:
        if rows:
            write_lines(folder / (f"{name}.host{host:04}.jsonl" if host else f"{name}.jsonl"), rows)

    @hosts.once
    def remove_stale() -> None:
        for path in _parts(folder, name)[1:]:
            path.unlink()

    remove_stale()
    hosts.spread(write_own, range(hosts.count()))


@hosts.once
def _read_parts(folder: pathlib.Path, name: str) -> list[dict[str, Any]]:
    return [row for part in _parts(folder, name) for row in read_lines(part)]


def as_row(episode: Episode) -> dict[str, Any]:
    """An episode as JSON data: its problem, answer, scores, turns and calls. Per-token advantages are averaged."""
    advantages = [float(np.mean(value)) if np.size(value) else 0.0 for value in episode.advantages]
    turns = zip(episode.turns, itertools.chain(advantages, itertools.repeat(None)), strict=False)
    return {
        "id": episode.problem.id,
        "question": episode.problem.question,
        "answers": episode.problem.answers,
        "answer": episode.answer,
        "failure": episode.failure,
        "scores": dict(episode.scores),
        "stats": {name: float(value) for name, value in episode.stats.items()},
        "reward": episode.reward,
        "answer_advantage": advantages[-1] if advantages else None,
        "turns": [_turn_row(turn, advantage) for turn, advantage in turns],
        "calls": [
            {"turn": call.turn, "prompt_tokens": len(call.prompt), "ids": call.ids.tolist(), "reply": call.reply.text}
            for call in episode.calls
        ],
    }


def _turn_row(turn: Turn, advantage: float | None) -> dict[str, Any]:
    row: dict[str, Any] = {
        "memory": turn.memory,
        "entropy": turn.entropy,
        "probe_reply": turn.probe_reply,
        "advantage": advantage,
    }
    if turn.signals:
        row["signals"] = turn.signals
    return row
