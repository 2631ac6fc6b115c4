"""The user's mistakes and interruptions."""

import difflib
import importlib
from collections.abc import Iterable
from typing import Any


class UserError(ValueError):
    """A mistake in a config, file or command. The message names the cause, the place and the remedy.

    Commands print it without a traceback and exit with status 2.
    """


class Interrupted(KeyboardInterrupt):
    """A signal stopped a run, after its progress was saved."""

    def __init__(self, signal: int) -> None:
        super().__init__("Stopped with all finished steps saved. Run the same command to go on.")
        self.signal = signal


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f'This needs {module} ({error}). Install it with: pip install "mmpo_jax[{extra}]"') from error


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or lists them all."""
    options = sorted(known)
    if nearest := difflib.get_close_matches(word, options, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(options)}."
