"""What a customer wants, and the reward for a purchase."""

import dataclasses
import re
import zlib
from collections.abc import Iterable, Sequence

import numpy as np

from mmpo_jax.data.shop import Instruction, Product

_NOT_NOUNS = frozenset({"an", "and", "at", "by", "for", "from", "in", "of", "on", "or", "the", "to", "with"})
_PRICE_STEP = 10
_HIGHEST_LIMIT = 990


@dataclasses.dataclass(frozen=True)
class Goal:
    product: Product
    text: str
    attributes: tuple[str, ...]
    options: tuple[str, ...]
    limit: float


def price(product: Product) -> float:
    """The product's price. If it has a range of prices, a hash of its id picks a point in it."""
    low, high = product.prices[0], product.prices[-1]
    return round(low + (high - low) * zlib.crc32(ascii(product.asin).encode()) / 2**32, 2)


def draw_goal(instruction: Instruction, product: Product, rng: np.random.Generator) -> Goal:
    """Completes an instruction with a random price limit and, if it is synthetic, random options.

    The limit is the higher of two draws from the four multiples of ten just above the product's price.
    """
    text = instruction.text.strip(".")
    options = instruction.options
    limit = float("inf")
    if options is None:
        chosen = {name: values[rng.integers(len(values))] for name, values in sorted(product.options.items())}
        if chosen:
            text += " with " + ", and ".join(f"{name}: {value}" for name, value in chosen.items())
        options = tuple(chosen.values())
    limits = [ten for ten in range(_PRICE_STEP, _HIGHEST_LIMIT + 1, _PRICE_STEP) if ten > price(product)][:4]
    if len(limits) > 1:
        limit = float(rng.choice(limits, 2, replace=False).max())
        text += f", and price lower than {limit:.2f} dollars"
    return Goal(product, text, instruction.attributes, options, limit)


def reward(goal: Goal, bought: Product, attributes: Sequence[str], options: Sequence[str]) -> float:
    """WebShop's reward: the share of the goal's attributes, options and price that is met, times a type match.

    `attributes` are those of the product bought, and `options` the values chosen.
    """
    texts = [text.lower() for text in (bought.name, " ".join(bought.bullets), bought.description)]
    met = [
        *(matches(wanted, attributes) or any(wanted.lower() in text for text in texts) for wanted in goal.attributes),
        *(matches(wanted, options) for wanted in goal.options),
        price(bought) <= goal.limit,
    ]
    return _type_reward(goal.product, bought) * sum(met) / len(met)


def similarity(first: str, second: str) -> int:
    import rapidfuzz

    ratio = rapidfuzz.fuzz.token_set_ratio(first, second, processor=rapidfuzz.utils.default_process)
    return 100 if first == second else round(ratio)


def matches(wanted: str, offered: Iterable[str]) -> bool:
    return any(similarity(wanted, text) > 85 for text in offered)


def _type_reward(wanted: Product, bought: Product) -> float:
    """How far the product bought is of the type wanted, judged by its title, search query and categories."""
    nouns = _nouns(wanted.name)
    share = len(set(nouns) & set(_nouns(bought.name))) / len(nouns) if nouns else 0.2
    if share < 0.1:
        return 0.1 if share else 0.0
    alike = wanted.query == bought.query or len(set(wanted.categories) & set(bought.categories)) >= 2
    return 1.0 if alike or share > 0.2 else 0.5


def _nouns(title: str) -> list[str]:
    """Titles are nearly all nouns, so every word counts but numbers and a few particles. WebShop asks spaCy."""
    return [word for word in re.findall(r"[^\W\d_]{2,}", title.lower()) if word not in _NOT_NOUNS]
