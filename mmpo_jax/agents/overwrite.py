"""MemAgent's agent: read a chunk, rewrite the memory, and in the end answer from the memory alone."""

import dataclasses
import itertools
import math
import re
from collections.abc import Generator

from mmpo_jax.backends.engine.blocks import TASK_TOKENS, Workload
from mmpo_jax.config import Config
from mmpo_jax.errors import UserError, note
from mmpo_jax.rollout import Call, Demonstration, Memory, Outcome, Reply, Steps, Template, system, user
from mmpo_jax.rollout.prompts import Content
from mmpo_jax.scoring import last_boxed
from mmpo_jax.tasks import Reading
from mmpo_jax.tasks.evidence import answer_sentences, evidence_read, holds_answer

_QUESTION = "Question: {question}\n\n"
_CHUNK = "Text:\n{chunk}\n\n"
_MEMORY = "Notes:\n{memory}\n\n"
_REWRITE = "Rewrite the notes. Keep and add only facts that help to answer the question."
_MEMORY_PROMPTS = {
    # With the memory last, a group's rollouts share the question and the chunk as a prefix, which is computed once.
    "shared": _QUESTION + _CHUNK + _MEMORY + _REWRITE,
    "paper": _QUESTION + _MEMORY + _CHUNK + _REWRITE,
}
_ANSWER_PROMPT = _QUESTION + _MEMORY + "Answer the question in a few words, inside \\boxed{{}}."
DOCUMENT_TOKENS = 140  # assumed for each of task.documents, as in HotpotQA


class Overwrite:
    """Reads a `Reading` one chunk at a time, and replaces its whole memory with each reply.

    Args:
        config: The run's config.
    """

    streams = True  # it reads each chunk once, in order
    reads = (
        "agent.layout",
        "agent.memory_chars",
        "agent.memory_prompt",
        "agent.answer_prompt",
        "agent.answer_after",
        "agent.taught_memory",
    )

    def __init__(self, config: Config) -> None:
        options = config.agent
        self._options = options
        self._anchor = config.algorithm.anchor
        self._opening = [system(Template(options.system_prompt))] if options.system_prompt else []
        if options.answer_after and not options.answer_prompt:
            raise UserError("agent.answer_after is set, but our prompt asks for a box. Set agent.answer_prompt too.")
        self.memory_prompt = _template(options.memory_prompt or _MEMORY_PROMPTS[options.layout])
        places = ["question", "limit"] if options.memory_chars else ["question"]
        self.memory_prompt.check("agent.memory_prompt", ["chunk", "memory"], places)
        self.answer_prompt = _template(options.answer_prompt or _ANSWER_PROMPT)
        self.answer_prompt.check("agent.answer_prompt", ["question", "memory"])

    def __call__(self, reading: Reading) -> Steps:
        """Runs one episode: yields a `Call` and the new `Memory` for each chunk, then the `Call` for the answer.

        Returns:
            The `Outcome`. If `agent.memory_chars` is set, its stat `cuts` counts the memories that were truncated.
        """
        if not isinstance(reading, Reading):
            raise UserError(
                f"The overwrite agent reads chunks, and the task gives a {type(reading).__name__}. "
                "Make its problems mmpo_jax.tasks.Reading, or set agent.name."
            )
        memory: Content = self._options.empty_memory
        limit = self._options.memory_chars
        cuts = 0
        for chunk in reading.chunks:
            prompt = self.memory_prompt.fill(question=reading.question, chunk=chunk, memory=memory, limit=str(limit))
            reply = yield Call([*self._opening, user(prompt)], self._options.memory_tokens)
            too_long = 0 < limit < len(reply.text)
            memory = reply.text[:limit] if too_long else reply
            if too_long or reply.truncated:
                cuts += 1
            yield Memory(memory)
        outcome = yield from self.answer(reading, memory)
        return dataclasses.replace(outcome, stats={**outcome.stats, "cuts": cuts}) if limit else outcome

    def answer(self, reading: Reading, memory: Content) -> Generator[Call, Reply, Outcome]:
        """Yields the `Call` that answers the question from `memory` alone.

        Returns:
            An `Outcome` with the text after `agent.answer_after`, if that is set, and the stat `phrased`. Otherwise
            with the last boxed text (or the whole reply), and the stat `boxed`.
        """
        prompt = self.answer_prompt.fill(question=reading.question, memory=memory)
        reply = yield Call([*self._opening, user(prompt)], self._options.answer_tokens)
        phrase = self._options.answer_after
        if phrase:
            *before, after = re.split(re.escape(phrase), reply.text, flags=re.IGNORECASE)
            return Outcome(after.strip(" \n:*.") if before else "", {"phrased": float(bool(before))})
        boxed = last_boxed(reply.text)
        return Outcome(reply.text.strip() if boxed is None else boxed, {"boxed": float(boxed is not None)})

    @property
    def answer_lead(self) -> str:
        """What its reply says just before the answer itself."""
        phrase = self._options.answer_after
        return f"{phrase} " if phrase else "\\boxed{"

    @staticmethod
    def workload(config: Config) -> Workload:
        """The sizes of the largest batch of calls in an RL step under `config`, for `plan`."""
        agent = config.agent
        chunk = config.task.chunk_tokens
        shared_chunk = chunk if agent.layout == "shared" else 0
        return Workload(
            groups=config.algorithm.problems,
            group_size=config.algorithm.group_size,
            turns=math.ceil(max(config.task.documents, 1) * DOCUMENT_TOKENS / chunk),
            shared=TASK_TOKENS + shared_chunk,
            own=chunk - shared_chunk + agent.memory_tokens,
            reply=max(agent.memory_tokens, agent.answer_tokens),
        )

    @classmethod
    def exported(cls, config: Config) -> dict[str, str]:
        """The prompts in full, by `agent` key. An export stores them, so it still works if the defaults change."""
        agent = cls(config)
        return {"memory_prompt": agent.memory_prompt.text, "answer_prompt": agent.answer_prompt.text}

    def demonstrate(self, reading: Reading) -> Demonstration | None:
        """The replies for SFT: a memory for each chunk, then the answer.

        Each memory is the supporting text read so far, which may stop in mid-sentence at the chunk's end. Where
        none is marked, the sentences that hold the answer stand in. With `agent.taught_memory=answer` it is the
        answer alone, once that text holds it or has been read to its end.

        Returns:
            The reading's own demonstration if it has one. Otherwise None if it lacks answers, or such sentences.
        """
        if reading.demonstration and self._options.taught_memory != "evidence":
            note("agent.taught_memory has no effect: this task gives its own demonstrations.")
        if reading.demonstration or not reading.answers:
            return reading.demonstration
        if not reading.evidence and reading.answer_lead is None:  # otherwise the task teaches a form of its own
            reading = dataclasses.replace(reading, evidence=answer_sentences(reading))
            if reading.evidence:
                note("Where no supporting sentence is marked, the warm start takes those that hold the answer.")
        if not reading.evidence:
            return None
        memories = []
        probe_replies = []
        for read in itertools.accumulate(map(len, reading.chunks)):
            memories.append(self._taught_memory(reading, read) or self._options.empty_memory)
            probe_replies.append(self._probe_reply(reading, read))
        phrase = self._options.answer_after
        gold = reading.answers[0]
        answer = f"{phrase} {gold}" if phrase else f"\\boxed{{{gold}}}"
        return Demonstration([*memories, answer], probe_replies)

    def _taught_memory(self, reading: Reading, read: int) -> str:
        """The SFT target for a memory, after the first `read` characters. It is empty if there is nothing to keep."""
        seen = evidence_read(reading, read)
        if self._options.taught_memory == "evidence":
            return seen
        all_read = all(item.end <= read for item in reading.evidence)
        if all_read or holds_answer(reading, seen):
            return reading.answer_texts()[0]
        return ""

    def _probe_reply(self, reading: Reading, read: int) -> str:
        """The SFT target for MMPO's probe, after the first `read` characters."""
        missing = dict.fromkeys(item.title or "a fact" for item in reading.evidence if item.end > read)
        found = dict.fromkeys(item.title or "a fact" for item in reading.evidence if item.end <= read)
        if self._anchor == "direct":
            return "Not known yet." if missing else reading.answers[0]
        gap = f"Missing: {'; '.join(missing) or 'nothing'}."
        return gap if self._anchor == "gap" else f"Found: {'; '.join(found) or 'nothing'}. {gap}"


def _template(text: str) -> Template:
    """MemAgent's prompt files call the question `{prompt}`."""
    return Template(re.sub(r"(?<!\{)\{prompt\}", "{question}", text))
