"""The things and people of the lookup task in words.

Each has from one to four words. If all had one, a list of four would always be short, and a small model would learn
to end every list there, whatever it was copying.
"""

import numpy as np

_THINGS = "apple bell book box cake coat cup drum flag hat key lamp map net pen ring rope seed tent watch"
_ADJECTIVES = (
    "red blue green black white brown pink grey yellow purple golden silver big small tiny huge long short wide "
    "narrow thick thin heavy light old new ancient modern cheap costly plain fancy clean dirty wet dry soft hard "
    "smooth rough round flat bright dark warm cold broken painted wooden plastic lost spare rare famous strange lovely"
)
_NAMES = (
    "Adam Alice Anna Ben Carl Dan David Emma Eric Frank Grace Henry Jack Jane Kate Leo Lily Mark Mary Max Paul Peter "
    "Rose Ruth Sam Sarah Tim Tom Amy Andrew Bill Bob Brian Charles Chris Claire Diana Donald Edward Ellen George "
    "Harry Helen Ian James Jim Joe John Julia Karen Kevin Laura Lee Linda Lisa Louis Lucy Luke Maria Martin Michael "
    "Mike Nancy Nick Oliver Patrick Philip Rachel Richard Robert Roger Ryan Scott Simon Steve Susan Tony Victor "
    "Walter William"
)
_MOST_WORDS = 4
THINGS = _THINGS.split()


def owners(things: list[str], rng: np.random.Generator) -> dict[str, str]:
    """Describes each thing, and gives it to a person. No word is used twice."""
    names = rng.permutation(_NAMES.split()).tolist()
    adjectives = rng.permutation(_ADJECTIVES.split()).tolist()
    described = []
    for thing in things:
        words = _take(adjectives, int(rng.integers(_MOST_WORDS)))
        described.append(" ".join([*words, thing]))
    people = [" ".join(_take(names, int(rng.integers(1, _MOST_WORDS + 1)))) for _ in things]
    return dict(zip(described, people, strict=True))


def _take(words: list[str], count: int) -> list[str]:
    """Pops `count` words, or as many as are left."""
    return [words.pop() for _ in range(min(count, len(words)))]
