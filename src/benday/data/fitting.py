"""Epochs of training, validation and prediction over a dataset."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from benday.data.dataset import Dataset
from benday.errors import InputError
from benday.ir.types import Array
from benday.onnx_io.protos import Signature
from benday.runner import Runner
from benday.trainer import Trainer
from benday.training.losses import ClassLoss, Loss

DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True)
class Batching:
    size: int
    is_fixed: bool  # the model takes no other size

    @staticmethod
    def choose(inputs: Mapping[str, Signature], requested: int | None) -> "Batching":
        first_axes = (signature.shape[0] for signature in inputs.values() if signature.shape)
        fixed = next((extent for extent in first_axes if isinstance(extent, int)), None)
        if fixed and requested not in (None, fixed):
            raise InputError(
                f"The model takes batches of exactly {fixed}, not {requested}. Export it with a dynamic axis."
            )
        return Batching(fixed or requested or DEFAULT_BATCH_SIZE, bool(fixed))

    def count(self, dataset: Dataset) -> int:
        if self.is_fixed and len(dataset) < self.size:
            raise InputError(f"{dataset.name} has {len(dataset)} rows, but the model takes batches of {self.size}.")
        return len(dataset) // self.size if self.is_fixed else -(-len(dataset) // self.size)


@contextmanager
def naming_rows(dataset: Dataset, rows: Array) -> Iterator[None]:
    """A message gives positions in a batch, and the user knows those in the file."""
    try:
        yield
    except InputError as error:
        listed = f"{', '.join(map(str, rows[:8]))}{', ...' if len(rows) > 8 else ''}"
        raise type(error)(f"{error} (This batch holds rows {listed} of {dataset.name}, counted from 0.)") from error


@dataclass
class Fit:
    """A run of training, and how far it has come."""

    trainer: Trainer
    loss: Loss | str
    training: Dataset
    validation: Dataset | None
    batching: Batching
    total_steps: int
    seed: int = 0
    position: int = 0  # how many batches have been used
    losses: list[float] = field(default_factory=list)
    metrics: dict[str, float] | None = None
    last_outputs: dict[str, Array] = field(default_factory=dict)

    @property
    def steps_per_epoch(self) -> int:
        return self.batching.count(self.training)

    @property
    def recent_loss(self) -> float | None:
        """The mean over the last epoch's worth of steps."""
        return float(np.mean(self.losses[-self.steps_per_epoch :])) if self.losses else None

    def check_data(self) -> None:
        """Meet a bad label or index now, and not after hours of training."""
        ignored = [self.loss.ignore_index] if isinstance(self.loss, ClassLoss) else []
        for dataset in filter(None, (self.training, self.validation)):
            self.batching.count(dataset)
            suspects, size = (
                dataset.extreme_rows([each for each in ignored if each]),
                min(self.batching.size, len(dataset)),
            )
            for start in range(0, len(suspects), size):
                rows = np.resize(suspects[start : start + size], size)
                with naming_rows(dataset, rows[: len(suspects) - start]):
                    self.trainer.evaluate(dataset.batch(rows), outputs=())

    def run(self, after_step: Callable[[], None], after_epoch: Callable[[int], None]) -> None:
        while self.position < self.total_steps:
            epoch, done = divmod(self.position, self.steps_per_epoch)
            shuffle = np.random.default_rng([self.seed, epoch])
            batches = self.training.batches(self.batching.size, shuffle, whole=self.batching.is_fixed)
            for rows in batches[done : done + self.total_steps - self.position]:
                with naming_rows(self.training, rows):
                    self.last_outputs = self.trainer.step(self.training.batch(rows))
                self.losses.append(float(self.last_outputs.pop("loss")))
                self.position += 1
                after_step()
            self.metrics = self.validate(self.validation) if self.validation else None
            after_epoch(epoch + 1)

    def validate(self, dataset: Dataset) -> dict[str, float]:
        """The loss as if the whole dataset were one batch and, for classes, the share of labels predicted."""
        loss, total, weight, correct, counted = self.loss, 0.0, 0.0, 0, 0
        for rows in dataset.batches(self.batching.size, whole=self.batching.is_fixed):
            batch, share = dataset.batch(rows), float(len(rows))
            with naming_rows(dataset, rows):
                results = self.trainer.evaluate(batch, [loss.tensor] if isinstance(loss, ClassLoss) else ())
            if isinstance(loss, ClassLoss):
                predicted, labels = loss.predictions(results[loss.tensor], batch[str(loss.labels)])
                correct, counted, share = correct + int((predicted == labels).sum()), counted + len(labels), len(labels)
            total, weight = total + float(results["loss"]) * share, weight + share
        metrics = {"loss": total / max(weight, 1)}
        return metrics | {"accuracy": correct / max(counted, 1)} if isinstance(loss, ClassLoss) else metrics


def predict(
    runner: Runner, dataset: Dataset, batching: Batching, after_batch: Callable[[int], None]
) -> dict[str, Array]:
    """Each output for all rows, in their order."""
    parts: dict[str, list[Array]] = {}
    batches = dataset.batches(batching.size)
    for rows in batches:
        fed = np.resize(rows, batching.size) if batching.is_fixed else rows
        with naming_rows(dataset, rows):
            results = runner.run(dataset.batch(fed))
        for name, array in results.items():
            has_rows = array.shape[:1] == fed.shape
            if not has_rows and (len(batches) > 1 or len(fed) > len(rows)):
                raise InputError(
                    f"The output {name!r} has shape {list(array.shape)} for {len(fed)} rows, so batches cannot be "
                    f"joined. Run all {len(dataset)} rows as one batch, or choose other outputs."
                )
            parts.setdefault(name, []).append(array[: len(rows)] if has_rows else array)
        after_batch(len(rows))
    return {name: np.concatenate(arrays) if len(arrays) > 1 else arrays[0] for name, arrays in parts.items()}
