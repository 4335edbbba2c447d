"""A run's validation scores, and which of them decides the weights that are written."""

import math
from typing import NamedTuple

from benday.tasks.metrics.standard import Metrics, without_details
from benday.tasks.task import Task
from benday.tasks.validation.best_step import is_worse_beyond_noise


class BestMetric(NamedTuple):
    """The metric by which the user wants the best step chosen."""

    name: str
    is_maximized: bool

    def to_minimize(self, metrics: Metrics) -> float:
        """Return a number that is least for the best metrics. A metric that is undefined counts as the worst."""
        value = metrics.get(self.name)
        if value is None or math.isnan(value):
            return math.inf
        return float(-value if self.is_maximized else value)

    def __str__(self) -> str:
        return f"{'highest' if self.is_maximized else 'lowest'} {self.name}"


class ValidationHistory:
    """The metrics of each validation, by the number of batches that had been used. Step 0 is before training."""

    def __init__(self, task: Task, chooses_best: bool, patience: int | None, best_metric: BestMetric | None) -> None:
        """Start an empty history. Unless the run `chooses_best`, its latest weights count as the best."""
        self._to_minimize = (best_metric or task.metrics).to_minimize
        self._chooses_best = chooses_best
        self._patience = patience
        self.metrics: dict[int, Metrics] = {}
        #: The latest step that is not worse than the top one beyond noise. Early stopping takes the top one itself.
        self.best_step: int | None = None
        self.top_errors: list[float] | None = None  # of the top step, on each fold of the validation set

    def sort_key(self, metrics: Metrics) -> tuple[float, float]:
        """Return a key that is least for the best metrics. The loss decides among equals."""
        loss = metrics["loss"]
        return self._to_minimize(metrics), math.inf if math.isnan(loss) else loss

    @property
    def top_step(self) -> int | None:
        """The step with the best score after any training, however small its lead."""
        trained = (step for step in self.metrics if step)
        return min(trained, key=lambda step: self.sort_key(self.metrics[step]), default=None)

    @property
    def best(self) -> Metrics | None:
        return None if self.best_step is None else self.metrics.get(self.best_step)

    @property
    def latest(self) -> Metrics | None:
        return next(reversed(self.metrics.values()), None)

    @property
    def has_lost_patience(self) -> bool:
        """Whether early stopping ends the run."""
        if not self._patience or (top_step := self.top_step) is None:
            return False
        return sum(step > top_step for step in self.metrics) >= self._patience

    def add(self, step: int, metrics: Metrics, errors: list[float] | None) -> None:
        """Record a score, and decide whether its weights take the place of the best."""
        self.metrics[step] = metrics
        if step and self.top_step == step:
            self.best_step, self.top_errors = step, errors
        elif step and (not self._chooses_best or self._is_within_noise_of_top(errors)):
            self.best_step = step
        for earlier in self.metrics.keys() - {0, step, self.best_step}:
            self.metrics[earlier] = without_details(self.metrics[earlier])

    def _is_within_noise_of_top(self, errors: list[float] | None) -> bool:
        if self._patience or not errors or not self.top_errors:
            return False
        return not is_worse_beyond_noise(errors, self.top_errors)
