"""One HTML file for one run or several. It has no script, and loads nothing."""

import difflib
import itertools
import os
import pathlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jinja2

from mmpo_jax import hosts
from mmpo_jax.config.schema import flatten, length_unit
from mmpo_jax.errors import UserError
from mmpo_jax.process.terminal import GENERATED
from mmpo_jax.reporting import comparison, tables
from mmpo_jax.reporting import frozen as summary
from mmpo_jax.reporting.charts import Chart, chart, save_figures
from mmpo_jax.reporting.comparison import Arms, Row, SavedRun
from mmpo_jax.runs import trajectories
from mmpo_jax.runs.files import as_path, resolved, write_text
from mmpo_jax.runs.folder import trained_a_bank
from mmpo_jax.runs.position import Position
from mmpo_jax.runs.trajectories import RECENT_STEPS, SHOWN_EPISODES

_SCORE_NAMES = {"em": "exact match", "f1": "F1"}
_CURVES = {
    "reward": "Training reward",
    "belief_entropy": "Belief entropy, nats",
    "varied_share": "Share of groups whose outcomes differ",
    "train/broke_limit": "Share of episodes that broke a limit",
    "entropy": "Token entropy of the replies, nats",
    "memory_chars": "Length of a memory, characters",
    "truncated_share": "Share of replies cut off at their budget",
    "grad_norm": "Gradient norm before clipping",
    "kl": "KL from the reference, nats a token",
    "clipped_share": "Share of tokens whose ratio is clipped",
    "learning_rate": "Learning rate",
}
_SUCCESS = 0.5


@hosts.once
def report(
    runs: Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str] | None = None,
    *,
    figures: str | os.PathLike[str] | None = None,
) -> pathlib.Path:
    """Writes the HTML report, and returns its path. The runs may still be training.

    It has:

    - curves of the scores, every signal, gradient norm, KL, clipping, truncation and memory length;
    - the newest `evaluate` results of the last checkpoint by the run's own protocol, and entropy by turn for
      successes and failures;
    - for one question, two arms side by side: the chunk read, its evidence (with none labelled, the sentences that
      hold the answer), and the turn at which a needed fact was missed or lost;
    - episodes, with each memory as a diff.

    Args:
        runs: their folders. Runs that differ only in the seed are one arm.
        out: by default report.html, in the run if there is one and in the current folder if several.
        figures: a folder that also gets each plot as a PDF, with its numbers as a CSV.
    """
    named = [runs] if isinstance(runs, str | os.PathLike) else runs
    folders = list({resolved(path): path for path in map(as_path, named)}.values())
    if not folders:
        raise UserError("There is no run to report. Name at least one run folder.")
    page = as_path(out or (folders[0] if len(folders) == 1 else pathlib.Path()) / "report.html")
    if page.suffix not in (".html", ".htm"):
        raise UserError(f"The report would overwrite or be saved as {page}. Give --out a name that ends in .html.")
    saved = list(map(comparison.load_run, folders))
    frozen = {trained_a_bank(folder) for folder in folders}
    if len(frozen) > 1:
        raise UserError("Some of these runs trained a bank, and others a model. Report them apart.")
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("mmpo_jax", "reporting"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    generated = any(run.record["generated_data"] for run in saved)
    content = _of_banks(saved) if all(frozen) else _of_models(saved)
    html = templates.get_template("report.html.jinja").render(
        title=resolved(folders[0]).name if len(saved) == 1 else f"{len(saved)} runs",
        warning=GENERATED if generated else "",
        frozen=all(frozen),
        diff=word_diff,
        **content,
    )
    write_text(page, html.encode(errors="replace").decode())
    if figures:
        charts = [part for parts in content.values() if isinstance(parts, list) for part in parts]
        save_figures([part for part in charts if isinstance(part, Chart)], as_path(figures), generated=generated)
    return page


def _of_models(saved: Sequence[SavedRun]) -> dict[str, Any]:
    arms, recent = comparison.group_seeds(saved), {run.folder: _recent_steps(run) for run in saved}
    return {
        "tables": comparison.tables(arms),
        "curves": list(filter(None, _curves(arms))),
        "by_length": list(filter(None, [_by_length(arms)])),
        "length_tables": tables.of_scores(saved[0].scores) if len(saved) == 1 and saved[0].scores else [],
        "live_context": list(filter(None, [_live_context(arms)])),
        "by_turn": list(filter(None, (_by_turn(name, own, recent) for name, own in arms.items()))),
        "viewers": [
            _viewer(name, own[0], _recent_episodes(own[0], recent[own[0].folder])) for name, own in arms.items()
        ],
        "side_by_side": _side_by_side(arms),
        "recent_steps": RECENT_STEPS,
        "success": _SUCCESS,
    }


def _of_banks(saved: Sequence[SavedRun]) -> dict[str, Any]:
    viewers = []
    for name, run, rows in summary.by_variant(saved):
        last = {"Held out" if "eval/accuracy" in row else "The last step": summary.episodes_name(row) for row in rows}
        sets = {label: trajectories.read(run.folder, file)[:SHOWN_EPISODES] for label, file in last.items()}
        viewers.append(_viewer(name, run, sets))
    return {"tables": summary.tables(saved), "curves": list(filter(None, summary.curves(saved))), "viewers": viewers}


def word_diff(before: str, after: str) -> list[tuple[str, str]]:
    """Pieces of text, each `kept`, `removed` or `added`."""
    old, new = (re.findall(r"\s*\S+|\s+", text) for text in (before, after))
    pieces = []
    for change, *span in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        gone, come = "".join(old[span[0] : span[1]]), "".join(new[span[2] : span[3]])
        pieces += [("kept", come)] if change == "equal" else [("removed", gone), ("added", come)]
    return [(kind, text) for kind, text in pieces if text]


def _curves(arms: Arms) -> Iterator[Chart | None]:
    def points(runs: Sequence[SavedRun], key: str, x: str = "step") -> list[tuple[float, float | None]]:
        # Before RL, a run's last row at step 0 is the one after its warm start.
        return [point for run in runs for point in {r[x]: r[key] for r in run.metrics if key in r}.items()]

    headline = next(iter(arms.values()))[0].record["headline"]
    titles = {"eval/accuracy": f"Held-out {_SCORE_NAMES.get(headline, headline)}", **_CURVES}
    logged = dict.fromkeys(key for runs in arms.values() for run in runs for row in run.metrics for key in row)
    for key in logged:
        name = key.removeprefix("signal/")
        # A built-in signal has a curve of its own already.
        if key.startswith("signal/") and not (name == "belief_entropy" and name in logged):
            titles[key] = f"Signal {name}"
    for key, title in titles.items():
        yield chart(title, "RL step", {name: points(runs, key) for name, runs in arms.items()})
    losses = {name: points(runs, "warm_start/loss", "warm_step") for name, runs in arms.items()}
    yield chart("Warm-start loss", "warm-start step", losses)


def _by_length(arms: Arms) -> Chart | None:
    lines: dict[str, list[tuple[float, float | None]]] = {name: [] for name in arms} if len(arms) > 1 else {}
    for name, runs in arms.items():
        for score in (score for run in runs for score in run.scores if score["headline"]):
            if score["failed"] < score["n"] and (len(arms) == 1 or score["method"] == "agent"):
                line = lines.setdefault(score["method"] if len(arms) == 1 else name, [])
                line.append((score["length"], score["mean"]))
    unit = length_unit(next(iter(arms.values()))[0].record["config"]["task"])
    log_x = all(x for line in lines.values() for x, _ in line)
    return chart("Held-out score by length", unit, lines, log_x=log_x, of_arms=len(arms) > 1)


def _live_context(arms: Arms) -> Chart | None:
    lines = {
        name: [
            (call, entry["tokens"])
            for run in runs
            for row in trajectories.read_audit(run.folder, run.heldout_name)
            for call, entry in enumerate(row["audit"], 1)
        ]
        for name, runs in arms.items()
    }
    return chart("Live context of held-out episodes, tokens", "call", lines)


def _recent_steps(run: SavedRun) -> dict[int, list[Row]]:
    steps = [Position.of(row) for row in run.metrics if "reward" in row][-RECENT_STEPS:]
    saved = {position.step: trajectories.read(run.folder, position.label) for position in steps}
    return {step: rows for step, rows in saved.items() if rows}


def _by_turn(name: str, runs: Sequence[SavedRun], recent: dict[pathlib.Path, dict[int, list[Row]]]) -> Chart | None:
    episodes = [row for run in runs for rows in recent[run.folder].values() for row in rows if row["failure"] is None]
    lines = {}
    for label, succeeded in (("successes", True), ("failures", False)):
        chosen = [
            row for row in episodes if ((row["scores"][runs[0].record["headline"]] or 0) >= _SUCCESS) == succeeded
        ]
        lines[f"{label}, n={len(chosen)}"] = [
            (number, turn["entropy"]) for row in chosen for number, turn in enumerate(row["turns"], 1)
        ]
    return chart(f"Belief entropy of {name}, nats", "turn", lines, band=False, of_arms=False)


def _side_by_side(arms: Arms) -> list[dict[str, Row]]:
    """For each arm beside the first, their episodes of the held-out question on which their scores differ most.

    A lone arm shows its worst question.
    """
    (first_name, firsts), *others = arms.items()
    headline = firsts[0].record["headline"]

    def readings(run: SavedRun) -> dict[tuple[int, str, str], Row]:
        return {(row["group"], row["id"], row["question"]): row for row in run.heldout if "read" in row}

    def score(row: Row) -> float:
        return row["scores"][headline] or 0

    if not others:
        return [{first_name: row} for row in sorted(readings(firsts[0]).values(), key=score)[:1]]
    shown = []
    for name, runs in others:
        left = readings(firsts[0])
        right = readings(runs[0])
        pairs = [(left[key], right[key]) for key in left if key in right and _chunks(left[key]) == _chunks(right[key])]
        if pairs:
            widest = max(pairs, key=lambda pair: abs(score(pair[0]) - score(pair[1])))
            shown.append({first_name: widest[0], name: widest[1]})
    return shown


def _chunks(row: Row) -> list[Any]:
    return [turn["chunk"] for turn in row["read"]]


def _recent_episodes(run: SavedRun, steps: dict[int, list[Row]]) -> dict[str, list[Row]]:
    def audited(rows: Sequence[Row], name: str) -> list[Row]:
        logs = itertools.chain(trajectories.read_audit(run.folder, name), itertools.repeat({"audit": []}))
        return [{**row, "audit": log["audit"]} for row, log in zip(rows[:SHOWN_EPISODES], logs, strict=False)]

    sets = {f"Training step {step}": audited(steps[step], Position(step).label) for step in list(steps)[-1:]}
    return sets | {"Held out": audited(run.heldout, run.heldout_name)}


def _viewer(name: str, run: SavedRun, sets: dict[str, list[Row]]) -> dict[str, Any]:
    return {
        "name": f"{name}: {resolved(run.folder).name}",
        "sets": {label: rows for label, rows in sets.items() if rows},
        "inputs": run.record["inputs"],
        "settings": list(flatten(run.record["config"])),
    }
