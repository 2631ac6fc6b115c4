import types

import numpy as np
import pytest

from mmpo_jax.agents import ReflectiveMemory
from mmpo_jax.banks import Bank
from mmpo_jax.errors import UserError
from mmpo_jax.methods.rmm.attribution import Exchange, likely_sources
from mmpo_jax.methods.rmm.reflection import Reflecting
from mmpo_jax.training import train
from tests import tiny

MEMORIES = ["I play oboe", "I live in Oslo", "zzz", "My cat is called Miso", "1234"]


@pytest.fixture
def bank(tmp_path):
    with Bank(tmp_path / "bank", "words") as bank:
        for text in MEMORIES:
            bank.add(text)
        yield bank


def test_the_memories_used_are_those_of_a_plain_forward_pass_over_each():
    engine = tiny.engine()
    asked = []

    def logprobs(prompts, replies):
        asked.extend(prompts)
        return engine.logprobs(prompts, replies)

    spy = types.SimpleNamespace(context=engine.context, codec=engine.codec, logprobs=logprobs)
    exchanges = [Exchange("Where?", "Oslo", MEMORIES), Exchange("Who?", "Miso", []), Exchange("Who?", "Miso", MEMORIES)]
    found = likely_sources(spy, exchanges, margin=0.0)
    assert found[1] is None
    for prompts, reply, used in [(asked[:5], "Where?\nOslo", found[0]), (asked[5:], "Who?\nMiso", found[2])]:
        ids = engine.codec.encode_reply(reply)[:-1]
        tables = [tiny.plain_logprobs(*tiny.model(), engine.codec.encode(prompt), ids) for prompt in prompts]
        likelihoods = np.array([table[np.arange(len(ids)), np.array(ids)].sum() for table in tables])
        assert used == sorted(np.argsort(likelihoods)[-2:])
    second, best = np.sort(likelihoods)[-2:] - np.median(likelihoods)
    assert likely_sources(engine, exchanges[2:], margin=(second + best) / 2) == [[likelihoods.argmax()]]
    assert likely_sources(engine, exchanges[2:], margin=best + 0.1) == [[]]


def test_a_lone_memory_has_none_to_be_compared_with():
    assert likely_sources(tiny.engine(), [Exchange("Where?", "Oslo", MEMORIES[:1])], 0.0) == [None]


def test_a_run_learns_from_likelihoods(tmp_path):
    options = {"agent__options__attribution": "likelihood", "agent__options__margin": 0.0}
    config = tiny.smoke("rmm", eval__methods=("reranker_only",), eval__temperature=1.0, steps=1, **options)
    row = train(config, tmp_path).metrics[0]
    assert row["citations/n"] > 0 and row["citations/cited"] == 0.5  # of two shown, one is above their median
    with pytest.raises(UserError, match=r"agent\.options\.shown"):
        train(tiny.smoke("rmm", agent__options__shown=1, **options), tmp_path / "lone")


def test_an_exchange_too_long_for_the_context_is_unknown_and_costs_no_other():
    engine = tiny.engine()
    exchanges = [Exchange("x" * engine.context, "y", MEMORIES), Exchange("Who?", "Miso", MEMORIES)]
    assert likely_sources(engine, exchanges, 0.0) == [None, *likely_sources(engine, exchanges[1:], 0.0)]


@pytest.mark.parametrize(("attribution", "scores"), [("likelihood", True), ("citations", False)])
def test_a_local_model_attributes_by_likelihood_or_cites(bank, attribution, scores):
    engine = tiny.engine()
    memory = ReflectiveMemory(bank, engine, Reflecting(attribution=attribution, margin=0.0))
    recall = memory.recall("Where?")
    used, unanswered = memory.attribute(["Where?"] * 2, ["Oslo", ""], [recall] * 2)
    [places] = likely_sources(engine, [Exchange("Where?", "Oslo", memory.texts(recall))], 0.0)
    assert (used == {recall.shown[place].id for place in places}) == scores
    assert unanswered is None and memory.counts["llm_calls"] == 5


def test_mistakes(bank):
    with pytest.raises(UserError, match="needs a local model"):
        ReflectiveMemory(bank, lambda messages: "", Reflecting(attribution="likelihood"))
    with pytest.raises(UserError, match="likelihood"):
        Reflecting(attribution="likelihod")
    with pytest.raises(UserError, match="margin"):
        Reflecting(margin=float("nan"))
