"""From a model and data files to what a trainer needs."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from benday.api.trainer import Trainer
from benday.base.arguments import whole_number
from benday.base.errors import InputError, suggest
from benday.base.files import PathLike
from benday.base.options import option
from benday.data.collation.answers import AnswerPairs
from benday.data.collation.batching import Batching
from benday.data.collation.dataset import Dataset
from benday.data.collation.images import ImageDataset
from benday.data.finding.finder import Data, find_data, local_paths
from benday.data.finding.splits import TRAIN
from benday.data.processors.augmentation import checked_changes
from benday.data.processors.media_files import IMAGES
from benday.distributed.ranks import Ranks
from benday.formats.onnx.reading import Source
from benday.ir.types import Array, is_float
from benday.models.adapters import USUAL_BLOCK, check_bits, lora_settings
from benday.models.loading import load
from benday.models.model import Model
from benday.runtime.checkpoints.identity import record_origin
from benday.runtime.machine import Machine
from benday.runtime.training.parameters import AnyLoss, attach_loss, extends_graph
from benday.runtime.training.settings import Names, TrainerSettings
from benday.tasks.catalog import all_tasks
from benday.tasks.config.model_tasks import embeds_images_and_texts, task_config_for_training
from benday.tasks.config.task_config import TaskConfig
from benday.tasks.config.writing import with_task_config, with_tokenizer
from benday.tasks.heads.choosing import head_of
from benday.tasks.heads.head import main_output
from benday.tasks.jobs.arguments import JobArguments, with_config_and_progress
from benday.tasks.jobs.new_tokens import CAUSAL_TASKS, own_stop_tokens, with_new_tokens_trainable
from benday.tasks.jobs.packing import packed_if_faster
from benday.tasks.jobs.splitting import split_for_validation
from benday.tasks.jobs.teacher import Teacher
from benday.tasks.named_losses import loss_kind, loss_named
from benday.tasks.plugins import load_plugin
from benday.tasks.reading.files import media_of, read_for_training
from benday.tasks.reading.reader import Reader
from benday.tasks.task import Task
from benday.tasks.task_options import Reward, TaskOptions
from benday.tasks.validation.evaluator import Evaluator
from benday.training.losses.built_in import Loss
from benday.training.losses.objectives import Objective

#: For a quantized GGUF file, whose own matrices cannot train.
USUAL_RANK = 8


@dataclass
class JobSetup:
    """The part of a `Job` that only the training loop reads: the task, the datasets and what is new in the model."""

    task: Task  # with no name, the model trains as it is, with no defaults of a task
    training: Dataset
    validation: Dataset | None
    new_head: list[str]
    has_adapters: bool
    seed: int
    files: list[PathLike]  # that the data came from
    loss: Loss | str | None  # the task's own, by which its metrics are computed even if a user's loss trains
    objective: Objective | None = None  # what the task trains with, if not with that
    arguments: JobArguments = field(default_factory=JobArguments)


@dataclass
class Job:
    """A model that is ready for a task, with its data. `prepare` returns it.

    Attributes:
        model: The model, with the task's head and any LoRA adapters.
        loss: The loss to train it with.
        notes: Sentences on what Benday found in the model and the data, and what it did about that.
    """

    model: Model
    loss: AnyLoss
    notes: list[str]
    _setup: JobSetup

    @property
    def labels(self) -> list[str]:
        """The name of each class, in the order of the logits."""
        return list(self._setup.task.task_config.labels)

    def batches(self, size: int, *, epoch: int = 0, held_out: bool = False) -> Iterator[dict[str, Array]]:
        """Yield a shuffled epoch of the training set, or with `held_out` the validation set, for your own loop."""
        if self._setup.task.samples_its_batches:
            raise InputError("This task samples its batches from the weights in training, so only `finetune` has them.")
        if dataset := self._setup.validation if held_out else self._setup.training:
            dataset.arrange(passes=1)
            size = whole_number("size", size, 1, 2**31)
            if not extends_graph(self.loss):
                dataset = packed_if_faster(self.model, dataset, size, passes=1, trains=not held_out)
            dataset = dataset.with_scored_share(size)
            if isinstance(dataset, AnswerPairs) and dataset.lacks_scores:
                self._score_start(dataset, size)
            shuffle = None if held_out else np.random.default_rng([self._setup.seed, epoch])
            batches = dataset.batches(size, shuffle)
            yield from map(self._setup.task.completed, dataset.in_epoch(self._setup.seed, epoch).stream(batches))

    def _score_start(self, dataset: Dataset, size: int) -> None:
        setup = self._setup
        settings = TrainerSettings(trainable=(), device=setup.task.data.device)
        trainer = Trainer(self.model, cast(Loss, setup.loss), **vars(settings))
        setup.task.score_start(Evaluator(trainer, setup.loss, settings, Batching(size, False, True), Ranks()), dataset)


@with_config_and_progress
def prepare(
    model: Model | Source,
    data: Data,
    *,
    task: str | None = None,
    validation: Data | float | None = None,
    text: Names | None = None,
    label: Names | None = None,
    tokenizer: PathLike | None = None,
    max_length: int | None = None,
    image_size: int | None = None,
    encoding: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | str | None = None,
    language: str | None = None,
    loss: AnyLoss | None = None,
    lora: int | None = None,
    lora_alpha: float | None = None,
    lora_dropout: float = 0,
    lora_targets: Iterable[str] | str | None = None,
    dora: bool = False,
    base_bits: int | None = None,
    beta: float | None = None,
    reward: Reward | Sequence[Reward] | None = None,
    samples: int | None = None,
    max_new_tokens: int | None = None,
    teacher: Model | Source | None = None,
    query_prefix: str | None = None,
    document_prefix: str | None = None,
    matryoshka: Sequence[int] | str | None = None,
    train_vision: bool = False,
    class_weights: bool = True,
    augment: Names | None = None,
    seed: int = 0,
    device: str = "cpu",
    repair: bool = True,
    plugin: Iterable[PathLike] | PathLike = (),
    config: PathLike | None = None,
    progress: bool | None = None,
) -> Job:
    """Read and check the data, and give the model the head that the task needs. `finetune` trains the result.

    The other arguments are the flags of `benday train`. A flag that may be repeated takes a list.

    Args:
        model: A `Model`, or anything that `load` takes.
        data: A path, a pattern, a list of paths, `hf://datasets/OWNER/NAME`, a list of dicts, a dict of columns, a
            DataFrame or a `datasets.Dataset`.
        validation: Data to score after each epoch, or the share of the rows to hold out. The default for a task is 0.1.
        loss: The name of a built-in loss, a `Loss`, or a function of the model and the batch.
        reward: For `grpo`, a function, a `"FILE.py:NAME"`, or a list of them, whose rewards are added.
        teacher: A `Model`, or anything that `load` takes.
        chat_template_kwargs: Arguments of the chat template, such as `{"enable_thinking": False}`.
        progress: Whether to show progress. By default it is shown in a terminal or a notebook.
    """
    for path in [plugin] if isinstance(plugin, str | os.PathLike) else plugin:  # a plugin may define the task
        load_plugin(Path(path))
    if task not in (None, *all_tasks()):
        raise InputError(f"There is no task {task!r}. {suggest(str(task), all_tasks())}")
    for name, value in (("max_length", max_length), ("image_size", image_size)):
        if value is not None:
            whole_number(name, value, 4, 2**20)
    changes, machine = checked_changes(augment), Machine(device)
    if base_bits is not None:
        check_bits(base_bits)
    if isinstance(model, Model) and not repair:
        raise InputError("repair=False is for loading, and this model is loaded already. Give it to benday.load.")
    source = model if isinstance(model, Model) else load(model, repair=repair)
    model = source.copy()
    first_notes: list[str] = []
    if lora is None and model.encodings and not model.adapter_scales:
        lora = USUAL_RANK
        first_notes.append(
            f"The model's matrices are quantized and cannot train, so it gets LoRA adapters of rank {lora}. "
            f"{option('lora')} sets another rank."
        )
    adapters = lora_settings(lora, lora_alpha, lora_targets, lora_dropout, dora, seed)
    source = source.without_arrays(source.arrays)
    task_config, classifier = task_config_for_training(model), model.own_classifier()
    found = find_data(data, IMAGES if task_config.image else media_of(model))
    examples, validation_split = found.choose(TRAIN, first_notes, with_validation=validation is None)
    if tokenizer:
        model = with_tokenizer(model, tokenizer)
    taught_by = None if teacher is None else Teacher(teacher, examples, machine.device)
    if taught_by and not task:
        task = taught_by.task_config.name
    if embeds_images_and_texts(model) and not examples.is_arrays:
        if task not in (None, "embed"):
            raise InputError(f"A model of images and texts trains only under {option('task', 'embed')}. Give that.")
        task = "embed"
    if classifier and examples.is_arrays and not loss and "logits" not in model.outputs:
        task = task or "classify"  # as it is, it has no output that a loss over classes could take
    if not task and examples.is_arrays:
        if any((text, label, tokenizer, max_length, image_size, encoding)):
            raise InputError("Without a task, arrays are fed as they are, so options for text and images have no use.")
        task_config = TaskConfig()
    else:
        model.check_supported([main_output(model)], trains=True)
    if task and task != task_config.name:
        task_config = replace(task_config, name=task, labels=[])
    task_config.has_one_score = False  # until a task finds such a head
    if classifier and not task_config.labels:
        task_config.labels = list(classifier.labels)
    reader = Reader(model, task_config, text, label, tokenizer, max_length, image_size, encoding, chat_template_kwargs)
    reader.language = language
    options = TaskOptions(
        beta, reward, samples, max_new_tokens, teacher, query_prefix, document_prefix, matryoshka, train_vision or None
    )
    _give_options(reader, options, lora_dropout)
    reader.task.data.teacher, reader.task.data.device = taught_by, machine.device
    reader.reads_all_arrays = not isinstance(loss, str | None)
    reader.notes += [*model.repairs, *model.load_warnings, *first_notes]
    training = read_for_training(reader, examples)
    chosen = reader.task
    known_stops = own_stop_tokens(model) if task_config.name in CAUSAL_TASKS else []
    head: list[str] = []
    new_head: list[str] = []
    head_settings: dict[str, object] = {}
    if task_config.name:
        if classifier and not chosen.data.is_stratified:
            task_config.labels = []
        present_head = head_of(model, _sample_batch(model, training), seed)
        reader.notes += present_head.make_trainable(task_config.labels)
        headed = chosen.with_head(present_head, training)
        model, task_config.output, head = headed.model, headed.output, headed.head
        new_head = list(headed.new if headed.new is not None else head if headed.change else [])
        reader.notes += filter(None, [headed.change, *chosen.data.notes(training)])
        head_settings = {
            "task": task_config.name,
            "labels": task_config.labels,
            "output": headed.output,
            **headed.settings,
        }
        task_config.prompting = chosen.data.prompting(reader.model)
        model = with_task_config(model, replace(task_config, name=chosen.written_as or task_config.name))
    training, validation_set = split_for_validation(training, validation_split or validation, seed, reader)
    if changes:
        if not isinstance(training, ImageDataset):
            raise InputError(f"{option('augment')} changes image files, and {training.name} has none. Leave it out.")
        training = replace(training, changes=changes)
    reader.note_unused_options()
    chosen.data.teacher = None  # its outputs are in the data
    if class_weights and isinstance(loss, str | None) and not taught_by:  # those weigh the rows in their own way
        reader.notes += chosen.data.weigh_classes(training, model, bool(validation_set))
    if adapters:
        model = model.with_adapters(adapters, spared=head)
    if base_bits is not None:
        model = model.quantized(base_bits, USUAL_BLOCK, spared=head)
    model, notes = with_new_tokens_trainable(model, task_config, training, known_stops)
    reader.notes += notes
    new_head += model.trainable_tokens
    record_origin(model, source, head_settings)
    files = [*local_paths(data), *local_paths(validation), *examples.paths]
    has_adapters = bool(model.adapter_scales)
    task_loss: Loss | str | None
    objective = chosen.objective(training) if chosen.name else None
    if isinstance(loss, str) and (objective or taught_by):
        subject = f"A job with a {option('teacher')}" if taught_by else f"The task {chosen.name}"
        raise InputError(f"{subject} has a loss of its own. Drop {option('loss')}.")
    if isinstance(loss, str | None):
        task_loss = loss_for(model, chosen, training, loss)
        loss = objective or task_loss
    else:
        attach_loss(model, loss)  # a mistake shows now
        if chosen.name:
            task_loss = loss_for(model, chosen, training, None)
        elif isinstance(loss, Loss):
            task_loss = loss
        else:
            task_loss = None
    setup = JobSetup(chosen, training, validation_set, new_head, has_adapters, seed, files, task_loss, objective)
    return Job(model, loss, reader.notes, setup)


def _give_options(reader: Reader, options: TaskOptions, lora_dropout: float) -> None:
    """Hand the reader's task its options, and refuse those that it has no use for."""
    task = reader.task
    options.require_taken(task.name, {name: known.options_taken for name, known in all_tasks().items()})
    task.data.options = replace(options, teacher=options.teacher and True)  # so that the model itself can be freed
    if reader.chat_template_kwargs is not None and not task.reads_chats:
        raise InputError(
            f"{option('chat_template_kwargs')} is for the task chat. Give {option('task', 'chat')}, or leave it out."
        )
    if lora_dropout and not task.has_dropout:
        raise InputError(f"The task {task.name} runs the model without dropout. Leave out {option('lora_dropout')}.")


def setup_of(job: Job) -> JobSetup:
    if not isinstance(job, Job):
        raise InputError(f"Expected what benday.prepare returns, not {type(job).__name__}. Call that first.")
    return job._setup


def _task_loss(task: Task, training: Dataset, given: str | None) -> Loss:
    if (kind := loss_kind(given or task.losses[0])) not in task.losses:
        raise InputError(
            f"The task {task.name} trains with {' or '.join(task.losses)}, not {given!r}. Drop {option('loss')}."
        )
    return task.loss(kind, training)


def loss_for(model: Model, task: Task, training: Dataset, given: str | None) -> Loss | str:
    if task.name:
        return _task_loss(task, training, given)
    labels = training.arrays.get("labels")
    by_labels = "mse" if labels is not None and is_float(labels.dtype) else "cross-entropy"
    loss = loss_named(given or by_labels, model, None if labels is None else labels.shape)
    if labels is None and not isinstance(loss, str):
        raise InputError(
            f"{training.name} has no array 'labels'. Add one, or name a loss tensor with {option('loss')}."
        )
    return loss


def _sample_batch(model: Model, training: Dataset) -> dict[str, Array]:
    training.arrange(passes=1)
    return training.sample(np.zeros(Batching.choose(model.inputs, None, usual=2).size, int))
