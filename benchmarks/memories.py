"""Where are an answer's points lost: in the memory, or in answering from it? It reads what `evaluate` wrote.

example: python -m benchmarks.memories dev.jsonl before/*/agent_3.jsonl after/*/agent_3.jsonl

Each file gets a column, and each after the first also gets its paired difference from the first.
"""

import argparse
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmpo_jax.data import Example, read_qa
from mmpo_jax.errors import UserError
from mmpo_jax.evaluation.statistics import mean_difference
from mmpo_jax.evaluation.table import Table
from mmpo_jax.runs.files import read_lines
from mmpo_jax.scoring import normalise
from mmpo_jax.segments import sentence_spans

Row = Mapping[str, Any]


def measure(row: Row, example: Example) -> dict[str, float]:
    """What one episode scored, and what its last memory holds. A measure that does not apply is left out."""
    memory = (row["last_turn"] or {}).get("memory", "")
    held = normalise(memory, example.normal_form)
    measures = {"F1": row["scores"].get("f1", 0.0), "exact match": row["scores"].get("em", 0.0)}
    measures["characters in the last memory"] = len(memory)
    sentences = [memory[start:end].strip() for start, end in sentence_spans(memory)]
    measures["it repeats a sentence"] = float(len(set(sentences)) < len(sentences))
    evidence = set(normalise(" ".join(example.supporting), example.normal_form).split())
    if evidence:
        measures["its evidence recall"] = len(evidence.intersection(held.split())) / len(evidence)
    answer = normalise(example.answers[0], example.normal_form)
    if answer not in ("yes", "no"):  # no text holds those
        holds_answer = f" {answer} " in f" {held} "
        measures["it holds the answer"] = float(holds_answer)
        measures["F1 where it does" if holds_answer else "F1 where it does not"] = measures["F1"]
    return measures


def compare(examples: Sequence[Example], evaluations: Sequence[Sequence[Row]]) -> Table:
    """Each measure's mean in each evaluation. A difference is over the questions that have the measure in both."""
    by_id = {example.id: example for example in examples}
    for number, episodes in enumerate(evaluations, start=1):
        if not episodes:
            raise UserError(f"Results file {number} is missing, or holds no episodes.")
    unknown = {row["id"] for rows in evaluations for row in rows} - by_id.keys()
    if unknown:
        raise UserError(f"The questions lack {min(unknown)!r}. Name the file on which these episodes were scored.")
    columns = [{row["id"]: measure(row, by_id[row["id"]]) for row in rows} for rows in evaluations]
    header = ["", "1"]
    for number in range(2, len(columns) + 1):
        header += [str(number), "Less 1"]
    rows = []
    for name in dict.fromkeys(name for measures in columns[0].values() for name in measures):
        first, *others = ({key: own[name] for key, own in column.items() if name in own} for column in columns)
        cells = [name, _mean(first)]
        for values in others:
            differences = [values[key] - first[key] for key in first if key in values]
            cells.append(_mean(values))
            cells.append(mean_difference(np.array([differences])).text() if differences else "")
        rows.append(cells)
    return Table("Means, and paired differences with 95% intervals", header, rows)


def _mean(values: Mapping[str, float]) -> str:
    mean = np.mean(list(values.values())) if values else np.nan
    return f"{mean:.3f} (n={len(values)})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", help="the evaluations' task.eval_data")
    parser.add_argument("results", nargs="+", type=pathlib.Path, help="the agent's episodes in each evaluation")
    flags = parser.parse_args()
    try:
        table = compare(read_qa(flags.questions), [list(read_lines(path)) for path in flags.results])
    except UserError as error:
        parser.error(str(error))
    print(table.markdown())
