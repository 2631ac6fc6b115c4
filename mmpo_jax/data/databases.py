"""Reads LifelongAgentBench's database tasks."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mmpo_jax.data.fields import Malformed, as_structure, as_text, named_fields, placed
from mmpo_jax.data.records import read_records

_REQUIRED = ("instruction", "answer_info", "table_info")
_USED = (*_REQUIRED, "sql", "name", "type", "column_info_list", "row_list")


@dataclasses.dataclass(frozen=True)
class Table:
    name: str
    columns: Sequence[tuple[str, str]]  # name and type
    rows: Sequence[Sequence[Any]]


@dataclasses.dataclass(frozen=True)
class Query:
    id: str
    instruction: str
    sql: str  # the reference statement
    table: Table


def read_queries(path: str | os.PathLike[str]) -> list[Query]:
    queries: list[Query] = []
    for place, record in _records(path):
        with placed(place):
            fields = _object(record, "the record", *_REQUIRED)
            answer = _object(fields["answer_info"], "answer_info", "sql")
            sql = as_text(answer["sql"], "the reference statement")
            name = as_text(fields.get("sample_index", len(queries)), "sample_index")
            instruction = as_text(fields["instruction"], "the instruction").strip()
            queries.append(Query(name, instruction, sql, _table(fields)))
    return queries


def _records(path: str | os.PathLike[str]) -> Iterator[tuple[str, Any]]:
    """Each task with its location. The released file is a single object that maps task numbers to tasks."""
    for place, record in read_records(path, _REQUIRED):
        if record and all(key.strip().isdigit() for key in record):
            yield from ((f"{path}, task {key}", task) for key, task in record.items())
        else:
            yield place, record


def _table(fields: Mapping[str, Any]) -> Table:
    table = _object(fields["table_info"], "table_info", "name", "column_info_list", "row_list")
    listed = table["column_info_list"]
    rows = table["row_list"]
    if not (isinstance(listed, list) and listed and isinstance(rows, list)):
        raise Malformed("the table needs a list of columns and a list of rows")
    columns = [_object(column, "a column", "name", "type") for column in listed]
    for number, row in enumerate(rows, 1):
        if not (isinstance(row, list | tuple) and len(row) == len(columns)):
            raise Malformed(f"row {number} of the table does not have {len(columns)} values")
    named = [(as_text(column["name"], "a column's name"), as_text(column["type"], "a type")) for column in columns]
    return Table(as_text(table["name"], "the table's name"), named, rows)


def _object(value: Any, what: str, *needed: str) -> Mapping[str, Any]:
    value = as_structure(value)
    if not (isinstance(value, dict) and all(isinstance(key, str) for key in value)):
        raise Malformed(f"{what} is {value!r:.40}, not an object")
    fields = named_fields(value, _USED)
    for key in needed:
        if key not in fields:
            raise Malformed(f"{what} has no {key}")
    return fields
