"""What every command prints."""

from collections.abc import Mapping, Sequence
from typing import Any

from tqdm.auto import tqdm

GENERATED = "GENERATED DATA: these questions are invented, and no score below is a benchmark's."


def printable(text: str) -> str:
    """The text with control characters blanked, so that a model or a document cannot send terminal escape codes."""
    return "".join(character if character.isprintable() or character == "\n" else " " for character in text)


def say(text: str) -> None:
    tqdm.write(printable(text))


def say_prominently(text: str) -> None:
    say("\n".join(["=" * 80, text, "=" * 80]))


def announce(record: Mapping[str, Any], notes: Sequence[str] = ()) -> None:
    """Names the model and the data really used."""
    for note in notes:
        say(f"note: {note}")
    if record["generated_data"]:
        say_prominently(GENERATED)
    for key, used in record["inputs"].items():
        line = f"{key}: {used['source']}"
        if "examples" in used:
            line += f" ({used['examples']} questions)"
        say(line)
