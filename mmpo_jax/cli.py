"""What the commands share: config flags, and how they end."""

import argparse
import contextlib
import sys
from collections.abc import Iterator, Sequence

from mmpo_jax.config import Config, load_config
from mmpo_jax.errors import Interrupted, UserError

_OVERRIDE = "--config."


def make_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m mmpo_jax.{command}",
        description=description,
        epilog="Override any config key with --config.KEY=VALUE, such as --config.algorithm.name=grpo.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--config", required=True, metavar="FILE[:PRESET]", help="a config file or a built-in name")
    return parser


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> tuple[Config, argparse.Namespace]:
    overrides, others = {}, []
    words = list(sys.argv[1:] if argv is None else argv)
    while words:
        if not (word := words.pop(0)).startswith(_OVERRIDE):
            others.append(word)
            continue
        key, equals, value = word.removeprefix(_OVERRIDE).partition("=")
        if not equals and (not words or words[0].startswith("--")):
            raise UserError(f"{word} has no value. Write {word}=VALUE.")
        overrides[key] = value if equals else words.pop(0)
    flags = parser.parse_args(others)
    return load_config(flags.config, overrides), flags


@contextlib.contextmanager
def command() -> Iterator[None]:
    """Ends a user's mistake with its message and status 2, and no traceback."""
    try:
        yield
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        sys.exit(128 + stop.signal)
    except KeyboardInterrupt:
        sys.exit(130)
