"""One class for each row."""

from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

from benday.base.errors import InputError
from benday.data.classes import are_classes, choose_classes, numbered
from benday.data.dataset import Dataset
from benday.data.images import folder_labels
from benday.data.tables import Table
from benday.formats.onnx.document import Document
from benday.ir.types import Array
from benday.tasks.description import settings_in
from benday.tasks.heads import Ending, Headed, with_new_head
from benday.tasks.task import Columns, Task, probabilities

MOST_CLASSES_SHOWN = 12


class Classify(Task):
    name = "classify"
    reads_folders = True
    is_stratified = True

    _has_classes = False  # the first file settles them, and later ones follow it

    @classmethod
    def is_suggested_by(cls, labels: list[str]) -> bool:
        return are_classes(labels)

    def labels_in_table(self, table: Table, place: int, document: Document) -> Array:
        cells = table.column(place)
        if nested := [row for row, cell in enumerate(cells) if cell.startswith(('["', '{"'))]:
            raise table.fault(nested[0], place, "holds several values. Give each row one label")
        return self._numbered(cells, lambda row: f"line {table.lines[row]} of {table.name}", document)

    def labels_in_folder(self, folder: Path, images: list[Path], document: Document) -> Array:
        return self._numbered(folder_labels(folder, images), lambda row: repr(str(images[row])), document)

    def labels_in_arrays(self, dataset: Dataset, document: Document) -> Array:
        cells = [str(each) for each in super().labels_in_arrays(dataset, document).ravel().tolist()]
        if len(cells) != len(dataset):
            raise InputError(f"{dataset.name} needs an array 'labels' with one entry for each row. Add it.")
        return self._numbered(cells, lambda row: f"row {row} of {dataset.name}", document)

    def _numbered(self, cells: list[str], place_of: Callable[[int], str], document: Document) -> Array:
        if not self._has_classes:
            by_number = settings_in(document.companion("config.json")).get("id2label") or {}
            published = [str(by_number.get(str(each))) for each in range(len(by_number))]
            self.description.labels = choose_classes(cells, self.description.labels, published)
            self._has_classes = True
        return numbered(cells, self.description.labels, place_of)

    def notes(self, training: Dataset) -> list[str]:
        names, counts = self.description.labels, Counter(training.arrays["labels"].tolist())
        listed = [f"{name} ({counts[number]:,})" for number, name in enumerate(names[:MOST_CLASSES_SHOWN])]
        return [f"{len(names):,} classes: {', '.join(listed)}{', ...' if len(listed) < len(names) else '.'}"]

    def with_head(self, document: Document, sample: Mapping[str, Array], training: Dataset, seed: int) -> Headed:
        ending, classes = Ending(document, sample), len(self.description.labels)
        if ending.has_width(ending.scores, classes):
            return ending.kept(ending.scores)
        return with_new_head(ending, classes, None, seed)

    def shortfall(self, metrics: dict[str, float]) -> float:
        return 1 - metrics["accuracy"]

    def columns_of(self, scores: Array) -> Columns:
        return super().columns_of(probabilities(scores))
