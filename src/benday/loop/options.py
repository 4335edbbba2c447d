"""The one place where a job's options meet each other, its model and its data.

Each combination works, is refused here before training, or falls back to something else with a note.
"""

from typing import Any, NamedTuple

from benday.base.errors import InputError
from benday.base.files import PathLike
from benday.base.options import option
from benday.data.collation.batching import Batching
from benday.data.collation.dataset import Dataset
from benday.distributed.ranks import Ranks
from benday.loop.callbacks.autosave import precision_of_unfinished
from benday.loop.callbacks.checkpointing import defaults_of_run
from benday.loop.precision import usual_precision
from benday.loop.settings import RunSettings
from benday.models.exporting import TunedModel
from benday.models.model import Model
from benday.runtime.training.packing import inner_tensors
from benday.runtime.training.parameters import attach_loss, select_parameters
from benday.runtime.training.settings import Names, TrainerSettings
from benday.tasks.jobs.packing import packed_if_faster
from benday.tasks.jobs.preparing import Job, setup_of
from benday.training.losses.gradient_cache import can_be_split
from benday.training.losses.objectives import Objective, as_objective
from benday.training.step_spec import EntryPoint


class ResolvedOptions(NamedTuple):
    """What a run trains with, once its options have been checked against each other."""

    settings: TrainerSettings
    training: Dataset  # arranged for sequence packing, where that is used
    validation: Dataset | None


def resolve_options(
    job: Job,
    options: dict[str, Any],
    batching: Batching,
    ranks: Ranks,
    *,
    output: PathLike,
    run: RunSettings,
    passes: float,
) -> ResolvedOptions:
    """Check the options and fill in their defaults.

    `options` are the user's arguments for `Trainer`. What the user should know is added to the job's notes.
    """
    setup = setup_of(job)
    for name in ("patience", "metrics", "maximize", "minimize"):
        if getattr(run, name) and not setup.validation:
            raise InputError(
                f"{option(name)} needs a validation set to go by. Give {option('validation')}, as a file or a share."
            )
    if run.metrics and not setup.task.takes_own_metrics:
        raise InputError(
            f"The task {setup.task.name} has no predictions for {option('metrics')} to score in this model's outputs. "
            "Drop that, and score the tuned model afterwards."
        )
    settings = _with_defaults(job, options, ranks, run, output)
    with ranks.together():
        model, loss = attach_loss(job.model, job.loss)
        names = select_parameters(model, loss, settings)
        if not names.trained:
            raise InputError(
                "Nothing would train: the loss depends on no trainable parameter. `benday inspect` says why each "
                f"tensor is frozen, and {option('trainable')} names those to train."
            )
        array_of = job.model.arrays.__getitem__
        untrained = TunedModel(job.model, array_of, array_of, names.weights, ())
        run.output_format(output, job.model).check(untrained, output)
    if as_objective(loss).couples_rows:
        job.notes += _check_coupled_rows(loss, settings, batching, ranks)
    training, validation = _packed_if_possible(job, model, loss, settings, batching.size, passes)
    validation = validation and validation.with_scored_share(batching.size)
    return ResolvedOptions(settings, training.with_scored_share(batching.size), validation)


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _with_defaults(
    job: Job, given: dict[str, Any], ranks: Ranks, run: RunSettings, output: PathLike
) -> TrainerSettings:
    setup = setup_of(job)
    options = {"seed": setup.seed, "device": setup.task.data.device, **given}
    if options.get("precision") is None and run.named_checkpoint:
        options["precision"] = ranks.broadcast(defaults_of_run(run.named_checkpoint)).get("precision")
    if options.get("precision") is None:
        earlier = precision_of_unfinished(output, ranks) if run.autosaves else None
        options["precision"] = usual_precision(job, options["device"], ranks.replicas, earlier)
        hardware = "processor" if options["device"] == "cpu" else "GPU"
        note = (
            f"Trains in {options['precision']}, which this {hardware} multiplies faster. "
            f"{option('precision', 'float32')} turns that off."
        )
        if options["precision"] != "float32" and not earlier and note not in job.notes:
            job.notes.append(note)
    if options.get("trainable") is not None:  # a new head is of no use untrained
        options["trainable"] = [*_listed(options["trainable"]), *setup.new_head]
    options["frozen"] = _listed(options.get("frozen", ()))
    return TrainerSettings(**options)


def _check_coupled_rows(
    loss: Objective | str, settings: TrainerSettings, batching: Batching, ranks: Ranks
) -> list[str]:
    """Refuse what would leave a row with no others to be compared with, and return a note if it has fewer."""
    if can_be_split(loss):
        if batching.size < max(2, ranks.size):
            raise InputError("The loss compares the rows of a batch, so it needs two or more, and one for each rank.")
        return []
    if settings.micro_batches != 1 or batching.size < 2 * ranks.size:
        raise InputError(
            f"The loss compares the rows of a batch, so it needs two or more, and no {option('micro_batches')}. To "
            f"save memory, give {option('memory_limit')}."
        )
    if ranks.size == 1:
        return []
    return [f"The loss compares the rows of a batch, and each rank has only {batching.size // ranks.size:,} of them."]


def _packed_if_possible(
    job: Job, model: Model, loss: Objective | str, settings: TrainerSettings, size: int, passes: float
) -> tuple[Dataset, Dataset | None]:
    """Return the training and validation sets, packed where that is possible and faster.

    `model` and `loss` are what the trainer will make of the job's.
    """
    setup = setup_of(job)
    training = packed_if_faster(job.model, setup.training, size, passes, trains=True)
    validation = setup.validation and packed_if_faster(job.model, setup.validation, size, passes)
    step = EntryPoint("step", tuple(_listed(settings.outputs)), with_loss=True)
    inner = inner_tensors(model, step.outputs, step.wanted(loss))
    if model.can_pack and not inner:
        return training, validation
    if training is not setup.training:
        obstacle = f"the inner tensor {inner[0]!r} is asked for" if model.can_pack else "a Builder extends the model"
        job.notes.append(f"Rows are padded and not packed, since {obstacle}.")
    return setup.training, setup.validation
