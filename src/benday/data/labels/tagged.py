"""Sentences as words with a tag each, and tables that hold them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from benday.data.labels.lists import listed
from benday.data.tables.table import Table

OUTSIDE = "O"
#: A tag that says where in an entity its word is: begin, inside, end or last, and single or unit.
MARKED_TAG = re.compile(r"([BIELSU])[-_](.+)|([BI])")


class Sentence(NamedTuple):
    """A sentence's words, their tags, and where in the data it starts."""

    words: list[str]
    tags: list[str]  # none if it is to be tagged
    place: str


def sentences_in_table(table: Table, word_place: int, tag_place: int | None) -> Iterator[Sentence]:
    """Yield the sentence of each row."""
    for row in range(len(table)):
        words = listed(table, row, word_place, None)
        tags = [] if tag_place is None else [tag.strip() for tag in listed(table, row, tag_place, None)]
        if tag_place is not None and len(tags) != len(words):
            raise table.fault(row, tag_place, f"has {len(tags)} tags for {len(words)} words. Give each word one")
        yield Sentence(words, tags, table.place_of(row))
