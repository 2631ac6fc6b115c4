"""How large and how deep a record may be."""

from mmpo_jax.errors import UserError

CHARACTERS = 1 << 28  # a context of 3.5 million tokens has about 16 million
DEPTH = 100


def too_large(place: str) -> UserError:
    return UserError(f"{place}: the record has more than {CHARACTERS:,} characters. Split it, or close its quotes.")


def too_deep(place: str) -> UserError:
    return UserError(f"{place}: the record is nested more than {DEPTH} levels deep. Flatten it.")
