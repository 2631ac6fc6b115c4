"""Tables for the terminal, for Markdown files and for the report."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mmpo_jax.evaluation.cells import JUDGED
from mmpo_jax.evaluation.heldout import COSTS
from mmpo_jax.evaluation.statistics import Estimate
from mmpo_jax.evaluation.table import Table

Score = Mapping[str, Any]  # a row of scores.jsonl

_VERDICTS = ("correct", "stale", "ambiguous", "dropped")


def by_length(scores: Sequence[Score]) -> Table:
    """The papers' table of the headline score: method by length, with the share retained at the longest."""
    shown = [score for score in scores if score["headline"]]
    several = len({score["model"] for score in shown}) > 1
    cells: dict[str, dict[int, Score]] = {}
    for score in shown:
        cells.setdefault(_method_name(score, several), {})[score["length"]] = score
    columns = {score["length"]: score for score in sorted(shown, key=lambda score: score["length"])}
    header = [length_name(s) + (f", {s['tokens']:,.0f} tokens" if s["tokens"] else "") for s in columns.values()]
    rows = [[name, *(_cell(row.get(length)) for length in columns), _retained(row)] for name, row in cells.items()]
    names = " or ".join(dict.fromkeys(score["score"] for score in shown))
    return Table(f"Held-out {names} [95% interval]{_label(shown)}", ["Method", *header, "Retained"], rows)


def of_scores(scores: Sequence[Score]) -> list[Table]:
    several = len({score["model"] for score in scores}) > 1
    cells: dict[str, dict[str, Score]] = {}
    for score in scores:
        name = f"{_method_name(score, several)}, {length_name(score)}"
        cells.setdefault(name, {})[score["score"]] = score
    judged = [{**score, "headline": True} for score in scores if score["score"] == JUDGED]
    spent = {name: next(iter(cell.values())).get("stats", {}) for name, cell in cells.items()}
    found = [by_length(scores), *([by_length(judged)] if judged else []), _gaps(cells), _errors(cells), *costs(spent)]
    return [table for table in found if table.rows]


def _method_name(score: Score, with_model: bool) -> str:
    return f"{score['model']}: {score['method']}" if with_model else score["method"]


def _gaps(cells: Mapping[str, Mapping[str, Score]]) -> Table:
    tested = [(name, score) for name, cell in cells.items() for score in cell.values() if "gap" in score]
    rows = [
        [
            name,
            score["score"],
            _estimate(gap),
            f"{gap['wins']} / {gap['losses']}",
            "" if gap["p"] is None else f"{gap['p']:.2g}",
        ]
        for name, score in tested
        for gap in [score["gap"]]
    ]
    caption = (
        f"The gap: full context less each method, on the questions that both finished{_label(s for _, s in tested)}"
    )
    return Table(caption, ["Method", "Score", "Gap [95%]", "Wins / losses", "McNemar p"], rows)


def _errors(cells: Mapping[str, Mapping[str, Score]]) -> Table:
    shown = {name: cell for name, cell in cells.items() if cell.keys() >= set(_VERDICTS)}
    rows = []
    for name, cell in shown.items():
        cuts = cell["stale"]["stats"].get("cuts")
        rows.append([name, *(f"{cell[kind]['mean']:.3f}" for kind in _VERDICTS), "" if cuts is None else f"{cuts:.2f}"])
    caption = f"Shares of the answers, and notes cut in an episode{_label(cell['stale'] for cell in shown.values())}"
    return Table(caption, ["Method", *_VERDICTS, "cuts"], rows)


def _label(scores: Iterable[Score]) -> str:
    return ", on GENERATED DATA" if any(score["generated_data"] for score in scores) else ""


def _estimate(values: Mapping[str, Any]) -> str:
    low, high = (math.nan if values[end] is None else values[end] for end in ("low", "high"))
    return f"{Estimate(values['mean'], low, high, values['n']).text()} n={values['n']}"


def costs(stats: Mapping[str, Mapping[str, float]]) -> list[Table]:
    """A table for agents that call tools, and none for others."""
    shown = {name: own for name, own in stats.items() if "tool_calls" in own}
    names = [cost for cost in COSTS if any(cost in own for own in shown.values())]
    rows = [[name, *(cost_text(own[cost]) if cost in own else "" for cost in names)] for name, own in shown.items()]
    return [Table("Held-out means of an episode", ["", *names], rows)] if rows else []


def cost_text(value: float) -> str:
    return f"{value:,.2f}" if value < 50 else f"{value:,.0f}"


def length_name(score: Score) -> str:
    return f"{score['length']} {score.get('unit', 'documents')}" if score["length"] else "the data as given"


def _cell(score: Score | None) -> str:
    if score is None:
        return ""
    if score["failed"] == score["n"]:
        return f"all {score['n']} failed"
    if score["failed"]:
        return f"{_estimate(score)}, {score['failed']} failed"
    return _estimate(score)


def _retained(row: Mapping[int, Score]) -> str:
    shortest, longest = row[min(row)], row[max(row)]
    measured = len(row) > 1 and shortest["mean"] > 0 and longest["failed"] < longest["n"]
    return f"{longest['mean'] / shortest['mean']:.1%}" if measured else ""
