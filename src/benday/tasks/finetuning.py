"""The defaults of each kind of job, and running one."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benday.arguments import positive_number, whole_number
from benday.data.feeding import Feeder
from benday.data.fitting import Batching, Fit
from benday.data.images import ImageDataset
from benday.data.texts import TextDataset
from benday.errors import InputError, ModelError
from benday.files import PathLike, check_writable
from benday.runtime.replicas import replicas_of
from benday.tasks.description import LANGUAGE_TASKS
from benday.tasks.preparing import Job
from benday.trainer import Trainer
from benday.training.optimizers import AdamW, Optimizer, Rate

WARM_UP_SHARE = 0.1
LORA_RATE = 1e-3
#: A new head starts from nothing, so it learns at this rate unless the rest is faster still.
HEAD_RATE = 1e-3


@dataclass(frozen=True)
class Defaults:
    batch_size: int
    rate: float
    fewest_steps: int  # small data gets more epochs, to reach this many
    most_epochs: int


def _defaults(job: Job) -> Defaults:
    if job._task.name in LANGUAGE_TASKS:
        return Defaults(4, 5e-5, 100, 3)
    if isinstance(job._training, TextDataset | ImageDataset):
        return Defaults(16, 1e-4, 100, 10)
    return Defaults(32, 1e-2 if job._task.columns else 1e-3, 1000, 200)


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
) -> Fit:
    for name, value in (("epochs", epochs), ("steps", steps), ("batch_size", batch_size)):
        if value is not None:
            whole_number(name, value, 1, 2**62)
    defaults, training, ranks = _defaults(job), job._training, replicas_of(options.get("replicas"))
    usual = min(defaults.batch_size, len(training))
    batching = Batching.choose(job.model.inputs, batch_size, ranks.size if ranks else 1, usual, fills=True)
    per_epoch = batching.count(training)
    total = batching.total_steps(
        training, epochs, steps, min(-(-defaults.fewest_steps // per_epoch), defaults.most_epochs)
    )
    training.arrange(total / per_epoch)
    if job._validation:
        job._validation.arrange(max(total / per_epoch, 1))

    optimizer = copy.deepcopy(optimizer) or AdamW()
    peak = max(defaults.rate, LORA_RATE * job._has_adapters) if lr is None else lr and positive_number("lr", lr)
    optimizer.lr = _scheduled(peak, total)
    groups: dict[str, dict[str, Any]] = {}
    for name, array in job.model.parameters.items():
        if array.ndim != 2 and np.squeeze(array).ndim < 2:  # biases and the scales of norms
            groups[name] = {"weight_decay": 0}
    for name in job._new_head if lr is None else ():
        groups[name] = groups.get(name, {}) | {"lr": _scheduled(max(peak, HEAD_RATE), total)}
    optimizer.groups = groups | optimizer.groups
    options = {"seed": job._seed} | options
    trainer = Trainer(job.model, job.loss, optimizer, **options)
    fit = Fit(trainer, job.loss, training, job._validation, batching, total, job._seed, ranks, job._task.name)
    if job._task.name == "lm":
        _check_causal(fit, Feeder(job.model.inputs).ids)
    return fit


def _check_causal(fit: Fit, ids: str) -> None:
    """A model that sees later tokens would learn to copy them, at a loss near zero."""
    dataset = fit.validation or fit.training
    batch = dataset.batch(
        np.resize(dataset.batches(1)[0], fit.scoring_size // (fit.replicas.size if fit.replicas else 1) or 1)
    )
    del batch["labels"]
    changed = batch[ids].copy()
    changed[:, 1:] = changed[:, 1:] == 0
    name = fit.trainer._engine.recipe.loss_tensor or ""
    first, second = (
        fit.trainer.evaluate(batch | {ids: each}, [name])[name][:, 0].copy() for each in (batch[ids], changed)
    )
    if not np.allclose(first, second, 1e-3, 1e-4, equal_nan=True):
        raise ModelError("The model sees the tokens that it should predict, so it is not causal. Use --task masked-lm.")


def finetune(
    job: Job,
    output: PathLike,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    optimizer: Optimizer | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Train, and write the best weights and a picture of the loss. Returns what `benday train --json` prints.

    `lr` is the schedule's peak, which replaces the `optimizer`'s rate. `options` are arguments of `Trainer`.
    """
    if not isinstance(job, Job):
        raise InputError(f"Expected what benday.prepare returns, not {type(job).__name__}. Call that first.")
    check_writable(output)
    fit = build_fit(job, epochs, steps, batch_size, lr, optimizer, options)
    fit.check_data()
    for _ in fit.run():
        pass
    return fit.finish(Path(output))
