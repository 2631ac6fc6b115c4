"""MemRL's and RoMeRL's agent: it acts with lessons from earlier tasks in its prompt, and writes one of its own."""

from collections.abc import Sequence

from mmpo_jax.agents.acting import Actor, Visit
from mmpo_jax.agents.syntax import BadCall
from mmpo_jax.banks import Lesson
from mmpo_jax.config import Config
from mmpo_jax.rollout import Act, Call, Episode, Memory, Message, Steps, Template, assistant, user
from mmpo_jax.rollout.codec import Codec
from mmpo_jax.rollout.prompts import plain_text
from mmpo_jax.tasks import Mission

_TASK = "{tools}{question}"
_LESSON = Template("An earlier task: {task}\n{outcome} {text}\n\n")
_PLAN = "It succeeded. In one sentence, give the plan for a task like this."
_REFLECTION = "It failed. In one sentence, say what to do differently."
_REVIEW = "Task: {question}\n\nAn attempt:\n{actions}\n\n{request}"


class Experience(Actor):
    """The agent of MemRL (arXiv 2601.03192) and RoMeRL (arXiv 2608.02508). `banks.ExperienceMemory` keeps its lessons.

    Args:
        config: its `agent` keys give the prompts and the token budgets.
        codec: the model's, for counting and truncating tokens.
    """

    def __init__(self, config: Config, codec: Codec) -> None:
        super().__init__(config, codec, _TASK, "{observation}")
        self._review = Template(self.options.memory_prompt or _REVIEW)
        self._review.check("agent.memory_prompt", ["actions"], ["question", "request"])

    def __call__(self, mission: Mission, lessons: Sequence[Lesson] = (), *, as_examples: bool = False) -> Steps:
        """One episode of `mission`, with `lessons` in the prompt. Each turn's memory is its action with the result.

        Args:
            mission: the task.
            lessons: best first.
            as_examples: whether to show each as an earlier turn of the chat, for lessons that `example` wrote.
        """
        tools = self.tools(mission)
        visit = Visit(mission)
        *opening, task = yield from self.begin(mission, visit)
        if as_examples:
            messages = [*opening, *self._earlier_turns(lessons), task]
        else:
            messages = [*opening, self._after_lessons(task, lessons)]
        turns = self.options.max_turns or mission.turns
        for turn in range(1, turns + 1):
            reply = yield self.call(messages, tools)
            try:
                parsed = self.syntax.read(reply.text, tools)
                if parsed is None:
                    raise BadCall("there is no action in that reply")
            except BadCall as error:
                visit.counts["bad_calls"] += 1
                done = False
                tried = reply.text
                result = f"Error: {error}."
            else:
                result, done, _ = yield Act(visit.step, (parsed.action,))
                tried = plain_text(self.syntax.spell(parsed.action))
            yield Memory(f"{tried}\n{self._short(result, 8)}".strip())
            if done:
                return visit.outcome(result)
            messages = [*messages, assistant(reply), self.observed(result, visit, id=turn, turns=turns - turn)]
        yield Act(visit.give_up)
        return visit.outcome(limit="over_turns")

    def demonstrate(self, mission: Mission) -> None:
        """Returns None: the model is frozen, so there is nothing to demonstrate."""

    def review(self, episode: Episode, success: bool) -> Call:
        """The call that asks for a plan after a successful episode, or for a reflection after a failed one."""
        request = Template(_PLAN if success else _REFLECTION)
        prompt = self._review.fill(question=episode.problem.question, actions=self._actions(episode), request=request)
        return Call([user(prompt)], self.options.answer_tokens)

    def lesson(self, episode: Episode, review: str) -> str:
        """The text to store for an episode: its actions, and then the model's reply to the `review` call."""
        return f"\n{self._actions(episode)}\n{review.strip()}"

    def example(self, episode: Episode) -> str:
        """The text to store for a success in place of a `lesson`: the model's one reply."""
        return episode.calls[0].reply.text

    def _after_lessons(self, task: Message, lessons: Sequence[Lesson]) -> Message:
        """One message, with the lessons and then the task."""
        shown = []
        for lesson in lessons:
            outcome = "Solved:" if lesson.success else "Failed:"
            shown.append(_LESSON.fill(task=self._short(lesson.task), outcome=outcome, text=lesson.text))
        heading = "Your task now:\n" if shown else ""
        return user(*shown, heading, task.content)

    def _earlier_turns(self, examples: Sequence[Lesson]) -> list[Message]:
        """Each example's task and reply. The best comes last, where a small model heeds it most."""
        messages = []
        for example in reversed(examples):
            messages += [user(self._short(example.task)), assistant(example.text)]
        return messages

    def _actions(self, episode: Episode) -> str:
        return self._short("\n".join(turn.memory for turn in episode.turns), 1)

    def _short(self, text: str, share: int = 2) -> str:
        """The text, truncated to `observation_tokens // share` tokens."""
        chunks = self.codec.split(text, max(1, self.options.observation_tokens // share))
        return chunks[0] if chunks else ""
