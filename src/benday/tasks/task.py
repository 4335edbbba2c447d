"""What a task decides. Each file of `kinds/` holds one subclass, and the rest of this package is the same for all."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from benday.api.runner import Runner
from benday.base.errors import ModelError
from benday.data.collation.audio import AudioDataset
from benday.data.collation.batching import Batching
from benday.data.collation.dataset import Dataset
from benday.data.collation.texts import TextDataset
from benday.ir.types import FLOAT64, Array
from benday.models.model import Model
from benday.runtime.machine import Machine
from benday.tasks.config.task_config import TaskConfig
from benday.tasks.heads.head import Head, ModelWithHead
from benday.tasks.task_data import TaskData
from benday.tasks.task_metrics import TaskMetrics
from benday.tasks.validation.evaluator import Evaluator
from benday.training.losses.built_in import CrossEntropy, Loss
from benday.training.losses.objectives import Objective

Columns = dict[str, list[Any]]
#: For each batch: the numbers of its rows, and the logits of those rows.
Scored = Iterator[tuple[Array, Array]]


@dataclass(frozen=True)
class Defaults:
    """The hyperparameters that a task uses where the user gives none."""

    batch_size: int
    learning_rate: float
    fewest_steps: int  # small data gets more epochs, to reach this many
    most_epochs: int
    head_factor: float = 1  # the least ratio of a new head's learning rate to the rest's
    lora_learning_rate: float = 1e-3  # the least that adapters get


class StepBatch(NamedTuple):
    """A batch that a task has made from the present weights, and what it found on the way."""

    arrays: dict[str, Array]
    metrics: dict[str, float]
    sample: dict[str, Any]  # one of its rows, for the log


class Inference(NamedTuple):
    """What a task is given to make its predictions in a way of its own."""

    dataset: Dataset
    runner: Runner  # of the task's `outputs_to_predict`
    batching: Batching
    advance: Callable[[int], None]  # to be told how many more rows are done
    notes: list[str]  # for the user, to be added to


Predictor = Callable[[Inference], Columns]

#: Defining a subclass of `Task` with a `name` adds it, in a plugin too.
TASKS: list[type["Task"]] = []


class Task:
    """A task names its data and its metrics, and gives its head, loss, defaults and predictions.

    This class itself stands for no task: the model trains and runs as it is.
    """

    name: ClassVar[str | None] = None  # as in --task
    losses: ClassVar[tuple[str, ...]] = ("cross-entropy",)  # what --loss may choose; the first is the default
    is_regression: ClassVar[bool] = False  # otherwise a logit of minus infinity only rules a class out
    needs_float32: ClassVar[bool] = False  # its outputs may need more than bfloat16's three digits
    writes_text: ClassVar[bool] = False  # its predictions are generated after the rows' tokens
    #: It needs no labels, and scores the whole vocabulary at each token. That is too much to fetch for many rows.
    is_of_language: ClassVar[bool] = False
    reads_chats: ClassVar[bool] = False  # through the model's chat template
    takes_own_metrics: ClassVar[bool] = True  # one output of its model holds each row's whole prediction
    has_dropout: ClassVar[bool] = True
    samples_its_batches: ClassVar[bool] = False  # so that `step_batch` makes them
    written_as: ClassVar[str | None] = None  # the task that the tuned model is for, if that is another
    options_taken: ClassVar[tuple[str, ...]] = ()  # of `TaskOptions`
    is_variant: ClassVar[bool] = False  # it is not listed, and only `for_model` of the task with its name chooses it
    data_class: ClassVar[type[TaskData]] = TaskData
    metrics_class: ClassVar[type[TaskMetrics]] = TaskMetrics

    def __init_subclass__(cls) -> None:
        if vars(cls).get("name") and not cls.is_variant:
            TASKS.append(cls)

    @classmethod
    def for_model(cls, model: Model) -> type["Task"]:
        """Return the class that does this task for that model."""
        return cls

    def __init__(self, task_config: TaskConfig) -> None:
        self.task_config = task_config
        self.data = self.data_class(task_config)
        self.metrics = self.metrics_class(self.data)

    def with_head(self, head: Head, training: Dataset) -> ModelWithHead:
        """Return the model, ending in the tensor that the loss scores."""
        raise NotImplementedError

    def loss(self, kind: str, training: Dataset) -> Loss:
        """Return the loss to score by and, unless there is an `objective`, to train with. `kind` is one of `losses`."""
        return CrossEntropy(self.task_config.output)

    def objective(self, training: Dataset) -> Objective | None:
        """Return what trains in the place of `loss`, if anything does."""
        return None

    def for_batches(self, model: Model) -> Model:
        """Return a model that has been loaded anew, with any further inputs that this task's batches have."""
        return model

    def set_up(self, evaluator: Evaluator) -> None:
        """Before any batch is drawn, learn where and how the trainer computes."""

    def score_start(self, evaluator: Evaluator, dataset: Dataset) -> None:
        """Before the first step, and before a resume, fill in what the dataset needs of the starting model."""

    def step_batch(self, evaluator: Evaluator, dataset: Dataset, rows: Array, key: tuple[int, int]) -> StepBatch:
        """Sample a step's batch for this rank's rows. `key` is the run's seed and the number of the step."""
        raise NotImplementedError

    def completed(self, batch: dict[str, Array]) -> dict[str, Array]:
        """Return a batch of the dataset with any further arrays that the objective reads."""
        return batch

    def stand_in_batch(self, dataset: Dataset, rows: Array) -> dict[str, Array]:
        """Return a batch with all arrays and shapes of a step's, without sampling."""
        return self.completed(dataset.batch(rows))

    def defaults(self, training: Dataset) -> Defaults:
        """Return the defaults for sound, texts, tables or arrays. Those for images depend on the model alone."""
        if isinstance(training, AudioDataset):
            return Defaults(8, 1e-4, 150, 10)
        if isinstance(training, TextDataset):
            return Defaults(16, 1e-4, 100, 10)
        return Defaults(32, 1e-2 if self.task_config.columns else 1e-3, 1000, 200)

    def check(self, evaluator: Evaluator, model: Model, dataset: Dataset) -> None:
        """Before the first step, refuse a model that would train to no purpose."""

    @property
    def outputs_to_predict(self) -> tuple[str, ...]:
        """The outputs that predictions are made from, if not the one that the loss scores."""
        return ()

    def predictor(self, model: Model, machine: Machine) -> Predictor | None:
        """Return what makes the predictions, if they do not follow from each row's logits as in `predictions`."""
        return None

    def predictions(self, dataset: Dataset, scored: Scored) -> Columns:
        """Return the columns of predictions to write beside the input's."""
        batches = list(scored)
        row_shape, *other_shapes = {scores.shape[1:] for _, scores in batches}
        if other_shapes or sum(extent > 1 for extent in row_shape) > 1:
            raise ModelError(
                f"The output {self.task_config.output!r} is not one row of scores for each example. Write a .npz file."
            )
        ordered = in_row_order(batches).astype(FLOAT64)
        ordered = ordered.reshape(len(ordered), -1)
        return {"prediction": ordered[:, 0].tolist()} if ordered.shape[1] == 1 else self.columns_of(ordered)

    def columns_of(self, scores: Array) -> Columns:
        """Return the predicted class and a column for each score.

        The scores are shown as they are, since another model's may already be probabilities.
        """
        names = self.task_config.labels or list(map(str, range(scores.shape[1])))
        by_class = {f"score_{name}": column.tolist() for name, column in zip(names, scores.T, strict=True)}
        return {"prediction": [names[number] for number in scores.argmax(1)]} | by_class


def in_row_order(scored: Iterable[tuple[Array, Array]]) -> Array:
    """Join the outputs of all batches into one array, in the order of the dataset's rows."""
    rows, outputs = zip(*scored, strict=True)
    return np.asarray(np.concatenate(outputs)[np.argsort(np.concatenate(rows))])


def probabilities(logits: Array) -> Array:
    """Return the softmax over the last axis."""
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))
