"""Kahneman-Tversky optimization: desirable answers are to gain probability, and undesirable ones to lose it."""

from typing import cast

import numpy as np

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.collation.answers import AnswerPairs
from benday.data.collation.dataset import Dataset
from benday.data.collation.groups import MEMBERS
from benday.data.finding.source import DataSource
from benday.ir.types import Array
from benday.models.model import Model
from benday.tasks.kinds.dpo import AgainstReference, JudgedData, PreferenceMetrics
from benday.tasks.metrics.standard import Metrics
from benday.tasks.reading.preferences import read_verdicts
from benday.tasks.reading.reader import Reader
from benday.tasks.validation.evaluator import Evaluator
from benday.tasks.validation.log_probabilities import log_ratios
from benday.training.losses.objectives import Objective
from benday.training.losses.preferences import DESIRABLE, KahnemanTversky

#: KTO's authors advise that the two kinds of answer weigh within this ratio of each other.
MOST_IMBALANCE = 4 / 3


def _is_desirable(dataset: Dataset) -> Array:
    return np.asarray(cast(AnswerPairs, dataset).texts.arrays[DESIRABLE][dataset.arrays[MEMBERS][:, 0]])


class VerdictData(JudgedData):
    """Reads a prompt, an answer and a verdict on it from each row."""

    weights = 1.0, 1.0  # of a desirable answer and of an undesirable one

    def examples(self, reader: Reader, source: DataSource, with_labels: bool) -> Dataset:
        dataset = read_verdicts(reader, source)
        if not reader.is_fitted and len(np.unique(_is_desirable(dataset))) < 2:
            raise InputError(
                f"All answers of {dataset.name} have one verdict, and kto needs both. To learn good answers alone, "
                f"give {option('task', 'chat')}."
            )
        return dataset

    def weigh_classes(self, training: Dataset, model: Model, has_validation: bool) -> list[str]:
        good = int(_is_desirable(training).sum())
        rare, common = sorted((good, len(training) - good))
        if not rare or common / rare <= MOST_IMBALANCE:
            return []
        self.weights = (common / rare, 1.0) if good == rare else (1.0, common / rare)
        kind = "desirable" if good == rare else "undesirable"
        return [f"Only {rare:,} of the {len(training):,} answers are {kind}, so each weighs {common / rare:.2f} times."]


class VerdictMetrics(PreferenceMetrics):
    """An answer is rightly judged if its reward is on its verdict's side of the KL divergence's."""

    data: VerdictData

    def scored(self, evaluator: Evaluator, dataset: Dataset) -> tuple[Metrics, Array]:
        own, mismatched = log_ratios(evaluator, cast(AnswerPairs, dataset)).T
        is_desirable, divergence = _is_desirable(dataset), max(float(mismatched.mean()), 0.0)
        gains = self.data.beta * (own - divergence) * np.where(is_desirable, 1, -1)
        losses = np.exp(-np.logaddexp(0, gains)) * np.where(is_desirable, *self.data.weights)
        metrics: Metrics = {"loss": float(losses.mean()), "accuracy": float(np.mean(gains > 0))}
        chosen, rejected = (
            self.data.beta * float(own[side].mean()) if side.any() else 0.0 for side in (is_desirable, ~is_desirable)
        )
        rewards = {"margin": chosen - rejected, "chosen_reward": chosen, "rejected_reward": rejected}
        return metrics | rewards | {"kl": divergence}, losses


class Kto(AgainstReference):
    """The task `kto`: preference tuning from single answers that are each marked as good or bad."""

    name = "kto"
    data_class = VerdictData
    metrics_class = VerdictMetrics
    data: VerdictData

    def objective(self, training: Dataset) -> Objective:
        return KahnemanTversky(self.task_config.output, self.data.beta, *self.data.weights)
