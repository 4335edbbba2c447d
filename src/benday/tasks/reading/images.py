"""Images: a folder for each class, or a table of their paths."""

from pathlib import Path

import numpy as np

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.collation.dataset import Dataset
from benday.data.collation.files import PATHS
from benday.data.collation.images import ImageDataset
from benday.data.finding.source import DataSource
from benday.data.processors.media_files import IMAGES, find_files, listed_files
from benday.data.tables.table import Table
from benday.ir.types import Array
from benday.tasks.catalog import all_tasks
from benday.tasks.config.processors import image_settings
from benday.tasks.reading.reader import Reader


def image_dataset(reader: Reader, name: str, images: list[Path]) -> ImageDataset:
    """Return those images as a dataset, after a look at each."""
    if not reader.task_config.image or (reader.image_size and not reader.is_fitted):
        reader.task_config.image = image_settings(reader.model, reader.image_size)
    reader.notes += reader.task_config.image.survey(images)
    return ImageDataset(name, {PATHS: np.fromiter(images, object, len(images))}, reader.task_config.image)


def read_images(reader: Reader, path: Path, with_labels: bool) -> Dataset:
    """Read a folder of images."""
    suited = next(name for name, task in all_tasks().items() if task.data_class.reads_folders)
    if with_labels and not reader.task.name:
        reader.choose(suited)
    if reader.task.is_of_language or (with_labels and not reader.task.data.reads_folders):
        raise InputError(
            f"{str(path)!r} is a folder, which is read as images for {option('task', suited)}. Give a file, such as a "
            "table of their paths and labels."
        )
    reader.task_config.image = reader.task_config.image or image_settings(reader.model, reader.image_size)
    images = find_files(path, reader.notes, IMAGES)
    dataset = image_dataset(reader, repr(str(path)), images)
    reader.shown = {"file": [image.relative_to(path).as_posix() for image in images]}
    if with_labels:
        dataset.arrays["labels"] = reader.task.data.labels_in_folder(path, images, reader.model)
    return dataset


def read_image_files(reader: Reader, source: DataSource) -> Dataset:
    """Read images that are named one by one or by a pattern, and so have no labels."""
    dataset = image_dataset(reader, source.name, list(source.paths))
    reader.shown = {"file": [path.name if len(source.paths) == 1 else path.as_posix() for path in source.paths]}
    return dataset


def read_listed_images(
    reader: Reader, source: DataSource, table: Table, place: int, labels: dict[str, Array]
) -> Dataset:
    if labels:
        reader.note_unread(table, [place, *map(table.find, reader.label_columns)])
    dataset = image_dataset(reader, table.name, listed_files(table, place, source.folders))
    dataset.arrays |= labels
    return dataset
