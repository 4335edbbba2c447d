"""A run of training: what it is to do, and how far it has come."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from benday.api.trainer import Trainer, parts_of
from benday.data.collation.batching import Batching
from benday.data.collation.dataset import Dataset
from benday.distributed.ranks import Ranks
from benday.ir.types import Array
from benday.loop.history import BestMetric, ValidationHistory
from benday.loop.pace import Pace
from benday.loop.recipe import Recipe
from benday.loop.schedules import LearningRates, ScheduleRecord
from benday.tasks.config.task_config import TaskConfig
from benday.tasks.task import Task
from benday.tasks.validation.evaluator import Evaluator
from benday.tasks.validation.own_metrics import OwnMetrics
from benday.tasks.validation.written import WrittenScore

FEWEST_STEPS_BETWEEN_SCORES, STEPS_PER_VALIDATION_BATCH = 200, 3


@dataclass
class Run:
    """The configuration and progress of one training run, which the loop and its callbacks share.

    Every rank has its own.
    """

    evaluator: Evaluator
    training: Dataset
    validation: Dataset | None
    total_steps: int
    #: The tensors that steps change: the parameters that train, and running statistics.
    changing_names: list[str]
    output: Path
    format: str = "onnx"
    dtype: str | None = None  # of the written weights, if the user has chosen it
    #: Loads the output and scores it, if writing has rounded its weights.
    score_output: Callable[[], WrittenScore | None] | None = None
    seed: int = 0
    #: A run of a named task keeps its best weights, and draws its loss.
    task: Task = field(default_factory=lambda: Task(TaskConfig()))
    peak_learning_rate: float | None = None  # of a task's schedule, if the user has chosen it
    schedule: ScheduleRecord = field(default_factory=ScheduleRecord)
    own_metrics: OwnMetrics | None = None
    best_metric: BestMetric | None = None  # in the place of the task's
    patience: int | None = None  # how many scores in a row may be no better than the best
    validates_start: bool = False  # the model has a head that is worth comparing the result with
    has_default_precision: bool = False  # the user has named none
    checkpoint: Path | bool = False  # its file, or whether to keep one beside the output
    log_dir: Path | None = None
    recipe: Recipe = field(default_factory=Recipe)

    # How far it has come:

    position: int = 0  # how many batches have been used
    losses: list[float] = field(default_factory=list)  # after a resume, only the latest
    last_outputs: dict[str, Array] = field(default_factory=dict)
    #: What the latest step has found beside its loss, such as a reward, and one of its rows if the task samples them.
    step_metrics: dict[str, float] = field(default_factory=dict)
    sample: dict[str, Any] | None = None
    is_sampling: bool = False  # answers to reward. The last step is complete, and the next has changed nothing
    warnings: list[str] = field(default_factory=list)  # about the run's past, for its result
    written_score: WrittenScore | None = None
    checkpoint_path: Path | None = None
    was_resumed: bool = False
    signals: list[int] = field(default_factory=list)  # those that this rank has received
    stopped_by: int = 0  # the signal on which all ranks have agreed
    wants_early_stop: bool = False  # a callback sets it, on any rank
    is_validating: bool = False
    is_complete: bool = False

    def __post_init__(self) -> None:
        self.history = ValidationHistory(self.task, self.chooses_best, self.patience, self.best_metric)
        #: Only with loss scaling can a step be skipped. A dynamic scale starts above 1.
        self.scales_loss = self.evaluator.settings.loss_scale is not None or self.trainer.loss_scale != 1
        self.learning_rates = LearningRates(self.trainer.optimizer)
        engine = parts_of(self.trainer).step.engine
        self.pace = Pace(self.training, lambda: engine.seconds_compiling)

    @property
    def trainer(self) -> Trainer:
        return self.evaluator.trainer

    @property
    def batching(self) -> Batching:
        return self.evaluator.batching

    @property
    def ranks(self) -> Ranks:
        return self.evaluator.ranks

    @property
    def chooses_best(self) -> bool:
        """Whether the run writes its best weights. Any other run writes its last, unless that fails."""
        return bool((self.task.name or self.patience or self.best_metric) and self.validation)

    @property
    def corrects_bias(self) -> bool:
        """Whether the task adjusts the weights that are scored and written, to suit the validation set."""
        return self.task.metrics.has_corrections and self.peak_learning_rate != 0

    @cached_property
    def steps_per_epoch(self) -> int:
        return self.batching.count(self.training)

    @cached_property
    def checks_per_epoch(self) -> int:
        """How often in an epoch the weights are checked and scored.

        A long epoch is cut into equal parts, none of which is short beside the time that validation takes.
        """
        if not self.validation or not self.chooses_best:
            return 1
        shortest = max(FEWEST_STEPS_BETWEEN_SCORES, STEPS_PER_VALIDATION_BATCH * self.batching.count(self.validation))
        return max(self.steps_per_epoch // shortest, 1)

    def checks_until(self, position: int) -> int:
        """Return how many parts of epochs have ended after that many batches."""
        return position * self.checks_per_epoch // self.steps_per_epoch

    def seconds_left(self, position: int) -> float | None:
        """Estimate the time for the steps and checks after that many batches, once a step has been timed."""
        steps = self.total_steps - position
        if not steps:
            return 0
        checks = self.checks_until(self.total_steps - 1) - self.checks_until(position) + 1  # one more ends the run
        return self.pace.seconds_for(steps, checks, self.batching.count(self.validation) if self.validation else 0)

    @property
    def recent_loss(self) -> float:
        """The mean loss over the last epoch's worth of steps."""
        finite = [loss for loss in self.losses[-self.steps_per_epoch :] if math.isfinite(loss)]
        return float(np.mean(finite)) if finite else math.nan

    def config(self) -> dict[str, object]:
        """Return what decides its batches and scores, by names that users know. Training checkpoints store it."""
        return {
            "batch size": self.batching.size,
            "seed": self.seed,
            "task": self.task.name,
            "training set": self.training.digest(),
            "validation set": self.validation.digest() if self.validation else None,
            "way of scoring (--shard-weights changes it)": self.task.metrics.scores_answers(self.evaluator),
            "peak learning rate": self.peak_learning_rate,
            "schedule or warmup": self.schedule.identity,
            "metric for the best step": str(self.best_metric) if self.best_metric else None,
        }

    def agree_on_stopping(self) -> None:
        """Tell all ranks of a signal that any has received, and of an early stop that any wants."""
        if self.ranks.size == 1 and not self.signals:
            return
        reports = self.ranks.all_gather((max(self.signals, default=0), self.wants_early_stop))
        self.stopped_by = int(max(signal for signal, _ in reports))
        self.wants_early_stop = any(wants_stop for _, wants_stop in reports)
