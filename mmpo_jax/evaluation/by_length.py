"""Scores a model by method and by context length, saving each question's result as it comes."""

import functools
import os
import pathlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from tqdm.auto import tqdm

from mmpo_jax.config import Config
from mmpo_jax.config.loading import overridden
from mmpo_jax.config.schema import FROZEN, length_unit
from mmpo_jax.evaluation import cells, methods
from mmpo_jax.evaluation.cells import Row
from mmpo_jax.evaluation.judging import open_judge
from mmpo_jax.experiment.problems import SharedProblems
from mmpo_jax.experiment.setup import Setup, prepare_heldout
from mmpo_jax.methods.running import evaluate_frozen
from mmpo_jax.models.weights import Tree
from mmpo_jax.process.terminal import announce, say
from mmpo_jax.rollout import Episode
from mmpo_jax.runs.files import read_lines, to_line, write_lines, write_text
from mmpo_jax.runs.record import make_record
from mmpo_jax.runs.results import claim_results
from mmpo_jax.runs.trajectories import as_row


def evaluate(config: Config, out: str | os.PathLike[str] | None = None) -> list[Row]:
    """A row for each method, length, memory size and score. Saved results are not made again.

    With a frozen model it makes or finishes the run, and gives each method's last row of metrics.jsonl.
    """
    if config.agent.name in FROZEN:
        return evaluate_frozen(config, out)
    planned, judge = plan(config), open_judge(config)
    first = next(iter(planned.values()))
    announce(record := make_record(config, first.inputs(), generated=first.task.generated))
    weights, results = functools.cache(first.engine_weights), dict[tuple[str, int], tuple[Setup, list[Row]]]()
    several_methods = len({method for method, _ in planned}) > 1
    problems = None
    with claim_results(record, out) as folder:
        for (method, length), setup in planned.items():
            if problems is None or problems.task is not setup.task:  # each length has a task of its own
                problems = SharedProblems(setup.task, setup.codec, keep=several_methods)
            variant = {"best_of_n": config.eval.samples, "full_context": config.eval.yarn_factor}.get(method)
            path = folder / (f"{method}_{length}" + (f"_x{variant:g}" if variant else "") + ".jsonl")
            rows = _results(setup, method, problems, path, weights)
            for row, verdict in zip(rows, judge.verdicts(rows, folder) if judge else (), strict=False):
                row["scores"][cells.JUDGED] = None if verdict is None else float(verdict)
            for name in methods.result_names(method):
                results[name, length] = setup, (own := [row for row in rows if row["method"] == name])
                if config.task.name == "supersede":
                    hypotheses = [{"question_id": row["id"], "hypothesis": row["answer"]} for row in own]
                    write_lines(folder / f"hypotheses_{name}_{length}.jsonl", hypotheses)
        scores = [
            score
            for (_, length), (setup, rows) in results.items()
            for score in cells.scores(setup, length, rows, results.get(("full_context", length), (setup, []))[1])
        ]
        both = [*read_lines(folder / "scores.jsonl"), *scores]
        write_lines(folder / "scores.jsonl", {(r["method"], r["length"], r["score"]): r for r in both}.values())
    say(f"results: {folder}")
    return scores


def plan(config: Config) -> dict[tuple[str, int], Setup]:
    """What plays each method at each length. It refuses what cannot work, and reads no weight."""
    planned: dict[tuple[str, int], Setup] = {}
    unit = length_unit(config.task)
    sizes = sorted(set(config.eval.memory_sizes) - {config.agent.memory_chars}) * ("agent" in config.eval.methods)
    for length in sorted(set(config.eval.lengths or [config.task[unit]])):
        setup = prepare_heldout(overridden(config, {f"task.{unit}": length}), probed="best_of_n" in config.eval.methods)
        length *= setup.task.has_lengths
        planned |= {(method, length): methods.adapt(setup, method) for method in config.eval.methods}
        planned |= {(f"agent@{size}", length): methods.resize(setup, size) for size in sizes}
        if not setup.task.has_lengths:
            break
    return planned


def _results(
    setup: Setup, method: str, problems: SharedProblems, path: pathlib.Path, weights: Callable[[], Tree]
) -> list[Row]:
    names, count = methods.result_names(method), min(setup.config.eval.problems, setup.task.size("eval"))
    rows, each = read_lines(path), len(names)
    done = len(rows) // each
    retried = [number for number in range(min(done, count)) if rows[number * each].get("act_failed")]
    if retried or done < count:
        write_lines(path, rows := rows[: done * each])  # drops what an interrupted write left
        size = methods.batch_size(setup, method, problems.between(0, 1)[0].problem)
        backend = setup.backend(weights, methods.workload(setup, method, size))
        with tqdm(desc=path.stem, total=count, initial=min(done, count) - len(retried), unit="question") as bar:
            for first, end in (*_batches(retried, size), *_batches(range(done, count), size)):
                batch = problems.between(first, end)
                groups = methods.play(setup, method, backend, [counted.problem for counted in batch], first)
                new: list[Row] = []
                for group, counted in zip(groups, batch, strict=True):
                    new += _rows(setup, names, group, counted.tokens)
                rows[first * each : end * each] = new
                write_text(path, "".join(map(to_line, rows if first < done else new)), append=first >= done)
                bar.update(end - first)
    rows = rows[: count * each]
    if failures := [row["failure"] for row in rows[::each] if row["failure"]]:
        remedy = " For full_context, eval.yarn_factor stretches the context." * (
            method == "full_context" and not setup.config.endpoint.url
        )
        say(f"note: {len(failures)} of {count} failed in {path.stem}, and score 0. The first: {failures[0]}{remedy}")
    return rows


def _batches(numbers: Iterable[int], size: int) -> list[tuple[int, int]]:
    """Rising numbers as runs from `first` to before `end`, of at most `size`."""
    runs: list[tuple[int, int]] = []
    for number in numbers:
        goes_on = runs and runs[-1][1] == number and number - runs[-1][0] < size
        runs.append((runs.pop()[0] if goes_on else number, number + 1))
    return runs


def _rows(setup: Setup, names: Sequence[str], episodes: Sequence[Episode], tokens: int) -> Iterator[Row]:
    for name, episode in zip(names, episodes, strict=True):
        row = as_row(episode)
        kept = {key: row[key] for key in ("id", "question", "answers", "answer", "failure", "scores", "stats")}
        labels = {"method": name, "tokens": tokens, "generated_data": setup.task.generated}
        acted = {"audit": episode.audit, "act_failed": any(pick.act_failed for pick in episodes)}
        last = {"last_turn": row["turns"][-1] if row["turns"] else None}
        yield labels | kept | last | {key: value for key, value in acted.items() if value}
