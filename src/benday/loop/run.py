"""Epochs of training over a dataset: how far they have come, and what they leave behind."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from benday.api.learner import Learner
from benday.base.errors import NonFiniteError
from benday.base.files import PathLike, replacing
from benday.base.sizes import ceil_divide
from benday.data.batching import Batching, naming_rows
from benday.data.dataset import Dataset
from benday.ir.types import Array
from benday.loop.callbacks.best_weights import BestWeights
from benday.models.exporting import Format
from benday.report.curve import draw_curve
from benday.tasks.description import Description
from benday.tasks.metrics import Metrics, without_details
from benday.tasks.selection import is_worse_beyond_noise
from benday.tasks.task import Task
from benday.tasks.validation import corrected, of_all_ranks, share_of, validate, validation_bytes
from benday.training.losses import ClassLoss
from benday.training.recipe import SKIPPED, STEPS

FEWEST_STEPS_BETWEEN_SCORES, STEPS_PER_HELD_OUT_BATCH = 200, 3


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
    history: list[tuple[int, Metrics]] = field(default_factory=list)  # held-out metrics, by position
    best_position: int | None = None  # of the validated weights that are to be written
    top_errors: list[float] | None = None  # of the `top` score, on each fold of the validation set
    cautions: list[str] = field(default_factory=list)  # about the run's past, for its result
    has_usual_precision: bool = False  # the user has named none
    last_outputs: dict[str, Array] = field(default_factory=dict)
    peak_rate: float | None = None  # of a task's schedule, if the user has chosen it
    patience: int | None = None  # how many scores in a row may be no better than the best
    scores_start: bool = False  # the model has a head that is worth comparing the result with
    signals: list[int] = field(default_factory=list)  # those that this rank has received
    stopped_by: int = 0  # the signal on which all ranks have agreed
    is_validating: bool = False
    is_complete: bool = False
    format: Format = "onnx"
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
            "batch size": self.batching.size,
            "seed": self.seed,
            "task": self.task.name,
            "training set": self.training.digest(),
            "validation set": self.validation.digest() if self.validation else None,
            "way of scoring (--shard-weights changes it)": self.task.scores_answers(self.learner),
            "peak learning rate": self.peak_rate,
            **self.learner.settings(),
        }

    def choose_format(self, format: Format, output: PathLike) -> None:
        """One that the model cannot be written in is refused now, and not after training."""
        self.format = format
        with self.learner.together():
            self.learner.exporter.check(output, format)

    def agree(self) -> None:
        """Each rank has read its own command line and files."""
        if replicas := self.learner.replicas:
            with replicas.together():
                course = self.course() | {"number of steps": self.total_steps, "patience": self.patience}
            for name, value in course.items():
                replicas.require_same(value, f"their {name}")

    @cached_property
    def kept(self) -> BestWeights:
        """Only the leader keeps any."""
        return BestWeights(self.learner)

    @property
    def chooses_best(self) -> bool:
        """Whether it writes its best epoch. Any other run writes its last, unless that fails."""
        return bool((self.task.name or self.patience) and self.validation)

    @property
    def metrics(self) -> Metrics | None:
        return self.history[-1][1] if self.history else None

    def _rank(self, metrics: Metrics) -> tuple[float, float]:
        loss = metrics["loss"]
        return self.task.shortfall(metrics), math.inf if math.isnan(loss) else loss

    @property
    def top(self) -> tuple[int, Metrics] | None:
        """The entry of the history with the best score after any training, however small its lead."""
        trained = [entry for entry in self.history if entry[0]]
        return min(trained, key=lambda entry: self._rank(entry[1]), default=None)

    @property
    def best(self) -> tuple[int, Metrics] | None:
        """The entry of the history whose weights are written.

        That is the latest that is not worse than the `top` one beyond noise. Early stopping takes the top one itself.
        """
        return next((entry for entry in self.history if entry[0] == self.best_position), None)

    @property
    def has_lost_patience(self) -> bool:
        top = self.patience and self.top
        return bool(top and sum(position > top[0] for position, _ in self.history) >= (self.patience or 0))

    def _is_due_within_epoch(self, done: int) -> bool:
        """A long epoch is cut into equal parts, none of which is short beside the time that scoring takes."""
        if not self.validation or not self.chooses_best:
            return False
        shortest = max(FEWEST_STEPS_BETWEEN_SCORES, STEPS_PER_HELD_OUT_BATCH * self.batching.count(self.validation))
        parts = self.steps_per_epoch // shortest
        return done * parts // self.steps_per_epoch > (done - 1) * parts // self.steps_per_epoch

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
            size = ceil_divide(most, self.learner.recipe.ranks)
            for start in range(0, len(suspects), size):
                rows = np.resize(suspects[start : start + size], size)
                with naming_rows(dataset, rows[: len(suspects) - start]):
                    self.learner.evaluate(dataset.batch(rows), outputs=())

    def run(self) -> Iterator[int]:
        """Yields after each step: the number of the epoch if that step ended one or the run, else zero.

        A signal ends it early, between steps.
        """
        if self.position >= self.total_steps or (self.scores_start and not self.position):
            self._score()
        while self.position < self.total_steps and not self.has_lost_patience:
            epoch, done = divmod(self.position, self.steps_per_epoch)
            shuffle = np.random.default_rng([self.seed, epoch])
            batches = self.training.batches(self.batching.size, shuffle, whole=self.batching.drops)
            batches = batches[done : done + self.total_steps - self.position]
            own = [self.own(self.batching.filled(each, self.training)) for each in batches]
            fed = self.training.in_epoch(self.seed, epoch).stream(own)
            for chosen, rows in zip(batches, own, strict=True):
                with naming_rows(self.training, rows):
                    self.last_outputs = self.learner.step(next(fed))
                self.losses.append(float(self.last_outputs.pop("loss")))
                self.position += 1
                self._refuse_skipping()

                is_last = self.position in (self.total_steps, (epoch + 1) * self.steps_per_epoch)
                is_scored = is_last or self._is_due_within_epoch(self.position - epoch * self.steps_per_epoch)
                if is_scored:
                    self._score()
                if self.position == self.total_steps and not self.validation:
                    self._try_last_update(chosen)
                yield epoch + 1 if is_last else 0
                if is_scored and self.has_lost_patience:
                    break
                if self.position < self.total_steps and self.should_stop():
                    return
        self.is_complete = True

    def should_stop(self) -> bool:
        self.stopped_by = int(max(self.of_all_ranks(max(self.signals, default=0))))
        return bool(self.stopped_by)

    def _try_last_update(self, rows: Array) -> None:
        """No step follows it, to show whether it has left weights so large that all scores overflow."""
        size = self.batching.size if self.batching.is_fixed else min(self.batching.size, len(self.training))
        batch = self.training.batch(np.resize(rows, ceil_divide(size, self.learner.recipe.ranks)))
        if not math.isfinite(loss := float(self.learner.evaluate(batch, outputs=())["loss"])):
            raise NonFiniteError(f"The loss of its last weights is {loss}. Lower the learning rate.")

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
        self.learner.engine.release_arena()
        self.learner.require_finite()
        if self.validation and self.position and self.task.has_corrections and self.peak_rate != 0:
            with corrected(self.learner, self.validation, self.batching, self.task):
                self._score_as_it_is()
        else:
            self._score_as_it_is()

    def _score_as_it_is(self) -> None:
        loss = self.recent_loss
        if self.validation:
            self.is_validating = True
            try:
                metrics, errors = validate(self.learner, self.validation, self.batching, self.task)
            finally:
                self.is_validating = False
            if not math.isfinite(loss := metrics["loss"]):
                raise NonFiniteError(
                    f"The held-out loss is {loss}. Lower the learning rate, or look for very large values in "
                    f"{self.validation.name}."
                )
            self.history = [*(entry for entry in self.history if entry[0] != self.position), (self.position, metrics)]
            self._choose_best(errors)
            shown = (0, self.position, self.best_position)
            self.history = [(at, each if at in shown else without_details(each)) for at, each in self.history]
        if self.chooses_best:
            is_best = self.best_position == self.position
        else:  # only in case a later epoch fails
            is_best = 0 < self.position < self.total_steps and loss < self._least_loss
        if is_best and self.is_leader:
            self._least_loss = loss
            self.kept.keep(self.position)

    def _choose_best(self, errors: list[float] | None) -> None:
        """Decide whether the weights that have just been scored take the place of the best."""
        if not self.position:
            return
        if self.top == self.history[-1]:
            self.best_position, self.top_errors = self.position, errors
        elif not self.chooses_best:
            self.best_position = self.position
        elif errors and self.top_errors and not self.patience:
            is_worse = is_worse_beyond_noise(errors, self.top_errors)
            self.best_position = self.best_position if is_worse else self.position

    def bytes_needed(self) -> int:
        """Return the memory of the largest batch of training or validation."""
        learner, batching = self.learner, self.batching
        rows = self.own(batching.filled(self.training.batches(batching.size)[0], self.training))
        of_step = learner.bytes_needed(learner.step_request, self.training.batch(rows))
        return max(of_step, validation_bytes(learner, self.validation, batching, self.task) if self.validation else 0)

    def settle(self, distrusts_last: bool = False) -> int:
        """Put in place the weights that are to be written, and return their position."""
        if self.kept.position is None or not (self.chooses_best or distrusts_last):
            return self.position
        if self.kept.position != self.position or self.task.has_corrections or distrusts_last:
            self.kept.restore()
        return self.kept.position

    def _whole_history(self) -> list[dict[str, Any]]:
        """An entry for each epoch and each score, with the mean loss of the steps since the one before."""
        scores, first = dict(self.history), self.position - len(self.losses)  # a resume has only the latest losses
        ends = sorted({*scores, *range(self.steps_per_epoch, self.position, self.steps_per_epoch), self.position})
        entries = []
        for start, end in pairwise([0, *ends]):
            losses = list(filter(math.isfinite, self.losses[max(start - first, 0) : max(end - first, 0)]))
            entry = {"step": end, "epoch": end / self.steps_per_epoch, "loss": fmean(losses) if losses else None}
            entries.append(entry | {"validation": without_details(scores[end]) if end in scores else None})
        return entries

    def _chosen_on_validation(self) -> list[str]:
        """Return what the validation set has decided about the written model, which flatters its figures."""
        chosen = []
        if self.best and self.best[0] < self.position:
            chosen.append("step")
        if self.best and self.task.has_corrections and self.peak_rate != 0:
            chosen.append("bias")
        return chosen

    def _doubts(self, metrics: Metrics | None) -> list[str]:
        before = dict(self.history).get(0)
        doubts = [*self.cautions, *(self.task.doubts(metrics) if metrics else ())]
        if metrics and before and self._rank(metrics) >= self._rank(before):
            doubts.append("The model does no better than before tuning.")
        return doubts

    def finish(self, output: Path) -> dict[str, Any]:
        """Write the model, and return the result."""
        position, metrics = self.best or (self.position, None)
        result: dict[str, Any] = {"steps": self.learner.count(STEPS), "skipped_steps": self.learner.count(SKIPPED)}
        result |= {"loss": self.recent_loss, "validation": metrics, "output": str(output)}
        result |= {"history": self._whole_history(), "cautions": self._doubts(metrics)}
        result |= {"chosen_on_validation": self._chosen_on_validation()} if metrics else {}
        result |= {"stopped_early": self.position < self.total_steps} if self.patience else {}
        result |= {"best_step": position} if self.chooses_best else {}
        curve = output.with_name(f"{output.stem if self.format == 'onnx' else output.name}.loss.svg")
        if self.task.name:
            result |= {"best_step": position, "curve": str(curve)}
            result |= {"validation_before": before} if (before := dict(self.history).get(0)) else {}
        with self.learner.together():
            if self.is_leader:
                self.settle()
                self.learner.export(output, self.format)
            if self.task.name and self.is_leader:
                with replacing(curve) as file:
                    held_out = [(at, each["loss"]) for at, each in self.history]
                    file.write(draw_curve(self.losses, self.position, held_out).encode())
        return result
