"""What the tasks share that predict tokens of the text itself."""

import math
from typing import ClassVar

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.collation.dataset import Dataset
from benday.data.collation.text_inputs import TextInputs
from benday.data.collation.texts import TOKENS
from benday.data.processors.text import TextSettings
from benday.formats.pretrained import HeadKind
from benday.ir.types import FLOAT64, Array
from benday.models.model import Model
from benday.tasks.heads.head import Head, ModelWithHead
from benday.tasks.metrics.standard import Metrics
from benday.tasks.task import Columns, Defaults, Scored, Task, probabilities
from benday.tasks.task_data import TaskData
from benday.tasks.task_metrics import TaskMetrics


class LanguageData(TaskData):
    """The data of a language model, which needs no labels but checks any that come with arrays of ids."""

    usual_length = 128
    most_validation_rows = 256

    def labels_in_arrays(self, dataset: Dataset, model: Model) -> Array:
        labels, ids = dataset.arrays["labels"], dataset.arrays.get(TextInputs(model.inputs).ids)
        if ids is not None and labels.shape != ids.shape:
            raise InputError(
                f"The 'labels' of {dataset.name} have the shape {list(labels.shape)}, and {self.task_config.name} "
                f"takes one for each token. Remove them, or choose another {option('task')}."
            )
        if ids is not None and (problem := self.fault_of(labels, ids)):
            raise InputError(f"The 'labels' of {dataset.name} {problem}. Remove them, and the task makes its own.")
        return labels

    def fault_of(self, labels: Array, ids: Array) -> str | None:
        """Return what is wrong with labels that came with the ids, or None if nothing is."""
        return None


class LanguageMetrics(TaskMetrics):
    """Perplexity, from the validation loss."""

    def compute(self, validation: Metrics, observed: Array) -> Metrics:
        return {"perplexity": math.exp(min(validation["loss"], 700))}

    def errors(self, observed: Array) -> Array:
        """Return the summed loss of each row, which is what validation observes."""
        return observed[:, 0]


class LanguageTask(Task):
    """The base of the tasks whose head has a logit for each token of the vocabulary."""

    is_of_language = True
    head_kind: ClassVar[HeadKind]
    data_class: ClassVar[type[TaskData]] = LanguageData
    metrics_class: ClassVar[type[TaskMetrics]] = LanguageMetrics

    def with_head(self, head: Head, training: Dataset) -> ModelWithHead:
        return head.for_language(self.head_kind)

    def defaults(self, training: Dataset) -> Defaults:
        return Defaults(4, 5e-5, 100, 3)

    def places_to_predict(self, dataset: Dataset, settings: TextSettings) -> list[int]:
        """Return, for each row, the position whose logits are the prediction."""
        raise NotImplementedError

    def predictions(self, dataset: Dataset, scored: Scored) -> Columns:
        settings, found = self.task_config.text, {}
        if settings is None or TOKENS not in dataset.arrays:
            raise InputError("A language model's predictions are made for text. For arrays, write a .npz file.")
        places = self.places_to_predict(dataset, settings)
        for rows, batch in scored:
            for row, logits in zip(rows, batch, strict=True):
                chances = probabilities(logits[places[row]].astype(FLOAT64))
                found[row] = settings.spelled(int(chances.argmax())), float(chances.max())
        return {
            name: [found[row][place] for row in sorted(found)] for place, name in enumerate(("prediction", "score"))
        }
