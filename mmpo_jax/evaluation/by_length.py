"""Scores a model by method and by context length, saving each question's result as it comes."""

import functools
import os
import pathlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from mmpo_jax.config import Config
from mmpo_jax.config.loading import overridden
from mmpo_jax.config.schema import length_unit
from mmpo_jax.evaluation import methods, statistics
from mmpo_jax.evaluation.heldout import finite, heldout_problems, means
from mmpo_jax.evaluation.setup import Setup, prepare_heldout
from mmpo_jax.models.weights import Tree
from mmpo_jax.rollout import Episode
from mmpo_jax.runs.files import read_lines, to_line, write_lines, write_text
from mmpo_jax.runs.record import make_record
from mmpo_jax.runs.results import claim_results
from mmpo_jax.runs.terminal import announce, say
from mmpo_jax.runs.trajectories import as_row
from mmpo_jax.tasks import Reading

Row = dict[str, Any]


def evaluate(config: Config, out: str | os.PathLike[str] | None = None) -> list[Row]:
    """A row for each of `eval.methods`, `eval.lengths` and the task's scores. Saved results are not made again."""
    cells = plan(config)
    first = next(iter(cells.values()))
    announce(record := make_record(config, first.inputs(), generated=first.task.generated))
    weights, scores = functools.cache(first.weights), list[Row]()
    with claim_results(record, out) as folder:
        for (method, length), setup in cells.items():
            variant = {"best_of_n": config.eval.samples, "full_context": config.eval.yarn_factor}.get(method)
            path = folder / (f"{method}_{length}" + (f"_x{variant:g}" if variant else "") + ".jsonl")
            scores += _scores(setup, _results(setup, method, path, weights))
        both = [*read_lines(folder / "scores.jsonl"), *scores]
        write_lines(folder / "scores.jsonl", {(r["method"], r["length"], r["score"]): r for r in both}.values())
    say(f"results: {folder}")
    return scores


def plan(config: Config) -> dict[tuple[str, int], Setup]:
    """What plays each method at each length. It refuses what cannot work, and reads no weight."""
    cells: dict[tuple[str, int], Setup] = {}
    unit = length_unit(config.task)
    for length in sorted(set(config.eval.lengths or [config.task[unit]])):
        setup = prepare_heldout(overridden(config, {f"task.{unit}": length}), probed="best_of_n" in config.eval.methods)
        cells |= {(method, length): methods.adapt(setup, method) for method in config.eval.methods}
    return cells


def _results(setup: Setup, method: str, path: pathlib.Path, weights: Callable[[], Tree]) -> list[Row]:
    names, count = methods.result_names(method), min(setup.config.eval.problems, setup.task.size("eval"))
    rows, each = read_lines(path), len(names)
    done = len(rows) // each
    retried = [number for number in range(min(done, count)) if rows[number * each].get("act_failed")]
    if retried or done < count:
        write_lines(path, rows := rows[: done * each])  # drops what an interrupted write left
        engine = setup.engine(weights())
        size = methods.batch_size(setup, method, heldout_problems(setup.task, 1)[0])
        with tqdm(desc=path.stem, total=count, initial=min(done, count) - len(retried), unit="question") as bar:
            for first, end in (*_batches(retried, size), *_batches(range(done, count), size)):
                groups = methods.play(setup, method, engine, heldout_problems(setup.task, end, first), first)
                rows[first * each : end * each] = new = [row for group in groups for row in _rows(setup, names, group)]
                write_text(path, "".join(map(to_line, rows if first < done else new)), append=first >= done)
                bar.update(end - first)
    rows = rows[: count * each]
    if failures := [row["failure"] for row in rows[::each] if row["failure"]]:
        remedy = " For full_context, eval.yarn_factor stretches the context." * (method == "full_context")
        say(f"note: {len(failures)} of {count} failed in {path.stem}, and score 0. The first: {failures[0]}{remedy}")
    return rows


def _batches(numbers: Iterable[int], size: int) -> list[tuple[int, int]]:
    """Rising numbers as runs from `first` to before `end`, of at most `size`."""
    runs: list[tuple[int, int]] = []
    for number in numbers:
        goes_on = runs and runs[-1][1] == number and number - runs[-1][0] < size
        runs.append((runs.pop()[0] if goes_on else number, number + 1))
    return runs


def _rows(setup: Setup, names: Sequence[str], episodes: Sequence[Episode]) -> Iterator[Row]:
    problem = episodes[0].problem
    tokens = sum(map(setup.codec.count, problem.chunks)) if isinstance(problem, Reading) else 0
    for name, episode in zip(names, episodes, strict=True):
        row = as_row(episode)
        kept = {key: row[key] for key in ("id", "question", "answers", "answer", "failure", "scores", "stats")}
        labels = {"method": name, "tokens": tokens, "generated_data": setup.task.generated}
        acted = {"audit": episode.audit, "act_failed": any(pick.act_failed for pick in episodes)}
        last = {"last_turn": row["turns"][-1] if row["turns"] else None}
        yield labels | kept | last | {key: value for key, value in acted.items() if value}


def _scores(setup: Setup, rows: Sequence[Row]) -> Iterator[Row]:
    config = setup.config
    for method in dict.fromkeys(row["method"] for row in rows):
        own = [row for row in rows if row["method"] == method]
        for name in setup.score_names:
            yield {
                "model": config.model.name,
                "method": method,
                "length": config.task[length_unit(config.task)],
                "unit": length_unit(config.task),
                "tokens": float(np.mean([row["tokens"] for row in own])),
                "score": name,
                "headline": name == config.task.headline,
                **statistics.estimate([row["scores"][name] for row in own])._asdict(),
                "failed": sum(row["failure"] is not None for row in own),
                "stats": means([finite(row["stats"]) for row in own]),
                "generated_data": setup.task.generated,
            }
