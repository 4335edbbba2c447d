"""From a prepared job and its options to a run that is ready to train."""

import copy
from pathlib import Path
from typing import Any

from benday.api.trainer import Trainer
from benday.base.arguments import whole_number
from benday.base.errors import InputError
from benday.base.files import PathLike
from benday.base.sizes import ceil_divide
from benday.data.collation.batching import Batching
from benday.data.collation.images import ImageDataset
from benday.distributed.ranks import Ranks
from benday.distributed.replicas import replicas_of
from benday.loop.image_defaults import image_defaults
from benday.loop.options import resolve_options
from benday.loop.run import Run
from benday.loop.schedules import configure_optimizer, given_learning_rate
from benday.tasks.jobs.preparing import Job, setup_of
from benday.tasks.validation.evaluator import Evaluator
from benday.training.optimizers.standard import AdamW, Optimizer


def build_run(
    job: Job,
    output: PathLike,
    options: dict[str, Any],
    *,
    format: str = "onnx",
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    optimizer: Optimizer | None = None,
    patience: int | None = None,
    autosaves: bool = False,
) -> Run:
    """Apply the task's defaults, make the trainer, and refuse all that is known to fail before training.

    `options` are arguments of `Trainer`. A run that `autosaves` may resume from a checkpoint beside its output.
    """
    setup = setup_of(job)
    for name, value in (("epochs", epochs), ("steps", steps), ("batch_size", batch_size), ("patience", patience)):
        if value is not None:
            whole_number(name, value, 1, 2**62)
    ranks, task, training = Ranks(replicas_of(options.get("replicas"))), setup.task, setup.training
    if not isinstance(optimizer, Optimizer | None):
        raise InputError(f"optimizer is {optimizer!r}. Give an instance, such as benday.AdamW(lr=1e-4).")
    optimizer = copy.deepcopy(optimizer) or AdamW()
    learning_rate = given_learning_rate(lr, optimizer)
    if task.name:
        defaults = task.defaults(training)
        if isinstance(training, ImageDataset) or "pixel_values" in job.model.inputs:
            defaults = image_defaults(job.model, options.get("batch_norm", "file"))
        usual_size = min(defaults.batch_size, len(training))
        batching = Batching.choose(job.model.inputs, batch_size, ranks.size, usual_size, True)
        usual_epochs = min(ceil_divide(defaults.fewest_steps, batching.count(training)), defaults.most_epochs)
        total_steps = batching.total_steps(training, epochs, steps, usual_epochs)
        configure_optimizer(optimizer, job, defaults, learning_rate, total_steps)
    else:
        batching = Batching.choose(job.model.inputs, batch_size, ranks.size)
        total_steps = batching.total_steps(training, epochs, steps)
        optimizer.lr = optimizer.lr if learning_rate is None else learning_rate
    passes = total_steps / batching.count(training)
    training.arrange(passes=passes)
    if setup.validation:
        setup.validation.arrange(passes=max(passes, 1))

    resolved = resolve_options(
        job,
        options,
        batching,
        ranks,
        output=output,
        format=format,
        passes=passes,
        patience=patience,
        autosaves=autosaves,
    )
    training, validation, settings = resolved.training, resolved.validation, resolved.settings
    trainer = Trainer(job.model, job.loss, optimizer, **vars(settings))
    run = Run(
        Evaluator(trainer, setup.loss, settings, batching, ranks, has_own_loss=job.loss is not setup.loss),
        training,
        validation,
        total_steps,
        changing_names=[*trainer.trainable, *job.model.statistics_names],
        output=Path(output),
        format=format,
        seed=setup.seed,
        task=task,
        peak_learning_rate=None if callable(learning_rate) else learning_rate,
        patience=patience,
        validates_start=task.is_of_language or bool(task.name and setup.validation and not setup.new_head),
        has_default_precision=options.get("precision") is None,
    )
    _require_same_on_all_ranks(run)
    task.check(run.evaluator, job.model.inputs, validation or training)
    return run


def _require_same_on_all_ranks(run: Run) -> None:
    """Each rank has read its own command line and files. The trainer has compared its own settings."""
    if run.ranks.size > 1:
        with run.ranks.together():
            config = run.config() | {"number of steps": run.total_steps, "patience": run.patience}
        for name, value in config.items():
            run.ranks.require_same(value, f"their {name}")
