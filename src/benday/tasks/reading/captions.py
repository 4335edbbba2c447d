"""Reads what a model of images and texts is given: pairs of them or, to be embedded, either kind alone."""

import hashlib
from pathlib import Path

import numpy as np

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.collation.captions import PAIR_NUMBERS, CaptionDataset
from benday.data.collation.dataset import Dataset
from benday.data.collation.files import PATHS
from benday.data.collation.texts import TextDataset
from benday.data.finding.media_folders import metadata_in
from benday.data.finding.source import DataSource
from benday.data.processors.media_files import IMAGES, image_suffixes, listed_files, paths_column
from benday.data.tables.table import ColumnSpec, Table
from benday.tasks.config.processors import tuned_columns
from benday.tasks.reading.images import image_dataset, read_image_files, read_images
from benday.tasks.reading.reader import Reader
from benday.tasks.reading.text_groups import texts_in
from benday.tasks.reading.texts import read_plain_text

TEXTS = ("text", "caption", "captions", "texts", "sentence", "description", "query")


def read_captions(reader: Reader, source: DataSource, with_labels: bool) -> Dataset:
    """Read pairs. Without labels, the data may also have only images or only texts."""
    if len(reader.texts_named) > 1 or reader.labels_named:
        raise InputError(f"This model learns from an image beside a text. Give {option('text')} once, and no label.")
    if source.is_folder and (listing := metadata_in(source.paths[0])):
        source = DataSource.of_path(listing)
    is_image = bool(source.paths) and source.paths[0].suffix.lower() in image_suffixes()
    if with_labels and (source.is_folder or is_image):
        raise InputError(
            f"{source.name} has images without texts. Add a metadata.csv with the columns 'file_name' and 'text'."
        )
    if source.is_folder:
        return read_images(reader, source.paths[0], with_labels)
    if is_image:
        return read_image_files(reader, source)
    earlier = tuned_columns(reader.model, reader.task_config.text) or ()
    wanted = ColumnSpec(tuple(reader.texts_named) or (*earlier, *TEXTS), option("text"))
    if not (with_labels or reader.text or source.is_surely_table or source.starts_as_table(wanted, reader.encoding)):
        return read_plain_text(reader, source, with_labels)
    return _read_table(
        reader, source, reader.table(source, [wanted] if with_labels else [], with_labels), wanted, with_labels
    )


def _read_table(reader: Reader, source: DataSource, table: Table, wanted: ColumnSpec, with_labels: bool) -> Dataset:
    is_one_column = len(table.header) == 1 and not reader.text  # as a list of paths is, under any name
    images = paths_column(table, [] if is_one_column else [wanted], IMAGES)
    if images is None:
        if with_labels:
            raise InputError(f"{table.name} has no column of images. Add one with their paths, called 'image'.")
        return reader.tokens(table.name, reader.rows(table.texts(table.find(wanted), True), False), {}, False)
    files = listed_files(table, images, source.folders)
    if not with_labels and not reader.text and wanted.places(table.header) in ([], [images]):
        return image_dataset(reader, table.name, files)

    place = table.find(wanted)
    pairs = [(text, files[row]) for row in range(len(table)) for text in texts_in(table, row, place, False)]
    if with_labels:
        reader.note_unread(table, [images, place])
        reader.settings().column = table.header[place]
    elif len(pairs) > len(table):
        raise InputError(f"A row of {table.name} has several texts, and gets one prediction. Give each text a row.")
    return _pairs(reader, table.name, pairs)


def _pairs(reader: Reader, name: str, pairs: list[tuple[str, Path]]) -> CaptionDataset:
    files = list(dict.fromkeys(file for _, file in pairs))
    settings = image_dataset(reader, name, files).settings
    digests = [hashlib.sha256(file.read_bytes()).digest() for file in files]
    image_numbers = dict(zip(files, np.unique(digests, return_inverse=True)[1].tolist(), strict=True))

    # Texts that the tokenizer makes equal, as by their letter case, count as one.
    distinct, by_tokens = list(dict.fromkeys(text for text, _ in pairs)), dict[tuple[int, ...], int]()
    rows = zip(distinct, reader.rows(distinct, with_labels=True), strict=True)
    text_numbers = {text: by_tokens.setdefault(tuple(ids.tolist()), len(by_tokens)) for text, ids in rows}
    texts = reader.tokens(name, map(np.array, by_tokens), {}, with_labels=False)
    assert isinstance(texts, TextDataset)
    arrays = {
        PATHS: np.fromiter((file for _, file in pairs), object, len(pairs)),
        PAIR_NUMBERS: np.array([(text_numbers[text], image_numbers[file]) for text, file in pairs]),
    }
    return CaptionDataset(name, arrays, settings, texts=texts)
