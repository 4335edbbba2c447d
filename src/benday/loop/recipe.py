"""How a run's model was made: the options that repeat it, and what it started from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from benday.base.config_files import config_value, python_object
from benday.formats.hub import is_repository_name
from benday.loop.settings import RunSettings
from benday.models.pretrained.sentences import MODULES
from benday.runtime.training.settings import TrainerSettings
from benday.tasks.jobs.preparing import Job, setup_of
from benday.training.optimizers.standard import Optimizer

#: These say where a run keeps its files. A repetition that took them over would resume from or replace the original.
PLACES = ("checkpoint", "log_dir")


@dataclass(frozen=True)
class Recipe:
    """What run.toml and the model card say of a run's origin."""

    options: dict[str, Any] = field(default_factory=dict)  # as a config file holds them
    base_model: str | None = None  # its repository, if it is from the hub
    library: str = "transformers"  # the one that loads a merged model
    lora_rank: int | None = None


def recipe_of(job: Job, options: Mapping[str, Any], precision: str) -> Recipe:
    """Return the recipe of a run with those options, as `finetune` takes them.

    It has what the user gave, and the `precision` even if that is a default, since the default depends on the machine.
    """
    recorded = _job_options(job) | _run_options(options, setup_of(job).seed) | {"precision": precision}
    if recorded.get("device") == "cpu":
        del recorded["device"]
    source = job.model.pretrained
    if source is None:
        return Recipe(recorded)
    library = "transformers"
    if MODULES in source.files:
        library = "sentence-transformers"
    elif "pretrained_cfg" in source.config:
        library = "timm"
    lora_rank = max((job.model.arrays[name].shape[1] for name in job.model.adapter_scales), default=None)
    return Recipe(recorded, source.base if is_repository_name(source.base) else None, library, lora_rank)


def _job_options(job: Job) -> dict[str, Any]:
    """Return the arguments of `prepare`, with a placeholder for a model or a loss that was replaced afterwards."""
    arguments = setup_of(job).arguments
    replaced = [name for name, prepared in arguments.prepared.items() if getattr(job, name) is not prepared]
    return arguments.given | {name: python_object(f"job.{name}") for name in replaced}


def _run_options(options: Mapping[str, Any], job_seed: int) -> dict[str, Any]:
    """Return the arguments of `finetune` that differ from their defaults and bear on the model."""
    defaults = {field.name: field.default for field in (*fields(RunSettings), *fields(TrainerSettings))}
    defaults |= {"patterns": "default", "seed": job_seed, "device": None}
    given = {name: config_value(value) for name, value in options.items() if value is not None and name not in PLACES}
    given = {name: value for name, value in given.items() if value not in (defaults.get(name), [])}
    if "replicas" in given:
        given["replicas"] = "mpi"
    if isinstance(options.get("optimizer"), Optimizer):
        given["optimizer"] = python_object(repr(options["optimizer"]))
    if "seed" in given:  # the flag is the seed of both the data and the trainer
        given["seed"] = python_object(f"{job_seed} for prepare and {given['seed']} for finetune")
    chosen_by = options.get("maximize") or options.get("minimize")
    if "metrics" in given and chosen_by not in options["metrics"]:  # they have changed nothing in the model
        del given["metrics"]
    return given
