"""Direct preference optimization: a chosen answer is to gain probability on a rejected one."""

from typing import ClassVar, cast

import numpy as np

from benday.base.arguments import positive_number
from benday.base.errors import InputError
from benday.data.collation.answers import AnswerPairs
from benday.data.collation.dataset import Dataset
from benday.data.finding.source import DataSource
from benday.ir.types import Array
from benday.models.model import Model
from benday.tasks.kinds.chat import ConversationTask
from benday.tasks.kinds.lm import NextTokenData
from benday.tasks.metrics.standard import Metrics
from benday.tasks.reading.preferences import read_pairs
from benday.tasks.reading.reader import Reader
from benday.tasks.task import Defaults
from benday.tasks.task_metrics import TaskMetrics
from benday.tasks.validation.evaluator import Evaluator
from benday.tasks.validation.log_probabilities import log_ratios, score_reference
from benday.training.losses.objectives import Objective
from benday.training.losses.preferences import DirectPreference

USUAL_BETA = 0.1


class JudgedData(NextTokenData):
    """The base of the data whose answers are judged, and not imitated."""

    reads_own_files = True
    usual_length = 1024

    @property
    def beta(self) -> float:
        return USUAL_BETA if self.options.beta is None else positive_number("beta", self.options.beta)

    def labels_in_arrays(self, dataset: Dataset, model: Model) -> Array:
        raise InputError(f"The task {self.task_config.name} reads a table of texts, and {dataset.name} has arrays.")


class PreferenceData(JudgedData):
    """Reads a prompt with a chosen and a rejected answer from each row."""

    def examples(self, reader: Reader, source: DataSource, with_labels: bool) -> Dataset:
        return read_pairs(reader, source)


class PreferenceMetrics(TaskMetrics):
    """An answer's reward is beta times its gain in log-probability over the reference model."""

    data: JudgedData

    def scored(self, evaluator: Evaluator, dataset: Dataset) -> tuple[Metrics, Array]:
        chosen, rejected = (self.data.beta * log_ratios(evaluator, cast(AnswerPairs, dataset))).T
        losses = np.logaddexp(0, rejected - chosen)
        by_row = {"loss": losses, "accuracy": chosen > rejected, "margin": chosen - rejected}
        by_row |= {"chosen_reward": chosen, "rejected_reward": rejected}
        return {name: float(values.mean()) for name, values in by_row.items()}, losses

    def warnings(self, metrics: Metrics) -> list[str]:
        return [] if metrics["margin"] > 0 else ["The model favours the good answers no more than it did before."]


class JudgedAnswers(ConversationTask):
    """The base of the tasks that tune a chat model by judgements of its answers."""

    written_as = "chat"
    takes_own_metrics = False
    has_dropout = False


class AgainstReference(JudgedAnswers):
    """The base of the tasks that hold the model near a reference, which is the model that they start with."""

    options_taken: ClassVar[tuple[str, ...]] = ("beta",)
    data: JudgedData

    def score_start(self, evaluator: Evaluator, dataset: Dataset) -> None:
        score_reference(evaluator, cast(AnswerPairs, dataset))

    def defaults(self, training: Dataset) -> Defaults:
        return Defaults(4, 1e-5, 1, 1, lora_learning_rate=3e-4)


class Dpo(AgainstReference):
    """The task `dpo`: direct preference optimization."""

    name = "dpo"
    data_class = PreferenceData
    metrics_class = PreferenceMetrics

    def objective(self, training: Dataset) -> Objective:
        return DirectPreference(self.task_config.output, self.data.beta)
