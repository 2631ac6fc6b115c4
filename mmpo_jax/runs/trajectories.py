"""Episodes as people read them, one JSON line each."""

import itertools
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

from mmpo_jax.rollout import Episode
from mmpo_jax.runs.files import read_lines, write_lines


def write(folder: pathlib.Path, name: str, groups: Sequence[Sequence[Episode]], labels: Mapping[str, Any]) -> None:
    rows = ({**labels, "group": number, **as_row(episode)} for number, group in enumerate(groups) for episode in group)
    write_lines(folder / "trajectories" / f"{name}.jsonl", rows)


def read(folder: pathlib.Path, name: str) -> list[dict[str, Any]]:
    return read_lines(folder / "trajectories" / f"{name}.jsonl")


def write_audit(folder: pathlib.Path, name: str, groups: Sequence[Sequence[Episode]]) -> None:
    """A line for every episode, in the order of the trajectories."""
    rows = [
        {"group": number, "id": episode.problem.id, "audit": episode.audit}
        for number, group in enumerate(groups)
        for episode in group
    ]
    if any(row["audit"] for row in rows):
        write_lines(folder / "audit" / f"{name}.jsonl", rows)


def read_audit(folder: pathlib.Path, name: str) -> list[dict[str, Any]]:
    return read_lines(folder / "audit" / f"{name}.jsonl")


def as_row(episode: Episode) -> dict[str, Any]:
    turns = zip(episode.turns, itertools.chain(episode.advantages, itertools.repeat(None)), strict=False)
    return {
        "id": episode.problem.id,
        "question": episode.problem.question,
        "answers": episode.problem.answers,
        "answer": episode.answer,
        "failure": episode.failure,
        "scores": dict(episode.scores),
        "stats": {name: float(value) for name, value in episode.stats.items()},
        "reward": episode.reward,
        "answer_advantage": episode.advantages[-1] if episode.advantages else None,
        "turns": [
            {"memory": turn.memory, "entropy": turn.entropy, "probe_reply": turn.probe_reply, "advantage": advantage}
            for turn, advantage in turns
        ],
        "calls": [
            {"turn": call.turn, "prompt_tokens": len(call.prompt), "ids": call.ids.tolist(), "reply": call.reply.text}
            for call in episode.calls
        ],
    }
