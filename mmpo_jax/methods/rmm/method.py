"""RMM against its ablations: in a step, the reranker learns which memories a few answers used.

`eval.problems` questions are held out. The reranker, one for all conversations, learns from `steps` batches of the
others, or of `task.train_data`, and never sees a label. With one LoCoMo file, both come from the same conversations,
unless `task.options.held_out_conversations` keeps the last so many for evaluation alone.
A file with no questions, such as MSC, is asked for the last reply of each conversation.

Metrics:

- `eval/f1`, `eval/em`, `eval/sub_em`: in the `unicode` form, on answerable questions. `eval/abstained` is the share
  of the others that are answered with "unknown".
- `eval/recall`, `eval/recall_any`, `eval/recall_all`: the share of the evidence turns that the prompt holds
  (Recall@5, if 5 are shown), and whether it holds any or all, over the `eval/recall_n` questions that have some.
  A topic brings several turns, so see `eval/turns_shown`.
- `citations/*`: agreement of the attribution with the evidence labels. `unread` ones teach nothing.
- `reflection/*`: windows of turns, those whose reply could not be read, topics added and merged, and the calls made.
  They are totals for the conversations that the row uses, and not part of its `llm_calls`.

Keys:

- `task.options.conversations`, `.kind`: keeps the first so many conversations (0 for all), and one kind of question.
- `task.options.held_out_conversations`: counts from the end, among the conversations that have such questions.
- `task.options.meteor`, `.bertscore_model`, `.bertscore_layers`: adds METEOR (`true`) and BERTScore. They need the
  extra `overlap`, and METEOR needs NLTK's WordNet.
- `task.chunk_tokens`, `agent.memory_tokens`: the turns that one call extracts topics from, and its reply.
- `agent.observation_tokens`: each memory in a prompt. A topic shows those of its turns that share most words with the
  message, and a longer turn is cut.
- `agent.memory_prompt`, `agent.answer_prompt`: templates with `{chunk}` and optionally `{speakers}`, and with
  `{memory}` and `{question}`.
- `agent.options.candidates`, `.shown`, `.scale`, `.temperature`, `.baseline`, `.rate`, `.decay`, `.batch`: the
  reranker.
- `agent.options.covers`, `.merges`: the least similarity at which a summary stands for a turn, and at which a topic
  is offered for merging.
- `agent.options.attribution`, `.margin`, `.found_by`, `.unnumbered`: how the memories used are told, and how topics are
  retrieved and read, as in `Reflecting`.
"""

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
from mmpo_jax.evaluation.table import Table
from mmpo_jax.experiment.models import open_model
from mmpo_jax.methods import FrozenMethod, Journal
from mmpo_jax.methods.journal import Results, Row
from mmpo_jax.methods.rmm.citations import citation_metrics, citation_table
from mmpo_jax.methods.rmm.gains import gain_table
from mmpo_jax.methods.rmm.memory import ReflectiveMemory, read_settings, turns_of
from mmpo_jax.methods.rmm.reflection import Said, spoken
from mmpo_jax.reporting.comparison import SavedRun
from mmpo_jax.reporting.frozen import heldout_metrics
from mmpo_jax.rollout import Reply
from mmpo_jax.scoring import currency, qa_scores
from mmpo_jax.scoring.facts import ABSTENTIONS
from mmpo_jax.scoring.overlap import open_overlaps
from mmpo_jax.tasks.conversations import Asking, split_questions

_STORES = {"rmm": "topics", "topics_only": "topics", "reranker_only": "turns", "rag": "turns"}
_OPTIONS: dict[str, Sequence[Any]] = {
    "kind": ("",),
    "conversations": (0,),
    "held_out_conversations": (0,),
    "meteor": (False,),
    "bertscore_model": ("",),
    "bertscore_layers": (0,),
}
_SESSIONS = 8  # in one batch of reflection


class Rmm(FrozenMethod):
    variants = ("rmm", "reranker_only", "topics_only", "rag", "full_context", "no_memory")
    curves = ("eval/recall_any", "recall_any", "citations/kappa", "llm_calls")
    reads = ("agent.memory_prompt", "agent.answer_prompt", "agent.observation_tokens", "agent.options")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.task.name != "conversations":
            raise UserError("The reflective agent answers questions about conversations. Set task.name=conversations.")
        options = read_options("task.options", config.task.options, _OPTIONS)
        _, self._reranking = read_settings(config)
        self._judge = open_judge(config)
        self._overlaps = open_overlaps(options["meteor"], options["bertscore_model"], options["bertscore_layers"])
        names = ["f1", "em", "sub_em", "abstained", "recall", "recall_any", "recall_all", *self._overlaps]
        if self._judge:
            names.append(JUDGED)
        if config.task.headline not in names:
            raise UserError(f"task.headline cannot be {config.task.headline!r}. {suggest(config.task.headline, names)}")
        splits = split_questions(config, options["kind"], options["conversations"], options["held_out_conversations"])
        self._splits = splits
        if not splits.train and config.steps and any(map(self.learns, self.chosen_variants)):
            key = "task.options.held_out_conversations" if options["held_out_conversations"] else "eval.problems"
            raise UserError(
                f"All questions are held out, so the reranker has none. Lower {key}, or take more "
                "conversations: task.options.conversations=0 takes all."
            )
        model = open_model(config)
        self._backend = functools.cache(model.backend)
        self.inputs = {"model.name": model.describe(), **splits.inputs}
        self.generated = splits.generated

    def learns(self, variant: str) -> bool:
        return variant in ("rmm", "reranker_only")

    def learn(self, journal: Journal, variant: str, step: int) -> Results:
        size, train = self.config.algorithm.problems, self._splits.train
        asked = [train[number % len(train)] for number in range((step - 1) * size, step * size)]
        metrics, rows = self._ask(journal, variant, step, asked, learning=True)
        return metrics | means([finite(row["scores"]) for row in rows]) | citation_metrics(rows), rows

    def evaluate(self, journal: Journal, variant: str, step: int, folder: pathlib.Path) -> Results:
        metrics, rows = self._ask(journal, variant, step, self._splits.heldout, learning=False)
        if self._judge:
            for row, verdict in zip(rows, self._judge.verdicts(rows, folder), strict=True):
                row["scores"][JUDGED] = float(bool(verdict))
        for name, score in self._overlaps.items():
            values = score([row["answer"] for row in rows], [row["answers"] or [""] for row in rows])
            for row, value in zip(rows, values, strict=True):
                row["scores"][name] = value if row["answers"] else None
        metrics |= heldout_metrics(rows, self.config.task.headline)
        metrics["eval/recall_n"] = sum(row["scores"]["recall_any"] is not None for row in rows)
        return metrics, rows

    @classmethod
    def tables(cls, runs: Sequence[SavedRun]) -> list[Table]:
        return [citation_table(runs), gain_table(runs)]

    def _ask(self, journal: Journal, variant: str, step: int, asked: Sequence[Asking], *, learning: bool) -> Results:
        conversations = {one.user: one.conversation for one in asked} if variant in _STORES else {}
        filed = [row for user, own in conversations.items() for row in self._file(journal, variant, user, own)]
        work = functools.partial(self._answer, journal, variant, learning=learning)
        name = f"{variant}/{'train' if learning else 'eval'}"
        rows = list(journal.batches(name, step, asked, self.config.algorithm.problems, work))
        counts = {
            f"reflection/{key}": sum(row.get(key, 0) for row in filed) for key in sorted({*itertools.chain(*filed)})
        }
        return counts | {"llm_calls": sum(row["llm_calls"] for row in rows)}, rows

    def _memory(self, journal: Journal, variant: str, user: str, seed: int) -> ReflectiveMemory:
        bank = journal.bank.of(f"{_STORES.get(variant)}/{user}")
        memory = ReflectiveMemory.from_config(self.config, bank, self._backend(), seed)
        memory.reranker = Reranker(journal.bank.of(variant), self._reranking)  # one for all conversations
        return memory

    def _file(self, journal: Journal, variant: str, user: str, conversation: Conversation) -> list[Row]:
        """Stores a conversation, once for all variants that keep it in the same form."""

        def work(sessions: Sequence[Session], seed: int) -> list[Row]:
            memory = self._memory(journal, variant, user, seed)
            for session in sessions:
                memory.note_session(session)
            if _STORES[variant] == "topics":
                memory.reflect()
            return [dict(memory.counts)]

        return list(journal.batches(f"{_STORES[variant]}/{user}", 0, conversation.sessions, _SESSIONS, work))

    def _answer(
        self, journal: Journal, variant: str, asked: Sequence[Asking], seed: int, *, learning: bool
    ) -> list[Row]:
        memories = [self._memory(journal, variant, one.user, seed + number) for number, one in enumerate(asked)]
        memory, questions = memories[0], [one.question.dated() for one in asked]
        recalls = [
            own.recall(one.question.question, explore=learning) if variant in _STORES else Recall(())
            for own, one in zip(memories, asked, strict=True)
        ]
        turns = [[said for entry in recall.shown for said in entry.data["turns"]] for recall in recalls]
        texts = [memory.texts(recall) for recall in recalls]
        if variant == "full_context":
            turns = [list(self._latest(memory, one)) for one in asked]
            texts = [list(map(spoken, own)) for own in turns]
        replies = memory.ask([memory.asker.answer(*pair) for pair in zip(questions, texts, strict=True)])
        rows = [_row(*parts) for parts in zip(asked, replies, recalls, turns, strict=True)]
        if not learning:
            return rows
        used = memory.attribute(questions, [row["answer"] for row in rows], recalls)
        for row, cited, recall in zip(rows, used, recalls, strict=True):
            memory.learn(recall, cited)
            if row["answer"] and recall.shown:
                row["llm_calls"] += len(recall.shown) if memory.asker.backend.can_score else 1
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
    recalls = {"recall": sum(found) / max(len(found), 1), "recall_any": any(found), "recall_all": all(found)}
    shown = [
        {
            "id": entry.id,
            "text": entry.text,
            "evidence": any(said["id"] in question.evidence for said in entry.data["turns"]) if found else None,
        }
        for entry in recall.shown
    ]
    scores = qa_scores(answer, question.answers, "unicode")
    return {
        "id": question.id,
        "question": question.dated(),
        "answers": question.answers,
        "answer": answer,
        "failure": None if isinstance(reply, Reply) else reply,
        "kind": question.kind,
        # Apart, since a model that always says "unknown" would otherwise win the unanswerable questions' F1.
        "scores": {name: x if question.answers else np.nan for name, x in scores.items()}
        | {"abstained": np.nan if question.answers else float(currency(answer, ABSTENTIONS) == "correct")}
        | {name: float(value) if found else np.nan for name, value in recalls.items()},
        "stats": {"turns_shown": len(turns)},
        "shown": shown,
        "llm_calls": 1,
    }
