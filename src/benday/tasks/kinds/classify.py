"""One class for each row."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from benday.base.errors import InputError
from benday.data.classes import are_classes, choose_classes, first_fault, numbered
from benday.data.dataset import Dataset
from benday.data.folders import folder_labels, require_no_empty_class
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
    def is_suggested_by(cls, labels: Sequence[str]) -> bool:
        return are_classes(labels)

    def labels_in_table(self, table: Table, place: int, document: Document) -> Array:
        cells = table.column(place)
        if fault := first_fault(cells, self.description.labels):
            raise table.fault(fault[0], place, fault[1])
        return self._numbered(cells, lambda row: f"line {table.lines[row]} of {table.name}", document)

    def labels_in_folder(self, folder: Path, images: list[Path], document: Document) -> Array:
        names = folder_labels(folder, images)
        if not self._has_classes:
            require_no_empty_class(folder, names)
        return self._numbered(names, lambda row: repr(str(images[row])), document, is_exact=True)

    def labels_in_arrays(self, dataset: Dataset, document: Document) -> Array:
        labels = super().labels_in_arrays(dataset, document)
        if labels.size != len(dataset):
            raise InputError(
                f"The 'labels' of {dataset.name} have the shape {list(labels.shape)}, and classify takes one for each "
                "row. For a label on each token, pixel or class, leave out --task: the model then trains as it is."
            )
        cells = [str(each) for each in labels.ravel().tolist()]
        if fault := first_fault(cells, self.description.labels):
            raise InputError(f"In {dataset.name}, row {fault[0]} of 'labels' {fault[1]}.")
        return self._numbered(cells, lambda row: f"row {row} of {dataset.name}", document)

    def _numbered(
        self, cells: Sequence[str], place_of: Callable[[int], str], document: Document, is_exact: bool = False
    ) -> Array:
        if not self._has_classes:
            by_number = settings_in(document.companion("config.json")).get("id2label") or {}
            published = [str(by_number.get(str(each))) for each in range(len(by_number))]
            self.description.labels = choose_classes(cells, self.description.labels, published, is_exact)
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
