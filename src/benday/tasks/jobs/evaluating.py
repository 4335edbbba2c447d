"""A model's metrics on labelled data, as training reports them for its validation rows."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from benday.api.trainer import Trainer
from benday.base.arguments import whole_number
from benday.base.errors import InputError, ModelError, NonFiniteError
from benday.base.files import PathLike
from benday.base.options import option
from benday.base.progress import activity, showing
from benday.data.collation.batching import Batching
from benday.data.collation.dataset import Dataset
from benday.data.finding.finder import Data, find_source
from benday.data.finding.source import DataSource
from benday.data.finding.splits import TEST
from benday.distributed.ranks import Ranks
from benday.formats.onnx.reading import Source
from benday.models.loading import load
from benday.models.model import Model
from benday.runtime.machine import Machine
from benday.runtime.training.settings import Names, TrainerSettings
from benday.tasks.catalog import all_tasks
from benday.tasks.config.model_tasks import task_config_for_use
from benday.tasks.config.processors import text_settings
from benday.tasks.config.task_config import TaskConfig
from benday.tasks.jobs.new_tokens import CAUSAL_TASKS
from benday.tasks.jobs.predicting import fills_masks, for_embedding
from benday.tasks.jobs.preparing import loss_for, prepare, setup_of
from benday.tasks.metrics.standard import Metrics
from benday.tasks.reading.files import media_of, read_examples
from benday.tasks.reading.reader import Reader
from benday.tasks.task import Task
from benday.tasks.validation.evaluator import Evaluator
from benday.tasks.validation.scoring import validate


class _ReadData(NamedTuple):
    """A model that ends as its task needs it to, and the rows to score it on."""

    model: Model
    task: Task
    dataset: Dataset
    notes: list[str]


def scored(
    model: Model, data: Data, task: str | None, batch_size: int | None, machine: Machine, **reading: Any
) -> tuple[Metrics, list[str], list[str]]:
    """Return the metrics, notes on reading the data, and warnings about the result.

    `reading` has the options that `prepare` and `Reader` share, such as `text`.
    """
    notes: list[str] = []
    with activity("Reading the data"):
        source = find_source(data, TEST, media_of(model), notes)
        read = _read(model, source, task, machine, reading)
    dataset = read.dataset
    dataset.arrange(passes=1)
    usual = min(read.task.defaults(dataset).batch_size, len(dataset))
    batching = Batching.choose(read.model.inputs, batch_size, 1, usual, True)
    settings = TrainerSettings(trainable=(), **vars(machine))
    loss = loss_for(read.model, read.task, dataset, None)
    with activity("Setting up the model"):
        trainer = Trainer(read.model, loss, **vars(settings))
    evaluator = Evaluator(trainer, loss, settings, batching, Ranks())
    read.task.set_up(evaluator)
    metrics = validate(evaluator, dataset, read.task).metrics
    if not math.isfinite(metrics["loss"]):
        raise NonFiniteError(f"The loss is {metrics['loss']}. Look for very large values in {dataset.name}.")
    return metrics, [*notes, *read.notes], read.task.metrics.warnings(metrics)


def _read(model: Model, source: DataSource, task: str | None, machine: Machine, reading: dict[str, Any]) -> _ReadData:
    """Read the data for the `task` that is given, or else for the model's own."""
    if task in all_tasks() and all_tasks()[str(task)].written_as:
        raise InputError(
            f"The metrics of {task} depend on the training job, so only `train` reports them, for its "
            f"{option('validation')}. To score this model's answers, give {option('task', 'chat')}."
        )
    as_it_is = model if fills_masks(model) else for_embedding(model, source)
    task_config = task_config_for_use(as_it_is)
    if task in CAUSAL_TASKS and task_config.name in CAUSAL_TASKS:  # these differ only in their data
        task_config = replace(task_config, name=task)
    if task not in (None, task_config.name):
        return _read_for_other_task(model, source, str(task), machine, reading)
    if not task_config.name and not source.is_arrays:
        raise ModelError(f"The model does not say what its task is. Name it with {option('task')}.")
    try:
        return _read_for_own_task(as_it_is, task_config, source, reading)
    except InputError as error:
        if task is None and task_config.name == "lm":  # the class of a language model does not say which it is for
            error.args = (f"{error}\nFor conversations or instructions, give {option('task', 'chat')}.",)
        raise


def _read_for_own_task(model: Model, task_config: TaskConfig, source: DataSource, reading: dict[str, Any]) -> _ReadData:
    """Read the data with the labels and the preprocessing that the model has recorded."""
    tokenizer, max_length = reading["tokenizer"], reading["max_length"]
    if max_length is not None:
        whole_number("max_length", max_length, 4, 2**20)
    if reading["chat_template_kwargs"] is not None and task_config.name != "chat":
        raise InputError(f"{option('chat_template_kwargs')} is for the task chat. Give {option('task', 'chat')}.")
    if task_config.text and (tokenizer or max_length):
        task_config.text = text_settings(model, task_config.text, tokenizer, max_length, task_config.text.max_length)
    reader = Reader(model, task_config, **reading)
    reader.is_fitted = reader.task.data.is_fitted = True
    dataset = read_examples(reader, source, with_labels=True)
    reader.note_unused_options()
    return _ReadData(reader.task.for_batches(model), reader.task, dataset, [*model.inference_warnings, *reader.notes])


def _read_for_other_task(
    model: Model, source: DataSource, task: str, machine: Machine, reading: dict[str, Any]
) -> _ReadData:
    """Read the data as training would, and refuse a task for which the model has no trained head."""
    job = prepare(model, source, task=task, validation=0, class_weights=False, device=machine.device, **reading)
    setup = setup_of(job)
    if set(setup.new_head) - set(job.model.trainable_tokens):
        raise ModelError(
            f"The model has no trained head for the task {task} with this data's labels, so its score would be that of "
            "a random one. Tune it with `benday train`, and evaluate the result."
        )
    return _ReadData(job.model, setup.task, setup.training, job.notes)


def evaluate(
    model: Model | Source,
    data: Data,
    *,
    task: str | None = None,
    text: Names | None = None,
    label: Names | None = None,
    tokenizer: PathLike | None = None,
    max_length: int | None = None,
    encoding: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | str | None = None,
    language: str | None = None,
    batch_size: int | None = None,
    device: str = "cpu",
    threads: int | None = None,
    memory_limit: int | str | None = None,
    progress: bool | None = None,
) -> Metrics:
    """Score a model on labelled data, and return the task's metrics, as `benday evaluate --json` prints them.

    With a `task`, it scores a model that has not been tuned for that, such as a language model on conversations.

    Args:
        model: A `Model`, or anything that `load` takes.
        data: Data in any form that `prepare` takes.
        progress: Whether to show progress. By default it is shown in a terminal or a notebook.
    """
    with showing(progress):
        metrics, notes, _ = scored(
            model if isinstance(model, Model) else load(model),
            data,
            task,
            batch_size,
            Machine(device, threads, memory_limit),
            text=text,
            label=label,
            tokenizer=tokenizer,
            max_length=max_length,
            encoding=encoding,
            chat_template_kwargs=chat_template_kwargs,
            language=language,
        )
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return metrics
