"""The ways to answer that `evaluate` compares."""

import collections
import dataclasses
from collections.abc import Callable, Sequence

from mmpo_jax.backends.engine.blocks import Workload
from mmpo_jax.config import keys
from mmpo_jax.config.loading import overridden
from mmpo_jax.errors import UserError, note
from mmpo_jax.experiment.setup import Groups, Setup, make_agent
from mmpo_jax.experiment.sizing import heldout_workload
from mmpo_jax.models.sharding import row_shards
from mmpo_jax.process.terminal import say
from mmpo_jax.rollout import Episode, Problem, Steps
from mmpo_jax.rollout.requests import Backend
from mmpo_jax.scoring.rules import Rule
from mmpo_jax.tasks import Reading, answer_sentences


def lowest_entropy(episodes: Sequence[Episode]) -> Episode:
    def last_entropy(episode: Episode) -> float:
        entropy = episode.turns[-1].entropy if episode.turns and episode.failure is None else None
        return float("inf") if entropy is None else entropy

    return min(episodes, key=last_entropy)


def majority(episodes: Sequence[Episode]) -> Episode:
    """The first with the commonest answer. An empty answer has no vote."""
    rule = getattr(episodes[0].problem, "rule", None)
    if not isinstance(rule, Rule):
        rule = Rule("unicode")
    votes = collections.Counter(filter(None, (rule.meaning(episode.answer) for episode in episodes)))
    return max(episodes, key=lambda episode: votes[rule.meaning(episode.answer)])


def _supporting_text(reading: Reading) -> str:
    text = "".join(reading.chunks)
    evidence = reading.evidence or answer_sentences(reading)
    if not evidence:
        note("gold_memory is empty where no sentence is labelled or holds the answer, so it understates the ceiling.")
    return " ".join(text[item.start : item.end] for item in evidence)


# What each baseline puts in place of the memory.
_BASELINES: dict[str, Callable[[Reading], str]] = {
    "full_context": lambda reading: "".join(reading.chunks),
    "no_memory": lambda reading: "",
    "gold_memory": _supporting_text,
}
# The samples are independent draws, so the first is a random pick.
_PICKS = {"best_by_entropy": lowest_entropy, "random_pick": lambda episodes: episodes[0], "majority_vote": majority}


def result_names(method: str) -> list[str]:
    return list(_PICKS) if method == "best_of_n" else [method]


def chosen(setup: Setup) -> list[str]:
    """`eval.methods`. Left at its default, it has no baselines for an agent that cannot play them."""
    named = tuple(setup.config.eval.methods)
    if named != keys.KEYS["eval.methods"].default or hasattr(setup.agent, "answer"):
        return list(named)
    left_out = [method for method in named if method in _BASELINES]
    say(f"note: {' and '.join(left_out)} are left out, since the agent has no answer(reading, memory) method.")
    return [method for method in named if method not in _BASELINES]


def adapt(setup: Setup, method: str) -> Setup:
    """The baselines keep the agent's answer prompt, with the whole text, its evidence or nothing as the memory."""
    if method not in _BASELINES:
        return setup
    config = setup.config
    answer = getattr(setup.agent, "answer", None)
    if answer is None:
        raise UserError(
            f"The {method} baseline needs an agent with an answer(reading, memory) method. Set eval.methods=agent."
        )

    def baseline(reading: Reading) -> Steps:
        return answer(reading, _BASELINES[method](reading) or config.agent.empty_memory)

    setup = dataclasses.replace(setup, agent=baseline)
    if method != "full_context" or config.endpoint.url or not config.eval.yarn_factor:
        return setup
    architecture = setup.model.architecture
    if architecture.rope.kind != "default":
        raise UserError(
            f"The model already stretches its positions ({architecture.rope.kind}). Set eval.yarn_factor=0."
        )
    rope = architecture.rope.with_yarn(config.eval.yarn_factor, architecture.max_positions)
    model = setup.model.clone(architecture=dataclasses.replace(architecture, rope=rope, max_positions=rope.reach))
    stretched = dataclasses.replace(setup.opened, model=model, context=config.model.context or rope.reach)
    return dataclasses.replace(setup, opened=stretched)


def resize(setup: Setup, characters: int) -> Setup:
    """The agent with another cap on its notes. A larger cap raises the token budget in proportion."""
    if "agent.memory_chars" not in getattr(setup.agent, "reads", ()):
        raise UserError("eval.memory_sizes needs an agent that reads agent.memory_chars. Give no sizes.")
    own = setup.config.agent
    tokens = max(own.memory_tokens, own.memory_tokens * characters // own.memory_chars)
    config = overridden(setup.config, {"agent.memory_chars": characters, "agent.memory_tokens": tokens})
    opened = dataclasses.replace(setup.opened, config=config)
    setup = dataclasses.replace(setup, config=config, opened=opened, agent=make_agent(config, opened))
    setup.rehearse("eval", probed=False)
    return setup


def batch_size(setup: Setup, method: str, example: Problem) -> int:
    """Problems at once, such that the KV cache stays near the size that `rollout.max_rows` allows the agent."""
    chunks = len(example.chunks) if isinstance(example, Reading) else 1
    rows_each = {"best_of_n": setup.config.eval.samples, "full_context": max(chunks, 1)}.get(method, 1)
    return max(1, setup.config.rollout.max_rows // rows_each) * row_shards(setup.model.mesh)


def workload(setup: Setup, method: str, batch: int) -> Workload:
    """The largest round of a method, in batches of `batch` problems."""
    config = setup.config
    problems = min(batch, config.eval.problems, setup.task.size("eval"))
    return heldout_workload(config, problems, config.eval.samples if method == "best_of_n" else 1)


def play(setup: Setup, method: str, backend: Backend, problems: Sequence[Problem], first: int) -> Groups:
    """For each problem, an episode for each of `result_names(method)`."""
    several = method == "best_of_n"
    groups = setup.play_heldout(backend, problems, several=several, first_group=first, keep_calls=False)
    if not several:
        return groups
    setup.probe.measure(groups, backend, turns=lambda turns: turns[-1:])
    return [[pick(group) for pick in _PICKS.values()] for group in groups]
