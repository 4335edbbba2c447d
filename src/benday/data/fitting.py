"""Epochs of training and validation over a dataset."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from benday.data.best import BestWeights
from benday.data.dataset import Dataset
from benday.data.feeding import is_cache
from benday.errors import InputError
from benday.files import replacing
from benday.ir.types import Array
from benday.onnx_io.protos import Signature
from benday.report.curve import draw_curve
from benday.runtime.replicas import Replicas
from benday.trainer import Trainer
from benday.training.losses import ClassLoss, Loss

MOST_SAVED_LOSSES = 10_000


@dataclass(frozen=True)
class Batching:
    size: int
    is_fixed: bool  # the model takes no other size
    fills: bool = False  # a short batch of training repeats rows, which saves it a compile of its own

    @staticmethod
    def choose(
        inputs: Mapping[str, Signature], requested: int | None, ranks: int = 1, usual: int = 32, fills: bool = False
    ) -> "Batching":
        first_axes = (each.shape[0] for name, each in inputs.items() if each.shape and not is_cache(name))
        fixed = next((extent * ranks for extent in first_axes if isinstance(extent, int)), None)
        if fixed and requested not in (None, fixed):
            raise InputError(
                f"The model takes batches of exactly {fixed}, not {requested}. Export it with a dynamic axis."
            )
        return Batching(fixed or requested or usual, bool(fixed), fills)

    @property
    def drops(self) -> bool:
        """Whether training leaves out the rows that are left over."""
        return self.is_fixed and not self.fills

    def count(self, dataset: Dataset) -> int:
        if self.drops and len(dataset) < self.size:
            raise InputError(f"{dataset.name} has {len(dataset)} rows, but the model takes batches of {self.size}.")
        return len(dataset) // self.size if self.drops else -(-len(dataset) // self.size)

    def total_steps(self, dataset: Dataset, epochs: int | None, steps: int | None, usual_epochs: int = 1) -> int:
        """The first limit that is reached ends a run."""
        by_epochs = self.count(dataset) * (epochs or usual_epochs) if epochs or not steps else None
        return min(filter(None, (steps, by_epochs)))

    def filled(self, rows: Array, dataset: Dataset) -> Array:
        return np.resize(rows, self.size) if self.fills and (self.is_fixed or len(dataset) > self.size) else rows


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
    task: str | None = None  # a run of a task keeps its best epoch, and draws its loss
    position: int = 0  # how many batches have been used
    losses: list[float] = field(default_factory=list)
    history: list[tuple[int, dict[str, float]]] = field(default_factory=list)  # held-out metrics, by position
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
        progress["history"] = self.history
        self.trainer._save(path, {"progress": json.dumps(progress)})

    def resume(self, path: Path) -> bool:
        """If the checkpoint exists. One from the Python API has no place in the data, so the first batch comes next."""
        self._best_weights.path = path.with_name(f"{path.name}.best")
        if not self.of_all_ranks(path.exists())[0]:
            return False
        progress = json.loads(self.trainer._restore(path).get("progress", "null"))
        if progress:
            for name, value in self._course.items():
                if progress["course"][name] != value:
                    raise InputError(
                        f"The checkpoint {str(path)!r} is from a run with another {name}, so its place in the data "
                        "means nothing here. Repeat that run's data and options, or choose a new checkpoint file."
                    )
            self.position, self.losses = progress["position"], progress["losses"]
            self.history = [tuple(each) for each in progress.get("history", ())]
        return True

    @cached_property
    def _best_weights(self) -> BestWeights:
        return BestWeights(self.trainer)

    @property
    def metrics(self) -> dict[str, float] | None:
        return self.history[-1][1] if self.history else None

    @property
    def best(self) -> tuple[int, dict[str, float]] | None:
        """The entry of the history whose weights are written: without a task, the last."""

        def rank(entry: tuple[int, dict[str, float]]) -> tuple[float, float]:
            return -entry[1]["accuracy"] if self.task == "classify" else 0, np.nan_to_num(entry[1]["loss"], nan=np.inf)

        trained = [entry for entry in self.history if entry[0]]
        return min(trained if self.task else trained[-1:], key=rank, default=None)

    @property
    def is_of_language(self) -> bool:
        return self.task in ("lm", "masked-lm")

    @property
    def scoring_size(self) -> int:
        """A language model's scores are so large that they are fetched for one row on each rank."""
        one_each = self.replicas.size if self.replicas else 1
        return one_each if self.is_of_language and not self.batching.is_fixed else self.batching.size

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
            most = self.batching.size if self.batching.is_fixed else min(self.batching.size, len(dataset))
            size = -(-most // (self.replicas.size if self.replicas else 1))
            for start in range(0, len(suspects), size):
                rows = np.resize(suspects[start : start + size], size)
                with naming_rows(dataset, rows[: len(suspects) - start]):
                    self.trainer.evaluate(dataset.batch(rows), outputs=())

    def run(self) -> Iterator[int]:
        """Yields after each step: the number of the epoch if that step ended one or the run, else zero."""
        if self.position >= self.total_steps or (self.is_of_language and not self.position):
            self._score()
        while self.position < self.total_steps:
            epoch, done = divmod(self.position, self.steps_per_epoch)
            shuffle = np.random.default_rng([self.seed, epoch])
            batches = self.training.batches(self.batching.size, shuffle, whole=self.batching.drops)
            for chosen in batches[done : done + self.total_steps - self.position]:
                rows = self.own(self.batching.filled(chosen, self.training))
                with naming_rows(self.training, rows):
                    self.last_outputs = self.trainer.step(self.training.batch(rows))
                self.losses.append(float(self.last_outputs.pop("loss")))
                self.position += 1
                is_last = self.position in (self.total_steps, (epoch + 1) * self.steps_per_epoch)
                if is_last:
                    self._score()
                yield epoch + 1 if is_last else 0

    def _score(self) -> None:
        if self.validation:
            self.history = [entry for entry in self.history if entry[0] != self.position]
            self.history.append((self.position, self.validate(self.validation)))
            if self.task and self.is_leader and self.best == self.history[-1]:
                self._best_weights.keep()

    def finish(self, output: Path) -> dict[str, Any]:
        """Write the model, and return the result."""
        position, metrics = self.best or (self.position, None)
        result: dict[str, Any] = {"steps": self.trainer.step_count, "skipped_steps": self.trainer.skipped_steps}
        result |= {"loss": self.recent_loss, "validation": metrics, "output": str(output)}
        if self.is_leader:
            if position != self.position:
                self._best_weights.restore()
            self.trainer.export(output)
        if self.task:
            result |= {"best_step": position, "curve": str(curve := output.with_suffix(".loss.svg"))}
            result |= {"validation_before": before} if (before := dict(self.history).get(0)) else {}
        if self.task and self.is_leader:
            with replacing(curve) as file:
                held_out = [(at, each["loss"]) for at, each in self.history]
                file.write(draw_curve(self.losses, self.position, held_out).encode())
        return result

    def validate(self, dataset: Dataset) -> dict[str, float]:
        """The loss as if the whole dataset were one batch and, for classes, the share of labels predicted."""
        loss, total, weight, correct, counted = self.loss, 0.0, 0.0, 0, 0
        for chosen in dataset.batches(self.scoring_size, whole=self.batching.drops):
            rows = self.own(np.resize(chosen, self.scoring_size) if self.batching.is_fixed else chosen)
            batch, share = dataset.batch(rows), float(len(self.own(chosen)))
            if isinstance(loss, ClassLoss) and share < len(rows):  # the repeats that fill a fixed batch
                batch[str(loss.labels)][int(share) :] = loss.ignore_index
            with naming_rows(dataset, rows):
                results = self.trainer.evaluate(batch, [loss.tensor] if isinstance(loss, ClassLoss) else ())
            if isinstance(loss, ClassLoss):
                predicted, labels = loss.predictions(results.pop(loss.tensor), batch[str(loss.labels)])
                correct, counted, share = correct + int((predicted == labels).sum()), counted + len(labels), len(labels)
            total, weight = total + float(results["loss"]) * share, weight + share
        total, weight, correct, counted = np.sum(self.of_all_ranks((total, weight, correct, counted)), axis=0).tolist()
        metrics = {"loss": total / max(weight, 1)}
        if isinstance(loss, ClassLoss):
            metrics["accuracy"] = correct / max(counted, 1)
        if self.is_of_language:
            metrics["perplexity"] = math.exp(min(metrics["loss"], 700))
        return metrics | {"rmse": math.sqrt(metrics["loss"])} if self.task == "regress" else metrics
