"""Finds where the SQL ends in a reply that has no fenced block."""

import re
import sqlite3

from mmpo_jax.data.databases import Table
from mmpo_jax.tasks.database.sandbox import Failed, Sandbox

_ANY_TABLE = Table("any", [("value", "INT")], [])
_SYNTAX_ERROR = re.compile("syntax error|unrecognized token|incomplete input")
# Prose starts with some of these words too, but has them capitalised.
_CLAUSE = re.compile(r"\s*((?i:where)|AND|and|OR|or|GROUP|group|HAVING|having|ORDER|order|LIMIT|limit|FETCH|fetch)\b")


def first_statement(reply: str) -> str:
    """The most leading lines that are one SQL statement, up to any `;`.

    A faulty clause is kept, so that the statement fails and does not run without it.
    """
    whole = _up_to_semicolon(reply)
    lines = whole.split("\n")
    for count in range(len(lines), 0, -1):
        start = "\n".join(lines[:count])
        if _parses(start):
            rest = "\n".join(lines[count:])
            return whole if _CLAUSE.match(rest) else start
    return whole


def _up_to_semicolon(reply: str) -> str:
    """A `;` in a string or a comment does not count."""
    for semicolon in re.finditer(";", reply):
        start = reply[: semicolon.end()]
        # SQLite refuses some characters, such as NUL. Only ASCII ones decide where a statement ends.
        if sqlite3.complete_statement(re.sub(r"[^\n -~]", " ", start)):
            return start
    return reply


def _parses(statement: str) -> bool:
    """SQLite reports a fault of syntax before a missing table, so the task's own table is not needed."""
    try:
        Sandbox(_ANY_TABLE).run(f"EXPLAIN {statement}")
    except Failed as error:
        return not _SYNTAX_ERROR.search(str(error))
    return True
