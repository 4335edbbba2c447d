"""The answers of conversations."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import cast

from benday.data.chat.rows import RowEncoder
from benday.data.collation.dataset import Dataset
from benday.data.collation.texts import TOKEN_LABELS
from benday.data.finding.source import DataSource
from benday.ir.types import Array
from benday.tasks.kinds.lm import NextToken, NextTokenData
from benday.tasks.reading.chat_columns import ChatColumns, read_chat_columns
from benday.tasks.reading.chat_template import template_for
from benday.tasks.reading.chat_tokens import tokenized_chats
from benday.tasks.reading.reader import Reader


def _prompts(columns: ChatColumns, encoder: RowEncoder) -> Iterator[Array]:
    for row in range(len(columns.table)):
        with columns.naming_row(row):
            ids = encoder.prompt(columns.cells(row))
        yield ids


class ChatData(NextTokenData):
    """Reads conversations, and tokenizes them with the chat template so that only the answers have labels."""

    reads_own_files = True
    usual_length = 512

    def examples(self, reader: Reader, source: DataSource, with_labels: bool) -> Dataset:
        columns, settings = read_chat_columns(reader, source, with_labels), reader.settings()
        template = template_for(reader, columns, reader.chat_template_kwargs)
        if not reader.is_fitted or not settings.chat:
            settings.chat = asdict(template)
        if not with_labels:
            encoder = RowEncoder(columns.layout, template, settings)
            return reader.tokens(columns.table.name, _prompts(columns, encoder), {}, with_labels)
        ids, labels = tokenized_chats(reader, columns, template)
        return reader.tokens(columns.table.name, ids, {TOKEN_LABELS: cast(Array, labels)}, with_labels)


class Chat(NextToken):
    """The task `chat`: causal language modelling, with the loss on the assistant's answers alone."""

    name = "chat"
    writes_text = True
    data_class = ChatData
