"""Reads CSV and TSV. Every cell stays text, so that `NA` and `007` are what they say."""

import collections
import csv
import itertools
from collections.abc import Collection, Iterator, Sequence

from mmpo_jax.data import limits
from mmpo_jax.data.fields import plain_key
from mmpo_jax.errors import UserError

_DELIMITERS = ",\t;|"
_TITLE_LINES, _HEADER_CHARACTERS, _NAME_CHARACTERS = 50, 10_000, 100


def read_table(blocks: Iterator[str], path: str, columns: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row after its line number, without its empty cells. The header is the first line with a `column`."""
    csv.field_size_limit(limits.CHARACTERS)
    lines = _lines(blocks, path)
    head = list(itertools.islice(lines, _TITLE_LINES))
    counts = {(number, mark): _named(text, mark, columns) for number, text in enumerate(head) for mark in _DELIMITERS}
    if not any(named for named, _ in counts.values()):
        wanted = f", or a table with a header that names one of: {', '.join(columns)}" * bool(columns)
        raise UserError(f"{path} is not JSON, JSON Lines or parquet{wanted}. Check its first lines.")
    # A title may be a single word such as "Question", so a line with several cells comes first.
    above, delimiter = max(
        (tried for tried in counts if counts[tried][0]),
        key=lambda tried: (counts[tried][1] > 1, -tried[0], counts[tried]),
    )
    rows = csv.reader(itertools.chain(head[above:], lines), delimiter=delimiter, strict=True, skipinitialspace=True)
    line = above + 1
    try:
        header = _header(first := next(rows), path)
        line = above + rows.line_num + 1
        for row in rows:
            if any(map(str.strip, row)) and not _repeats(row, first, columns, place := f"{path}, line {line}"):
                _check_width(row, first, place)
                if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in row):
                    raise csv.Error("it runs on into the next rows")
                yield line, {name: cell for name, cell in zip(header, row, strict=False) if cell.strip()}
            line = above + rows.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise limits.too_large(f"{path}, line {line}") from None
        raise UserError(
            f'{path}, line {line}: a broken quote ({error}). Quote the cell, and write " in it as "".'
        ) from None


def _lines(blocks: Iterator[str], path: str) -> Iterator[str]:
    held, size, number = list[str](), 0, 1
    for block in blocks:
        *whole, rest = block.split("\n")
        for end in whole:
            yield "".join([*held, end, "\n"]).lstrip("\ufeff")
            held, size, number = [], 0, number + 1
        held.append(rest)
        if (size := size + len(rest)) > limits.CHARACTERS:
            raise limits.too_large(f"{path}, line {number}")
    yield "".join(held).removesuffix("\x1a")


def _named(line: str, delimiter: str, columns: Collection[str]) -> tuple[int, int]:
    """How many of `columns` the line names, and how many of its cells are filled."""
    cells = next(csv.reader([line[:_HEADER_CHARACTERS]], delimiter=delimiter, skipinitialspace=True), [])
    return len({plain_key(cell) for cell in cells}.intersection(columns)), sum(map(bool, cells))


def _header(cells: Sequence[str], path: str) -> list[str]:
    names = [cell.strip() or f"column {number}" for number, cell in enumerate(cells, 1)]
    if twice := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise UserError(f"{path} has two columns named {twice[0]!r}. Rename one.")
    return names


def _repeats(row: Sequence[str], header: Sequence[str], columns: Collection[str], place: str) -> bool:
    """Joined files repeat their header."""
    names = [plain_key(cell[:_NAME_CHARACTERS]) for cell in row]
    if names == [plain_key(cell[:_NAME_CHARACTERS]) for cell in header]:
        return True
    if len(set(names).intersection(columns)) > 1:
        raise UserError(f"{place}: a second, different header. Save each table as a file of its own.")
    return False


def _check_width(row: Sequence[str], header: Sequence[str], place: str) -> None:
    if any(map(str.strip, [*row[len(header) :], *header[len(row) :]])):
        raise UserError(
            f"{place}: {len(row)} cell(s) under a header of {len(header)}. "
            "Quote a cell that holds the separator or a line break, and remove notes below the table."
        )
    if sum(map(len, row)) > limits.CHARACTERS:
        raise limits.too_large(place)
