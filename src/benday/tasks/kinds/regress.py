"""One amount for each row, or several."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from benday.api.runner import Runner
from benday.base.errors import InputError
from benday.base.sizes import ceil_divide
from benday.data.batching import Batching
from benday.data.cells import numbers
from benday.data.classes import are_classes
from benday.data.dataset import Dataset
from benday.data.feeding import Feeder, takes_text
from benday.data.tables import Table
from benday.formats.onnx.document import Document
from benday.ir.types import FLOAT32, Array
from benday.models.model import Model
from benday.tasks.heads import Ending, Headed, with_new_head
from benday.tasks.task import Columns, Task
from benday.training.losses import MSE, Loss, StandardizedL1, StandardizedMSE

TRIAL_ROWS = 32
#: At the usual rates, training moves an output by about this much, and no more finely than by its inverse.
REACH = 10


class Regress(Task):
    name = "regress"
    losses = ("mse", "l1")

    @classmethod
    def is_suggested_by(cls, labels: Sequence[str]) -> bool:
        return not are_classes(labels)

    def labels_in_table(self, table: Table, place: int, document: Document) -> Array:
        return numbers(table, [place], FLOAT32)

    def labels_in_arrays(self, dataset: Dataset, document: Document) -> Array:
        labels = super().labels_in_arrays(dataset, document)
        ids = dataset.arrays.get(Feeder(document.inputs).ids) if takes_text(document.inputs) else None
        if ids is not None and labels.shape[:2] == ids.shape and ids.shape[1] > 1:
            raise InputError(
                f"{dataset.name} has a label for each token, and regress takes amounts for each row. Leave out "
                "--task: the model then trains as it is."
            )
        return labels

    def with_head(self, document: Document, sample: Mapping[str, Array], training: Dataset, seed: int) -> Headed:
        ending, targets = Ending(document, sample), training.arrays["labels"].reshape(len(training), -1)
        if ending.has_width(ending.declared, targets.shape[1]) and (not ending.product or _can_reach(ending, training)):
            return ending.kept(ending.declared)
        return with_new_head(ending, targets.shape[1], targets, seed)

    def loss(self, kind: str, training: Dataset) -> Loss:
        variance = float(training.arrays["labels"].var(0, float).mean() or 1)
        return (StandardizedMSE if kind == "mse" else StandardizedL1)(self.description.output, variance)

    def metrics(self, loss: Loss | str, held_out: dict[str, float]) -> dict[str, float]:
        return {"rmse": math.sqrt(held_out["loss"])} if isinstance(loss, MSE) else {}

    def columns_of(self, scores: Array) -> Columns:
        return {f"prediction_{number}": each.tolist() for number, each in enumerate(scores.T)}


def _can_reach(ending: Ending, training: Dataset) -> bool:
    """Whether the head already beats the labels' mean, or the labels are near enough for it to learn them."""
    labels, inputs = training.arrays["labels"], ending.document.inputs
    if ending.squashing:
        return ending.squashing != "LogSoftmax" and bool(labels.min() >= 0 and labels.max() <= 1)
    size, runner = (
        Batching.choose(inputs, None, usual=8).size,
        Runner(Model(ending.document), outputs=[ending.declared]),
    )
    rows = np.linspace(0, len(training) - 1, ceil_divide(TRIAL_ROWS, size) * size).astype(int)
    batches = ({k: v for k, v in training.batch(each).items() if k in inputs} for each in rows.reshape(-1, size))
    found = np.concatenate([runner.run(batch)[ending.declared] for batch in batches]).reshape(labels[rows].shape)
    error, spread = (np.sqrt(np.mean(np.square(each - labels[rows], dtype=float))) for each in (found, labels.mean(0)))
    return bool(error < 0.9 * spread or (error < REACH and spread > 1 / REACH))
