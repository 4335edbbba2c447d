"""How a task scores a model on the validation set, and chooses the best step."""

from collections.abc import Mapping
from typing import ClassVar

from benday.api.trainer import Trainer
from benday.data.collation.dataset import Dataset
from benday.ir.types import Array
from benday.tasks.metrics.standard import Metrics
from benday.tasks.task_data import TaskData
from benday.tasks.validation.evaluator import Evaluator


class TaskMetrics:
    """Validation collects what `observed` gives for each batch, and hands all of that to `compute`."""

    scores_tokens: ClassVar[bool] = True  # whether a language task reports the share of tokens that are right

    def __init__(self, data: TaskData) -> None:
        self.data, self.task_config = data, data.task_config

    @property
    def has_corrections(self) -> bool:
        return False

    def scored(self, evaluator: Evaluator, dataset: Dataset) -> tuple[Metrics, Array] | None:
        """Return the metrics with the loss, and each row's error, if the task scores a dataset in a way of its own."""
        return None

    def observed(self, scores: Array, batch: Mapping[str, Array]) -> Array | None:
        """Return what `compute` needs to know of each validation row, as a row of numbers."""
        return None

    def corrections(self, trainer: Trainer, observed: Array) -> dict[str, Array]:
        """Return values that suit the validation rows better, by parameter name.

        They are scored and written, but training never sees them.
        """
        return {}

    def compute(self, validation: Metrics, observed: Array) -> Metrics:
        """Return the metrics to add to the validation loss, and to the accuracy if the loss is over classes."""
        return {}

    def scores_answers(self, evaluator: Evaluator) -> bool:
        """Return whether some metrics take a run of their own, such as of generated text."""
        return False

    def of_answers(self, evaluator: Evaluator, dataset: Dataset) -> Metrics:
        return {}

    def to_minimize(self, metrics: Metrics) -> float:
        """Return the number by which the best step is chosen. The validation loss decides among equals."""
        return 0

    def errors(self, observed: Array) -> Array | None:
        """Return how wrong the model is on each validation row, to tell a real difference between steps from noise.

        With None, the step with the least `to_minimize` is kept, however small its lead.
        """
        return None

    def warnings(self, metrics: Metrics) -> list[str]:
        """Return what a user who reads those metrics must not miss."""
        return []
