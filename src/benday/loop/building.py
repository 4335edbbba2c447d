"""From a prepared job and its options to a run that is ready to train."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from benday.api.trainer import Trainer
from benday.base.files import PathLike
from benday.base.progress import activity
from benday.base.sizes import ceil_divide
from benday.data.collation.answers import AnswerPairs
from benday.data.collation.batching import Batching
from benday.data.collation.captions import CaptionDataset
from benday.data.collation.dataset import Dataset
from benday.data.collation.images import ImageDataset
from benday.distributed.ranks import Ranks
from benday.distributed.replicas import replicas_of
from benday.loop.history import BestMetric
from benday.loop.image_defaults import image_defaults
from benday.loop.options import resolve_options
from benday.loop.recipe import recipe_of
from benday.loop.run import Run
from benday.loop.schedules import Schedule, configure_optimizer, given_learning_rate
from benday.loop.settings import RunSettings, run_settings, trainer_arguments
from benday.tasks.heads.head import main_output
from benday.tasks.jobs.preparing import Job, setup_of
from benday.tasks.task import Defaults
from benday.tasks.validation.evaluator import Evaluator
from benday.tasks.validation.own_metrics import OwnMetrics
from benday.tasks.validation.written import score_written
from benday.training.losses.built_in import Loss


@activity("Setting up the run")
def build_run(job: Job, output: PathLike, options: Mapping[str, Any]) -> Run:
    """Apply the task's defaults, make the trainer, and refuse all that is known to fail before training.

    `options` are those of `RunSettings` and of `Trainer`.
    """
    setup = setup_of(job)
    settings, trainer_options = run_settings(options), trainer_arguments(options)
    ranks, task = Ranks(replicas_of(trainer_options["replicas"])), setup.task
    defaults = _task_defaults(job, trainer_options.get("batch_norm", "file"))
    batching, total_steps = _batching_and_steps(job, settings, defaults, ranks)

    optimizer = settings.new_optimizer()
    learning_rate = given_learning_rate(settings.lr, optimizer)
    chosen_schedule = Schedule(settings.schedule, settings.warmup)
    schedule = configure_optimizer(optimizer, job, defaults, learning_rate, chosen_schedule, total_steps)

    passes = total_steps / batching.count(setup.training)
    setup.training.arrange(passes=passes)
    if setup.validation:
        setup.validation.arrange(passes=max(passes, 1))
    trainer_settings, training, validation = resolve_options(
        job, trainer_options, batching, ranks, output=output, run=settings, passes=passes
    )
    own_metrics, best_metric = _own_metrics(job, settings, validation), _best_metric(settings)
    has_trained_head = task.is_of_language or bool(task.name and validation and not setup.new_head)

    trainer = Trainer(job.model, job.loss, optimizer, **vars(trainer_settings))
    has_objective = job.loss is setup.objective
    has_own_loss = job.loss is not setup.loss and not has_objective
    evaluator = Evaluator(trainer, setup.loss, trainer_settings, batching, ranks, has_own_loss, has_objective)
    format = settings.output_format(output, job.model)
    run = Run(
        evaluator,
        training,
        validation,
        total_steps,
        changing_names=[*trainer.trainable, *job.model.statistics_names],
        output=Path(output),
        format=format.name,
        dtype=settings.dtype,
        score_output=partial(score_written, Path(output), format, evaluator, job.loss, setup.validation, task),
        seed=setup.seed,
        task=task,
        peak_learning_rate=None if callable(learning_rate) else learning_rate,
        schedule=schedule,
        own_metrics=own_metrics,
        best_metric=best_metric,
        patience=settings.patience,
        # A mistake in a user's metric must show before training, and not after the first epoch.
        validates_start=(has_trained_head and not isinstance(training, AnswerPairs))
        or bool(own_metrics or best_metric),
        has_default_precision="precision" not in trainer_options,
        checkpoint=settings.named_checkpoint or settings.autosaves,
        log_dir=Path(settings.log_dir) if settings.log_dir else None,
        recipe=recipe_of(job, options, trainer_settings.precision),
    )
    _require_same_on_all_ranks(run)
    task.set_up(evaluator)
    task.check(run.evaluator, job.model, validation or training)
    for dataset in filter(None, (training, validation)):
        task.score_start(evaluator, dataset)
    return run


def _task_defaults(job: Job, batch_norm: str) -> Defaults | None:
    """Return the hyperparameters that the job's task suggests, or None if it has no task."""
    setup = setup_of(job)
    if not setup.task.name:
        return None
    is_of_images = isinstance(setup.training, ImageDataset) or "pixel_values" in job.model.inputs
    if is_of_images and not isinstance(setup.training, CaptionDataset):
        return image_defaults(job.model, batch_norm)
    return setup.task.defaults(setup.training)


def _batching_and_steps(
    job: Job, settings: RunSettings, defaults: Defaults | None, ranks: Ranks
) -> tuple[Batching, int]:
    training = setup_of(job).training
    if defaults is None:
        batching = Batching.choose(job.model.inputs, settings.batch_size, ranks.size)
        return batching, batching.total_steps(training, settings.epochs, settings.steps)
    usual_size = min(defaults.batch_size, len(training))
    batching = Batching.choose(job.model.inputs, settings.batch_size, ranks.size, usual_size, fills=True)
    usual_epochs = min(ceil_divide(defaults.fewest_steps, batching.count(training)), defaults.most_epochs)
    return batching, batching.total_steps(training, settings.epochs, settings.steps, usual_epochs)


def _own_metrics(job: Job, settings: RunSettings, packed_validation: Dataset | None) -> OwnMetrics | None:
    setup = setup_of(job)
    dataset = setup.validation if setup.task.is_of_language else packed_validation
    if not settings.metrics or not dataset:
        return None
    output = setup.loss.tensor if isinstance(setup.loss, Loss) else main_output(job.model)
    return OwnMetrics(settings.metrics, dataset, setup.task, output)


def _best_metric(settings: RunSettings) -> BestMetric | None:
    name = settings.maximize or settings.minimize
    return BestMetric(name, is_maximized=bool(settings.maximize)) if name else None


def _require_same_on_all_ranks(run: Run) -> None:
    """Each rank has read its own command line and files. The trainer has compared its own settings."""
    if run.ranks.size == 1:
        return
    with run.ranks.together():
        config = run.config() | {"number of steps": run.total_steps, "patience": run.patience}
    config["metrics"] = list(run.own_metrics.functions) if run.own_metrics else None
    for name, value in config.items():
        run.ranks.require_same(value, f"their {name}")
    run.ranks.require_same(
        (isinstance(run.checkpoint, Path), run.checkpoint is False), "whether they have a checkpoint"
    )
