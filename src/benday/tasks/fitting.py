"""Epochs of training over a dataset: how far they have come, and what they leave behind."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from benday.api.learner import Learner
from benday.base.errors import NonFiniteError
from benday.base.files import replacing
from benday.data.batching import Batching, naming_rows
from benday.data.dataset import Dataset
from benday.ir.types import Array
from benday.report.curve import draw_curve
from benday.tasks.best import BestWeights
from benday.tasks.description import Description
from benday.tasks.task import Task
from benday.tasks.validation import of_all_ranks, share_of, validate
from benday.training.losses import ClassLoss
from benday.training.recipe import SKIPPED, STEPS


@dataclass
class Fit:
    """A run of training, and how far it has come."""

    learner: Learner
    training: Dataset
    validation: Dataset | None
    batching: Batching
    total_steps: int
    seed: int = 0
    #: A run of a named task keeps its best epoch, and draws its loss.
    task: Task = field(default_factory=lambda: Task(Description()))
    position: int = 0  # how many batches have been used
    losses: list[float] = field(default_factory=list)
    history: list[tuple[int, dict[str, float]]] = field(default_factory=list)  # held-out metrics, by position
    last_outputs: dict[str, Array] = field(default_factory=dict)
    peak_rate: float | None = None  # of a task's schedule, if the user has chosen it
    is_complete: bool = False
    _least_loss: float = math.inf  # at the end of an epoch

    @property
    def is_leader(self) -> bool:
        return self.learner.recipe.rank == 0

    def own(self, rows: Array) -> Array:
        return share_of(rows, self.learner)

    def of_all_ranks(self, value: Any) -> list[Any]:
        return of_all_ranks(value, self.learner)

    def course(self) -> dict[str, object]:
        """All that decides its batches, updates and scores, by a name that users know."""
        return {
            "data": self.training.digest(),
            "batch size": self.batching.size,
            "seed": self.seed,
            "task": self.task.name,
            "training set": self.training.full_digest(),
            "validation set": self.validation.full_digest() if self.validation else None,
            "peak learning rate": self.peak_rate,
            **self.learner.settings(),
        }

    def agree(self) -> None:
        """Each rank has read its own command line and files."""
        if replicas := self.learner.replicas:
            with replicas.together():
                course = self.course() | {"number of steps": self.total_steps}
            for name, value in course.items():
                replicas.require_same(value, f"their {name}")

    @cached_property
    def kept(self) -> BestWeights:
        """Only the leader keeps any."""
        return BestWeights(self.learner)

    @property
    def chooses_best(self) -> bool:
        """Whether it writes its best epoch. Any other run writes its last, unless that fails."""
        return bool(self.task.name and self.validation)

    @property
    def metrics(self) -> dict[str, float] | None:
        return self.history[-1][1] if self.history else None

    @property
    def best(self) -> tuple[int, dict[str, float]] | None:
        """The entry of the history whose weights are written: without a task, the last."""

        def rank(entry: tuple[int, dict[str, float]]) -> tuple[float, float]:
            return self.task.shortfall(entry[1]), np.nan_to_num(entry[1]["loss"], nan=np.inf)

        trained = [entry for entry in self.history if entry[0]]
        return min(trained if self.task.name else trained[-1:], key=rank, default=None)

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
        loss = self.learner.loss
        ignored = [loss.ignore_index] if isinstance(loss, ClassLoss) else []
        for dataset in filter(None, (self.training, self.validation)):
            self.batching.count(dataset)
            suspects = dataset.extreme_rows([each for each in ignored if each])
            most = self.batching.size if self.batching.is_fixed else min(self.batching.size, len(dataset))
            size = -(-most // self.learner.recipe.ranks)
            for start in range(0, len(suspects), size):
                rows = np.resize(suspects[start : start + size], size)
                with naming_rows(dataset, rows[: len(suspects) - start]):
                    self.learner.evaluate(dataset.batch(rows), outputs=())

    def run(self) -> Iterator[int]:
        """Yields after each step: the number of the epoch if that step ended one or the run, else zero."""
        if self.position >= self.total_steps or (self.task.is_of_language and not self.position):
            self._score()
        while self.position < self.total_steps:
            epoch, done = divmod(self.position, self.steps_per_epoch)
            shuffle = np.random.default_rng([self.seed, epoch])
            batches = self.training.batches(self.batching.size, shuffle, whole=self.batching.drops)
            for chosen in batches[done : done + self.total_steps - self.position]:
                rows = self.own(self.batching.filled(chosen, self.training))
                with naming_rows(self.training, rows):
                    self.last_outputs = self.learner.step(self.training.batch(rows))
                self.losses.append(float(self.last_outputs.pop("loss")))
                self.position += 1
                self._refuse_skipping()

                is_last = self.position in (self.total_steps, (epoch + 1) * self.steps_per_epoch)
                if is_last:
                    self._score()
                yield epoch + 1 if is_last else 0
        self.is_complete = True

    def _refuse_skipping(self) -> None:
        if not self.learner.recipe.scaling:
            return
        skipped = self.learner.count(SKIPPED)
        if skipped > self.learner.count(STEPS) + self.total_steps - self.position:
            raise NonFiniteError(
                f"Most of its steps are skipped ({skipped:,} so far), since their gradients overflow. Give "
                "a smaller --loss-scale, or use --precision bfloat16."
            )

    def _score(self) -> None:
        # So that fetching scores, and merging adapters, add nothing to a step's peak:
        self.learner.engine.give_back_arena()
        self.learner.require_finite()
        loss = self.recent_loss
        if self.validation:
            metrics = validate(self.learner, self.validation, self.batching, self.task)
            if not math.isfinite(loss := metrics["loss"]):
                raise NonFiniteError(
                    f"The held-out loss is {loss}. Lower the learning rate, or look for very large values in "
                    f"{self.validation.name}."
                )
            self.history = [*(entry for entry in self.history if entry[0] != self.position), (self.position, metrics)]
        if self.chooses_best:
            is_best = self.best == self.history[-1]
        else:  # only in case a later epoch fails
            is_best = 0 < self.position < self.total_steps and loss < self._least_loss
        if is_best and self.is_leader:
            self._least_loss = loss
            self.kept.keep(self.position)

    def settle(self, distrusts_last: bool = False) -> int:
        """Put in place the weights that are to be written, and return their position."""
        if self.kept.position is None or not (self.chooses_best or distrusts_last):
            return self.position
        if self.kept.position != self.position:
            self.kept.restore()
        return self.kept.position

    def finish(self, output: Path) -> dict[str, Any]:
        """Write the model, and return the result."""
        position, metrics = self.best or (self.position, None)
        result: dict[str, Any] = {"steps": self.learner.count(STEPS), "skipped_steps": self.learner.count(SKIPPED)}
        result |= {"loss": self.recent_loss, "validation": metrics, "output": str(output)}
        if self.is_leader:
            self.settle()
            self.learner.export(output)
        if self.task.name:
            result |= {"best_step": position, "curve": str(curve := output.with_suffix(".loss.svg"))}
            result |= {"validation_before": before} if (before := dict(self.history).get(0)) else {}
        if self.task.name and self.is_leader:
            with replacing(curve) as file:
                held_out = [(at, each["loss"]) for at, each in self.history]
                file.write(draw_curve(self.losses, self.position, held_out).encode())
        return result
