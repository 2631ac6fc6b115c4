import dataclasses
import json

import numpy as np
import pytest

from mmpo_jax.data.shop import Product, read_shop
from mmpo_jax.errors import UserError
from mmpo_jax.tasks import Action
from mmpo_jax.tasks.objectives import search
from mmpo_jax.tasks.webshop import WebShop
from mmpo_jax.tasks.webshop.generated import generate_shop
from mmpo_jax.tasks.webshop.goals import Goal, reward
from mmpo_jax.tasks.webshop.site import Catalogue, Site
from tests import tiny
from tests.agents.acting import CODEC, agent, play

NAME = "Acme Soft Wool Winter Neck Scarf Wrap Shawl Stole Cowl Snood for Men 2"  # 12 nouns
SCARF = Product("A", NAME, "Dry clean only.", ("Warm",), (15.0,), {}, "scarves", ("Clothing", "Men", "Scarves"))
GOAL = Goal(SCARF, "", ("hand made", "dry clean"), ("navy blue",), 20.0)
UNLIKE = {"query": "hats", "categories": ("Clothing",)}


def task(**overrides):
    return WebShop(tiny.smoke("webshop", **overrides), CODEC)


def buyers_rewards(made, draws=1):
    player = agent("consolidate", memory_tokens=600)
    for split in ("train", "eval"):
        for index in range(made.size(split) * draws):
            problem = made.problem(split, index // draws, np.random.default_rng(index))
            yield made.score(play(player, player.demonstrate(problem).replies, problem))["reward"]


@pytest.mark.parametrize(
    ("changes", "attributes", "options", "expected"),
    [
        ({}, ["made by hand"], ["blue, navy"], 1),
        ({}, ["hand wash"], ["red"], 2 / 4),
        ({"prices": (21.0,), "description": ""}, ["hand made"], [], 1 / 4),
        ({"name": "Kettle for 2"}, ["hand made"], ["navy blue"], 0),
        ({"name": "Acme Kettle"}, ["hand made"], ["navy blue"], 0.1),
        ({"name": "Acme Wool Hat", **UNLIKE}, ["hand made"], ["navy blue"], 0.5),
        ({"name": "Acme Wool Hat", "query": "hats"}, ["hand made"], ["navy blue"], 1),
        ({"name": "Acme Wool Winter Hat", **UNLIKE}, ["hand made"], ["navy blue"], 1),
    ],
)
def test_the_reward(changes, attributes, options, expected):
    assert reward(GOAL, dataclasses.replace(SCARF, **changes), attributes, options) == pytest.approx(expected)


def test_the_pages():
    shop = generate_shop()
    site = Site(Catalogue(shop), GOAL)

    def click(button):
        return site.step(Action("click", {"button": button}))

    assert click("Buy Now").invalid
    pages = [site.step(search("heavy light easy")).text, *(click("next >").text for _ in range(4))]
    assert [page.count("\n[P") for page in pages] == [10] * 5 and click("Next >").invalid
    asin = next(asin for asin, product in shop.products.items() if f"[{asin}]" in pages[4] and product.options)
    assert click(pages[0].split("\n[")[1][:4]).invalid
    [(name, values), *_] = shop.products[asin].options.items()
    click(asin.lower()), click(values[0])
    assert f"Chosen {name}: {values[1]}" in click(values[1]).text
    assert shop.products[asin].description in click("Description").text and click("Buy Now").invalid
    click("< Prev")
    assert click("Buy Now") == (f"{asin}, {values[1]}", True, False)


def test_a_scripted_buyer_scores_one_on_the_generated_goals():
    assert task().generated and set(buyers_rewards(task())) == {1}


def test_a_scripted_buyer_scores_one_on_the_real_goals(real_data):
    made = task(task__train_data=real_data / "webshop")
    assert list(buyers_rewards(made, draws=10)) == [1] * 450 and not made.generated
    files = {"task__corpus": "documents_100.jsonl", "task__eval_data": "items_ins_v2_1000.json"}
    assert task(**{key: real_data / "webshop" / name for key, name in files.items()}).size("eval") == 44
    assert not {goal.asin for goal in made._goals["train"]} & {goal.asin for goal in made._goals["eval"]}


def test_the_original_files(tmp_path):
    def raw(asin, pricing, options):
        texts = {"name": "Tall Boot", "full_description": None, "small_description": "Dry", "query": " Boots "}
        return {"asin": asin, "pricing": pricing, "customization_options": options, **texts}

    sizes = {"Size": [{"value": " 9/Wide "}, {"value": "10"}], "Color": None}
    human = {"instruction": "i want boots.", "instruction_attributes": ["dry"], "instruction_options": ["9 wide"]}
    synthetic = {"attributes": ["tall"], "instruction": "Find me boots", "instruction_attributes": ["tall"]}
    files = {
        "items.json": [raw("B1", "$1,000.50$1,200.00", sizes), raw("B2", "", ""), raw("B2", "$3", "")],
        "items_ins.json": {"B1": {"attributes": []}, "B2": synthetic, "B9": synthetic},
        "items_human_ins.json": {"B1": [human]},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    first, second = read_shop(str(tmp_path)).products.values()
    assert (first.prices, first.options, first.query) == ((1000.5, 1200), {"size": ("9 | wide", "10")}, "boots")
    assert (second.prices, second.bullets) == ((100,), ("Dry",))
    made = task(task__train_data=",".join(str(tmp_path / name) for name in files))
    assert list(buyers_rewards(made)) == [1, 1] and [note[:9] for note in made.notes] == ["1 product", "1 instruc"]
    assert made.problem("eval", 0, np.random.default_rng(0)).question == "i want boots"
    for name, named in (("items.json", "instruction file"), ("items_ins.json", "catalogue too")):
        with pytest.raises(UserError, match=named):
            task(task__train_data=tmp_path / name)
    (tmp_path / "items.json").write_text(json.dumps([raw("B1", "free", "")]))
    with pytest.raises(UserError, match=r"items.json, record 1: the pricing"):
        read_shop(str(tmp_path))
