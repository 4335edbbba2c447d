"""The answers of conversations."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import cast

import numpy as np

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.chat.encoding import ChatEncoder
from benday.data.chat.template import ASSISTANT, PLAIN_TEMPLATE, ChatTemplate
from benday.data.collation.dataset import Dataset
from benday.data.collation.ragged import RaggedRows
from benday.data.collation.texts import TOKEN_LABELS
from benday.data.tables.table import Table
from benday.ir.types import INT32, Array
from benday.tasks.config.model_files import settings_beside, tokenizer_files, tokenizer_in
from benday.tasks.kinds.lm import NextToken, NextTokenData
from benday.tasks.reading.chat_columns import ChatColumns, read_chat_columns
from benday.tasks.reading.reader import Reader


@contextmanager
def _naming_line(table: Table, row: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"On line {table.lines[row]} of {table.name}: {error}") from error


def _model_template(reader: Reader, columns: ChatColumns) -> ChatTemplate:
    """Return the model's own template or, for plain prompts and answers, one that joins them."""
    settings, files = reader.settings(), tokenizer_files(reader.model, reader.tokenizer)
    own = tokenizer_in(files, settings_beside(reader.model, "config.json"))[1] if files else {}
    if template := ChatTemplate.among(files, own):
        return template
    end = settings.special("end")
    if end is None or columns.has_turns():
        raise InputError(
            "The model has no chat template. Tune one that has, such as its instruct form, or give "
            f"{option('tokenizer')} one's folder."
        )
    reader.notes.append("The model has no chat template, so a prompt, a line break and its answer are joined.")
    plain = ChatTemplate.among({}, {"eos_token": settings.spelled(end)} | own | {"chat_template": PLAIN_TEMPLATE})
    return cast(ChatTemplate, plain)


def _prompts(columns: ChatColumns, encoder: ChatEncoder) -> Iterator[Array]:
    """Yield each row's prompt. A conversation that ends in an answer is asked for that again."""
    for row in range(len(columns.table)):
        messages = columns.conversation(row, with_labels=False).messages
        if messages and messages[-1]["role"] == ASSISTANT:
            messages = messages[:-1]
        with _naming_line(columns.table, row):
            ids = encoder.prompt_ids(messages or [{"role": "user", "content": ""}])
        yield np.array(ids, INT32)


def _training_rows(reader: Reader, columns: ChatColumns, encoder: ChatEncoder) -> tuple[list[Array], list[Array]]:
    """Return the ids of the rows that have an answer to learn, and their labels in the form of `TOKEN_LABELS`."""
    table, all_ids, all_labels = columns.table, [], []
    unwanted = too_long = cut = split = 0
    for row in range(len(table)):
        conversation = columns.conversation(row, with_labels=True)
        if not conversation.learned:
            unwanted += 1
            continue
        with _naming_line(table, row):
            encoded = encoder.training_rows(conversation.messages, conversation.learned)
        kept = [chat_row for chat_row in encoded if any(chat_row.is_scored)]
        too_long += not kept
        cut += bool(kept) and any(chat_row.is_cut for chat_row in encoded)
        split += len(kept) > 1
        for chat_row in kept:
            all_ids.append(ids := np.array(chat_row.ids, INT32))
            all_labels.append(np.where(chat_row.is_scored, ids + 1, 0).astype(INT32))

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
        settings.chat = settings.chat or asdict(_model_template(reader, columns))
        encoder = ChatEncoder(ChatTemplate(**settings.chat), settings)
        if not with_labels:
            return reader.tokens(columns.table.name, _prompts(columns, encoder), {}, with_labels)
        ids, labels = _training_rows(reader, columns, encoder)
        return reader.tokens(columns.table.name, ids, {TOKEN_LABELS: cast(Array, RaggedRows.of(labels))}, with_labels)


class Chat(NextToken):
    """The task `chat`: causal language modelling, with the loss on the assistant's answers alone."""

    name = "chat"
    writes_text = True
    data_class = ChatData
