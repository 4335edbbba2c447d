"""A job's schedule and optimizer, and running it."""

import copy
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benday.api.learner import Learner
from benday.base.arguments import positive_number, whole_number
from benday.base.errors import InputError
from benday.base.files import PathLike
from benday.base.sizes import ceil_divide
from benday.data.batching import Batching
from benday.data.image_rows import ImageDataset
from benday.distributed.replicas import replicas_of
from benday.loop.callbacks.autosave import is_named, open_checkpoint, precision_of_unfinished
from benday.loop.callbacks.checkpointing import defaults_of_run
from benday.loop.callbacks.emergency_save import run_to_end
from benday.loop.image_defaults import image_defaults
from benday.loop.outputs import reserving_outputs
from benday.loop.packing import feeding_of
from benday.loop.precision import NOTE, usual_precision
from benday.loop.run import Fit
from benday.models.exporting import Format
from benday.models.model import document_of
from benday.runtime.training.settings import TrainerSettings
from benday.tasks.preparing import Job, setup_of
from benday.tasks.task import Defaults
from benday.training.optimizers import AdamW, DefaultRate, Optimizer, Rate

WARM_UP_SHARE = 0.1
LORA_RATE = 1e-3
#: A new head starts from nothing, so it learns at this rate unless the rest is faster still.
HEAD_RATE = 1e-3


def _scheduled(peak: float, steps: int) -> Rate:
    """A linear rise, then a linear fall towards zero."""
    rising = max(round(WARM_UP_SHARE * steps), 1)
    return lambda step: peak * max(min((step + 1) / rising, (steps - step) / max(steps - rising, 1)), 0)


def build_fit(
    job: Job,
    epochs: int | None,
    steps: int | None,
    batch_size: int | None,
    lr: float | None,
    optimizer: Optimizer | None,
    options: dict[str, Any],
    patience: int | None = None,
    autosaved_output: PathLike | None = None,
) -> Fit:
    """Set up a run. `autosaved_output` is its output, if it may resume from a default checkpoint beside that."""
    if patience is not None and not setup_of(job).validation:
        raise InputError("--patience needs held-out rows to go by. Give --validation, as a file or a share.")
    for name, value in (("epochs", epochs), ("steps", steps), ("batch_size", batch_size), ("patience", patience)):
        if value is not None:
            whole_number(name, value, 1, 2**62)
    setup, replicas = setup_of(job), replicas_of(options.get("replicas"))
    ranks, task, training = replicas.size if replicas else 1, setup.task, setup.training
    if not isinstance(optimizer, Optimizer | None):
        raise InputError(f"optimizer is {optimizer!r}. Give an instance, such as benday.AdamW(lr=1e-4).")
    optimizer = copy.deepcopy(optimizer) or AdamW()
    learning_rate = _given_learning_rate(lr, optimizer)
    if task.name:
        defaults = task.defaults(training)
        if isinstance(training, ImageDataset) or "pixel_values" in job.model.inputs:
            defaults = image_defaults(document_of(job.model), options.get("batch_norm", "file"))
        batching = Batching.choose(job.model.inputs, batch_size, ranks, min(defaults.batch_size, len(training)), True)
        usual_epochs = min(ceil_divide(defaults.fewest_steps, batching.count(training)), defaults.most_epochs)
        total = batching.total_steps(training, epochs, steps, usual_epochs)
        _tune(optimizer, job, defaults, learning_rate, total)
    else:
        batching = Batching.choose(job.model.inputs, batch_size, ranks)
        total = batching.total_steps(training, epochs, steps)
        optimizer.lr = optimizer.lr if learning_rate is None else learning_rate
    for dataset in filter(None, (training, setup.validation)):
        dataset.arrange(passes=max(total / batching.count(training), dataset is not training))
    options = {"seed": setup.seed, "device": task.device, **options}
    has_usual_precision = options.get("precision") is None
    if has_usual_precision:
        earlier = precision_of_unfinished(autosaved_output, replicas) if autosaved_output else None
        options["precision"] = usual_precision(job, options["device"], replicas, earlier)
        if options["precision"] == "bfloat16" and not earlier and NOTE not in job.notes:
            job.notes.append(NOTE)
    if (chosen := options.get("trainable")) is not None:  # a new head is of no use untrained
        options["trainable"] = [*([chosen] if isinstance(chosen, str) else chosen), *setup.new_head]
    settings = TrainerSettings(**options)
    training, validation, packer = feeding_of(job, settings, batching.size, ranks, total / batching.count(training))
    learner = Learner(job.model, job.loss, optimizer, settings, packer)
    if not learner.recipe.trainable:
        raise InputError(
            "Nothing would train: the loss depends on no trainable parameter. `benday inspect` says why each tensor "
            "is frozen, and --trainable names those to train."
        )
    peak = None if callable(learning_rate) else learning_rate
    fit = Fit(learner, training, validation, batching, total, setup.seed, task, peak_rate=peak, patience=patience)
    fit.has_usual_precision = has_usual_precision
    fit.scores_start = task.is_of_language or bool(task.name and setup.validation and not setup.new_head)
    fit.agree()
    task.check(learner, job.model.inputs, validation or training, batching)
    return fit


def _given_learning_rate(lr: float | None, optimizer: Optimizer) -> Rate | None:
    """Return the learning rate or schedule that the user has chosen in either place, if any."""
    if isinstance(optimizer.lr, DefaultRate):
        return lr
    if lr is not None and lr != optimizer.lr:
        raise InputError(f"The learning rate is given twice: lr is {lr}, and the optimizer has its own. Give one.")
    return optimizer.lr


def _tune(optimizer: Optimizer, job: Job, defaults: Defaults, given: Rate | None, steps: int) -> None:
    """Give the optimizer a schedule, and groups for a new head and for what should not decay.

    A `given` number is the schedule's peak, and a `given` function is the whole schedule.
    """
    setup, groups = setup_of(job), dict[str, dict[str, Any]]()
    for name, array in job.model.parameters.items():
        if array.ndim != 2 and np.squeeze(array).ndim < 2:  # biases and the scales of norms
            groups[name] = {"weight_decay": 0}
    if callable(given):
        optimizer.lr, optimizer.groups = given, groups | optimizer.groups
        return
    if given is None:
        peak = max(defaults.rate, LORA_RATE) if setup.has_adapters else defaults.rate
    else:
        peak = given and positive_number("lr", given)
    head_peak = peak if setup.has_adapters else peak * defaults.head_factor
    if given is None:
        head_peak = max(head_peak, HEAD_RATE)
    if given is None or head_peak > peak:
        for name in setup.new_head:
            groups[name] = groups.get(name, {}) | {"lr": _scheduled(head_peak, steps)}
    optimizer.lr, optimizer.groups = _scheduled(peak, steps), groups | optimizer.groups


def finetune(
    job: Job,
    output: PathLike,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    optimizer: Optimizer | None = None,
    patience: int | None = None,
    format: Format = "onnx",
    checkpoint: PathLike | bool | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Train, and write the best weights and a picture of the loss. Returns what `benday train --json` prints.

    `lr`, or a number that the `optimizer` was given, is the peak of the task's learning rate schedule. `checkpoint` is
    the file of a training checkpoint, or False for none; by default a long run keeps one beside `output` until it
    succeeds. `options` are arguments of `Trainer`.
    """
    named = checkpoint if is_named(checkpoint) else None
    replicas = replicas_of(options.get("replicas"))
    with reserving_outputs(output, format, named, setup_of(job).files, replicas):
        defaults = defaults_of_run(Path(named)) if named else {}
        defaults = replicas.agree(defaults)[0] if replicas else defaults
        if options.get("precision") is None:
            options["precision"] = defaults.get("precision")
        autosaved = None if named or checkpoint is False else output
        fit = build_fit(job, epochs, steps, batch_size, lr, optimizer, options, patience, autosaved)
        fit.choose_format(format, output)
        progress = open_checkpoint(fit, Path(output), checkpoint, partial(warnings.warn, stacklevel=2))
        fit.check_data()
        return run_to_end(fit, Path(output), progress)
