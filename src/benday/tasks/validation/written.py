"""The validation loss of a model as it was written, where writing has rounded its weights."""

import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benday.api.trainer import Trainer, parts_of
from benday.base.errors import Error
from benday.base.progress import activity
from benday.data.collation.dataset import Dataset
from benday.distributed.ranks import Ranks
from benday.models.exporting import OutputFormat
from benday.models.loading import load
from benday.runtime.training.parameters import AnyLoss
from benday.runtime.training.settings import TrainerSettings
from benday.tasks.jobs.packing import packed_if_faster
from benday.tasks.task import Task
from benday.tasks.validation.evaluator import Evaluator
from benday.tasks.validation.scoring import observe, validate


class WrittenScore(NamedTuple):
    """How a run's output does on the validation set."""

    dtype: str
    loss: float | None  # None if it could not be scored
    warnings: list[str]


def score_written(
    path: Path, format: OutputFormat, evaluator: Evaluator, loss: AnyLoss, validation: Dataset | None, task: Task
) -> WrittenScore | None:
    """Load a run's output and score it, on this rank alone. Return None if nothing was rounded or can be scored.

    `evaluator` and `loss` are those of the run. A failure is only a warning, since the output is there.
    """
    if not format.is_lossy or not validation:
        return None
    parts_of(evaluator.trainer).step.engine.release_arena()
    batching = replace(evaluator.batching, size=max(evaluator.batching.size // evaluator.ranks.size, 1))
    given = evaluator.settings
    settings = TrainerSettings(trainable=(), micro_batches=given.micro_batches, **vars(given.machine))
    try:
        with activity(f"Scoring {path.name}"):
            model = task.for_batches(load(path))
            trainer = Trainer(model, loss, **vars(settings))
            of_written = replace(evaluator, trainer=trainer, settings=settings, batching=batching, ranks=Ranks())
            if evaluator.has_own_loss or evaluator.has_objective:
                found = validate(of_written, validation, task).metrics["loss"]
            else:  # this spares the task's other metrics, which may have to generate
                found = observe(of_written, packed_if_faster(model, validation, batching.size, 1), task)[0]["loss"]
    except (Error, MemoryError) as error:
        return WrittenScore(format.dtype, None, [f"The output could not be scored in {format.dtype}: {error}"])
    if not math.isfinite(found):
        warning = f"In {format.dtype}, the validation loss is {found}. Write a wider type."
        return WrittenScore(format.dtype, None, [warning])
    return WrittenScore(format.dtype, found, [])
