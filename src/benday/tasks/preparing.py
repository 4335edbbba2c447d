"""From a model and data files to what a trainer needs."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benday.base.arguments import whole_number
from benday.base.errors import InputError, suggest
from benday.base.files import PathLike
from benday.data.batching import Batching
from benday.data.dataset import Dataset
from benday.formats.onnx.document import Document
from benday.formats.onnx.reading import Source
from benday.importer.support import check_supported
from benday.ir.types import Array, is_float
from benday.models.lora import add_adapters
from benday.models.model import Model, document_of, load
from benday.tasks.catalog import all_tasks
from benday.tasks.description import Description
from benday.tasks.examples import Reader, is_arrays
from benday.tasks.heads import Headed
from benday.tasks.named_losses import loss_kind, loss_named
from benday.tasks.task import Task
from benday.training.losses import Loss

HELD_OUT_SHARE = 0.1

FEWEST_TO_SPLIT = 5
ALPHA_PER_RANK = 2  # as in `lora`'s defaults


@dataclass
class Setup:
    task: Task  # with no name, the model trains as it is, with no defaults of a task
    training: Dataset
    validation: Dataset | None
    new_head: list[str]
    has_adapters: bool
    seed: int
    files: list[PathLike]  # that the data came from


@dataclass
class Job:
    """A model made ready for a task, and its data. `prepare` makes it."""

    model: Model
    loss: Loss | str
    notes: list[str]  # what was found and done on the way
    _setup: Setup

    @property
    def labels(self) -> list[str]:
        """The name of each class, in the order of the scores."""
        return list(self._setup.task.description.labels)

    def batches(self, size: int, *, epoch: int = 0, held_out: bool = False) -> Iterator[dict[str, Array]]:
        """One shuffled pass over the training rows, or one over the held-out rows, for a loop of your own."""
        if dataset := self._setup.validation if held_out else self._setup.training:
            dataset.arrange(passes=1)
            shuffle = None if held_out else np.random.default_rng([self._setup.seed, epoch])
            yield from map(dataset.batch, dataset.batches(whole_number("size", size, 1, 2**31), shuffle))


def prepare(
    model: Model | Source,
    data: PathLike,
    *,
    task: str | None = None,
    validation: PathLike | float | None = None,
    text: str | None = None,
    label: str | None = None,
    tokenizer: PathLike | None = None,
    max_length: int | None = None,
    image_size: int | None = None,
    encoding: str | None = None,
    loss: str | None = None,
    lora: int | None = None,
    lora_targets: Iterable[str] | str | None = None,
    seed: int = 0,
) -> Job:
    """Read and check the data, and give the model the head that the task needs. docs/fine-tuning.md has the rules."""
    if task not in (None, *all_tasks()):
        raise InputError(f"There is no task {task!r}. {suggest(str(task), all_tasks())}")
    for name, value in (("max_length", max_length), ("image_size", image_size)):
        if value is not None:
            whole_number(name, value, 4, 2**20)
    if lora_targets and lora is None:
        raise InputError("LoRA's targets are given, but not its rank. Add it, as in --lora 8.")
    document = document_of(model if isinstance(model, Model) else load(model)).copy()
    described = Description.of(document)
    if not task and is_arrays(Path(data)):
        if any((text, label, tokenizer, max_length, image_size, encoding)):
            raise InputError("Without a task, arrays are fed as they are, so options for text and images have no use.")
        described = Description()
    else:
        check_supported(document, list(document.outputs)[:1], trains=True)
    if task and task != described.name:
        described = replace(described, name=task, labels=[])
    reader = Reader(document, described, text, label, tokenizer, max_length, image_size, encoding)
    reader.notes += [*document.repairs, *document.cautions]
    training = reader.read(Path(data), with_labels=True)
    chosen = reader.task
    head: list[str] = []
    new_head: list[str] = []
    if described.name:
        headed = _with_head(document, chosen, training, seed)
        document, described.output, head = headed.document, headed.output, headed.head
        new_head = head if headed.change else []
        reader.notes += filter(None, [headed.change, *chosen.notes(training)])
        described.store(document)
        validation = _usual_share(chosen, len(training)) if validation is None else validation
    training, held_out = _split(training, validation, seed, reader)
    reader.note_unused_options()
    if lora is not None:
        document = add_adapters(document, lora, ALPHA_PER_RANK * lora, lora_targets or None, spared=head)
    files = [each for each in (data, validation) if isinstance(each, str | os.PathLike)]
    setup = Setup(chosen, training, held_out, new_head, lora is not None, seed, files)
    return Job(Model(document), _loss(document, chosen, training, loss), reader.notes, setup)


def setup_of(job: Job) -> Setup:
    if not isinstance(job, Job):
        raise InputError(f"Expected what benday.prepare returns, not {type(job).__name__}. Call that first.")
    return job._setup


def _usual_share(task: Task, rows: int) -> float:
    return min(max(HELD_OUT_SHARE * rows, 1), task.most_held_out) / rows if rows >= FEWEST_TO_SPLIT else 0


def _task_loss(task: Task, training: Dataset, given: str | None) -> Loss:
    if (kind := loss_kind(given or task.losses[0])) not in task.losses:
        raise InputError(f"The task {task.name} trains with {' or '.join(task.losses)}, not {given!r}. Drop --loss.")
    return task.loss(kind, training)


def _loss(document: Document, task: Task, training: Dataset, given: str | None) -> Loss | str:
    if task.name:
        return _task_loss(task, training, given)
    labels = training.arrays.get("labels")
    by_labels = "mse" if labels is not None and is_float(labels.dtype) else "cross-entropy"
    loss = loss_named(given or by_labels, document, None if labels is None else labels.shape)
    if labels is None and not isinstance(loss, str):
        raise InputError(f"{training.name} has no array 'labels'. Add one, or name a loss tensor with --loss.")
    return loss


def _with_head(document: Document, task: Task, training: Dataset, seed: int) -> Headed:
    training.arrange(passes=1)
    sample = training.batch(np.zeros(Batching.choose(document.inputs, None, usual=2).size, int))
    return task.with_head(document, sample, training, seed)


def _split(
    training: Dataset, given: PathLike | float | None, seed: int, reader: Reader
) -> tuple[Dataset, Dataset | None]:
    """`given` is a file, a share to hold out, or zero for no validation."""
    try:
        share = float(given or 0)  # type: ignore[arg-type]
    except (ValueError, TypeError):
        return training, reader.read(Path(str(given)), with_labels=True)
    if not 0 <= share < 1:
        raise InputError(f"validation is {given}. Give a file, or a share from 0 up to 1.")
    return training.split(share, seed, by_class=reader.task.is_stratified) if share else (training, None)
