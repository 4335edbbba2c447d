"""A job's schedule and optimizer, and running it."""

import copy
from pathlib import Path
from typing import Any

import numpy as np

from benday.api.learner import Learner
from benday.api.settings import TrainerSettings
from benday.base.arguments import positive_number, whole_number
from benday.base.errors import InputError
from benday.base.files import PathLike
from benday.base.sizes import ceil_divide
from benday.data.batching import Batching
from benday.distributed.replicas import replicas_of
from benday.models.exporting import Format, check_output
from benday.tasks.fitting import Fit
from benday.tasks.packing import feeding_of
from benday.tasks.precision import NOTE, usual_precision
from benday.tasks.preparing import Job, job_for, setup_of
from benday.tasks.rescue import run_to_end
from benday.tasks.task import Defaults
from benday.training.optimizers import AdamW, Optimizer, Rate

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
) -> Fit:
    if patience is not None and not setup_of(job).validation:
        raise InputError("--patience needs held-out rows to go by. Give --validation, as a file or a share.")
    for name, value in (("epochs", epochs), ("steps", steps), ("batch_size", batch_size), ("patience", patience)):
        if value is not None:
            whole_number(name, value, 1, 2**62)
    setup, replicas = setup_of(job), replicas_of(options.get("replicas"))
    ranks, task, training = replicas.size if replicas else 1, setup.task, setup.training
    optimizer = copy.deepcopy(optimizer) or AdamW()
    if task.name:
        defaults = task.defaults(training)
        batching = Batching.choose(job.model.inputs, batch_size, ranks, min(defaults.batch_size, len(training)), True)
        usual_epochs = min(ceil_divide(defaults.fewest_steps, batching.count(training)), defaults.most_epochs)
        total = batching.total_steps(training, epochs, steps, usual_epochs)
        _tune(optimizer, job, defaults, lr, total)
    else:
        batching = Batching.choose(job.model.inputs, batch_size, ranks)
        total = batching.total_steps(training, epochs, steps)
        optimizer.lr = optimizer.lr if lr is None else lr
    for dataset in filter(None, (training, setup.validation)):
        dataset.arrange(passes=max(total / batching.count(training), dataset is not training))
    options = {"seed": setup.seed, "device": task.device, **options}
    if options.get("precision") is None:
        options["precision"] = usual_precision(job, options["device"], replicas)
        job.notes += [NOTE] * (options["precision"] == "bfloat16" and NOTE not in job.notes)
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
    fit = Fit(learner, training, validation, batching, total, setup.seed, task, peak_rate=lr, patience=patience)
    fit.scores_start = task.is_of_language or bool(task.name and setup.validation and not setup.new_head)
    fit.agree()
    task.check(learner, job.model.inputs, validation or training, batching)
    return fit


def _tune(optimizer: Optimizer, job: Job, defaults: Defaults, lr: float | None, steps: int) -> None:
    """Give it a schedule, and groups for what should not decay and for a new head."""
    setup, groups = setup_of(job), dict[str, dict[str, Any]]()
    peak = max(defaults.rate, LORA_RATE * setup.has_adapters) if lr is None else lr and positive_number("lr", lr)
    for name, array in job.model.parameters.items():
        if array.ndim != 2 and np.squeeze(array).ndim < 2:  # biases and the scales of norms
            groups[name] = {"weight_decay": 0}
    of_head = max(peak * (1 if setup.has_adapters else defaults.head_factor), HEAD_RATE * (lr is None))
    for name in setup.new_head if lr is None or of_head > peak else ():
        groups[name] = groups.get(name, {}) | {"lr": _scheduled(of_head, steps)}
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
    **options: Any,
) -> dict[str, Any]:
    """Train, and write the best weights and a picture of the loss. Returns what `benday train --json` prints.

    `lr` is the schedule's peak, which replaces the `optimizer`'s rate. `options` are arguments of `Trainer`.
    """
    check_output(output, format, spared=setup_of(job).files)
    fit = build_fit(job_for(job, format), epochs, steps, batch_size, lr, optimizer, options, patience)
    fit.choose_format(format, output)
    fit.check_data()
    return run_to_end(fit, Path(output))
