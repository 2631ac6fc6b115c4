"""A throwaway in-memory database for a model's SQL."""

import re
import sqlite3
import time
from typing import Any

from mmpo_jax.data.databases import Table

Rows = list[tuple[Any, ...]]

_SECONDS = 2.0  # of CPU time for a statement
_MOST_ROWS = 10_000
_VALUE_BYTES = 20_000
_SPARE_PAGES = 2048
# A limit on SQLite's virtual machine instructions. Together with `_VALUE_BYTES` it bounds the memory of a sort.
_INSTRUCTIONS = 500_000
_INSTRUCTIONS_A_CHECK = 100
_REFUSED = (sqlite3.SQLITE_ATTACH, sqlite3.SQLITE_DETACH, sqlite3.SQLITE_PRAGMA, sqlite3.SQLITE_CREATE_VTABLE)
_REFUSED_FUNCTIONS = ("load_extension", "fts3_tokenizer")


class Failed(Exception):
    """Why a statement did not run. The message is for the model."""


class Sandbox:
    def __init__(self, table: Table) -> None:
        self._name = _quoted(table.name)
        db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self._db = db
        # MySQL, for which the tasks were written, compares text whatever its letter case.
        kinds = [re.sub(r"[^A-Za-z]", "", kind.partition("(")[0]) + " COLLATE NOCASE" for _, kind in table.columns]
        columns = ", ".join(f"{_quoted(name)} {kind}" for (name, _), kind in zip(table.columns, kinds, strict=True))
        try:
            db.execute("PRAGMA temp_store = MEMORY")
            db.execute(f"CREATE TABLE {self._name} ({columns})")
            db.executemany(f"INSERT INTO {self._name} VALUES ({', '.join('?' * len(kinds))})", table.rows)
        except (sqlite3.Error, OverflowError, ValueError) as error:
            raise Failed(str(error)) from None
        pages = 2 * db.execute("PRAGMA page_count").fetchone()[0] + _SPARE_PAGES
        for schema in ("main", "temp"):
            db.execute(f"PRAGMA {schema}.max_page_count = {pages}")
        db.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        longest_row = max((len(str(row)) for row in table.rows), default=0)
        db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _VALUE_BYTES + 4 * longest_row)
        db.set_authorizer(_authorise)
        self._most_rows = _MOST_ROWS + len(table.rows)
        self._instructions = _INSTRUCTIONS + 1000 * len(table.rows)

    def run(self, statement: str) -> Rows | None:
        """The rows of a query, or None for a statement that gives none."""
        deadline = time.thread_time() + _SECONDS
        checks_left = self._instructions // _INSTRUCTIONS_A_CHECK

        def over_budget() -> bool:
            nonlocal checks_left
            checks_left -= 1
            return checks_left < 0 or time.thread_time() > deadline

        self._db.set_progress_handler(over_budget, _INSTRUCTIONS_A_CHECK)
        try:
            cursor = self._db.execute(statement)
            rows = cursor.fetchmany(self._most_rows + 1)
        except (sqlite3.Error, ValueError, MemoryError) as error:
            raise Failed("the statement took too long" if str(error) == "interrupted" else str(error)) from None
        if len(rows) > self._most_rows:
            raise Failed(f"the result has more than {self._most_rows} rows")
        return rows if cursor.description else None

    def table(self) -> Rows | None:
        """The table's rows, or None if it can no longer be read."""
        try:
            return self.run(f"SELECT * FROM main.{self._name}")
        except Failed:
            return None

    def __del__(self) -> None:
        self._db.close()


def _authorise(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    function = action == sqlite3.SQLITE_FUNCTION and (second or "").lower() in _REFUSED_FUNCTIONS
    return sqlite3.SQLITE_DENY if action in _REFUSED or function else sqlite3.SQLITE_OK


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
