"""Reads any kind of data file for a model. The first file settles the task's preprocessing; later ones follow it."""

import math
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benday.base.errors import InputError, ModelError
from benday.base.files import PathLike
from benday.base.names import fresh_name
from benday.data.cells import feature_columns, numbers
from benday.data.classes import are_classes, choose_classes, numbered
from benday.data.dataset import Dataset, read_dataset
from benday.data.decoding import read_text
from benday.data.feeding import Feeder, takes_text
from benday.data.images import PATHS, ImageDataset, find_images, folder_labels
from benday.data.tables import Table, Wanted, read_table
from benday.data.texts import TOKENS, TextDataset
from benday.data.tokens import TextSettings
from benday.formats.onnx.document import Document
from benday.ir.types import FLOAT32, Array, is_float
from benday.tasks.description import LANGUAGE_TASKS, TASKS, Task, image_settings, settings_in, text_settings
from benday.tasks.heads import embedding_table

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
    task: Task
    text: str | None = None
    label: str | None = None
    tokenizer: PathLike | None = None
    max_length: int | None = None
    image_size: int | None = None
    encoding: str | None = None
    notes: list[str] = field(default_factory=list)
    #: What identifies each row of the last file, to be written beside its prediction.
    shown: dict[str, list[str]] = field(default_factory=dict)
    is_settled: bool = False

    def read(self, path: Path, with_labels: bool) -> Dataset:
        suffix = path.suffix.lower()
        if not path.exists():
            raise InputError(f"{str(path)!r} cannot be read: there is no such file or folder. Check the path.")
        if path.is_dir() or (
            self.task.image and not with_labels and not is_arrays(path) and suffix not in TABLE_SUFFIXES
        ):
            dataset = self._images(path, with_labels)
        elif is_arrays(path):
            dataset = self._arrays(path, with_labels)
        elif suffix in OTHER_FORMATS:
            raise InputError(f"{str(path)!r} is in a format that Benday does not read. Save or unpack it as CSV.")
        elif suffix in TABLE_SUFFIXES or self.text or (with_labels and self.task.name not in (None, *LANGUAGE_TASKS)):
            dataset = (self._texts if takes_text(self.document.inputs) else self._numbers)(path, with_labels)
        else:
            dataset = self._plain_text(path, with_labels)
        self.is_settled = True
        return dataset

    def _images(self, path: Path, with_labels: bool) -> Dataset:
        if self.task.name in LANGUAGE_TASKS or (with_labels and self.task.name == "regress"):
            raise InputError(f"{str(path)!r} is a folder, which is read as images for --task classify. Give a file.")
        if not self.task.image or self.image_size:
            self.task.image = image_settings(self.document, self.image_size)
        images = find_images(path, self.notes) if path.is_dir() else [path]
        self.shown = {"file": [each.relative_to(path if path.is_dir() else path.parent).as_posix() for each in images]}
        arrays = {PATHS: _objects(images)}
        if with_labels:
            self.task.name = "classify"
            arrays["labels"] = self._classes(folder_labels(path, images), lambda row: repr(str(images[row])))
        return ImageDataset(repr(str(path)), arrays, self.task.image)

    def _arrays(self, path: Path, with_labels: bool) -> Dataset:
        dataset = read_dataset(path, self.document.inputs, ["labels"] * with_labels)
        labels, task = dataset.arrays.get("labels"), self.task.name
        if with_labels and not task:
            return dataset
        if with_labels and task not in LANGUAGE_TASKS:
            if labels is None or (task == "classify" and labels.size != len(dataset)):
                raise InputError(f"{dataset.name} needs an array 'labels' with one entry for each row. Add it.")
            if task == "classify":
                cells = [str(each) for each in labels.ravel().tolist()]
                dataset.arrays["labels"] = self._classes(cells, lambda row: f"row {row} of {dataset.name}")
        if not takes_text(self.document.inputs) or (feeder := Feeder(self.document.inputs)).ids not in dataset.arrays:
            return dataset
        hides_tokens = with_labels and task == "masked-lm" and labels is None
        settings = self._text_settings() if hides_tokens or self.tokenizer else None
        return TextDataset(dataset.name, dataset.arrays, feeder, settings, self._own_labels(with_labels))

    def _own_labels(self, with_labels: bool) -> str | None:
        return self.task.name if with_labels and self.task.name in LANGUAGE_TASKS else None

    def _text_settings(self) -> TextSettings:
        if not self.is_settled or not self.task.text:
            self.task.text = text_settings(self.document, self.task, self.tokenizer, self.max_length)
        if self.task.name == "masked-lm" and self.task.text.special("mask") is None:
            raise InputError("The tokenizer has no mask token, which masked-lm needs. Use --task lm for such a model.")
        return self.task.text

    def _plain_text(self, path: Path, with_labels: bool) -> Dataset:
        if with_labels and not self.task.name:
            raise InputError(f"{str(path)!r} is read as plain text. Give --task lm or --task masked-lm.")
        text = read_text(path, self.encoding, self.notes)
        if with_labels:
            return self._tokens(repr(str(path)), self._text_settings().blocks(text), {}, with_labels)
        self.shown = {"text": [line.strip() for line in text.split("\n") if line.strip()]}
        return self._tokens(repr(str(path)), self._rows(self.shown["text"], with_labels), {}, with_labels)

    def _table(self, path: Path, wanted: list[Wanted], with_labels: bool) -> tuple[Table, dict[str, Array]]:
        """The table, and its labels if the task has any."""
        has_labels = with_labels and self.task.name not in LANGUAGE_TASKS
        table = read_table(path, [*wanted, *[self._label_column] * has_labels], self.encoding, self.notes)
        taken: set[str] = set()
        self.shown = {
            fresh_name(name, taken): table.column(place, may_be_empty=True) for place, name in enumerate(table.header)
        }
        if not has_labels:
            return table, {}
        place = table.find(self._label_column)
        cells = table.column(place)
        if not self.task.name:
            self.task.name = "classify" if are_classes(cells) else "regress"
            self.notes.append(
                f"Going by the labels, the task is {self.task.name}. Give --task to choose from {', '.join(TASKS)}."
            )
        if self.task.name == "regress":
            return table, {"labels": numbers(table, [place]).astype(FLOAT32)}
        if nested := [row for row, cell in enumerate(cells) if cell.startswith(('["', '{"'))]:
            raise table.fault(nested[0], place, "holds several values. Give each row one label")
        return table, {"labels": self._classes(cells, lambda row: f"line {table.lines[row]} of {table.name}")}

    @property
    def _label_column(self) -> Wanted:
        return Wanted((self.label,) if self.label else ("label", "labels"), "--label")

    def _texts(self, path: Path, with_labels: bool) -> Dataset:
        earlier = [self.task.text.column] if self.task.text and self.task.text.column else []
        wanted = Wanted((self.text,) if self.text else (*earlier, "text", "texts"), "--text")
        table, labels = self._table(path, [wanted], with_labels)
        place = table.find(wanted)
        self._text_settings().column = table.header[place]
        rows = self._rows(table.column(place, may_be_empty=not with_labels), with_labels)
        return self._tokens(table.name, rows, labels, with_labels)

    def _rows(self, texts: list[str], with_labels: bool) -> list[Array]:
        settings, is_causal = self._text_settings(), self.task.name == "lm"
        rows, cut = settings.rows(texts, keep_end=is_causal and not with_labels)
        if cut:
            self.notes.append(
                f"Cut off {cut:,} of {len(texts):,} texts at {settings.max_length} tokens (--max-length)."
            )
        if is_causal and not with_labels:  # a prompt goes on, so it has no closing token
            rows = [row[:-1] if len(row) > 1 and row[-1] in settings.special_ids else row for row in rows]
        if is_causal and with_labels and (end := settings.special("end")) is not None:
            rows = [
                np.append(row, end) if len(row) < settings.max_length and end not in row[-1:] else row for row in rows
            ]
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
        return TextDataset(name, {TOKENS: _objects(rows), **labels}, feeder, settings, self._own_labels(with_labels))

    def _numbers(self, path: Path, with_labels: bool) -> Dataset:
        (name, signature), *others = self.document.inputs.items()
        if others or self.task.name in LANGUAGE_TASKS or self.text or not is_float(signature.dtype or FLOAT32):
            raise ModelError(
                f"The model takes {list(self.document.inputs)}, which is neither token ids nor one row of numbers. "
                "Give it a .npz file, or a folder of images."
            )
        known, may_change = [Wanted((each,)) for each in self.task.columns], with_labels and not self.is_settled
        table, labels = self._table(path, [] if may_change else known, with_labels)
        if may_change and known and not any(each.places(table.header) for each in known):
            self.notes.append(f"The model was tuned on other columns. It now takes those of {table.name}, in order.")
            known = []
        row_shape = [each if isinstance(each, int) else -1 for each in (signature.shape or "??")[1:]]
        width = math.prod(row_shape) if -1 not in row_shape else None
        places = list(map(table.find, known)) or feature_columns(table, self._label_column, width, self.notes)
        self.task.columns = [table.header[place] for place in places]
        matrix = numbers(table, places).astype(signature.dtype or FLOAT32)
        return Dataset(table.name, {name: matrix.reshape(len(matrix), *row_shape) if width else matrix, **labels})

    def _classes(self, cells: list[str], place_of: Callable[[int], str]) -> Array:
        if not self.is_settled:
            self.task.labels = choose_classes(cells, self.task.labels, self._published_classes())
        return numbered(cells, self.task.labels, place_of)

    def _published_classes(self) -> list[str]:
        names = settings_in(self.document.companion("config.json")).get("id2label") or {}
        return [str(names.get(str(each))) for each in range(len(names))]
