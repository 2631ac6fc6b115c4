"""The task: carry out an instruction on one table. It is graded against what the reference statement does.

It is solved if the table ends as the reference leaves it and, for a query, the last result is the reference's, in
order only with `ORDER BY`. LifelongAgentBench is written for MySQL, so text compares without letter case, and the
tasks whose reference SQLite cannot run are left out, with a note. Rows that tie under `ORDER BY` must come in
SQLite's order for the reference, so in about 4% of its tasks another valid order fails.

The model has `task.options.rounds` of SQL, with no `ATTACH`, `PRAGMA`, extension or file. A statement has 2 seconds,
about 500,000 instructions, 10,000 rows and values of 20 kB.

`task.options.longest_sql` keeps only the tasks whose reference has at most so many characters, which are the easier
ones. The default, 0, keeps all.
"""

import collections
import functools
import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmpo_jax.config import Config
from mmpo_jax.config.loading import read_options
from mmpo_jax.data.databases import Query, Table, read_queries
from mmpo_jax.errors import UserError
from mmpo_jax.rollout import Episode
from mmpo_jax.rollout.codec import Codec
from mmpo_jax.tasks.database.sandbox import Failed, Rows, Sandbox
from mmpo_jax.tasks.database.statements import first_statement
from mmpo_jax.tasks.environment import Action, Environment, Mission, Move, Observation, Tool
from mmpo_jax.tasks.interface import Task

SQL = Tool("sql", "Runs one SQLite statement.", {"statement": str}, find_argument=first_statement)
DONE = Tool("done", "Ends the task. The last result, or the table as it stands, is your answer.", {})
_SHOWN_ROWS = 10


class Workbench(Environment):
    grades_unfinished = True

    def __init__(self, query: Query, rounds: int) -> None:
        self._query = query
        self._rounds = rounds  # statements left
        self._sandbox = Sandbox(query.table)
        self._result: Rows | None = None

    def reset(self) -> str:
        table = self._query.table
        return f"Table: {table.name} ({', '.join(f'{name} {kind}' for name, kind in table.columns)})"

    def step(self, action: Action) -> Observation:
        if action.tool == DONE.name:
            return Observation("", done=True)
        self._rounds -= 1
        try:
            rows = self._sandbox.run(action.arguments["statement"])
        except Failed as error:
            return Observation(f"Error: {error}.", done=not self._rounds, invalid=True)
        if rows is None:
            return Observation("It ran.", done=not self._rounds)
        self._result = rows
        return Observation(f"{len(rows)} row(s): {str(rows[:_SHOWN_ROWS])[:2000]}", done=not self._rounds)

    def reward(self) -> float:
        reference = Sandbox(self._query.table)
        wanted = reference.run(self._query.sql)
        right = wanted is None or _same(self._result, wanted, ordered=_is_ordered(self._query.sql))
        return float(right and _same(self._sandbox.table(), reference.table(), ordered=False))


class Database(Task):
    """Instructions to carry out in SQL, each on a table of its own.

    Args:
        config: The run's config. With no data file, a few tasks are generated. A task whose reference statement fails
            is left out, with a note.
        codec: Unused.
    """

    reads = ("task.options",)
    has_lengths = False

    def __init__(self, config: Config, codec: Codec) -> None:
        task = config.task
        options = read_options("task.options", task.options, {"rounds": (3,), "longest_sql": (0,)})
        self._rounds = options["rounds"]
        if self._rounds < 1:
            raise UserError(f"task.options.rounds is {self._rounds}. Make it at least 1.")
        self._paths = {"train": task.train_data or task.eval_data, "eval": task.eval_data or task.train_data}
        self.generated = not self._paths["train"]
        self.notes = []
        self._queries: dict[str, list[Query]] = {}  # by path
        for path in dict.fromkeys(self._paths.values()):
            queries = read_queries(path) if path else _generated()
            if options["longest_sql"]:
                queries = _no_longer_than(options["longest_sql"], queries)
            checked = [(query, _fault(query)) for query in queries]
            self._queries[path] = [query for query, fault in checked if not fault]
            faults = [f"{query.id} ({fault})" for query, fault in checked if fault]
            if faults:
                self.notes += [
                    f"{len(faults)} task(s) of {path} cannot be graded, and are left out: {', '.join(faults)}"
                ]
            if not self._queries[path]:
                raise UserError(f"{self.notes[-1]:.500}. That leaves none. Fix them.")

    def size(self, split: str) -> int:
        """The number of tasks in `split` that can be graded."""
        return len(self._queries[self._paths[split]])

    def problem(self, split: str, index: int, rng: np.random.Generator) -> Mission:
        """Task `index` of `split`, as a mission of at most `task.options.rounds` statements. `rng` is unused."""
        query = self._queries[self._paths[split]][index]
        moves = [Move("", Action(SQL.name, {"statement": query.sql})), Move("", Action(DONE.name, {}))]
        return Mission(
            id=query.id,
            question=query.instruction,
            answers=(query.sql,),
            tools=(SQL, DONE),
            environment=functools.partial(Workbench, query, self._rounds),
            turns=self._rounds,
            teacher=lambda: moves[: self._rounds],
        )

    def score(self, episode: Episode) -> Mapping[str, float]:
        """`success`: 1 if the episode's last result and its table match those of the reference statement, else 0."""
        return {"success": episode.stats.get("reward", 0.0)}

    def describe(self, split: str) -> Mapping[str, Any]:
        """The `source` of `split`, its number of `examples`, and a `fingerprint` of its tasks and tables."""
        path = self._paths[split]
        fingerprint = hashlib.sha256(ascii(self._queries[path]).encode()).hexdigest()[:16]
        return {"source": path or "generated database tasks", "examples": self.size(split), "fingerprint": fingerprint}


def _no_longer_than(characters: int, queries: Sequence[Query]) -> list[Query]:
    shortest = min(len(query.sql) for query in queries)
    if characters < shortest:
        raise UserError(
            f"task.options.longest_sql is {characters}, and the shortest reference has {shortest} characters. "
            "Raise it, or make it 0 to keep every task."
        )
    return [query for query in queries if len(query.sql) <= characters]


def _fault(query: Query) -> str:
    """Why the reference statement fails, or an empty string if it runs."""
    try:
        Sandbox(query.table).run(query.sql)
    except Failed as error:
        return str(error)
    return ""


def _is_ordered(sql: str) -> bool:
    """Whether the outermost query has an ORDER BY."""
    sql = re.sub(r"'[^']*'|\"[^\"]*\"", "", sql)  # drop quoted text
    count = 1
    while count:  # drop what is in parentheses, innermost first
        sql, count = re.subn(r"\([^()]*\)", " ", sql)
    return bool(re.search(r"\border\s+by\b", sql, re.IGNORECASE))


def _same(rows: Rows | None, wanted: Rows | None, *, ordered: bool) -> bool:
    if rows is None or wanted is None:
        return False
    if ordered:
        return _rounded(rows) == _rounded(wanted)
    return collections.Counter(_rounded(rows)) == collections.Counter(_rounded(wanted))


def _rounded(rows: Rows) -> Rows:
    return [tuple(round(value, 4) if type(value) is float else value for value in row) for row in rows]


def _generated() -> Sequence[Query]:
    rng = np.random.default_rng(0)
    queries: list[Query] = []
    for name, number in (("books", "pages"), ("parcels", "weight"), ("trees", "height"), ("songs", "plays")):
        rows = [[id, value] for id, value in enumerate(rng.permutation(100)[:20].tolist(), 1)]
        table = Table(name, [("id", "INT"), (number, "INT")], rows)
        for n in rng.permutation(60)[:3] + 20:
            asked = {
                f"How many {name} have {number} above {n}?": f"SELECT COUNT(*) FROM {name} WHERE {number} > {n}",
                f"List the ids of the {name} with {number} below {n}.": f"SELECT id FROM {name} WHERE {number} < {n}",
                f"Delete the {name} with {number} of at least {n}.": f"DELETE FROM {name} WHERE {number} >= {n}",
            }
            for instruction, sql in asked.items():
                queries.append(Query(str(len(queries)), instruction, sql, table))
    return queries
