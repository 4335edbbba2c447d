"""Any number of classes for each row."""

import re
from collections.abc import Mapping

import numpy as np

from benday.base.errors import InputError
from benday.data.classes import class_names, classes_note, label_key
from benday.data.dataset import Dataset
from benday.data.lists import listed
from benday.data.tables import Table
from benday.formats.onnx.document import Document
from benday.formats.pretrained import label_names
from benday.ir.types import FLOAT64, Array
from benday.tasks.checkpoint_heads import label_count, with_label_head
from benday.tasks.companions import settings_beside
from benday.tasks.heads import Ending, Headed, with_new_head
from benday.tasks.metrics import Metrics, doubts_about_classes, label_set_metrics
from benday.tasks.task import Columns, Scored, Task
from benday.training.losses import BinaryCrossEntropy, Loss

FLAGS = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0}


class MultiLabel(Task):
    name = "multi-label"
    losses = ("binary-cross-entropy",)
    takes_sets = True

    def _settle(self, names: list[str], document: Document) -> dict[str, int]:
        """The number of each class. A head that knows them all, from a tuning or its publisher, keeps its order."""
        if not self.is_settled:
            keys, published = set(map(label_key, names)), label_names(settings_beside(document, "config.json"))
            known = (each for each in (self.description.labels, published) if keys <= set(map(label_key, each)))
            self.description.labels, self.is_settled = next(known, names), True
        return {label_key(name): number for number, name in enumerate(self.description.labels)}

    def labels_in_table(self, table: Table, place: int, document: Document) -> Array:
        rows = [listed(table, row, place, "|") for row in range(len(table))]
        names = class_names(each for row in rows for each in row)
        if not names and not self.is_settled:
            raise InputError(f"No row of {table.name} has a label. Choose another column with --label.")
        if (
            len(set(map(len, rows))) == 1
            and set(map(label_key, names)) <= FLAGS.keys()
            and any(len(set(row)) < len(row) for row in rows)
        ):
            flags = np.array([[FLAGS[label_key(each)] for each in row] for row in rows])  # a list of flags
            return self._of_flags(flags, table.name, document)
        for name in (each for each in names if "," in each or ";" in each):
            if all(label_key(part) in map(label_key, names) for part in re.split("[,;]", name)):
                raise InputError(f"The label {name!r} of {table.name} seems to list others. Put | between them.")
        numbers = self._settle(names, document)
        flags = np.zeros((len(rows), len(numbers)), np.uint8)
        for row, own in enumerate(rows):
            for name in own:
                if label_key(name) not in numbers:
                    raise table.fault(row, place, f"has {name!r}, which is not in the training data. Mend or remove it")
                flags[row, numbers[label_key(name)]] = 1
        return flags

    def labels_in_columns(self, table: Table, places: list[int], document: Document) -> Array:
        names = [table.header[place] for place in places]
        if not self.is_settled and set(map(label_key, names)) != set(map(label_key, self.description.labels)):
            self.description.labels = []
        numbers = self._settle(names, document)
        if sorted(map(label_key, names)) != sorted(numbers):
            raise InputError(f"The model's classes are {self.description.labels!r:.200}. Give a --label for each.")
        flags = np.zeros((len(table), len(places)), np.uint8)
        for place, name in zip(places, names, strict=True):
            for row, cell in enumerate(table.column(place)):
                if (flag := FLAGS.get(label_key(cell))) is None:
                    raise table.fault(row, place, f"holds {cell[:40]!r}. Write 0 or 1")
                flags[row, numbers[label_key(name)]] = flag
        return flags

    def labels_in_arrays(self, dataset: Dataset, document: Document) -> Array:
        return self._of_flags(super().labels_in_arrays(dataset, document), dataset.name, document)

    def _of_flags(self, flags: Array, source: str, document: Document) -> Array:
        if flags.ndim == 2 and not self.is_settled and flags.shape[1] != len(self.description.labels):
            published = label_names(settings_beside(document, "config.json"))
            self.description.labels = (
                published if len(published) == flags.shape[1] else list(map(str, range(flags.shape[1])))
            )
        self.is_settled = True
        if flags.shape[1:] != (len(self.description.labels),) or not np.isin(flags, (0, 1)).all():
            raise InputError(f"Each row of {source} needs a 0 or 1 for each class, and has {flags[0].tolist()!r:.80}.")
        return flags.astype(np.uint8)

    def notes(self, training: Dataset) -> list[str]:
        return [classes_note(self.description.labels, training.arrays["labels"].sum(0))]

    def with_head(self, document: Document, sample: Mapping[str, Array], training: Dataset, seed: int) -> Headed:
        classes = len(self.description.labels)
        if document.pretrained:
            return with_label_head(document, self.description, seed, label_count(document) == classes, is_multiple=True)
        ending = Ending(document, sample)
        fits = ending.has_width(ending.scores, classes) and ending.squashing in (None, "Sigmoid")
        return ending.kept(ending.scores) if fits else with_new_head(ending, classes, None, seed)

    def loss(self, kind: str, training: Dataset) -> Loss:
        return BinaryCrossEntropy(self.description.output)

    def observed(self, scores: Array, batch: Mapping[str, Array]) -> Array:
        return np.hstack([scores.reshape(len(scores), -1) > 0, batch["labels"]])

    def metrics(self, held_out: Metrics, observed: Array) -> Metrics:
        predicted, labels = np.hsplit(observed != 0, 2)
        return label_set_metrics(predicted, labels, self.description.labels)

    def shortfall(self, metrics: Metrics) -> float:
        return 1 - float(metrics["f1"])

    def doubts(self, metrics: Metrics) -> list[str]:
        return doubts_about_classes(metrics, "the classes that most rows have")

    def predictions(self, dataset: Dataset, scored: Scored) -> Columns:
        rows, parts = zip(*scored, strict=True)
        scores = np.concatenate(parts)[np.argsort(np.concatenate(rows))].reshape(len(dataset), -1).astype(FLOAT64)
        names, chances = self.description.labels, np.exp(-np.logaddexp(0, -scores))
        chosen = [[names[each] for each in np.flatnonzero(row > 0)] for row in scores]
        return {"prediction": chosen} | {
            f"score_{name}": each.tolist() for name, each in zip(names, chances.T, strict=True)
        }
