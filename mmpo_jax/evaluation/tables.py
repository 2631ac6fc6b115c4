"""Tables for the terminal, for Markdown files and for the report."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mmpo_jax.evaluation.heldout import COSTS
from mmpo_jax.evaluation.statistics import Estimate

Score = Mapping[str, Any]  # a row of scores.jsonl


class Table(NamedTuple):
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def markdown(self) -> str:
        header, *rows = (
            "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (self.header, *self.rows)
        )
        return "\n".join([self.caption, "", header, "|---" * len(self.header) + "|", *rows, ""])


def by_length(scores: Sequence[Score]) -> Table:
    """The papers' table of the headline score: method by length, with the share retained at the longest."""
    shown = [score for score in scores if score["headline"]]
    several = len({score["model"] for score in shown}) > 1
    cells: dict[str, dict[int, Score]] = {}
    for score in shown:
        cells.setdefault(f"{score['model']}: " * several + score["method"], {})[score["length"]] = score
    columns = {score["length"]: score for score in sorted(shown, key=lambda score: score["length"])}
    header = [length_name(s) + (f", {s['tokens']:,.0f} tokens" if s["tokens"] else "") for s in columns.values()]
    rows = [[name, *(_cell(row.get(length)) for length in columns), _retained(row)] for name, row in cells.items()]
    names = " or ".join(dict.fromkeys(score["score"] for score in shown))
    label = ", on GENERATED DATA" * any(score["generated_data"] for score in shown)
    return Table(f"Held-out {names} [95% interval]{label}", ["Method", *header, "Retained"], rows)


def of_scores(scores: Sequence[Score]) -> list[Table]:
    several = len({score["model"] for score in scores}) > 1
    spent = {
        f"{score['model']}: " * several + f"{score['method']}, {length_name(score)}": score.get("stats", {})
        for score in scores
    }
    return [by_length(scores), *costs(spent)]


def costs(stats: Mapping[str, Mapping[str, float]]) -> list[Table]:
    """A table for agents that call tools, and none for others."""
    shown = {name: own for name, own in stats.items() if "tool_calls" in own}
    names = [cost for cost in COSTS if any(cost in own for own in shown.values())]
    rows = [[name, *(cost_text(own[cost]) if cost in own else "" for cost in names)] for name, own in shown.items()]
    return [Table("Held-out means of an episode", ["", *names], rows)] if rows else []


def cost_text(value: float) -> str:
    return f"{value:,.{2 * (value < 50)}f}"


def length_name(score: Score) -> str:
    return f"{score['length']} {score.get('unit', 'documents')}" if score["length"] else "the data as given"


def _cell(score: Score | None) -> str:
    if score is None:
        return ""
    if score["failed"] == score["n"]:
        return f"all {score['n']} failed"
    low, high = (math.nan if score[end] is None else score[end] for end in ("low", "high"))
    failed = f", {score['failed']} failed" * (score["failed"] > 0)
    return f"{Estimate(score['mean'], low, high, score['n']).text()} n={score['n']}{failed}"


def _retained(row: Mapping[int, Score]) -> str:
    shortest, longest = row[min(row)], row[max(row)]
    measured = len(row) > 1 and shortest["mean"] > 0 and longest["failed"] < longest["n"]
    return f"{longest['mean'] / shortest['mean']:.1%}" if measured else ""
