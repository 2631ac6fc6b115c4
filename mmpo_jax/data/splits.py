"""Decides which data a run trains and is scored on."""

import dataclasses
from collections.abc import Sequence

from mmpo_jax.config import Config
from mmpo_jax.data.examples import Example, fingerprint
from mmpo_jax.data.generated import generate
from mmpo_jax.data.qa import read_qa
from mmpo_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class Split:
    examples: Sequence[Example]
    source: str
    fingerprint: str
    generated: bool = False


def load_splits(task: Config) -> tuple[dict[str, Split], list[str]]:
    """The `train` and `eval` splits, and what the user should know about them."""
    paths = {"train": task.train_data, "eval": task.eval_data}
    splits = {name: _split(read_qa(path), path) for name, path in paths.items() if path}
    if task.train_data and not task.eval_data:
        examples = splits["train"].examples
        if (kept := len(examples) * 9 // 10) == 0:
            raise UserError(f"{task.train_data} has one question, so none can be held out. Set task.eval_data.")
        return {
            "train": _split(examples[:kept], f"the first {kept} of {task.train_data}"),
            "eval": _split(examples[kept:], f"the last {len(examples) - kept} of {task.train_data}"),
        }, ["task.eval_data is not set, so the last tenth of task.train_data is held out."]
    missing = {name: split for name, split in {"train": "train", "eval": "validation"}.items() if name not in splits}
    notes: list[str] = []
    if missing and task.source == "hotpotqa":
        from mmpo_jax.data import hotpotqa  # TFDS is slow to import

        try:
            for name, split in missing.items():
                prepared = hotpotqa.load_hotpotqa(split)
                splits[name] = Split(prepared, f"HotpotQA distractor {split}", prepared.fingerprint)
            return splits, notes
        except hotpotqa.Unreachable as error:
            if splits or not task.fallback:
                raise
            notes.append(str(error))
    for name, split in missing.items():
        splits[name] = dataclasses.replace(_split(generate(split, 1000), "generated two-hop questions"), generated=True)
    return splits, notes


def _split(examples: Sequence[Example], source: str) -> Split:
    return Split(examples, source, fingerprint(examples))
