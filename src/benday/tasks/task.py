"""What a task decides. Each file of `kinds/` holds one subclass, and the rest of this package is the same for all."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from benday.api.trainer import Trainer
from benday.base.errors import InputError, ModelError
from benday.data.dataset import Dataset
from benday.data.tables import Table
from benday.data.texts import Labeller, TextDataset
from benday.data.tokens import TextSettings
from benday.formats.onnx.document import Document
from benday.ir.network import Signature
from benday.ir.types import FLOAT64, Array
from benday.tasks.description import Description
from benday.tasks.evaluator import Evaluator
from benday.tasks.heads import Headed
from benday.tasks.metrics import Metrics
from benday.training.losses import CrossEntropy, Loss

if TYPE_CHECKING:
    from benday.tasks.reading.reader import Reader

Columns = dict[str, list[Any]]
#: For each batch: the numbers of its rows, and the scores of those rows.
Scored = Iterator[tuple[Array, Array]]


@dataclass(frozen=True)
class Defaults:
    batch_size: int
    rate: float
    fewest_steps: int  # small data gets more epochs, to reach this many
    most_epochs: int
    head_factor: float = 1  # the least ratio of a new head's rate to the rest's


class Task:
    """This class itself stands for no task: the model trains and runs as it is."""

    name: ClassVar[str | None] = None  # as in --task
    losses: ClassVar[tuple[str, ...]] = ("cross-entropy",)  # what --loss may choose; the first is the default
    reads_folders: ClassVar[bool] = False
    predicts_amounts: ClassVar[bool] = False  # otherwise a score of minus infinity only rules a class out
    takes_sets: ClassVar[bool] = False  # a row may have several labels, or none
    reads_own_files: ClassVar[bool] = False  # by `examples`, if they are not arrays or images
    writes_text: ClassVar[bool] = False  # its predictions are generated after the rows' tokens
    is_stratified: ClassVar[bool] = False  # the held-out rows have each class's share
    #: It needs no labels, and scores the whole vocabulary at each token. That is too much to fetch for many rows.
    is_of_language: ClassVar[bool] = False
    scores_tokens: ClassVar[bool] = True  # if it is of language, it reports the share of tokens that are right
    usual_length: ClassVar[int] = 256  # tokens in a row
    most_held_out: ClassVar[int] = 2000  # more would cost time after each epoch, and say little more

    def __init__(self, description: Description) -> None:
        self.description = description
        #: The first file settles its classes, and later ones follow it.
        self.is_settled = False
        self.has_corrections = False
        #: Where it may try the model on a few rows.
        self.device = "cpu"

    # Data

    @classmethod
    def is_suggested_by(cls, labels: Sequence[str]) -> bool:
        """Whether a table with these labels means this task, if none is given."""
        return False

    def examples(self, reader: "Reader", path: Path, with_labels: bool) -> Dataset:
        raise NotImplementedError

    def labels_in_table(self, table: Table, place: int, document: Document) -> Array:
        raise NotImplementedError

    def labels_in_columns(self, table: Table, places: list[int], document: Document) -> Array:
        """For a --label that is repeated."""
        raise InputError(f"The task {self.name} takes one --label. Choose one, or give --task multi-label or regress.")

    def labels_in_folder(self, folder: Path, images: list[Path], document: Document) -> Array:
        raise NotImplementedError

    def labels_in_arrays(self, dataset: Dataset, document: Document) -> Array:
        if "labels" not in dataset.arrays:
            raise InputError(f"{dataset.name} needs an array 'labels' with one entry for each row. Add it.")
        return dataset.arrays["labels"]

    def labeller(self, settings: Callable[[], TextSettings]) -> Labeller | None:
        """What makes labels out of the tokens themselves, for data that has none."""
        return None

    def token_rows(self, settings: TextSettings, texts: Sequence[str], trains: bool) -> tuple[list[Array], int]:
        """A row of ids for each text, and how many were cut off."""
        return settings.rows(texts)

    def notes(self, training: Dataset) -> list[str]:
        return []

    # Training

    def with_head(self, document: Document, sample: Mapping[str, Array], training: Dataset, seed: int) -> Headed:
        """The model, ending in the tensor that the loss scores. `sample` is a batch of `training`."""
        raise NotImplementedError

    def loss(self, kind: str, training: Dataset) -> Loss:
        """`kind` is one of `losses`."""
        return CrossEntropy(self.description.output)

    def defaults(self, training: Dataset) -> Defaults:
        """Return the defaults for texts, tables or arrays. Those for images depend on the model, not the task."""
        if isinstance(training, TextDataset):
            return Defaults(16, 1e-4, 100, 10)
        return Defaults(32, 1e-2 if self.description.columns else 1e-3, 1000, 200)

    def check(self, evaluator: Evaluator, inputs: Mapping[str, Signature], dataset: Dataset) -> None:
        """Before the first step, refuse a model that would train to no purpose."""

    def weigh_classes(self, training: Dataset, document: Document, has_held_out: bool) -> list[str]:
        """Have the loss make up for rare classes, if it can and there are any, and say so."""
        return []

    def observed(self, scores: Array, batch: Mapping[str, Array]) -> Array | None:
        """What `metrics` needs to know of each held-out row, as a row of numbers."""
        return None

    def corrections(self, trainer: Trainer, observed: Array) -> dict[str, Array]:
        """Values that suit those rows better, by parameter. They are scored and written, and training sees none."""
        return {}

    def metrics(self, held_out: Metrics, observed: Array) -> Metrics:
        """What to add to the held-out loss, and to the accuracy if the loss is over classes."""
        return {}

    def scores_answers(self, evaluator: Evaluator) -> bool:
        """Whether some metrics take a run of their own, such as of generated text."""
        return False

    def metrics_of_answers(self, evaluator: Evaluator, dataset: Dataset) -> Metrics:
        return {}

    def metric_to_minimize(self, metrics: Metrics) -> float:
        """Return the number by which the best step is chosen. The validation loss decides among equals."""
        return 0

    def errors(self, observed: Array) -> Array | None:
        """Return how wrong the model is on each validation row, to tell a real difference between steps from noise.

        With None, the step with the least `metric_to_minimize` is kept, however small its lead.
        """
        return None

    def warnings(self, metrics: Metrics) -> list[str]:
        """Return what a user who reads those figures must not miss."""
        return []

    # Predicting

    def predictions(self, dataset: Dataset, scored: Scored) -> Columns:
        """The columns to write beside the input's."""
        rows, scores = zip(*scored, strict=True)
        if len({each.shape[1:] for each in scores}) > 1 or sum(extent > 1 for extent in scores[0].shape[1:]) > 1:
            raise ModelError(
                f"The output {self.description.output!r} is not one row of scores for each example. Write a .npz file."
            )
        ordered = np.concatenate(scores)[np.argsort(np.concatenate(rows))].astype(FLOAT64)
        ordered = ordered.reshape(len(ordered), -1)
        return {"prediction": ordered[:, 0].tolist()} if ordered.shape[1] == 1 else self.columns_of(ordered)

    def columns_of(self, scores: Array) -> Columns:
        """For several scores in each row. They are shown as they are: another model's may be probabilities."""
        names = self.description.labels or list(map(str, range(scores.shape[1])))
        by_class = {f"score_{name}": each.tolist() for name, each in zip(names, scores.T, strict=True)}
        return {"prediction": [names[each] for each in scores.argmax(1)]} | by_class


def probabilities(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))
