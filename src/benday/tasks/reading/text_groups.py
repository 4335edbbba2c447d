"""Reads the tables that embeddings learn from: scored pairs, or anchors with positives and any number of negatives."""

import hashlib
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.collation.groups import MEMBERS, GroupDataset
from benday.data.collation.texts import TextDataset
from benday.data.finding.source import DataSource
from benday.data.tables.cells import numbers
from benday.data.tables.table import ColumnSpec, JsonCell, Table, exact_text
from benday.data.tables.text_columns import require_no_failed_formula, require_plain_text
from benday.ir.types import FLOAT32, Array
from benday.tasks.config.task_config import Prompting
from benday.tasks.reading.reader import Reader

FIRSTS = ("anchor", "query", "sentence1", "text")
SECONDS = ("positive", "positives", "pos", "sentence2", "text_pair")
NEGATIVES = re.compile(r"(?i)(hard[_ ]?)?neg(ative)?(s|[_ ]?\d+)?")
SCORE = ColumnSpec(("score", "label"))


class GroupColumns(NamedTuple):
    """The places of a table's columns."""

    first: int
    second: int
    negatives: list[int]
    score: int | None


def _table_and_text_places(reader: Reader, source: DataSource) -> tuple[Table, list[int]]:
    """Read the table, and find its queries, its positives and any negatives that are named.

    They are the columns that --text names, or else those that the model was tuned on, or else the usual ones.
    """
    named = [ColumnSpec((name,), option("text")) for name in reader.texts_named]
    usual = [ColumnSpec(names, option("text")) for names in (FIRSTS, SECONDS)]
    tuned = reader.task_config.group_columns if reader.is_fitted else []
    if named or not tuned:
        table = reader.table(source, named or usual, True)
        return table, list(map(table.find, named or usual))
    either = [ColumnSpec(names, option("text")) for names in ((tuned[0], *FIRSTS), (*tuned[1:], *SECONDS))]
    table = reader.table(source, either, True)
    first, second, *negatives = (ColumnSpec((name,), option("text")) for name in tuned)
    has_tuned, has_usual = (all(column.places(table.header) for column in pair) for pair in ([first, second], usual))
    if has_usual and not has_tuned:
        return table, list(map(table.find, usual))
    present = [column for column in negatives if column.places(table.header)]
    return table, list(map(table.find, [first, second, *present]))


def _columns_of(reader: Reader, source: DataSource) -> tuple[Table, GroupColumns]:
    if len(reader.texts_named) == 1 or len(reader.labels_named) > 1:
        raise InputError(
            f"For embed, give {option('text')} the column of queries, then that of their positives, and perhaps "
            f"those of their negatives. {option('label')} may name one column of scores."
        )
    table, (first, second, *negatives) = _table_and_text_places(reader, source)
    if not reader.is_fitted:
        reader.task_config.group_columns, reader.task_config.label_columns = reader.texts_named, reader.labels_named
    if not negatives:
        others = (place for place in range(len(table.header)) if place not in (first, second))
        negatives = [place for place in others if NEGATIVES.fullmatch(table.header[place].strip())]
    score = ColumnSpec(tuple(reader.labels_named) or (*reader.task_config.label_columns, *SCORE.names), option("label"))
    return table, GroupColumns(
        first, second, negatives, table.find(score) if reader.label or score.places(table.header) else None
    )


def texts_in(table: Table, row: int, place: int, may_be_empty: bool) -> list[str]:
    """Return a cell's one text, or its list of them."""
    cell = table.columns[place][row]
    require_no_failed_formula(table, row, place, cell)
    if isinstance(cell, JsonCell) and isinstance(cell.value, list):
        if not all(isinstance(text, str) and text.strip() for text in cell.value):
            raise table.fault(row, place, "has an entry that is no text. Write a list of strings")
        texts: list[str] = cell.value
    elif table.separator and re.match(r"""\[(["']|\]$)""", cell):
        raise table.fault(row, place, "seems to spell a list. Give each text a column, or save the file as JSON Lines")
    else:
        texts = [exact_text(cell)] if cell else []
    if not texts and not may_be_empty:
        raise table.fault(row, place, "is empty. Fill it in or remove the row")
    return texts


def _numbered_texts(table: Table, columns: GroupColumns, are_apart: bool) -> tuple[list[Sequence[str]], Array]:
    """Return the distinct queries and documents, and for each group the numbers of its texts among all of those.

    A row with several positives is a group for each. Unless they `are_apart`, a query and a document may be one text.
    """
    known: dict[bytes, int] = {}  # by digest, since the texts themselves may not fit in memory
    found = [array("q") for _ in range(3)]  # the numbers of the firsts, seconds and negatives
    counts = [array("q") for _ in range(3)]  # of those in each row

    def new_texts(role: int, places: list[int]) -> Iterator[str]:
        salt = b"query" if are_apart and not role else b""
        for row in range(len(table)):
            texts = [text for place in places for text in texts_in(table, row, place, may_be_empty=role == 2)]
            counts[role].append(len(texts))
            for text in texts:
                digest = hashlib.blake2b(text.encode(), digest_size=16, salt=salt).digest()
                if digest not in known:
                    known[digest] = len(known)
                    yield text
                found[role].append(known[digest])

    queries = table.new_column(new_texts(0, [columns.first]))
    documents = table.new_column(chain(new_texts(1, [columns.second]), new_texts(2, columns.negatives)))
    (firsts, seconds, negatives), (_, second_counts, negative_counts) = map(np.array, found), map(np.array, counts)
    rows = np.arange(len(table)).repeat(second_counts)
    members, starts = [firsts[rows], seconds], (np.cumsum(negative_counts) - negative_counts)[rows]
    for number in range(negative_counts.max()):  # a group with fewer negatives repeats its last text
        is_there = number < negative_counts[rows]
        members.append(np.where(is_there, negatives[np.where(is_there, starts + number, 0)], members[-1]))
    return [queries, documents], np.stack(members, 1)


def read_groups(reader: Reader, source: DataSource, prompting: Prompting) -> GroupDataset:
    """Read the groups. Scored pairs have "labels", and both their texts count as queries."""
    table, columns = _columns_of(reader, source)
    scores = [] if columns.score is None else [columns.score]
    if scores and columns.negatives:
        raise InputError(f"{table.name} must have two texts with a score, or an anchor with positives and negatives.")
    reader.note_unread(table, [columns.first, columns.second, *columns.negatives, *scores])
    require_plain_text(table, columns.first)
    for place in (columns.second, *columns.negatives):
        if scores or not any(
            isinstance(cell, JsonCell) and isinstance(cell.value, list) for cell in table.columns[place]
        ):
            require_plain_text(table, place)

    prefixes = prompting.for_queries, prompting.for_queries if scores else prompting.for_documents
    sides, members = _numbered_texts(table, columns, are_apart=prefixes[0] != prefixes[1])
    if prefixes[0] == prefixes[1]:
        sides = [table.new_column(chain(*sides))]
    rows = (
        reader.rows(side, True, replace(prompting, prompt=prefix))
        for side, prefix in zip(sides, prefixes, strict=False)
    )
    texts = reader.tokens(table.name, chain.from_iterable(rows), {}, True)
    labels = {"labels": numbers(table, scores, FLOAT32).ravel()} if scores else {}
    if labels and not np.ptp(labels["labels"]):
        raise InputError(f"Every row of {table.name} has the same score. Leave that column out, or choose another.")
    if (filler := np.mean(members[:, 2:] == members[:, 1:-1]) if members.shape[1] > 2 else 0) > 0.5:
        reader.notes.append(
            f"Each row of {table.name} takes as long as the one with the most negatives, {members.shape[1] - 2}, and "
            f"{filler:.0%} of those places are empty. Equal numbers would train faster."
        )
    assert isinstance(texts, TextDataset)
    return GroupDataset(table.name, {MEMBERS: members, **labels}, texts)
