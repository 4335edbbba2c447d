"""Reads a question, its context and its answers from each row of a table."""

from collections import Counter
from functools import lru_cache
from typing import cast

import numpy as np

from benday.base.errors import InputError, ModelError
from benday.base.options import option
from benday.base.progress import activity
from benday.data.collation.ragged import RaggedWriter
from benday.data.collation.texts import FIRST_LENGTHS, TextDataset
from benday.data.collation.windows import CONTEXT_START, OFFSETS, QUESTION, WindowDataset, windows_over
from benday.data.finding.source import DataSource
from benday.data.labels.answers import AnswerColumns, Question, question_in
from benday.data.processors.offsets import OffsetFinder
from benday.data.tables.table import ColumnSpec, Table
from benday.data.tables.text_columns import require_plain_text
from benday.ir.types import Array
from benday.tasks.config.processors import tuned_columns
from benday.tasks.reading.reader import Reader

QUESTIONS, CONTEXTS, ANSWERS = ("question", "query"), ("context", "passage"), ("answers", "answer", "answer_text")
#: What is said of the questions that were counted as each.
NOTES = {
    "unanswerable": "have no answer. The model is to say so.",
    "guessed": "have no answer_start at which their answer stands, so its nearest or first occurrence is taken.",
    "cut": "take more than half of a row, and are cut off there.",
    "too long": "have an answer that no window holds whole, so it cannot be learned or found.",
}


def _optional_column(table: Table, name: str) -> int | None:
    return next(iter(ColumnSpec((name, name.replace("_", " "))).places(table.header)), None)


def _table_of(reader: Reader, source: DataSource, with_labels: bool) -> tuple[Table, int, int, AnswerColumns | None]:
    """Return the table, with the places of its questions, its contexts and any answers."""
    if len(reader.texts_named) == 1 or len(reader.labels_named) > 1:
        raise InputError(
            f"For qa, give {option('text')} twice, for the questions and then the contexts, and {option('label')} "
            "once, for the answers."
        )
    tuned, named = tuned_columns(reader.model, reader.task_config.text) or [], reader.texts_named
    questions = ColumnSpec(tuple(named[:1]) or (*tuned[:1], *QUESTIONS), option("text"))
    contexts = ColumnSpec(tuple(named[1:]) or (*tuned[1:], *CONTEXTS), option("text"))
    earlier = reader.task_config.label_columns
    answers = ColumnSpec(tuple(reader.labels_named) or (*earlier, *ANSWERS), option("label"))
    table = reader.table(source, [questions, contexts, *[answers] * with_labels], with_labels)
    first, second, columns = table.find(questions), table.find(contexts), None
    for place in (first, second):
        require_plain_text(table, place)
    if with_labels:
        others = (_optional_column(table, name) for name in ("answer_start", "is_impossible"))
        columns = AnswerColumns(table.find(answers), *others)
        reader.note_unread(table, [first, second, *(place for place in columns if place is not None)])
        reader.task_config.label_columns = [table.header[columns.answers]]
    reader.settings().column, reader.settings().second_column = table.header[first], table.header[second]
    return table, first, second, columns


def _answer_tokens(question: Question, offsets: Array) -> range:
    """Return the tokens of the context that its first answer touches."""
    end = question.start + len(question.answers[0]) if question.answers else 0
    touched = np.flatnonzero((offsets[:, 1] > question.start) & (offsets[:, 0] < end))
    return range(touched[0], touched[-1] + 1) if len(touched) else range(0)


def read_questions(reader: Reader, source: DataSource, with_labels: bool) -> WindowDataset:
    table, question_place, context_place, columns = _table_of(reader, source, with_labels)
    settings = reader.settings()
    tokenizer, frame = settings.loaded, settings.loaded.pair_frame
    if not frame.ids[0]:
        raise ModelError("The task qa needs a tokenizer that starts a row with a token such as [CLS]. Use an encoder.")
    if (capacity := settings.max_length - sum(map(len, frame.ids))) < 2:
        raise InputError(f"{settings.max_length} tokens hold no question and context. Raise {option('max_length')}.")
    settings.pads_left, find_offsets = False, OffsetFinder(tokenizer)

    @lru_cache(64)  # questions on one context usually follow each other, and then share its text too
    def tokenized(context: str) -> tuple[str, list[int], Array]:
        (ids,) = tokenizer.ids_of([context])
        return context, ids, find_offsets(context, ids)

    rows, row_offsets, questions, counts = RaggedWriter(), RaggedWriter(), [], Counter[str]()
    numbers: list[tuple[int, int, int, int, int]] = []
    texts = zip(table.texts(question_place), table.texts(context_place), strict=True)
    with activity("Tokenizing", len(table)) as progress:
        for row, (question_text, context) in enumerate(texts):
            context, ids, offsets = tokenized(context)
            question, is_guessed = question_in(table, row, context, columns) if columns else (Question(context), False)
            (whole,) = tokenizer.ids_of([question_text.strip()])
            asked, answer, is_held = whole[: capacity // 2], _answer_tokens(question, offsets), False
            start = len(frame.ids[0]) + len(asked) + len(frame.ids[2])
            for window in windows_over(len(ids), capacity - len(asked)):
                rows.add(np.array(frame.filled(asked, ids[window.start : window.stop])))
                row_offsets.add(offsets[window.start : window.stop].ravel())
                holds = bool(answer) and answer[0] in window and answer[-1] in window
                first, last = (start + answer[end] - window.start if holds else 0 for end in (0, -1))
                numbers.append((row, start, len(asked), first, last))
                is_held |= holds
            questions.append(question)
            counts["unanswerable"] += with_labels and not question.answers
            counts["too long"] += bool(question.answers) and not is_held
            counts.update({"guessed": is_guessed, "cut": len(asked) < len(whole)})
            progress.advance()

    reader.notes += [f"{n:,} of the questions in {table.name} {NOTES[kind]}" for kind, n in counts.items() if n]
    if len(numbers) > len(questions):
        reader.notes.append(
            f"Long contexts are read in windows of {settings.max_length} tokens ({option('max_length')}), so the "
            f"{len(questions):,} questions take {len(numbers):,} rows."
        )
    by_row = np.array(numbers)
    arrays = dict(zip((QUESTION, CONTEXT_START, FIRST_LENGTHS), by_row.T, strict=False))
    arrays |= {OFFSETS: cast(Array, row_offsets.finish())} | ({"labels": by_row[:, 3:]} if with_labels else {})
    texts_read = cast(TextDataset, reader.tokens(table.name, rows.finish(), arrays, with_labels))
    return WindowDataset(table.name, texts_read.arrays, texts_read.text_inputs, settings, None, questions=questions)
