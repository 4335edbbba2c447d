"""The answers of conversations."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import cast

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.chat.rows import RowEncoder
from benday.data.collation.dataset import Dataset
from benday.data.collation.ragged import RaggedRows
from benday.data.collation.texts import TOKEN_LABELS
from benday.ir.types import Array
from benday.tasks.kinds.lm import NextToken, NextTokenData
from benday.tasks.reading.chat_columns import ChatColumns, read_chat_columns
from benday.tasks.reading.chat_template import template_for
from benday.tasks.reading.reader import Reader


def _prompts(columns: ChatColumns, encoder: RowEncoder) -> Iterator[Array]:
    for row in range(len(columns.table)):
        with columns.naming_row(row):
            ids = encoder.prompt(columns.cells(row))
        yield ids


def _training_rows(reader: Reader, columns: ChatColumns, encoder: RowEncoder) -> tuple[list[Array], list[Array]]:
    """Return the ids of the rows that have an answer to learn, and their labels in the form of `TOKEN_LABELS`."""
    table, all_ids, all_labels = columns.table, [], []
    unwanted = too_long = cut = split = 0
    for row in range(len(table)):
        with columns.naming_row(row):
            encoded = encoder.training_rows(columns.cells(row))
        all_ids += encoded.ids
        all_labels += encoded.labels
        unwanted += encoded.is_unwanted
        too_long += not encoded.ids and not encoded.is_unwanted
        cut += encoded.is_cut
        split += len(encoded.ids) > 1

    reader.note_cut(cut, len(table), "conversations")
    no_room = f"have no answer in their first {reader.settings().max_length} tokens ({option('max_length')})"
    for count, problem, remedy in (
        (too_long, no_room, f"Raise {option('max_length')}"),
        (unwanted, "have only answers that are marked as not to be learned", "Add rows with good answers"),
    ):
        if not count:
            continue
        subject = f"{count:,} of the {len(table):,} rows of {table.name} {problem}"
        if not all_ids:
            raise InputError(f"{subject}. {remedy}.")
        reader.notes.append(f"{subject}, and are left out.")
    if split:
        reader.notes.append(
            f"The chat template writes an answer differently once more turns follow, so {split:,} conversations of "
            f"{table.name} have a row for each answer."
        )
    return all_ids, all_labels


class ChatData(NextTokenData):
    """Reads conversations, and tokenizes them with the chat template so that only the answers have labels."""

    reads_own_files = True
    usual_length = 512

    def examples(self, reader: Reader, path: Path, with_labels: bool) -> Dataset:
        columns, settings = read_chat_columns(reader, path, with_labels), reader.settings()
        template = template_for(reader, columns)
        if not reader.is_fitted or not settings.chat:
            settings.chat = asdict(template)
        encoder = RowEncoder(columns.layout, template, settings)
        if not with_labels:
            return reader.tokens(columns.table.name, _prompts(columns, encoder), {}, with_labels)
        ids, labels = _training_rows(reader, columns, encoder)
        return reader.tokens(columns.table.name, ids, {TOKEN_LABELS: cast(Array, RaggedRows.of(labels))}, with_labels)


class Chat(NextToken):
    """The task `chat`: causal language modelling, with the loss on the assistant's answers alone."""

    name = "chat"
    writes_text = True
    data_class = ChatData
