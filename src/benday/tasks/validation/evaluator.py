"""What validation needs to run a trainer's model over a dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from benday.api.trainer import Trainer
from benday.data.collation.batching import Batching
from benday.data.collation.dataset import Dataset
from benday.distributed.ranks import Ranks
from benday.ir.types import Array
from benday.runtime.training.settings import TrainerSettings
from benday.training.losses.built_in import Loss


@dataclass(frozen=True)
class Evaluator:
    """A trainer, with the settings that it was made with, and how its batches are cut and sharded."""

    trainer: Trainer
    loss: Loss | str | None  # by which the task's metrics are computed. With no task and a user's loss there is none
    settings: TrainerSettings
    batching: Batching
    ranks: Ranks
    has_own_loss: bool = False  # the trainer minimizes a loss of the user's, and not the task's
    has_objective: bool = False  # it minimizes the task's `objective`

    @property
    def other_loss(self) -> Loss | None:
        """The task's loss, if the trainer has another."""
        return self.loss if (self.has_own_loss or self.has_objective) and isinstance(self.loss, Loss) else None

    def evaluate(self, batch: Mapping[str, Array], outputs: Sequence[str]) -> dict[str, Array]:
        """Return those outputs and the task's loss."""
        return self.trainer.evaluate(batch, outputs, loss=self.other_loss)

    def filled(self, rows: Array) -> Array:
        """Repeat the last row until the batch has a model's fixed size, and a row for each rank."""
        size = self.batching.size if self.batching.is_fixed else max(len(rows), self.ranks.size)
        return np.pad(rows, (0, size - len(rows)), "edge")

    def largest_batch(self, dataset: Dataset) -> dict[str, Array]:
        """Return this rank's part of the first batch of validation, which has the longest rows."""
        return dataset.batch(self.ranks.shard(self.filled(dataset.batches(self.batching.size)[0])))
