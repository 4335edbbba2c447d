"""Reads a table of conversations that have images."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from benday.base.options import option
from benday.base.progress import activity
from benday.data.chat.conversations import Conversation
from benday.data.chat.images import IMAGE_PARTS, image_file
from benday.data.chat.layout import CellError, reading
from benday.data.chat.rows import RowEncoder
from benday.data.chat.template import ChatTemplate
from benday.data.collation.image_chats import IMAGE_NUMBERS, FrozenTower, ImageChatDataset
from benday.data.collation.image_tokens import ImageCatalog
from benday.data.collation.ragged import RaggedWriter
from benday.data.collation.text_inputs import TextInputs
from benday.data.collation.texts import TOKEN_LABELS
from benday.data.finding.source import DataSource
from benday.data.tables.columns import in_chunks
from benday.data.tables.table import JsonCell
from benday.ir.types import INT32, Array
from benday.models.pretrained.architecture import TOKENS
from benday.tasks.reading.chat_columns import ChatColumns
from benday.tasks.reading.chat_layouts import is_filled
from benday.tasks.reading.chat_tokens import count_outcomes, report_outcomes
from benday.tasks.reading.reader import Reader

#: A cell with an image among its parts has one of these in its JSON.
IMAGE_WORDS = re.compile(f'"({"|".join(IMAGE_PARTS)})"(?!: null)')
#: With more tokens than this for an image, a smaller size is worth a note.
MANY_TOKENS = 500


class _Row(NamedTuple):
    number: int
    conversation: Conversation
    files: list[Path]


def has_images(columns: ChatColumns) -> bool:
    table, layout = columns.table, columns.layout
    if layout.images is not None and is_filled(table, layout.images):
        return True
    for row in range(len(table)):
        if any(map(IMAGE_WORDS.search, (cells := columns.cells(row)).values())):
            with columns.naming_row(row):
                if layout.conversation(cells, with_labels=False).images:
                    return True
    return False


def _rows(columns: ChatColumns, source: DataSource, with_labels: bool) -> Iterator[_Row]:
    """Yield each row's conversation, with the files of its images."""
    table, layout = columns.table, columns.layout
    first_rows = [row for row, _ in table.files] or [0]
    for row in range(len(table)):
        cells, folder = columns.cells(row), source.folders[bisect_right(first_rows, row) - 1]
        inside = {
            name: file for cell in cells.values() if isinstance(cell, JsonCell) for name, file in cell.files.items()
        }
        place = layout.prompt if layout.images is None else layout.images
        with columns.naming_row(row):
            conversation = layout.conversation(cells, True) if with_labels else layout.prompt_conversation(cells)
            if None in conversation.images:
                raise CellError("marks the place of an image that the row lacks. Add a column 'images'", place)
            with reading(place):
                files = [image_file(image, [folder, Path()], inside) for image in conversation.images]
        yield _Row(row, conversation, files)


def read_image_chats(
    reader: Reader,
    source: DataSource,
    columns: ChatColumns,
    template: ChatTemplate,
    images: ImageCatalog,
    tower: FrozenTower | None,
    with_labels: bool,
) -> ImageChatDataset:
    """Tokenize the conversations. Image tokens do not count towards the longest length, so no image is ever cut."""
    table, encoder = columns.table, RowEncoder(columns.layout, template, reader.settings())
    all_ids, all_labels, all_numbers, counts = RaggedWriter(), RaggedWriter(), RaggedWriter(), Counter[str]()

    def add(ids: Array, labels: Array | None, numbers: list[int]) -> None:
        if labels is not None and numbers:  # a row that was cut may end within an image, after its last answer
            end = np.flatnonzero(labels)[-1] + 1
            ids, labels = ids[:end], labels[:end]
        repeats, shown = images.repeats(ids, numbers)
        all_ids.add(ids.repeat(repeats))
        all_numbers.add(np.array(shown, INT32))
        if labels is not None:
            all_labels.add(labels.repeat(repeats))

    with activity("Reading the images", len(table)) as progress:
        for chunk in in_chunks(_rows(columns, source, with_labels)):
            images.numbers_of([file for row in chunk for file in row.files])  # which decodes them side by side
            for row in chunk:
                numbers = images.numbers_of(row.files)
                with columns.naming_row(row.number):
                    if not with_labels:
                        add(encoder.prompt_of(row.conversation, images.texts(numbers)), None, numbers)
                        continue
                    encoded = encoder.rows_of(row.conversation, images.texts(numbers))
                    count_outcomes(counts, encoded)
                    for ids, labels in zip(encoded.ids, encoded.labels, strict=True):
                        add(ids, labels, numbers)
            progress.advance(len(chunk))

    arrays = {IMAGE_NUMBERS: cast(Array, all_numbers.finish())}
    if with_labels:
        report_outcomes(reader, table, counts, has_rows=len(all_ids) > 0)
        arrays[TOKEN_LABELS] = cast(Array, all_labels.finish())
        _note_many_tokens(reader, images)
    reader.text_inputs = TextInputs(dict.fromkeys(("input_ids", "attention_mask"), TOKENS))
    texts = reader.tokens(table.name, all_ids.finish(), arrays, with_labels)
    return ImageChatDataset(**vars(texts), images=images, tower=tower)


def _note_many_tokens(reader: Reader, images: ImageCatalog) -> None:
    if not images.files or reader.is_fitted or reader.image_size:
        return
    if (tokens := np.mean(list(map(images.token_count, range(len(images.files)))))) > MANY_TOKENS:
        reader.notes.append(
            f"An image takes about {tokens:,.0f} tokens. Where fine detail does not matter, "
            f"{option('image_size', 512)} trains much faster."
        )
