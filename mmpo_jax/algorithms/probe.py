"""The belief probe: how sure is the policy of where it stands, given only the task and a memory?"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Annotated

from mmpo_jax import hosts
from mmpo_jax.config import Config
from mmpo_jax.errors import UserError, suggest
from mmpo_jax.kernels.arrays import HostArray
from mmpo_jax.rollout.calls import Call, Problem
from mmpo_jax.rollout.episodes import Episode, Turn
from mmpo_jax.rollout.prompts import Content, Template, system, user
from mmpo_jax.rollout.requests import GREEDY, Backend, Request
from mmpo_jax.rollout.runner import check_fit

ANCHORS = {
    "progress_gap": "What do the notes show so far, and what is still missing?",
    "gap": "What is still missing from the notes?",
    "direct": "Going by the notes, what is the answer?",
}
_PROMPT = "Question: {question}\n\nNotes:\n{memory}\n\n{anchor}"


@dataclasses.dataclass(frozen=True)
class Probe:
    """Asks the `anchor` question of a memory. Belief entropy is the mean token entropy of the greedy reply."""

    anchor: str = ANCHORS["progress_gap"]
    prompt: Template = dataclasses.field(default=Template(_PROMPT))
    max_tokens: int = 32
    system_prompt: str = ""

    @classmethod
    def from_config(cls, config: Config) -> "Probe":
        """The probe of `algorithm.anchor`, `algorithm.probe_prompt` and `algorithm.probe_tokens`."""
        algorithm = config.algorithm
        anchor = ANCHORS.get(algorithm.anchor, algorithm.anchor)
        if not anchor or (anchor.isascii() and len(anchor.split()) < 2 and "?" not in anchor):
            raise UserError(f"algorithm.anchor cannot be {anchor!r}. {suggest(anchor, ANCHORS)} Or write a question.")
        prompt = Template(algorithm.probe_prompt or _PROMPT)
        prompt.check("algorithm.probe_prompt", ["memory"], ["question", "anchor"])
        return cls(anchor, prompt, algorithm.probe_tokens, config.agent.system_prompt)

    def call(self, problem: Problem, memory: Content) -> Call:
        """The call that probes one memory."""
        opening = [system(Template(self.system_prompt))] if self.system_prompt else []
        content = self.prompt.fill(question=problem.question, memory=memory, anchor=Template(self.anchor))
        return Call([*opening, user(content)], self.max_tokens)

    def measure(
        self,
        groups: Sequence[Sequence[Episode]],
        backend: Backend,
        *,
        turns: Callable[[list[Turn]], list[Turn]] = list,
        required: bool = True,
    ) -> None:
        """Sets each turn's `entropy`, `probe_reply` and signal `belief_entropy`.

        Equal prompts are probed once, so that rounding cannot rank them.

        Args:
            groups: the episodes. Failed ones are left out.
            backend: a local model.
            turns: chooses which of an episode's turns to probe.
            required: a memory that is too long to probe fails its episode. Otherwise it is passed over.
        """
        probed = [
            (number, episode, turns(episode.turns))
            for number, group in enumerate(groups)
            for episode in group
            if episode.failure is None
        ]

        def encode(item: tuple[int, Episode, list[Turn]]) -> list[Annotated[HostArray, "P"]]:
            _, episode, chosen = item
            return [backend.codec.encode(self.call(episode.problem, turn.content).messages) for turn in chosen]

        distinct: dict[bytes, tuple[Request, list[Turn]]] = {}
        for (number, episode, chosen), prompts in zip(probed, hosts.spread(encode, probed), strict=True):
            for turn, prompt in zip(chosen, prompts, strict=True):
                request = Request(prompt, self.max_tokens, group=number)
                try:
                    check_fit(request, backend.codec, backend.context)
                except UserError as error:
                    if not required:
                        continue
                    episode.failure = f"A memory is too long to probe. {error}"
                    break
                distinct.setdefault(prompt.tobytes(), (request, []))[1].append(turn)
        records = backend.respond([request for request, _ in distinct.values()], GREEDY)
        for (_, alike), record in zip(distinct.values(), records, strict=True):
            for turn in alike:
                turn.entropy = record.entropy
                turn.probe_reply = record.reply.text
                turn.signals["belief_entropy"] = record.entropy
