"""The answers of conversations."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import ClassVar, cast

import numpy as np

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.chat.rows import RowEncoder
from benday.data.collation.dataset import Dataset
from benday.data.collation.ragged import RaggedRows
from benday.data.collation.texts import TOKEN_LABELS, TOKENS
from benday.data.finding.source import DataSource
from benday.ir.types import INT32, Array
from benday.tasks.jobs.teacher import Teacher
from benday.tasks.kinds.lm import NextToken, NextTokenData
from benday.tasks.reading.chat_columns import ChatColumns, read_chat_columns
from benday.tasks.reading.chat_template import template_for
from benday.tasks.reading.chat_tokens import tokenized_chats
from benday.tasks.reading.files import read_labelled_or_not
from benday.tasks.reading.reader import Reader

#: The longest answer that a teacher writes to a prompt that has none.
MOST_ANSWER_TOKENS = 256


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

    def examples_for(self, teacher: Teacher, reader: Reader, source: DataSource) -> Dataset:
        """Where the data has only prompts, the teacher's greedy answers complete them."""
        dataset, has_answers = read_labelled_or_not(reader, source)
        if has_answers:
            return dataset
        prompts, settings = list(dataset.arrays[TOKENS]), reader.settings()
        if (room := settings.max_length - max(map(len, prompts))) < 1:
            raise InputError(f"A prompt of {dataset.name} leaves no room for an answer. Raise {option('max_length')}.")
        answers = teacher.answers_to(prompts, settings, min(room, MOST_ANSWER_TOKENS))
        ids = [np.concatenate(both).astype(INT32) for both in zip(prompts, answers, strict=True)]
        labels = (np.where(np.arange(len(row)) < len(own), 0, row + 1) for row, own in zip(ids, prompts, strict=True))
        return reader.tokens(dataset.name, ids, {TOKEN_LABELS: cast(Array, RaggedRows.of(labels))}, with_labels=True)


class Chat(NextToken):
    """The task `chat`: causal language modelling, with the loss on the assistant's answers alone."""

    name = "chat"
    writes_text = reads_chats = True
    data_class: ClassVar[type[NextTokenData]] = ChatData
