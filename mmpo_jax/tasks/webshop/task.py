"""The `webshop` task: which goals there are, and which are held out."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmpo_jax.config import Config
from mmpo_jax.config.loading import read_options
from mmpo_jax.data.shop import Instruction, Shop, read_shop
from mmpo_jax.errors import UserError
from mmpo_jax.rollout import Episode
from mmpo_jax.rollout.codec import Codec
from mmpo_jax.tasks.environment import Mission
from mmpo_jax.tasks.interface import Task
from mmpo_jax.tasks.webshop import site
from mmpo_jax.tasks.webshop.generated import generate_shop
from mmpo_jax.tasks.webshop.goals import draw_goal

_OPTIONS = {"goals": ("all", "human", "synthetic")}
_HELD_OUT = 5  # every fifth product is held out


class WebShop(Task):
    """Find and buy the product that an instruction describes, with the tools `search` and `click`.

    Args:
        config: The run's config. With no data file, a small catalogue is generated. Without `task.eval_data`, the
            goals of every fifth product are held out.
        codec: Unused.
    """

    reads = ("task.corpus", "task.options")

    def __init__(self, config: Config, codec: Codec) -> None:
        task = config.task
        kind = read_options("task.options", task.options, _OPTIONS)["goals"]
        named = {key: task[key] for key in ("corpus", "train_data", "eval_data") if task[key]}
        read = {paths: read_shop(paths) for paths in named.values()}
        self.generated = not named
        self._source = " and ".join(read) or "a generated catalogue"
        shops = list(read.values()) or [generate_shop()]
        self._shop = _merged(shops)
        self.notes = []
        if not self._shop.products:
            raise UserError(
                f"{self._source} holds no products. Name the catalogue too, with a comma between the files."
            )
        repeats = sum(shop.repeats for shop in shops)
        if repeats:
            self.notes = [f"{repeats} product(s) repeat an asin. The first of each is kept."]
        if task.eval_data:
            trained = read.get(task.train_data or task.corpus, Shop())
            splits = {"train": trained.instructions, "eval": read[task.eval_data].instructions}
            self._goals = {split: self._usable(listed, kind) for split, listed in splits.items()}
            both = set(self._goals["train"]) & set(self._goals["eval"])
            if both:
                self.notes = [*self.notes, f"{len(both)} goal(s) stand in both the training and the evaluation data."]
        else:
            self._goals = _held_out(self._usable(self._shop.instructions, kind))
        if not all(self._goals.values()):
            raise UserError(
                f"{self._source} has too few instructions for its products to train on some and hold out others. "
                "Name the instruction file too, or their folder, and check task.options.goals."
            )

    @staticmethod
    def evaluation_needs_train_data(config: Config) -> bool:
        """True if `config` names training files, since they may hold the catalogue."""
        return bool(config.task.train_data)

    def size(self, split: str) -> int:
        """The number of goals in `split`."""
        return len(self._goals[split])

    def problem(self, split: str, index: int, rng: np.random.Generator) -> Mission:
        """Goal `index` of `split` as a mission. `rng` draws its price limit, and a synthetic goal's options."""
        instruction = self._goals[split][index]
        goal = draw_goal(instruction, self._shop.products[instruction.asin], rng)
        return Mission(
            id=f"{instruction.asin}-{index}",
            question=goal.text,
            answers=(", ".join([instruction.asin, *goal.options]),),
            tools=site.TOOLS,
            environment=functools.partial(site.Site, self._catalogue, goal),
            teacher=lambda: list(site.buy(self._catalogue, goal)),
        )

    def score(self, episode: Episode) -> Mapping[str, float]:
        """WebShop's `reward` for the episode's purchase, from 0 to 1, and `success`: whether it is 1."""
        reward = episode.stats.get("reward", 0.0)
        return {"reward": reward, "success": reward == 1}

    def describe(self, split: str) -> Mapping[str, Any]:
        """The `source` of `split`, its number of `examples`, and a `fingerprint` of its goals and the catalogue."""
        digest = hashlib.sha256(ascii(self._goals[split]).encode())
        for asin, product in self._shop.products.items():
            digest.update(ascii((product, self._shop.attributes.get(asin))).encode())
        return {"source": self._source, "examples": self.size(split), "fingerprint": digest.hexdigest()[:16]}

    @functools.cached_property
    def _catalogue(self) -> site.Catalogue:
        return site.Catalogue(self._shop)

    def _usable(self, instructions: Sequence[Instruction], kind: str) -> list[Instruction]:
        wanted = [i for i in instructions if kind in ("all", "synthetic" if i.options is None else "human")]
        usable = [i for i in wanted if i.attributes and i.asin in self._shop.products]
        left = len(wanted) - len(usable)
        if left:
            self.notes = [*self.notes, f"{left} instruction(s) are left out: they lack their product or any attribute."]
        return usable


def _merged(shops: Sequence[Shop]) -> Shop:
    return Shop(
        products={asin: product for shop in reversed(shops) for asin, product in shop.products.items()},
        attributes={asin: listed for shop in reversed(shops) for asin, listed in shop.attributes.items()},
        instructions=list(dict.fromkeys(instruction for shop in shops for instruction in shop.instructions)),
    )


def _held_out(instructions: Sequence[Instruction]) -> dict[str, list[Instruction]]:
    """No product has goals in both splits."""
    held = set(sorted({instruction.asin for instruction in instructions})[::_HELD_OUT])
    ordered = sorted(instructions, key=lambda instruction: (instruction.asin, instruction.text))
    return {"train": [i for i in ordered if i.asin not in held], "eval": [i for i in ordered if i.asin in held]}
