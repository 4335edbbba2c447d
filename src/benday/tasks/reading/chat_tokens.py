"""Tokenizes a table of conversations chunk by chunk, on all cores if it is large."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from benday.base.errors import InputError
from benday.base.options import option
from benday.base.progress import activity
from benday.data.chat.layout import ChatLayout
from benday.data.chat.rows import EncodedRow, RowEncoder
from benday.data.chat.template import ChatTemplate
from benday.data.collation.ragged import RaggedRows, RaggedWriter
from benday.data.processors.text import TextSettings
from benday.data.processors.workers import map_in_processes
from benday.data.tables.columns import CELLS_PER_CHUNK
from benday.data.tables.table import Table
from benday.ir.types import INT32, Array
from benday.tasks.reading.chat_columns import ChatColumns
from benday.tasks.reading.reader import Reader

#: Fewer rows take less time than starting the worker processes does.
FEWEST_ROWS_FOR_WORKERS = 4000


class _EncodedChunk(NamedTuple):
    """The token rows of some conversations, end to end."""

    ids: Array
    labels: Array
    lengths: list[int]
    #: How many conversations there were in all, and how many were unwanted, too long, cut or split.
    counts: Counter[str]


@dataclass
class _ChunkEncoder:
    """Encodes a part of a table. It is pickled for each worker, and builds its tokenizer there."""

    layout: ChatLayout
    template: ChatTemplate
    settings: TextSettings

    @cached_property
    def _encoder(self) -> RowEncoder:
        return RowEncoder(self.layout, self.template, self.settings)

    def __call__(self, part: Table) -> _EncodedChunk:
        columns, counts = ChatColumns(part, self.layout), Counter({"all": len(part)})
        ids, labels = list[Array](), list[Array]()
        for row in range(len(part)):
            with columns.naming_row(row):
                encoded = self._encoder.training_rows(columns.cells(row))
            ids += encoded.ids
            labels += encoded.labels
            count_outcomes(counts, encoded)
        nothing = np.empty(0, INT32)
        lengths = list(map(len, ids))
        return _EncodedChunk(np.concatenate([nothing, *ids]), np.concatenate([nothing, *labels]), lengths, counts)


def count_outcomes(counts: Counter[str], encoded: EncodedRow) -> None:
    """Count a conversation among those that were unwanted, too long, cut or split."""
    counts["unwanted"] += encoded.is_unwanted
    counts["too long"] += not encoded.ids and not encoded.is_unwanted
    counts["cut"] += encoded.is_cut
    counts["split"] += len(encoded.ids) > 1


def tokenized_chats(reader: Reader, columns: ChatColumns, template: ChatTemplate) -> tuple[RaggedRows, RaggedRows]:
    """Return the ids of the rows that have an answer to learn, and their labels in the form of `TOKEN_LABELS`."""
    table, encode = columns.table, _ChunkEncoder(columns.layout, template, reader.settings())
    parts = (table.part(start, start + CELLS_PER_CHUNK) for start in range(0, len(table), CELLS_PER_CHUNK))
    ids, labels, counts = RaggedWriter(), RaggedWriter(), Counter[str]()
    with activity("Tokenizing", len(table)) as progress:
        for chunk in map(encode, parts) if len(table) < FEWEST_ROWS_FOR_WORKERS else map_in_processes(encode, parts):
            ids.add_joined(chunk.ids, chunk.lengths)
            labels.add_joined(chunk.labels, chunk.lengths)
            counts += chunk.counts
            progress.advance(chunk.counts["all"])
    report_outcomes(reader, table, counts, has_rows=len(ids) > 0)
    return ids.finish(), labels.finish()


def report_outcomes(reader: Reader, table: Table, counts: Counter[str], has_rows: bool) -> None:
    """Note the conversations that were cut, split or left out, and refuse the table if none is left."""
    reader.note_cut(counts["cut"], len(table), "conversations")
    too_long = f"have no answer in their first {reader.settings().max_length} tokens ({option('max_length')})"
    for count, problem, remedy in (
        (counts["too long"], too_long, f"Raise {option('max_length')}"),
        (counts["unwanted"], "have only answers that are marked as not to be learned", "Add rows with good answers"),
    ):
        if not count:
            continue
        subject = f"{count:,} of the {len(table):,} rows of {table.name} {problem}"
        if not has_rows:
            raise InputError(f"{subject}. {remedy}.")
        reader.notes.append(f"{subject}, and are left out.")
    if counts["split"]:
        reader.notes.append(
            f"The chat template writes an answer differently once more turns follow, so {counts['split']:,} "
            f"conversations of {table.name} have a row for each answer."
        )
