"""The supervised warm start's calls, from the user's transcripts or the agent's demonstrations."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from mmpo_jax.data.transcripts import Transcript
from mmpo_jax.errors import UserError
from mmpo_jax.rollout import CallRecord, Demonstration, Message, Problem
from mmpo_jax.rollout.blocks import Request
from mmpo_jax.rollout.runner import run_episodes
from mmpo_jax.rollout.sampling import GREEDY
from mmpo_jax.rollout.scripted import Script, scripted_call
from mmpo_jax.training import batches
from mmpo_jax.training.experiment import Experiment
from mmpo_jax.training.learner import Sample

_WARM_START = 1  # in a seed, so that the warm start and RL meet the problems in different orders
_SEARCHED = 256  # how many problems are tried for a demonstration


@dataclasses.dataclass(frozen=True)
class Teacher:
    experiment: Experiment

    def can_teach(self) -> bool:
        """Whether there is anything to learn from. Refuses transcripts that do not fit the context."""
        for number, transcript in enumerate(self.experiment.transcripts, 1):
            longest = max(len(call.prompt) + len(call.ids) for call in self._transcribed(transcript))
            if longest > self.experiment.context:
                raise UserError(
                    f"{self.experiment.config.warm_start.transcripts}, record {number}: its {longest} tokens do not "
                    f"fit the model's context of {self.experiment.context}. Shorten or remove it."
                )
        return bool(self.experiment.transcripts) or any(self._demonstrations(1))

    def samples(self, step: int) -> list[Sample]:
        config, transcripts = self.experiment.config, self.experiment.transcripts
        if transcripts:
            chosen = batches.indices(len(transcripts), config.warm_start.problems, (config.seed, _WARM_START), step)
            return [Sample(call) for index in chosen for call in self._transcribed(transcripts[index])]
        shown = list(itertools.islice(self._demonstrations(step), config.warm_start.problems))
        if not shown:
            raise UserError("Too few training problems have supporting sentences. Set warm_start.steps=0.")
        return [Sample(call) for problem, demonstration in shown for call in self._demonstrated(problem, demonstration)]

    def _demonstrations(self, step: int) -> Iterator[tuple[Problem, Demonstration]]:
        """Those of this step's problems, and then of later steps', to stand in for problems that have none."""
        config, demonstrate = self.experiment.config, getattr(self.experiment.agent, "demonstrate", None)
        count = config.warm_start.problems
        for later in range(step, step + 1 + _SEARCHED // count) if demonstrate else ():
            for problem in batches.problems(self.experiment.task, count, (config.seed, _WARM_START), later):
                if demonstrate and (demonstration := demonstrate(problem)):
                    yield problem, demonstration

    def _demonstrated(self, problem: Problem, demonstration: Demonstration) -> Iterator[CallRecord]:
        codec, probe = self.experiment.codec, self.experiment.probe
        script = Script(demonstration.replies, codec, self.experiment.context)
        [[episode]] = run_episodes(self.experiment.agent, [problem], script, GREEDY)
        if episode.failure is not None:
            raise UserError(f"The demonstration of problem {problem.id!r} failed: {episode.failure}")
        yield from episode.calls
        # Every algorithm learns the probe's replies, so that algorithms are compared from the same warm start.
        for turn, text in zip(episode.turns, demonstration.probe_replies, strict=False):
            yield scripted_call(
                Request(codec.encode(probe.call(problem, turn.content).messages), probe.max_tokens), text, codec
            )

    def _transcribed(self, transcript: Transcript) -> Iterator[CallRecord]:
        """A call for each assistant message. Each later prompt holds that reply's ids, as in a rollout."""
        codec, history = self.experiment.codec, list[Message]()
        for role, text in transcript:
            if role == "assistant" and history:
                call = scripted_call(Request(codec.encode(history), np.iinfo(np.int32).max), text, codec)
                history.append(Message(role, call.reply))
                yield call
            else:
                history.append(Message(role, text))
