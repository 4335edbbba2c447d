"""Sentences as words with a tag each, from a table or from CoNLL text."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from benday.base.errors import InputError
from benday.data.lists import listed
from benday.data.tables import Table

#: CoNLL-U has ten columns, of which these hold the word and its part of speech.
UNIVERSAL_COLUMNS, UNIVERSAL_WORD, UNIVERSAL_TAG = 10, 1, 3


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]  # none if it is to be tagged
    line: int


def sentences_in_table(table: Table, words: int, tags: int | None) -> Iterator[Sentence]:
    for row, line in enumerate(table.lines):
        found = Sentence(listed(table, row, words, None), [] if tags is None else listed(table, row, tags, None), line)
        if tags is not None and len(found.tags) != len(found.words):
            raise table.fault(row, tags, f"has {len(found.tags)} tags for {len(found.words)} words. Give each word one")
        yield found


def _blocks(text: str) -> Iterator[list[tuple[int, list[str]]]]:
    """The numbers and cells of each sentence's lines."""
    block: list[tuple[int, list[str]]] = []
    for number, line in enumerate([*text.split("\n"), ""], 1):
        is_remark = line.startswith("-DOCSTART-") or (not block and re.match(r"# (.* = |new(doc|par)$)", line))
        if line.strip() and not is_remark:
            block.append((number, re.split(r" *\t *" if "\t" in line.strip() else " +", line.strip())))
        elif block:
            yield block
            block = []


def is_conll(text: str, tags: Collection[str]) -> bool:
    """Otherwise it has a sentence on each line."""
    lines = [cells for block in _blocks(text) for _, cells in block]
    return all(len(cells) in (1, UNIVERSAL_COLUMNS * cells[0][0].isdecimal()) or cells[-1] in tags for cells in lines)


def sentences_in_conll(text: str, name: str, with_tags: bool) -> Iterator[Sentence]:
    """A word on each line, first, with its tag last. An empty line ends a sentence."""
    width = None
    for block in _blocks(text):
        width = width or len(block[0][1])
        for number, cells in block:
            if len(cells) != width or (with_tags and width < 2):
                raise InputError(
                    f"Line {number} of {name} has {len(cells)} columns, not {max(width, 2)}. Write a word and its "
                    "tag on each line, and an empty line after each sentence."
                )
        rows, (word, tag) = [cells for _, cells in block], (0, -1)
        if width == UNIVERSAL_COLUMNS and rows[0][0][0].isdecimal():  # a range or a fraction is no word of its own
            rows, word, tag = [cells for cells in rows if cells[0].isdecimal()], UNIVERSAL_WORD, UNIVERSAL_TAG
        yield Sentence([cells[word] for cells in rows], [cells[tag] for cells in rows if with_tags], block[0][0])
