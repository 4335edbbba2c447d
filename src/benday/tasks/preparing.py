"""From a model and data files to what a trainer needs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benday.arguments import whole_number
from benday.data.dataset import Dataset
from benday.data.fitting import Batching
from benday.errors import InputError, suggest
from benday.files import PathLike
from benday.ir.types import Array
from benday.onnx_io.document import Document
from benday.onnx_io.lora import add_adapters
from benday.onnx_io.model import Model, document_of, load
from benday.onnx_io.reading import Source
from benday.onnx_io.support import check_supported
from benday.tasks.description import LANGUAGE_TASKS, TASKS, Task
from benday.tasks.examples import Reader, is_arrays
from benday.tasks.heads import Headed, with_row_head, with_token_head
from benday.training.losses import MSE, CrossEntropy, Loss

HELD_OUT_SHARE = 0.1
#: More would cost time after each epoch, and say little more.
MOST_HELD_OUT, MOST_HELD_OUT_BLOCKS = 2000, 256
FEWEST_TO_SPLIT = 5
MOST_CLASSES_SHOWN = 12


@dataclass
class Job:
    """A model made ready for a task, and its data. `prepare` makes it."""

    model: Model
    loss: Loss | str
    notes: list[str]  # what was found and done on the way
    _task: Task
    _training: Dataset
    _validation: Dataset | None
    _new_head: list[str]
    _has_adapters: bool
    _seed: int

    @property
    def labels(self) -> list[str]:
        """The name of each class, in the order of the scores."""
        return list(self._task.labels)

    def batches(self, size: int, *, epoch: int = 0, held_out: bool = False) -> Iterator[dict[str, Array]]:
        """One shuffled pass over the training rows, or one over the held-out rows, for a loop of your own."""
        if dataset := self._validation if held_out else self._training:
            dataset.arrange(passes=1)
            shuffle = None if held_out else np.random.default_rng([self._seed, epoch])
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
    lora: int | None = None,
    lora_targets: Iterable[str] | str | None = None,
    seed: int = 0,
) -> Job:
    """Read and check the data, and give the model the head that the task needs. docs/fine-tuning.md has the rules."""
    if task not in (None, *TASKS):
        raise InputError(f"There is no task {task!r}. {suggest(str(task), TASKS)}")
    for name, value in (("max_length", max_length), ("image_size", image_size)):
        if value is not None:
            whole_number(name, value, 4, 2**20)
    if lora_targets and lora is None:
        raise InputError("LoRA's targets are given, but not its rank. Add it, as in --lora 8.")
    document = document_of(model if isinstance(model, Model) else load(model)).copy()
    check_supported(document, list(document.outputs)[:1], trains=True)
    described = Task.of(document)
    if task and task != described.name:
        described = replace(described, name=task, labels=[])
    reader = Reader(document, described, text, label, tokenizer, max_length, image_size, encoding)
    reader.notes += [*document.repairs, *document.cautions]
    if not described.name and is_arrays(Path(data)):
        raise InputError(f"Give a task for {str(data)!r}: one of {', '.join(TASKS)}.")
    training = reader.read(Path(data), with_labels=True)
    headed = _with_head(document, described, training, seed)
    described.output, reader.notes = (
        headed.output,
        [*reader.notes, *filter(None, [headed.change, _counts(described, training)])],
    )
    if validation is None and len(training) >= FEWEST_TO_SPLIT:
        most = MOST_HELD_OUT_BLOCKS if described.name in LANGUAGE_TASKS else MOST_HELD_OUT
        validation = min(max(HELD_OUT_SHARE * len(training), 1), most) / len(training)
    training, held_out = with_validation(training, validation, seed, lambda path: reader.read(path, with_labels=True))
    document = headed.document
    if lora is not None:
        document = add_adapters(document, lora, 2 * lora, lora_targets or None, spared=headed.head)
    described.store(document)
    loss = (
        MSE(headed.output) if described.name == "regress" else CrossEntropy(headed.output, shift=described.name == "lm")
    )
    new_head = headed.head if headed.change else []
    return Job(Model(document), loss, reader.notes, described, training, held_out, new_head, lora is not None, seed)


def _with_head(document: Document, task: Task, training: Dataset, seed: int) -> Headed:
    training.arrange(passes=1)
    sample = training.batch(np.zeros(Batching.choose(document.inputs, None, usual=2).size, int))
    if task.name in LANGUAGE_TASKS:
        return with_token_head(document, sample)
    if task.name == "classify":
        return with_row_head(document, sample, len(task.labels), None, seed)
    targets = training.arrays["labels"]
    return with_row_head(document, sample, targets[0].size, targets, seed)


def _counts(task: Task, training: Dataset) -> str | None:
    if task.name != "classify":
        return None
    counts = Counter(training.arrays["labels"].tolist())
    listed = [f"{name} ({counts[number]:,})" for number, name in enumerate(task.labels[:MOST_CLASSES_SHOWN])]
    return f"{len(task.labels):,} classes: {', '.join(listed)}{', ...' if len(listed) < len(task.labels) else '.'}"


def with_validation(
    training: Dataset, given: PathLike | float | None, seed: int, read: Callable[[Path], Dataset]
) -> tuple[Dataset, Dataset | None]:
    """`given` is a file, a share to hold out, or zero for no validation."""
    try:
        share = float(given or 0)  # type: ignore[arg-type]
    except (ValueError, TypeError):
        return training, read(Path(str(given)))
    if not 0 <= share < 1:
        raise InputError(f"validation is {given}. Give a file, or a share from 0 up to 1.")
    return training.split(share, seed) if share else (training, None)
