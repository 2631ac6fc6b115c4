"""The supervised warm start's calls, from the user's transcripts or the agent's demonstrations."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from mmpo_jax.agents.acting import LIMITS, Actor
from mmpo_jax.agents.replay import replay
from mmpo_jax.algorithms.credit import Sample
from mmpo_jax.backends.scripted import Script, scripted_call
from mmpo_jax.data.transcripts import Transcript
from mmpo_jax.errors import UserError
from mmpo_jax.experiment.building import Experiment
from mmpo_jax.rollout import CallRecord, Demonstration, Episode, Message, Problem
from mmpo_jax.rollout.requests import GREEDY, Request
from mmpo_jax.rollout.runner import run_episodes
from mmpo_jax.tasks import Mission
from mmpo_jax.training import batches

_WARM_START = 1  # in a seed, so that the warm start and RL meet the problems in different orders
_SEARCHED = 256  # how many problems are tried for a demonstration


@dataclasses.dataclass(frozen=True)
class Teacher:
    experiment: Experiment

    def can_teach(self) -> bool:
        """Whether there is anything to learn from. Refuses transcripts that cannot be learnt."""
        for number, transcript in enumerate(self.experiment.transcripts, 1):
            try:
                self._transcribed(transcript)
            except UserError as error:
                path = self.experiment.config.warm_start.transcripts
                raise UserError(f"{path}, record {number}: {error}. Mend or remove it.") from None
        return bool(self.experiment.transcripts) or any(self._demonstrations(1))

    def lesson(self, step: int) -> tuple[list[Sample], int]:
        """A step's calls, and how many demonstrations failed."""
        config, transcripts = self.experiment.config, self.experiment.transcripts
        if transcripts:
            chosen = batches.indices(len(transcripts), config.warm_start.problems, (config.seed, _WARM_START), step)
            return [Sample(call) for index in chosen for call in self._transcribed(transcripts[index])], 0
        shown, faults, lost = list[list[CallRecord]](), list[str](), 0
        waiting = self._demonstrations(step)
        # A faulty environment costs its demonstration: stand-ins would each wait for it again.
        while batch := list(itertools.islice(waiting, config.warm_start.problems - len(shown) - lost)):
            for (problem, demonstration), episode in zip(batch, self._played(batch), strict=True):
                if episode.act_failed:
                    lost += 1
                elif fault := _fault(episode):
                    faults.append(f"That of problem {problem.id!r} failed: {fault}")
                else:
                    shown.append([*episode.calls, *self._probe_calls(episode, demonstration)])
        if not (shown or lost):
            cause = "".join(faults[:1]) or "Too few training problems have one"
            raise UserError(f"No demonstration succeeds. {cause.rstrip('.')}. Mend that, or set warm_start.steps=0.")
        return [Sample(call) for calls in shown for call in calls], len(faults) + lost

    def _demonstrations(self, step: int) -> Iterator[tuple[Problem, Demonstration]]:
        """Those of this step's problems, and then of later steps', to stand in for problems that have none."""
        config, demonstrate = self.experiment.config, getattr(self.experiment.agent, "demonstrate", None)
        count = config.warm_start.problems
        for later in range(step, step + 1 + _SEARCHED // count) if demonstrate else ():
            for problem in batches.problems(self.experiment.task, count, (config.seed, _WARM_START), later):
                if demonstrate and (demonstration := demonstrate(problem)):
                    yield problem, demonstration

    def _played(self, batch: Sequence[tuple[Problem, Demonstration]]) -> list[Episode]:
        experiment, replies = self.experiment, {group: shown.replies for group, (_, shown) in enumerate(batch)}
        script, seconds = Script(replies, experiment.codec, experiment.context), experiment.config.rollout.act_seconds
        groups = run_episodes(experiment.agent, [problem for problem, _ in batch], script, GREEDY, act_seconds=seconds)
        return [episode for (episode,) in groups]

    def _probe_calls(self, episode: Episode, demonstration: Demonstration) -> Iterator[CallRecord]:
        """Every algorithm learns the probe's replies, so that algorithms are compared from the same warm start."""
        codec, probe = self.experiment.codec, self.experiment.probe
        for turn, text in zip(episode.turns, demonstration.probe_replies, strict=False):
            prompt = codec.encode(probe.call(episode.problem, turn.content).messages)
            yield scripted_call(Request(prompt, probe.max_tokens), text, codec)

    def _transcribed(self, transcript: Transcript) -> list[CallRecord]:
        """A call for each assistant message. Each later prompt holds that reply's ids, as in a rollout."""
        agent, codec, example = self.experiment.agent, self.experiment.codec, self.experiment.heldout[0]
        if isinstance(agent, Actor) and isinstance(example, Mission):
            [episode] = self._played([replay(agent, transcript, example)])
            if fault := _fault(episode):
                raise UserError(fault.rstrip("."))
            if episode.stats["bad_calls"]:
                raise UserError("it prunes no id, or one that is not in its context")
            return episode.calls
        history, calls = list[Message](), []
        for role, text, tool_calls in transcript:
            if tool_calls:
                raise UserError("it has tool calls, which only the prune and consolidate agents learn")
            if role == "assistant" and history:
                calls.append(scripted_call(Request(codec.encode(history), np.iinfo(np.int32).max), text, codec))
                history.append(Message(role, calls[-1].reply))
            else:
                history.append(Message(role, text))
        if (longest := max(len(call.prompt) + len(call.ids) for call in calls)) > self.experiment.context:
            raise UserError(f"its {longest} tokens do not fit the model's context of {self.experiment.context}")
        return calls


def _fault(episode: Episode) -> str:
    broken = (f"it breaks the limit of {key}" for stat, key in LIMITS.items() if episode.stats.get(stat))
    return episode.failure or next(broken, "")
