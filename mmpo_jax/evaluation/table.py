"""A table of text, for the terminal, a Markdown file or the report."""

from collections.abc import Sequence
from typing import NamedTuple


class Table(NamedTuple):
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def markdown(self) -> str:
        header, *rows = (
            "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (self.header, *self.rows)
        )
        return "\n".join([self.caption, "", header, "|---" * len(self.header) + "|", *rows, ""])
