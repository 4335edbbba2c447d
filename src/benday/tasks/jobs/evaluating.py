"""A model's metrics on labelled data, as training reports them for its validation rows."""

import math
import warnings
from typing import Any

from benday.api.trainer import Trainer
from benday.base.errors import ModelError, NonFiniteError
from benday.data.collation.batching import Batching
from benday.data.finding.finder import Data, find_source
from benday.data.finding.splits import TEST
from benday.distributed.ranks import Ranks
from benday.formats.onnx.reading import Source
from benday.models.loading import load
from benday.models.model import Model
from benday.runtime.machine import Machine
from benday.runtime.training.settings import Names, TrainerSettings
from benday.tasks.config.model_tasks import task_config_for_use
from benday.tasks.config.processors import text_settings
from benday.tasks.jobs.predicting import fills_masks, for_embedding
from benday.tasks.jobs.preparing import loss_for
from benday.tasks.metrics.standard import Metrics
from benday.tasks.reading.files import read_examples, takes_images
from benday.tasks.reading.reader import Reader
from benday.tasks.validation.evaluator import Evaluator
from benday.tasks.validation.scoring import validate


def scored(
    model: Model, data: Data, batch_size: int | None, machine: Machine, **reading: Any
) -> tuple[Metrics, list[str], list[str]]:
    """Return the metrics, notes on reading the data, and warnings about the result."""
    notes: list[str] = []
    source = find_source(data, TEST, takes_images(model), notes)
    model = model if fills_masks(model) else for_embedding(model, source)
    task_config = task_config_for_use(model)
    if not task_config.name and not source.is_arrays:
        raise ModelError(
            "The model does not say what its task is. Score one that Benday has tuned or a pretrained one with a "
            "head, or give a .npz file."
        )
    if task_config.text and (tokenizer := reading.get("tokenizer")):
        task_config.text = text_settings(model, task_config.text, tokenizer, None, task_config.text.max_length)
    reader = Reader(model, task_config, **reading)
    reader.is_fitted = reader.task.data.is_fitted = True
    dataset, task = read_examples(reader, source, with_labels=True), reader.task
    reader.note_unused_options()
    dataset.arrange(passes=1)
    usual = min(task.defaults(dataset).batch_size, len(dataset))
    batching = Batching.choose(model.inputs, batch_size, 1, usual, True)
    settings = TrainerSettings(trainable=(), device=machine.device, threads=machine.threads)
    loss = loss_for(model, task, dataset, None)
    trainer = Trainer(model, loss, trainable=(), device=machine.device, threads=machine.threads)
    metrics = validate(Evaluator(trainer, loss, settings, batching, Ranks()), dataset, task).metrics
    if not math.isfinite(metrics["loss"]):
        raise NonFiniteError(f"The loss is {metrics['loss']}. Look for very large values in {dataset.name}.")
    return metrics, [*model.inference_warnings, *notes, *reader.notes], task.metrics.warnings(metrics)


def evaluate(
    model: Model | Source,
    data: Data,
    *,
    text: Names | None = None,
    label: Names | None = None,
    encoding: str | None = None,
    batch_size: int | None = None,
    device: str = "cpu",
    threads: int | None = None,
) -> Metrics:
    """Return what `benday evaluate --json` prints: the task's metrics, keyed as in `finetune`'s `"validation"`."""
    model = model if isinstance(model, Model) else load(model)
    metrics, notes, _ = scored(
        model, data, batch_size, Machine(device, threads), text=text, label=label, encoding=encoding
    )
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return metrics
