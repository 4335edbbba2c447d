"""Reads any kind of data file for a model. The first file settles the task's preprocessing; later ones follow it."""

import math
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benday.base.errors import InputError, ModelError
from benday.base.files import PathLike
from benday.base.names import fresh_name
from benday.data.cells import feature_columns, numbers
from benday.data.companions import require_whole_text
from benday.data.dataset import Dataset, read_dataset
from benday.data.decoding import read_text
from benday.data.feeding import Feeder, takes_text
from benday.data.folders import find_images
from benday.data.images import PATHS, ImageDataset
from benday.data.tables import Table, Wanted, read_table
from benday.data.texts import TOKENS, TextDataset
from benday.data.tokens import TextSettings
from benday.formats.onnx.document import Document
from benday.ir.types import FLOAT32, Array, is_float
from benday.tasks.catalog import all_tasks, task_of
from benday.tasks.description import Description, image_settings, text_settings
from benday.tasks.heads import embedding_table
from benday.tasks.task import Task

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".json")
OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".gz", ".zip", ".npy")


def _objects(values: Sequence[Any]) -> Array:
    return np.fromiter(values, object, len(values))


def is_arrays(path: Path) -> bool:
    """Under any other name, a file that starts as a zip archive does is taken for a .npz."""
    is_other = path.is_dir() or path.suffix.lower() in (*TABLE_SUFFIXES, *OTHER_FORMATS[:-1], ".txt")
    return path.suffix.lower() in (".npz", ".npy") or (not is_other and zipfile.is_zipfile(path))


@dataclass
class Reader:
    document: Document
    description: Description

    text: str | None = None
    label: str | None = None
    tokenizer: PathLike | None = None
    max_length: int | None = None
    image_size: int | None = None
    encoding: str | None = None
    notes: list[str] = field(default_factory=list)
    #: What identifies each row of the last file, to be written beside its prediction.
    shown: dict[str, Sequence[str]] = field(default_factory=dict)
    is_settled: bool = False
    task: Task = field(init=False)
    _has_read_text: bool = False

    def __post_init__(self) -> None:
        self.task = task_of(self.description)

    def _choose(self, name: str) -> None:
        """For data that was given with no task."""
        if self.is_settled:
            raise InputError("Without a task, arrays are fed as they are. Validate on a .npz file too, or give --task.")

        self.description.name = name
        self.task = task_of(self.description)

    def read(self, path: Path, with_labels: bool) -> Dataset:
        suffix = path.suffix.lower()
        if self.label and self.task.is_of_language:
            raise InputError(
                f"The task {self.task.name} learns from the text itself, so it has no use for --label. To learn "
                f"{self.label!r} too, join it to the text in one column."
            )
        if not path.exists():
            raise InputError(f"{str(path)!r} cannot be read: there is no such file or folder. Check the path.")
        if path.is_dir() or (
            self.description.image and not with_labels and not is_arrays(path) and suffix not in TABLE_SUFFIXES
        ):
            dataset = self._images(path, with_labels)
        elif is_arrays(path):
            dataset = self._arrays(path, with_labels)
        elif suffix in OTHER_FORMATS:
            raise InputError(f"{str(path)!r} is in a format that Benday does not read. Save or unpack it as CSV.")
        elif suffix in TABLE_SUFFIXES or self.text or (with_labels and self.task.name and not self.task.is_of_language):
            dataset = (self._texts if takes_text(self.document.inputs) else self._numbers)(path, with_labels)
        else:
            dataset = self._plain_text(path, with_labels)
        self.is_settled = True
        return dataset

    def note_unused_options(self) -> None:
        """After the last file."""
        described, has_text = self.description, self._has_read_text
        given = {
            "--text": (self.text, has_text and described.text),
            "--label": (self.label, has_text),
            "--tokenizer": (self.tokenizer, described.text),
            "--max-length": (self.max_length, described.text),
            "--image-size": (self.image_size, described.image),
            "--encoding": (self.encoding, has_text),
        }
        if unused := [option for option, (value, is_used) in given.items() if value and not is_used]:
            self.notes.append(f"This data has no use for {' or '.join(unused)}.")

    def _images(self, path: Path, with_labels: bool) -> Dataset:
        suited = next(name for name, task in all_tasks().items() if task.reads_folders)
        if with_labels and not self.task.name:
            self._choose(suited)
        if self.task.is_of_language or (with_labels and not self.task.reads_folders):
            raise InputError(f"{str(path)!r} is a folder, which is read as images for --task {suited}. Give a file.")
        if not self.description.image or (self.image_size and not self.is_settled):
            self.description.image = image_settings(self.document, self.image_size)
        images = find_images(path, self.notes) if path.is_dir() else [path]
        self.notes += self.description.image.survey(images, trains=with_labels and not self.is_settled)

        self.shown = {"file": [each.relative_to(path if path.is_dir() else path.parent).as_posix() for each in images]}
        arrays = {PATHS: _objects(images)}
        if with_labels:
            arrays["labels"] = self.task.labels_in_folder(path, images, self.document)
        return ImageDataset(repr(str(path)), arrays, self.description.image)

    def _arrays(self, path: Path, with_labels: bool) -> Dataset:
        dataset = read_dataset(path, self.document.inputs, ["labels"] * with_labels, self.notes if with_labels else [])
        if with_labels and not self.task.name:
            return dataset
        if with_labels and ("labels" in dataset.arrays or not self.task.is_of_language):
            dataset.arrays["labels"] = self.task.labels_in_arrays(dataset, self.document)
        if not takes_text(self.document.inputs) or (feeder := Feeder(self.document.inputs)).ids not in dataset.arrays:
            return dataset
        labeller = self.task.labeller(self._text_settings) if with_labels and "labels" not in dataset.arrays else None
        return TextDataset(
            dataset.name, dataset.arrays, feeder, self._text_settings() if self.tokenizer else None, labeller
        )

    def _text_settings(self) -> TextSettings:
        stored = self.description.text
        if not self.is_settled or not stored:
            stored = text_settings(self.document, stored, self.tokenizer, self.max_length, self.task.usual_length)
        self.description.text = stored
        return stored

    def _plain_text(self, path: Path, with_labels: bool) -> Dataset:
        if with_labels and not self.task.name:
            suited = " or ".join(f"--task {name}" for name, task in all_tasks().items() if task.is_of_language)
            raise InputError(f"{str(path)!r} is read as plain text. Give {suited}.")
        text, self._has_read_text = read_text(path, self.encoding, self.notes), True
        if with_labels:
            return self._tokens(repr(str(path)), self._text_settings().blocks(text), {}, with_labels)
        self.shown = {"text": [line.strip() for line in text.split("\n") if line.strip()]}
        return self._tokens(repr(str(path)), self._rows(self.shown["text"], with_labels), {}, with_labels)

    def _table(self, path: Path, wanted: list[Wanted], with_labels: bool) -> tuple[Table, dict[str, Array]]:
        """The table, and its labels if the task has any."""
        has_labels = with_labels and not self.task.is_of_language
        table = read_table(path, [*wanted, *[self._label_column] * has_labels], self.encoding, self.notes)
        self._has_read_text = True
        taken: set[str] = set()
        self.shown = {
            fresh_name(name, taken): table.column(place, may_be_empty=True) for place, name in enumerate(table.header)
        }
        if not has_labels:
            return table, {}
        place = table.find(self._label_column)
        cells = table.column(place)
        if not self.task.name:
            self._choose(next(name for name, task in all_tasks().items() if task.is_suggested_by(cells)))
            listed = ", ".join(all_tasks())
            self.notes.append(
                f"Going by the labels, the task is {self.task.name}. Give --task to choose from {listed}."
            )
        return table, {"labels": self.task.labels_in_table(table, place, self.document)}

    @property
    def _label_column(self) -> Wanted:
        return Wanted((self.label,) if self.label else ("label", "labels"), "--label")

    def _texts(self, path: Path, with_labels: bool) -> Dataset:
        earlier = [self.description.text.column] if self.description.text and self.description.text.column else []
        wanted = Wanted((self.text,) if self.text else (*earlier, "text", "texts"), "--text")
        table, labels = self._table(path, [wanted], with_labels)
        place, is_labelled = table.find(wanted), not self.task.is_of_language
        writes = with_labels and self.task.is_of_language
        prose = require_whole_text(table, place, self._label_column.places(table.header) * is_labelled, writes)
        if prose and with_labels:
            self.notes.append(f"Only the column {table.header[place]!r} is read as text, and not {prose}.")
        self._text_settings().column = table.header[place]
        rows = self._rows(table.column(place, may_be_empty=not with_labels), with_labels)
        return self._tokens(table.name, rows, labels, with_labels)

    def _rows(self, texts: Sequence[str], with_labels: bool) -> list[Array]:
        settings = self._text_settings()
        rows, cut = self.task.token_rows(settings, texts, with_labels)
        if cut:
            self.notes.append(
                f"Cut off {cut:,} of {len(texts):,} texts at {settings.max_length} tokens (--max-length)."
            )
        return rows

    def _tokens(self, name: str, rows: list[Array], labels: dict[str, Array], with_labels: bool) -> Dataset:
        feeder, settings = Feeder(self.document.inputs), self._text_settings()
        if feeder.unknown:
            raise ModelError(f"The model takes {feeder.unknown}, which cannot be made from text. Give it a .npz file.")
        if not rows:
            raise InputError(f"{name} holds no text. Check the file.")
        table = embedding_table(self.document, feeder.ids)
        largest = max(int(row.max(initial=0)) for row in rows)
        if table and largest >= (size := len(self.document.arrays[table])):
            raise InputError(
                f"The tokenizer gives the id {largest}, and the model knows {size} tokens. Give its own tokenizer."
            )
        labeller = self.task.labeller(lambda: settings) if with_labels else None
        # A language task scores each token, and so needs no last one in a known place.
        pads_left = settings.pads_left and not self.task.is_of_language
        return TextDataset(name, {TOKENS: _objects(rows), **labels}, feeder, settings, labeller, pads_left)

    def _numbers(self, path: Path, with_labels: bool) -> Dataset:
        (name, signature), *others = self.document.inputs.items()
        if others or self.task.is_of_language or self.text or not is_float(signature.dtype or FLOAT32):
            raise ModelError(
                f"The model takes {list(self.document.inputs)}, which is neither token ids nor one row of numbers. "
                "Give it a .npz file, or a folder of images."
            )
        known, may_change = [Wanted((each,)) for each in self.description.columns], with_labels and not self.is_settled
        table, labels = self._table(path, [] if may_change else known, with_labels)
        if may_change and known and not any(each.places(table.header) for each in known):
            self.notes.append(f"The model was tuned on other columns. It now takes those of {table.name}, in order.")
            known = []
        row_shape = [each if isinstance(each, int) else -1 for each in (signature.shape or "??")[1:]]
        width = math.prod(row_shape) if -1 not in row_shape else None
        places = list(map(table.find, known)) or feature_columns(table, self._label_column, width, self.notes)
        self.description.columns = [table.header[place] for place in places]
        matrix = numbers(table, places, signature.dtype or FLOAT32)
        return Dataset(table.name, {name: matrix.reshape(len(matrix), *row_shape) if width else matrix, **labels})
