"""Epochs of training, validation and prediction over a dataset."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from benday.data.dataset import Dataset
from benday.errors import InputError
from benday.ir.types import Array
from benday.onnx_io.protos import Signature
from benday.runner import Runner
from benday.runtime.replicas import Replicas
from benday.trainer import Trainer
from benday.training.losses import ClassLoss, Loss

DEFAULT_BATCH_SIZE = 32
MOST_SAVED_LOSSES = 10_000


@dataclass(frozen=True)
class Batching:
    size: int
    is_fixed: bool  # the model takes no other size

    @staticmethod
    def choose(inputs: Mapping[str, Signature], requested: int | None, ranks: int = 1) -> "Batching":
        first_axes = (signature.shape[0] for signature in inputs.values() if signature.shape)
        fixed = next((extent * ranks for extent in first_axes if isinstance(extent, int)), None)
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
    replicas: Replicas | None = None
    position: int = 0  # how many batches have been used
    losses: list[float] = field(default_factory=list)
    metrics: dict[str, float] | None = None
    last_outputs: dict[str, Array] = field(default_factory=dict)

    @property
    def is_leader(self) -> bool:
        return not self.replicas or self.replicas.rank == 0

    def own(self, rows: Array) -> Array:
        """This rank's share of a batch."""
        return rows[self.replicas.rank :: self.replicas.size] if self.replicas else rows

    def of_all_ranks(self, value: Any) -> list[Any]:
        return self.replicas.agree(value) if self.replicas else [value]

    @cached_property
    def _course(self) -> dict[str, object]:
        """All that decides which rows make up each batch."""
        return {"data": self.training.digest(), "batch size": self.batching.size, "seed": self.seed}

    def save(self, path: Path) -> None:
        progress = {"course": self._course, "position": self.position, "losses": self.losses[-MOST_SAVED_LOSSES:]}
        self.trainer._save(path, {"progress": json.dumps(progress)})

    def resume(self, path: Path) -> None:
        """A checkpoint from the Python API has no place in the data, so training begins at the first batch."""
        progress = json.loads(self.trainer._restore(path).get("progress", "null"))
        if progress:
            for name, value in self._course.items():
                if progress["course"][name] != value:
                    raise InputError(
                        f"The checkpoint {str(path)!r} is from a run with another {name}, so its place in the data "
                        "means nothing here. Repeat that run's data and options, or choose a new checkpoint file."
                    )
            self.position, self.losses = progress["position"], progress["losses"]

    @property
    def steps_per_epoch(self) -> int:
        return self.batching.count(self.training)

    @property
    def recent_loss(self) -> float:
        """The mean over the last epoch's worth of steps."""
        finite = [loss for loss in self.losses[-self.steps_per_epoch :] if math.isfinite(loss)]
        return float(np.mean(finite)) if finite else math.nan

    def check_data(self) -> None:
        """Meet a bad label or index now, and not after hours of training."""
        ignored = [self.loss.ignore_index] if isinstance(self.loss, ClassLoss) else []
        for dataset in filter(None, (self.training, self.validation)):
            self.batching.count(dataset)
            suspects = dataset.extreme_rows([each for each in ignored if each])
            size = -(-min(self.batching.size, len(dataset)) // (self.replicas.size if self.replicas else 1))
            for start in range(0, len(suspects), size):
                rows = np.resize(suspects[start : start + size], size)
                with naming_rows(dataset, rows[: len(suspects) - start]):
                    self.trainer.evaluate(dataset.batch(rows), outputs=())

    def run(self) -> Iterator[int]:
        """Yields after each step: the number of the epoch if that step ended one or the run, else zero."""
        if self.position >= self.total_steps and self.validation:
            self.metrics = self.validate(self.validation)
        while self.position < self.total_steps:
            epoch, done = divmod(self.position, self.steps_per_epoch)
            shuffle = np.random.default_rng([self.seed, epoch])
            batches = self.training.batches(self.batching.size, shuffle, whole=self.batching.is_fixed)
            for rows in map(self.own, batches[done : done + self.total_steps - self.position]):
                with naming_rows(self.training, rows):
                    self.last_outputs = self.trainer.step(self.training.batch(rows))
                self.losses.append(float(self.last_outputs.pop("loss")))
                self.position += 1
                is_last = self.position in (self.total_steps, (epoch + 1) * self.steps_per_epoch)
                if is_last and self.validation:
                    self.metrics = self.validate(self.validation)
                yield epoch + 1 if is_last else 0

    def validate(self, dataset: Dataset) -> dict[str, float]:
        """The loss as if the whole dataset were one batch and, for classes, the share of labels predicted."""
        loss, total, weight, correct, counted = self.loss, 0.0, 0.0, 0, 0
        for rows in map(self.own, dataset.batches(self.batching.size, whole=self.batching.is_fixed)):
            batch, share = dataset.batch(rows), float(len(rows))
            with naming_rows(dataset, rows):
                results = self.trainer.evaluate(batch, [loss.tensor] if isinstance(loss, ClassLoss) else ())
            if isinstance(loss, ClassLoss):
                predicted, labels = loss.predictions(results[loss.tensor], batch[str(loss.labels)])
                correct, counted, share = correct + int((predicted == labels).sum()), counted + len(labels), len(labels)
            total, weight = total + float(results["loss"]) * share, weight + share
        total, weight, correct, counted = np.sum(self.of_all_ranks((total, weight, correct, counted)), axis=0).tolist()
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
