"""Plain text, and tables with a text or a pair in each row."""

from collections.abc import Iterator, Sequence

import numpy as np

from benday.base.errors import InputError
from benday.base.options import option
from benday.base.progress import activity
from benday.data.chat.verdicts import WEIGHT_COLUMNS, without_rejected_rows
from benday.data.collation.dataset import Dataset
from benday.data.collation.text_inputs import takes_text
from benday.data.collation.texts import FIRST_LENGTHS
from benday.data.finding.source import DataSource
from benday.data.tables.columns import Column, in_chunks
from benday.data.tables.decoding import TextFile
from benday.data.tables.table import ColumnSpec, Table
from benday.data.tables.text_columns import require_plain_text, require_whole_text
from benday.ir.types import INT32, Array
from benday.tasks.catalog import all_tasks
from benday.tasks.config.processors import tuned_columns
from benday.tasks.reading.reader import Reader

#: The column that makes a pair with each, where no option names any.
PAIRS = {"text": "text_pair", "sentence1": "sentence2"}


def is_table(reader: Reader, source: DataSource, with_labels: bool, column: ColumnSpec | None = None) -> bool:
    if source.is_surely_table or reader.text or reader.label:
        return True
    if not reader.task.is_of_language and ((with_labels and reader.task.name) or not takes_text(reader.model.inputs)):
        return True
    return source.starts_as_table(column or reader.text_column, reader.encoding)


def single_texts(reader: Reader, source: DataSource) -> Dataset:
    """Read single texts, for a task that trains on groups of them: a table's column, or a text on each line."""
    if len(reader.texts_named) > 1:
        raise InputError(f"This model reads each text by itself. Give {option('text')} once.")
    if not is_table(reader, source, with_labels=False):
        return read_plain_text(reader, source, with_labels=False)
    table = reader.table(source, [reader.text_column], with_labels=False)
    require_plain_text(table, place := table.find(reader.text_column))
    return reader.tokens(table.name, reader.rows(table.texts(place, may_be_empty=True), False), {}, False)


def read_plain_text(reader: Reader, source: DataSource, with_labels: bool) -> Dataset:
    if with_labels and not reader.task.name:
        suited = " or ".join(f"{option('task', name)}" for name, task in all_tasks().items() if task.is_of_language)
        raise InputError(f"{source.name} is read as plain text. Give {suited}, or save a table as CSV.")
    if len(tuned_columns(reader.model, reader.task_config.text) or ()) > 1 and not reader.task.is_of_language:
        raise InputError(f"The model was tuned on pairs, and {source.name} is read as plain text. Give a table.")
    files = [reader.text_file(path) for path in source.paths]
    if with_labels:
        return reader.tokens(source.name, _blocks(reader, files), {}, with_labels)
    reader.shown = {"text": Column(filter(None, (line.strip() for file in files for line in file.lines())))}
    return reader.tokens(source.name, reader.rows(reader.shown["text"], with_labels), {}, with_labels)


def _blocks(reader: Reader, files: Sequence[TextFile]) -> Iterator[Array]:
    """Yield rows of the longest length. None has the text of two files."""
    with activity("Tokenizing") as progress:
        for file in files:
            for row in reader.settings().blocks(file.blocks()):
                yield row
                progress.advance()


def _second_text(reader: Reader, table: Table, first: str, may_change: bool) -> int | None:
    """Return the column of the second text, or None if the rows are not pairs.

    They are pairs if the model was tuned on pairs, unless that `may_change`.
    """
    tuned = tuned_columns(reader.model, reader.task_config.text)
    usual = () if reader.texts_named else (*(tuned or [])[1:], *filter(None, [PAIRS.get(first.casefold())]))
    wanted = ColumnSpec(tuple(reader.texts_named[1:]) or usual or ("text_pair",), f"a second {option('text')}")
    is_pair = len(reader.texts_named) > 1 or bool(usual and wanted.places(table.header))
    if len(reader.texts_named) > 1 and (reader.task.is_of_language or (tuned and len(tuned) < 2 and not may_change)):
        raise InputError(f"This task or model reads one text for each row. Give {option('text')} once.")
    is_pair = is_pair if may_change or not tuned else len(tuned) > 1
    return table.find(wanted) if is_pair and not reader.task.is_of_language else None


def read_texts(reader: Reader, source: DataSource, with_labels: bool) -> Dataset:
    wanted = reader.text_column
    table, labels = reader.labelled_table(source, [wanted], with_labels)
    place, is_labelled = table.find(wanted), not reader.task.is_of_language
    second = _second_text(reader, table, table.header[place], may_change=with_labels and not reader.is_fitted)
    places = [place] if second is None else [place, second]
    read = [*places, *(own for column in reader.label_columns * is_labelled for own in column.places(table.header))]
    if with_labels and reader.task.is_of_language:  # beside a plain text, a `label` is its class and no verdict
        table, weight_places = without_rejected_rows(table, read, reader.notes, WEIGHT_COLUMNS)
        read += weight_places
    for text_place in places:
        unread = require_whole_text(table, text_place, read, writes=with_labels and reader.task.is_of_language)
    names = [table.header[place] for place in places]
    if unread and with_labels:
        subject = f"column {names[0]!r} is" if second is None else f"columns {names!r} are"
        reader.notes.append(f"Only the {subject} read as text, and not {unread!r:.200}.")
    settings = reader.settings()
    settings.column, settings.second_column = (*names, None)[:2]
    cells = [table.texts(place, may_be_empty=not with_labels) for place in places]
    if second is None:
        return reader.tokens(table.name, reader.rows(cells[0], with_labels), labels, with_labels)
    labels[FIRST_LENGTHS] = kept = np.zeros(len(table), INT32)
    return reader.tokens(table.name, _pair_rows(reader, cells[0], cells[1], kept), labels, with_labels)


def _pair_rows(reader: Reader, firsts: Sequence[str], seconds: Sequence[str], kept: Array) -> Iterator[Array]:
    """Yield a row of ids for each pair, and write into `kept` how many tokens each first text has kept."""
    settings, start, cut = reader.settings(), 0, 0
    with activity("Tokenizing", len(firsts)) as progress:
        for chunks in zip(in_chunks(firsts), in_chunks(seconds), strict=True):
            rows, own, count = settings.pair_rows(*chunks)
            kept[start : start + len(own)] = own
            start, cut = start + len(own), cut + count
            yield from rows
            progress.advance(len(own))
    reader.note_cut(cut, len(firsts), "pairs")
