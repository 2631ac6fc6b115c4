"""RMM against its ablations: in a step, the reranker learns from the citations of a few answers."""

import functools
import itertools
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from mmpo_jax.banks import Recall, Reranker
from mmpo_jax.config import Config
from mmpo_jax.config.loading import read_options
from mmpo_jax.data.dialogues import Conversation, Session
from mmpo_jax.errors import UserError, suggest
from mmpo_jax.evaluation.cells import JUDGED
from mmpo_jax.evaluation.heldout import finite, means
from mmpo_jax.evaluation.judging import open_judge
from mmpo_jax.experiment.models import open_model
from mmpo_jax.methods.base import Journal, Results, Row, Study
from mmpo_jax.methods.rmm.memory import ReflectiveMemory, read_settings, turns_of
from mmpo_jax.methods.rmm.reflection import Said, spoken
from mmpo_jax.reporting.frozen import citation_metrics, heldout_metrics
from mmpo_jax.rollout import Reply
from mmpo_jax.scoring import currency, qa_scores
from mmpo_jax.scoring.facts import ABSTENTIONS
from mmpo_jax.scoring.overlap import open_overlaps
from mmpo_jax.tasks.conversations import Asking, split_questions

_STORES = {"rmm": "topics", "topics_only": "topics", "reranker_only": "turns", "rag": "turns"}
_OPTIONS: dict[str, Sequence[Any]] = {
    "kind": ("",),
    "conversations": (0,),
    "meteor": (False,),
    "bertscore_model": ("",),
    "bertscore_layers": (0,),
}
_SESSIONS = 8  # in one batch of reflection


class ReflectiveStudy(Study):
    has_heldout = True

    def __init__(self, config: Config) -> None:
        if config.task.name != "conversations":
            raise UserError("The reflective agent answers questions about conversations. Set task.name=conversations.")
        self._config, options = config, read_options("task.options", config.task.options, _OPTIONS)
        self._reranking, self._judge = read_settings(config)[1], open_judge(config)
        self._overlaps = open_overlaps(options["meteor"], options["bertscore_model"], options["bertscore_layers"])
        names = [
            "f1",
            "em",
            "sub_em",
            "abstained",
            "recall_any",
            "recall_all",
            *self._overlaps,
            *[JUDGED] * bool(self._judge),
        ]
        if config.task.headline not in names:
            raise UserError(f"task.headline cannot be {config.task.headline!r}. {suggest(config.task.headline, names)}")
        self._splits = splits = split_questions(config, options["kind"], options["conversations"])
        if not splits.train and config.steps and any(map(self.learns, config.eval.methods)):
            raise UserError(
                "All questions are held out, so the reranker has none. Lower eval.problems, or take more "
                "conversations: task.options.conversations=0 takes all."
            )
        model = open_model(config)
        self._backend = functools.cache(model.backend)
        self.inputs, self.generated, self.notes = (
            {"model.name": model.describe(), **splits.inputs},
            splits.generated,
            (),
        )

    def learns(self, method: str) -> bool:
        return method in ("rmm", "reranker_only")

    def learn(self, journal: Journal, method: str, step: int) -> Results:
        size, train = self._config.algorithm.problems, self._splits.train
        asked = [train[number % len(train)] for number in range((step - 1) * size, step * size)]
        metrics, rows = self._ask(journal, method, step, asked, learning=True)
        return metrics | means([finite(row["scores"]) for row in rows]) | citation_metrics(rows), rows

    def evaluate(self, journal: Journal, method: str, step: int, folder: pathlib.Path) -> Results:
        metrics, rows = self._ask(journal, method, step, self._splits.heldout, learning=False)
        for row, verdict in zip(rows, self._judge.verdicts(rows, folder) if self._judge else (), strict=False):
            row["scores"][JUDGED] = float(bool(verdict))
        for name, score in self._overlaps.items():
            values = score([row["answer"] for row in rows], [row["answers"] or [""] for row in rows])
            for row, value in zip(rows, values, strict=True):
                row["scores"][name] = value if row["answers"] else None
        return metrics | heldout_metrics(rows, self._config.task.headline), rows

    def _ask(self, journal: Journal, method: str, step: int, asked: Sequence[Asking], *, learning: bool) -> Results:
        conversations = {one.user: one.conversation for one in asked} if method in _STORES else {}
        filed = [row for user, own in conversations.items() for row in self._file(journal, method, user, own)]
        work = functools.partial(self._answer, journal, method, learning=learning)
        name = f"{method}/{'train' if learning else 'eval'}"
        rows = list(journal.batches(name, step, asked, self._config.algorithm.problems, work))
        counts = {
            f"reflection/{key}": sum(row.get(key, 0) for row in filed) for key in sorted({*itertools.chain(*filed)})
        }
        return counts | {"llm_calls": sum(row["llm_calls"] for row in rows)}, rows

    def _memory(self, journal: Journal, method: str, user: str, seed: int) -> ReflectiveMemory:
        bank = journal.bank.of(f"{_STORES.get(method)}/{user}")
        memory = ReflectiveMemory.from_config(self._config, bank, self._backend(), seed)
        memory.reranker = Reranker(journal.bank.of(method), self._reranking)  # one for all conversations
        return memory

    def _file(self, journal: Journal, method: str, user: str, conversation: Conversation) -> list[Row]:
        """Stores a conversation, once for all methods that keep it in the same form."""

        def work(sessions: Sequence[Session], seed: int) -> list[Row]:
            memory = self._memory(journal, method, user, seed)
            for session in sessions:
                memory.note_session(session)
            if _STORES[method] == "topics":
                memory.reflect()
            return [dict(memory.counts)]

        return list(journal.batches(f"{_STORES[method]}/{user}", 0, conversation.sessions, _SESSIONS, work))

    def _answer(
        self, journal: Journal, method: str, asked: Sequence[Asking], seed: int, *, learning: bool
    ) -> list[Row]:
        memories = [self._memory(journal, method, one.user, seed + number) for number, one in enumerate(asked)]
        memory, questions = memories[0], [one.question.dated() for one in asked]
        recalls = [
            own.recall(one.question.question, explore=learning) if method in _STORES else Recall(())
            for own, one in zip(memories, asked, strict=True)
        ]
        turns = [[said for entry in recall.shown for said in entry.data["turns"]] for recall in recalls]
        texts = [memory.texts(recall) for recall in recalls]
        if method == "full_context":
            turns = [list(self._latest(memory, one)) for one in asked]
            texts = [list(map(spoken, own)) for own in turns]
        replies = memory.ask([memory.asker.answer(*pair) for pair in zip(questions, texts, strict=True)])
        rows = [_row(*parts) for parts in zip(asked, replies, recalls, turns, strict=True)]
        citing = [
            memory.asker.cite(row["question"], row["answer"], own) if learning and row["answer"] else []
            for row, own in zip(rows, texts, strict=True)
        ]
        verdicts = iter(memory.ask(list(itertools.chain(*citing))))
        for row, calls, recall in zip(rows, citing if learning else (), recalls, strict=False):
            memory.learn(recall, cited := memory.asker.read_citations([next(verdicts) for _ in calls], recall.shown))
            row["llm_calls"] += len(calls)
            for shown in row["shown"]:
                shown["cited"] = None if cited is None else shown["id"] in cited
        return rows

    def _latest(self, memory: ReflectiveMemory, asking: Asking) -> Sequence[Said]:
        """As many of the last turns as fit the context."""
        backend, call = memory.asker.backend, memory.asker.answer(asking.question.dated(), [])
        turns = [said for session in asking.conversation.sessions for said in turns_of(session)]
        room = backend.context - call.max_tokens - len(backend.codec.encode(call.messages))
        return turns[len(turns) - len(memory.asker.latest(list(map(spoken, turns)), room)) :]


def _row(asking: Asking, reply: Reply | str, recall: Recall, turns: Sequence[Said]) -> Row:
    question, answer = asking.question, reply.text.strip() if isinstance(reply, Reply) else ""
    found = [id in {said["id"] for said in turns} for id in question.evidence]
    recalls = {"recall_any": any(found), "recall_all": all(found)}
    shown = [
        {
            "id": entry.id,
            "text": entry.text,
            "evidence": any(said["id"] in question.evidence for said in entry.data["turns"]) if found else None,
        }
        for entry in recall.shown
    ]
    return {
        "id": question.id,
        "question": question.dated(),
        "answers": question.answers,
        "answer": answer,
        "failure": None if isinstance(reply, Reply) else reply,
        "kind": question.kind,
        # Apart, since a model that always says "unknown" would otherwise win the unanswerable questions' F1.
        "scores": {name: x if question.answers else np.nan for name, x in qa_scores(answer, question.answers).items()}
        | {"abstained": np.nan if question.answers else float(currency(answer, ABSTENTIONS) == "correct")}
        | {name: float(value) if found else np.nan for name, value in recalls.items()},
        "stats": {"turns_shown": len(turns)},
        "shown": shown,
        "llm_calls": 1,
    }
