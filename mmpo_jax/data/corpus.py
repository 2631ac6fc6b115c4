"""Reads the passages that a retriever searches."""

import os

from mmpo_jax.data.examples import Document
from mmpo_jax.data.fields import Malformed, as_text, named_fields, placed
from mmpo_jax.data.records import read_records


def read_corpus(path: str | os.PathLike[str]) -> list[Document]:
    """Records with `contents`, whose first line is the title, or with `text` and an optional `title`."""
    documents = []
    for place, record in read_records(path, ("contents", "text", "title")):
        with placed(place):
            fields = named_fields(record, ("contents", "text", "title"))
            if "text" in fields:
                title = as_text(fields.get("title", ""), "the title")
                text = as_text(fields["text"], "the text")
                documents.append(Document(title.strip(), text.strip()))
            elif "contents" in fields:
                documents.append(titled(as_text(fields["contents"], "the contents")))
            else:
                raise Malformed(f"it has neither contents nor text (its keys are {', '.join(record)})")
    return documents


def titled(contents: str) -> Document:
    """A document whose title is the first line of `contents`. A single line is text with no title."""
    title, _, text = contents.strip().partition("\n")
    return Document(title.strip().strip('"'), text.strip()) if text else Document("", title)
