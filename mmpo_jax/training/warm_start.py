"""The supervised warm start's calls, from the user's transcripts or the agent's demonstrations.

Where no supporting sentence is marked, those that hold a gold answer stand in: at most two, with most of the
question's words. A question whose answer is yes, no or not in the text is then passed over. The overwrite agent's
memory is the supporting text read so far, its answer is the first gold one, and its probe reply names the supporting
documents found and missing. Every algorithm learns the probe replies, so that all start alike.
With `agent.taught_memory=answer` the memory is the answer alone, once that text holds it or has been read to its end.
The `gold_memory` baseline and `probe`'s known memories are still sentences, which such a policy was not taught to read.

In an environment, a scripted teacher gives actions, and notes of what is known before each. The consolidate agent
learns the notes as its state. The prune agent learns to replace all records with them after every `agent.prune_every`
actions. With the `direct` anchor both learn the true answer as the probe's reply, and otherwise the notes,
which can make belief entropy useless: a reply that only repeats the memory is always sure.
Demonstrations are rolled out through the agent, so they are cut as rollouts are. One that breaks a limit gives way to
another, one whose environment fails is lost, and both count in `warm_start/failed_demonstrations`.
Keeping only those within the limits teaches how to stay there. `warm_start.within_limits=False` leaves that to RL.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from mmpo_jax.algorithms.credit import Sample
from mmpo_jax.backends.scripted import Script, scripted_call
from mmpo_jax.data.transcripts import Transcript
from mmpo_jax.errors import UserError
from mmpo_jax.experiment.building import Experiment
from mmpo_jax.process.terminal import say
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
                raise UserError(f"{path}, record {number}: {error}. Fix or remove it.") from None
        return bool(self.experiment.transcripts) or any(self._demonstrations(1))

    def lesson(self, step: int) -> tuple[list[Sample], int]:
        """A step's calls, and how many demonstrations failed."""
        config, transcripts = self.experiment.config, self.experiment.transcripts
        if transcripts:
            chosen = batches.indices(len(transcripts), config.warm_start.problems, (config.seed, _WARM_START), step)
            return [Sample(call) for index in chosen for call in self._transcribed(transcripts[index])], 0
        shown: list[list[CallRecord]] = []
        faults: list[str] = []
        lost = 0  # to a faulty environment. These get no stand-in, which would only wait for it again
        waiting = self._demonstrations(step)
        while True:
            batch = list(itertools.islice(waiting, config.warm_start.problems - len(shown) - lost))
            if not batch:
                break
            for (problem, demonstration), episode in zip(batch, self._played(batch), strict=True):
                fault = self._fault(episode)
                if episode.act_failed:
                    lost += 1
                elif fault:
                    faults.append(f"That of problem {problem.id!r} failed: {fault}")
                else:
                    shown.append([*episode.calls, *self._probe_calls(episode, demonstration)])
        if not (shown or lost):
            cause = "".join(faults[:1]) or "Too few training problems have one"
            raise UserError(f"No demonstration succeeds. {cause.rstrip('.')}. Fix that, or set warm_start.steps=0.")
        return [Sample(call) for calls in shown for call in calls], len(faults) + lost

    def _demonstrations(self, step: int) -> Iterator[tuple[Problem, Demonstration]]:
        """Those of this step's problems, and then of later steps', to stand in for problems that have none."""
        demonstrate = getattr(self.experiment.agent, "demonstrate", None)
        if demonstrate is None:
            return
        config = self.experiment.config
        count = config.warm_start.problems
        for later in range(step, step + 1 + _SEARCHED // count):
            for problem in batches.problems(self.experiment.sft_task, count, (config.seed, _WARM_START), later):
                demonstration = demonstrate(problem)
                if demonstration:
                    yield problem, demonstration

    def _played(self, batch: Sequence[tuple[Problem, Demonstration]]) -> list[Episode]:
        experiment = self.experiment
        replies = {group: shown.replies for group, (_, shown) in enumerate(batch)}
        script = Script(replies, experiment.codec, experiment.context)
        seconds = experiment.config.rollout.act_seconds
        problems = [problem for problem, _ in batch]
        groups = run_episodes(experiment.sft_agent, problems, script, GREEDY, act_seconds=seconds)
        return [episode for (episode,) in groups]

    def _probe_calls(self, episode: Episode, demonstration: Demonstration) -> Iterator[CallRecord]:
        """Every algorithm learns the probe's replies, so that algorithms are compared from the same warm start."""
        codec, probe = self.experiment.codec, self.experiment.probe
        for turn, text in zip(episode.turns, demonstration.probe_replies, strict=False):
            prompt = codec.encode(probe.call(episode.problem, turn.content).messages)
            yield scripted_call(Request(prompt, probe.max_tokens), text, codec)

    def _transcribed(self, transcript: Transcript) -> list[CallRecord]:
        """A call for each assistant message. Each later prompt holds that reply's ids, as in a rollout."""
        agent = self.experiment.agent
        codec = self.experiment.codec
        example = self.experiment.heldout[0]
        if hasattr(agent, "replay") and isinstance(example, Mission):
            [episode] = self._played([agent.replay(transcript, example)])
            fault = self._fault(episode)
            if fault:
                raise UserError(fault.rstrip("."))
            if episode.stats.get("bad_calls"):
                raise UserError("it prunes no id, or one that is not in its context")
            return episode.calls
        history: list[Message] = []
        calls = []
        for role, text, tool_calls in transcript:
            if tool_calls:
                raise UserError("it has tool calls, which only an agent that acts can learn")
            if role == "assistant" and history:
                calls.append(scripted_call(Request(codec.encode(history), np.iinfo(np.int32).max), text, codec))
                history.append(Message(role, calls[-1].reply))
            else:
                history.append(Message(role, text))
        longest = max(len(call.prompt) + len(call.ids) for call in calls)
        if longest > self.experiment.context:
            raise UserError(f"its {longest} tokens do not fit the model's context of {self.experiment.context}")
        return calls

    def _fault(self, episode: Episode) -> str:
        """Why a demonstration cannot be learnt, or nothing. An agent's `limits` name the key behind each stat."""
        if episode.failure:
            return episode.failure
        for stat, key in getattr(self.experiment.agent, "limits", {}).items():
            if episode.stats.get(stat):
                return f"it breaks the limit of {key}"
        return ""


def warm_start_steps(experiment: Experiment) -> int:
    """`warm_start.steps`, or with a note 0 if there is nothing to learn from."""
    steps = experiment.config.warm_start.steps
    if steps and not Teacher(experiment).can_teach():
        say(
            "note: The warm start is skipped: the agent has no demonstrations for this data (one that reads needs "
            "sentences that support or hold the answer, and one that acts a teacher). Set warm_start.transcripts to "
            "learn from your own."
        )
        return 0
    return steps
