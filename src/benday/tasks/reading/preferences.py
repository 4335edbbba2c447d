"""Reads tables of judged answers: a chosen and a rejected one in each row, or one with a verdict."""

from collections import Counter
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import asdict, replace
from itertools import takewhile
from typing import cast

import numpy as np

from benday.base.errors import InputError
from benday.base.options import option
from benday.base.progress import activity
from benday.data.chat.conversations import Conversation
from benday.data.chat.layout import MESSAGES, PROMPTS, ChatLayout
from benday.data.chat.rows import EncodedRow, RowEncoder
from benday.data.chat.verdicts import UNCLEAR_BAD, UNCLEAR_GOOD, VERDICT_COLUMNS
from benday.data.collation.answers import AnswerPairs
from benday.data.collation.groups import MEMBERS
from benday.data.collation.ragged import RaggedWriter
from benday.data.collation.texts import TOKEN_LABELS, TextDataset
from benday.data.finding.source import DataSource
from benday.data.processors.text import TextSettings
from benday.data.tables.table import ColumnSpec, Table
from benday.data.tables.text_columns import require_no_missing_text
from benday.ir.types import FLOAT32, INT32, Array
from benday.tasks.reading.chat_columns import ChatColumns, require_no_unread_context
from benday.tasks.reading.chat_layouts import columns_named, find_layout, with_further_columns
from benday.tasks.reading.chat_template import template_for
from benday.tasks.reading.reader import Reader
from benday.training.losses.preferences import DESIRABLE, REFERENCE

SIDES = ("chosen", "rejected")
#: A sequence's ids, and its labels in the form of `TOKEN_LABELS`.
Sequence = tuple[Array, Array]
TOO_LONG, ALIKE = "too long", "alike"


def _encoder_for(reader: Reader, columns: ChatColumns, other_places: list[int]) -> RowEncoder:
    """Check the table as a whole, and choose its chat template."""
    table, layout, settings = columns.table, columns.layout, reader.settings()
    require_no_unread_context(table, layout, is_prompt_named=bool(reader.texts_named))
    reader.note_unread(table, [*layout.places, *other_places])
    for place in (*layout.text_places, *other_places):
        require_no_missing_text(table, place)
    template = template_for(reader, columns, reader.chat_template_kwargs)
    if not reader.is_fitted or not settings.chat:
        settings.chat = asdict(template)
    return RowEncoder(layout, template, settings)


def _one_sequence(encoder: RowEncoder, conversation: Conversation, first_scored: int) -> EncodedRow:
    """Encode a conversation, with labels for its answers from that position on."""
    encoded = encoder.rows_of(replace(conversation, learned=[n for n in conversation.learned if n >= first_scored]))
    if len(encoded.ids) > 1:
        raise InputError(
            "The chat template writes an answer differently once more turns follow, so several answers cannot be "
            "judged as one. End the conversations after the first answer in which they differ."
        )
    return encoded


def _common_length(first: Iterable[object], second: Iterable[object]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def _as_plain_texts(texts: list[str], settings: TextSettings) -> list[EncodedRow]:
    """Encode two texts that begin with their prompt. That is whatever they have in common."""
    end = [token] if (token := settings.special("end")) is not None else []
    whole = [[*settings.frame.before, *settings.leading_ids(text), *end] for text in texts]
    first_scored, rows = max(_common_length(*whole), 1), []
    for tokens in whole:
        ids = np.array(tokens[: settings.max_length], INT32)
        labels = np.where(np.arange(len(ids)) >= first_scored, ids + 1, 0).astype(INT32)
        rows.append(EncodedRow([ids], [labels], len(tokens) > len(ids)) if labels.any() else EncodedRow([], []))
    return rows


def _dataset_of(reader: Reader, table: Table, pairs: Iterable[list[Sequence]], counts: Counter[str]) -> AnswerPairs:
    """Gather the pairs. Making them fills `counts` with the rows that were cut or left out."""
    ids, labels = RaggedWriter(), RaggedWriter()
    for own_ids, own_labels in (sequence for pair in pairs for sequence in pair):
        ids.add(own_ids)
        labels.add(own_labels)
    reader.note_cut(counts["cut"], len(table), "rows")
    too_long = f"have no answer in their first {reader.settings().max_length} tokens ({option('max_length')})"
    for key, problem in ((TOO_LONG, too_long), (ALIKE, "have the same tokens for both answers")):
        subject = f"{counts[key]:,} of the {len(table):,} rows of {table.name} {problem}"
        if counts[key] and not len(ids):
            raise InputError(f"{subject}. Raise {option('max_length')}, or check the columns.")
        reader.notes += [f"{subject}, and are left out."] if counts[key] else []
    arrays = {TOKEN_LABELS: cast(Array, labels.finish()), REFERENCE: np.full(len(ids), np.nan, FLOAT32)}
    texts = cast(TextDataset, reader.tokens(table.name, ids.finish(), arrays, with_labels=True))
    return AnswerPairs(table.name, {MEMBERS: np.arange(len(texts)).reshape(-1, 2)}, texts, derived=(REFERENCE,))


def _pair_layouts(reader: Reader, source: DataSource) -> tuple[Table, list[ChatLayout]]:
    """Return the table, and the layouts of its chosen and its rejected conversations."""
    if len(reader.texts_named) > 1 or len(reader.labels_named) not in (0, 2):
        raise InputError(
            f"For dpo, {option('text')} names the column of prompts. Give {option('label')} twice: the column of "
            "chosen answers, and then that of rejected ones."
        )
    wanted = [ColumnSpec((name,), f"{option('label')}, twice") for name in reader.labels_named or SIDES]
    table = reader.table(source, wanted, with_labels=True)
    sides = list(map(table.find, wanted))
    if reader.texts_named:
        prompts = [table.find(ColumnSpec(tuple(reader.texts_named), option("text")))]
    else:
        prompts = columns_named(table, (*MESSAGES, *PROMPTS, "input"))
    layouts = [ChatLayout(prompts[0], answer=side) if prompts else ChatLayout(side, is_whole=True) for side in sides]
    return table, [with_further_columns(table, layout) for layout in layouts]


def read_pairs(reader: Reader, source: DataSource) -> AnswerPairs:
    """Read a chosen and a rejected answer from each row. Without a column of prompts, each begins with the prompt."""
    table, layouts = _pair_layouts(reader, source)
    sides, counts = [ChatColumns(table, layout) for layout in layouts], Counter[str]()
    places = [layout.prompt if layout.answer is None else layout.answer for layout in layouts]
    is_plain = layouts[0].is_whole and isinstance(layouts[0].value(table.columns[places[0]][0], places[0]), str)
    if is_plain:
        reader.note_unread(table, places)
        texts = [table.texts(place) for place in places]
    else:
        encoder = _encoder_for(reader, sides[0], places[1:])

    def encoded(row: int) -> list[EncodedRow] | None:
        """Return both sequences, or None if they are the same."""
        if is_plain:
            both = [column[row] for column in texts]
            return None if both[0] == both[1] else _as_plain_texts(both, reader.settings())
        with sides[0].naming_row(row):
            chosen, rejected = (side.layout.conversation(side.cells(row), with_labels=True) for side in sides)
            if chosen.messages == rejected.messages:
                return None
            first_scored = _common_length(chosen.messages, rejected.messages)
            for conversation in (chosen, rejected):
                if first_scored not in conversation.learned:
                    raise InputError("The two conversations must be the same up to an answer by the assistant.")
            return [_one_sequence(encoder, conversation, first_scored) for conversation in (chosen, rejected)]

    def pairs() -> Iterator[list[Sequence]]:
        with activity("Tokenizing", len(table)) as progress:
            for both in map(encoded, range(len(table))):
                progress.advance()
                if both and not all(side.ids for side in both):
                    counts[TOO_LONG] += 1
                elif not both or np.array_equal(both[0].ids[0], both[1].ids[0]):
                    counts[ALIKE] += 1
                else:
                    counts["cut"] += any(side.is_cut for side in both)
                    yield [(side.ids[0], side.labels[0]) for side in both]

    return _dataset_of(reader, table, pairs(), counts)


def _verdicts(table: Table, place: int) -> list[bool]:
    for row, cell in enumerate(cells := table.column(place)):
        if cell.casefold() not in UNCLEAR_GOOD | UNCLEAR_BAD:
            raise table.fault(row, place, f"is {cell:.40}. Write true for a desirable answer, and false for any other")
    return [cell.casefold() in UNCLEAR_GOOD for cell in cells]


def _with_answer_of(sequence: Sequence, other: Sequence, max_length: int) -> Sequence:
    """Return the first sequence's prompt, followed by the other one's answer."""
    own_start, other_start = (int(np.argmax(labels > 0)) for _, labels in (sequence, other))
    ids, labels = (
        np.concatenate([own[:own_start], others[other_start:]])[:max_length]
        for own, others in zip(sequence, other, strict=True)
    )
    return ids, labels


def read_verdicts(reader: Reader, source: DataSource) -> AnswerPairs:
    """Read an answer with a verdict from each row. Its prompt is paired with the answer of the row before it too."""
    if len(reader.texts_named) > 1 or len(reader.labels_named) > 1:
        raise InputError(
            f"For kto, {option('text')} names the prompts and {option('label')} the verdicts. Give each once."
        )
    wanted = ColumnSpec(tuple(reader.labels_named) or VERDICT_COLUMNS, option("label"))
    table = reader.table(source, [wanted], with_labels=True)
    verdicts, of_answers = _verdicts(table, place := table.find(wanted)), copy(reader)
    of_answers.labels_named = []
    columns, counts = ChatColumns(table, find_layout(of_answers, table, with_labels=True)), Counter[str]()
    encoder, ids, labels, kept = _encoder_for(reader, columns, [place]), RaggedWriter(), RaggedWriter(), list[bool]()
    with activity("Tokenizing", len(table)) as progress:
        for row, verdict in enumerate(verdicts):
            with columns.naming_row(row):
                conversation = columns.layout.conversation(columns.cells(row), with_labels=True)
                encoded = _one_sequence(encoder, conversation, max(conversation.learned, default=0))
            counts.update({"cut": encoded.is_cut, TOO_LONG: not encoded.ids})
            if encoded.ids:
                ids.add(encoded.ids[0])
                labels.add(encoded.labels[0])
                kept.append(verdict)
            progress.advance()
    all_ids, all_labels, longest = ids.finish(), labels.finish(), reader.settings().max_length

    def pairs() -> Iterator[list[Sequence]]:
        for row in range(len(kept)):
            own, before = ((all_ids[n], all_labels[n]) for n in (row, (row - 1) % len(kept)))
            yield [own, _with_answer_of(own, before, longest)]

    dataset = _dataset_of(reader, table, pairs(), counts)
    dataset.texts.arrays[DESIRABLE] = np.repeat(kept, 2)
    return dataset
