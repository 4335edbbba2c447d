"""Which kind of data a path holds."""

import zipfile
from pathlib import Path

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.collation.dataset import Dataset
from benday.data.collation.text_inputs import takes_text
from benday.data.tables.formats import has_table_suffix
from benday.data.tables.table import ColumnSpec
from benday.tasks.reading.arrays import read_arrays
from benday.tasks.reading.images import paths_column, read_images, read_listed_images
from benday.tasks.reading.numbers import read_numbers, require_numbers_model
from benday.tasks.reading.reader import Reader
from benday.tasks.reading.texts import is_table, read_plain_text, read_texts

#: They are refused by name, unless `data/sources/` has a format for them.
UNREAD_FORMATS = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".gz", ".zip")


def is_arrays(path: Path) -> bool:
    """Return whether the file is one of NumPy's.

    Under an unknown suffix, a file that starts as a zip archive does is taken for a .npz.
    """
    suffix = path.suffix.lower()
    is_other = path.is_dir() or has_table_suffix(path) or suffix in (*UNREAD_FORMATS, ".txt")
    return suffix in (".npz", ".npy") or (not is_other and zipfile.is_zipfile(path))


def read_examples(reader: Reader, path: Path, with_labels: bool) -> Dataset:
    suffix = path.suffix.lower()
    if reader.label and reader.task.is_of_language and not reader.task.data.reads_own_files:
        raise InputError(
            f"The task {reader.task.name} learns from the text itself, so it has no use for {option('label')}. To "
            f"learn {reader.label!r} too, join it to the text in one column."
        )
    if not path.exists():
        raise InputError(f"{str(path)!r} cannot be read: there is no such file or folder. Check the path.")
    of_text = takes_text(reader.model.inputs)
    takes_images = reader.task_config.image or (_has_planes(reader) and not of_text)
    is_image = takes_images and not has_table_suffix(path) and suffix != ".txt"
    is_unread = suffix in UNREAD_FORMATS and not has_table_suffix(path)
    if not path.is_dir() and not is_arrays(path) and not is_unread and reader.task.data.reads_own_files:
        dataset = reader.task.data.examples(reader, path, with_labels)
    elif path.is_dir() or (is_image and not with_labels and not is_arrays(path)):
        dataset = read_images(reader, path, with_labels)
    elif is_arrays(path):
        dataset = read_arrays(reader, path, with_labels)
    elif is_unread:
        raise InputError(f"{str(path)!r} is in a format that Benday does not read. Save or unpack it as CSV.")
    elif is_table(reader, path, with_labels):
        dataset = (read_texts if of_text else _read_rows)(reader, path, with_labels)
    else:
        dataset = read_plain_text(reader, path, with_labels)
    reader.is_fitted = True
    return dataset


def _read_rows(reader: Reader, path: Path, with_labels: bool) -> Dataset:
    """Read a table of numbers, or of the paths of images."""
    require_numbers_model(reader)
    known = (
        [] if with_labels and not reader.is_fitted else [ColumnSpec((column,)) for column in reader.task_config.columns]
    )
    table, labels = reader.labelled_table(path, known, with_labels)
    if _has_planes(reader) and (place := paths_column(table, reader.label_columns)) is not None:
        return read_listed_images(reader, path, table, place, labels)
    return read_numbers(reader, table, labels)


def _has_planes(reader: Reader) -> bool:
    return any(len(signature.shape or ()) == 4 for signature in reader.model.inputs.values())
