"""Decides which data a run trains and is scored on."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from mmpo_jax.config import Config
from mmpo_jax.data.examples import Example, fingerprint
from mmpo_jax.data.generated import generate
from mmpo_jax.data.qa import read_qa
from mmpo_jax.data.records import TFDS
from mmpo_jax.errors import UserError

# Prepared HotpotQA is slow to read in full, so `check_splits` looks only at this many examples of each split.
_CHECKED = 2000


@dataclasses.dataclass(frozen=True)
class Split:
    """Training or evaluation examples, with the source and content hash that a run records for them."""

    examples: Sequence[Example]
    source: str
    fingerprint: str
    generated: bool = False
    most_checked: int | None = None

    @property
    def checked(self) -> Sequence[Example]:
        """The examples that `check_splits` looks at."""
        return self.examples[: self.most_checked]

    def describe(self) -> dict[str, Any]:
        return {"source": self.source, "examples": len(self.examples), "fingerprint": self.fingerprint}


def load_splits(task: Config) -> tuple[dict[str, Split], list[str]]:
    """The `train` and `eval` splits, and what the user should know about them."""
    paths = {"train": task.train_data, "eval": task.eval_data}
    if task.eval_data.startswith(TFDS) and "@" not in task.eval_data:
        paths["eval"] += "@validation"
    splits = {name: _split(read_qa(path, paragraphs=task.corpus), path) for name, path in paths.items() if path}
    if task.train_data and not task.eval_data:
        examples = splits["train"].examples
        kept = len(examples) * 9 // 10
        if kept == 0:
            raise UserError(f"{task.train_data} has one question, so none can be held out. Set task.eval_data.")
        splits["train"] = _split(examples[:kept], f"the first {kept} of {task.train_data}")
        splits["eval"] = _split(examples[kept:], f"the last {len(examples) - kept} of {task.train_data}")
        return splits, ["task.eval_data is not set, so the last tenth of task.train_data is held out."]
    missing = {name: split for name, split in {"train": "train", "eval": "validation"}.items() if name not in splits}
    notes: list[str] = []
    if missing and task.source == "hotpotqa":
        from mmpo_jax.data import hotpotqa  # TFDS is slow to import

        try:
            for name, split in missing.items():
                prepared = hotpotqa.load_hotpotqa(split)
                source = f"HotpotQA distractor {split}"
                splits[name] = Split(prepared, source, prepared.fingerprint, most_checked=_CHECKED)
            return splits, notes
        except hotpotqa.Unreachable as error:
            if splits or not task.fallback:
                raise
            notes.append(str(error))
    for name, split in missing.items():
        splits[name] = dataclasses.replace(_split(generate(split, 1000), "generated two-hop questions"), generated=True)
    return splits, notes


def check_splits(splits: Mapping[str, Split], task: Config, *, documents: bool = True) -> list[str]:
    """Refuses data with no answers, or with no documents if `documents` is set. Returns notes on lesser faults."""
    notes = []
    for split in splits.values():
        for number, example in enumerate(split.checked, 1):
            if not example.answers and ":" not in task.reward:
                raise UserError(
                    f"{split.source}, record {number}: it has no answer to score against. "
                    "Add one, remove the record, or set task.reward to a function of your own."
                )
        if not documents:
            continue
        bare = sum(not example.documents for example in split.checked)
        if bare:
            if bare == len(split.checked):
                raise UserError(
                    f"No record of {split.source} has documents. Put them under context, paragraphs or "
                    f"documents (its other columns are: {', '.join(split.checked[0].extra) or 'none'})."
                )
            notes.append(f"{bare} question(s) in {split.source} have no documents of their own.")
    questions = [{_spelling(example.question) for example in split.checked} for split in splits.values()]
    both = set.intersection(*questions)
    if both:
        notes.append(f"{len(both)} question(s) stand in both the training and the evaluation data: {min(both)!r:.80}")
    return notes


def _spelling(question: str) -> str:
    return " ".join(question.casefold().split())


def _split(examples: Sequence[Example], source: str) -> Split:
    return Split(examples, source, fingerprint(examples))
