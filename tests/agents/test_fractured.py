"""Random edits, with replies that the engine really samples and caches that it really reuses."""

import collections

import numpy as np
import pytest

from mmpo_jax.agents.prune import PRUNE
from mmpo_jax.agents.syntax import Brackets, Parsed
from mmpo_jax.backends.engine.scoring import score_rows
from mmpo_jax.rollout import contexts
from mmpo_jax.rollout.requests import Sampling
from mmpo_jax.rollout.runner import run_episodes
from mmpo_jax.tasks import Action
from mmpo_jax.tasks.objectives import answer, search
from mmpo_jax.training.learner import Learner
from mmpo_jax.training.update import Objective, Optimizer
from tests import tiny
from tests.agents.acting import CODEC, agent, mission, play


class Dice(Brackets):
    """Reads a random model's noise as a random action."""

    def read(self, text, tools):
        rng = np.random.default_rng(list(text.encode()))
        ids = [str(id) for id in rng.integers(1, 5, rng.integers(1, 3))]
        actions = [search(str(rng.integers(999))), Action(PRUNE.name, {"memory": "", "delete_ids": ids}), answer("x")]
        return Parsed("", actions[rng.choice(3, p=[0.45, 0.5, 0.05])])


def test_each_sampled_token_is_trained_once_at_its_own_logprob_and_nothing_else_is():
    engine = tiny.engine(range(0, 264, 12))
    player = agent(memory_tokens=6, max_turns=6)
    player.syntax = Dice()
    groups = run_episodes(player, [mission(str)] * 4, engine, Sampling(2.0), group_size=8, audit=True)
    episodes = [episode for group in groups for episode in group]
    assert {len(episode.turns) for episode in episodes} >= {0, 1, 2} and len({len(e.calls) for e in episodes}) > 2

    samples = tiny.samples(groups, lambda episode: episode.stats["total_tokens"])
    batch = Learner(engine.model, {}, Objective(temperature=2.0), Optimizer(1.0, 0.0), 512).fold(samples)
    entries = collections.Counter()
    for rows in batch.rows:
        logprobs = np.asarray(score_rows(engine.model, engine.variables, rows, 2.0)[0])
        np.testing.assert_allclose(logprobs[rows.mask], rows.old_logprob[rows.mask], atol=1e-4)
        for entry in np.flatnonzero(rows.mask[0]):
            slot = rows.slot[0, entry]
            path = rows.tokens[0, : slot + 1][rows.subtree_end[0, : slot + 1] > slot]
            entries[(*path.tolist(), int(rows.target[0, entry]))] += 1
    calls = [call for episode in episodes for call in episode.calls]
    sampled = [(*call.prompt.tolist(), *call.ids[: n + 1].tolist()) for call in calls for n in range(len(call.ids))]
    assert entries == collections.Counter(sampled) and batch.tokens == len(sampled)
    for episode in episodes[::4]:
        call = episode.calls[-1]
        alone = tiny.plain_logprobs(*tiny.model(), call.prompt, call.ids, 2.0)[np.arange(len(call.ids)), call.ids]
        np.testing.assert_allclose(call.logprobs, alone, atol=1e-4)


@pytest.mark.parametrize("seed", range(25))
def test_pruned_text_reaches_no_later_segment_and_the_audit_log_rebuilds_every_context(seed):
    rng, live, replies, pruned_at = np.random.default_rng(seed), [], [], {}
    for turn in range(1, 13):
        doomed = [id for id in live if rng.random() < 0.5] if rng.random() < 0.4 or turn == 12 else []
        replies.append(f"prune_context[m|{','.join(map(str, doomed))}]" if doomed else f"search[{turn}]")
        live, pruned_at = [*(id for id in live if id not in doomed), turn], pruned_at | dict.fromkeys(doomed, turn)
    original = play(agent(), [*replies, "answer[x]"])
    for context, call in zip(contexts(original.audit), original.calls, strict=True):
        assert CODEC.encode(context).tolist() == call.prompt.tolist()
    searched = [turn for turn in pruned_at if replies[turn - 1].startswith("search")]
    assert searched
    for turn in searched:
        other = mission(lambda q, turn=turn: "other" if q == str(turn) else f"page about {q}")
        changed = play(agent(), [*replies, "answer[x]"], other)
        same = [np.array_equal(a.prompt, b.prompt) for a, b in zip(original.calls, changed.calls, strict=True)]
        assert same == [not turn <= call < pruned_at[turn] for call in range(13)]
        assert f"[{turn}] other" in [message["text"] for message in changed.audit[pruned_at[turn]]["removed"]]
