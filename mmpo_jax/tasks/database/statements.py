"""Finds where the SQL ends in a reply that has no fenced block."""

import re
import sqlite3

_CLAUSES = "from|where|and|or|set|values|group|having|order|limit|offset|union|join|inner|left|on|case|when|else|end"
_NEEDS_MORE = "select|distinct|update|into|from|where|and|or|set|values|by|having|union|all|join|on|in|as"
_CONTINUES = re.compile(rf"\s|[(),]|({_CLAUSES})\b", re.IGNORECASE)
# A word in capitals is taken for SQL too, unless it starts another call.
_OTHER_KEYWORD = re.compile(r"(?!(SELECT|INSERT|UPDATE|DELETE|DONE)\b)[A-Z]{2,}\b")
_IS_UNFINISHED = re.compile(rf"([(,=<>]|\b({_NEEDS_MORE}))\s*\Z", re.IGNORECASE)
_IS_PROSE = re.compile(r"[A-Z][a-z]+\b.*[.:!?]\s*\Z")


def first_statement(reply: str) -> str:
    """The reply's first line and those that continue its SQL, up to the first `;` that is not in a string."""
    statement, *lines = reply.split("\n")
    for line in lines:
        if line.strip() and not _continues(statement, line):
            break
        statement += "\n" + line
    for semicolon in re.finditer(";", statement):
        start = statement[: semicolon.end()]
        # SQLite refuses some characters, such as NUL. Only ASCII ones decide where a statement ends.
        if sqlite3.complete_statement(re.sub(r"[^\n -~]", " ", start)):
            return start
    return statement.strip()


def _continues(statement: str, line: str) -> bool:
    if _IS_PROSE.match(line.strip()):
        return False
    if _IS_UNFINISHED.search(statement) or statement.count("(") > statement.count(")"):
        return True
    return bool(_CONTINUES.match(line) or _OTHER_KEYWORD.match(line))
