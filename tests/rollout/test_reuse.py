import numpy as np
import pytest

from mmpo_jax.backends.engine import prefill, reuse
from mmpo_jax.rollout import Call, Problem, assistant, user
from mmpo_jax.rollout.requests import Sampling
from mmpo_jax.rollout.runner import run_episodes
from tests import tiny

PROBLEMS = [Problem(id=letter, question=letter * 150) for letter in "ab"]


def appender(problem):
    history = [user(problem.question)]
    for _ in range(3):
        reply = yield Call(history, 6)
        history += [assistant(reply), user("go on")]
    return ""


@pytest.mark.parametrize(
    ("options", "reused"),
    [
        ({"lora": True}, "all"),
        pytest.param({"mesh": (1, 2, 2)}, "all", marks=pytest.mark.slow),
        pytest.param({"max_rows": 4}, "some", marks=pytest.mark.slow),
    ],
    ids=["lora", "mesh", "too few places"],
)
def test_appended_turns_run_only_their_new_tokens_and_give_the_same_logprobs(options, reused, monkeypatch):
    fresh, fill = [], prefill.fill

    def spy(model, weights, caches, batch, *rest):
        if batch.slots is not None:
            fresh.append(int((batch.slots < batch.subtree_end.shape[1]).sum()))
        return fill(model, weights, caches, batch, *rest)

    monkeypatch.setattr(prefill, "fill", spy)
    groups = run_episodes(appender, PROBLEMS, tiny.engine(range(0, 264, 6), **options), Sampling(), group_size=4)
    calls = [call for group in groups for episode in group for call in episode.calls]
    assert {call.reply.truncated for call in calls} == {True, False}
    for call in calls:
        plain = tiny.plain_logprobs(*tiny.model(lora="lora" in options), call.prompt, call.ids)
        np.testing.assert_allclose(call.logprobs, plain[np.arange(len(call.ids)), call.ids], atol=1e-4)
    # A turn adds 18 tokens, and up to 2 of the reply are not cached.
    assert min(fresh) > 0 and (sum(fresh) <= 16 * 20) == (reused == "all")


def test_a_rewritten_prompt_keeps_no_old_pool_alive(monkeypatch):
    def rewriter(problem):
        reply = yield Call([user(problem.question)], 6)
        return (yield Call([user(problem.question, reply)], 6)).text

    monkeypatch.setattr(reuse, "sources", None)
    [[episode]] = run_episodes(rewriter, PROBLEMS[:1], tiny.engine(), Sampling())
    assert len(episode.calls) == 2
