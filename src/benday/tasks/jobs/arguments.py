"""The arguments of `prepare`: those that a config file supplies, and the record of them that a job keeps."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from numbers import Real
from typing import TYPE_CHECKING, Any, ParamSpec

from benday.base.config_files import config_value, python_object, read_config, require_repeatable
from benday.base.errors import InputError
from benday.base.progress import activity, showing
from benday.data.finding.finder import FileList, named_addresses

if TYPE_CHECKING:
    from benday.tasks.jobs.preparing import Job

_Parameters = ParamSpec("_Parameters")
DATA_ARGUMENTS = ("data", "validation")


@dataclass
class JobArguments:
    """What a job remembers of the call that made it."""

    #: The arguments of `prepare` that differ from its defaults, as a config file would hold them.
    given: dict[str, Any] = field(default_factory=dict)
    #: The other options of its config file, which are left for `finetune`.
    for_run: dict[str, Any] = field(default_factory=dict)
    #: The model and the loss that came of them. A user may put others in their place in the job.
    prepared: dict[str, object] = field(default_factory=dict)


def with_config_and_progress(prepare: Callable[_Parameters, "Job"]) -> Callable[_Parameters, "Job"]:
    """Wrap `prepare`, so that its arguments `config` and `progress` take effect and the job records the others.

    Only a wrapper can tell an argument that was left out, which the config file supplies, from a default value.
    """
    signature = inspect.signature(prepare)

    @wraps(prepare)
    def wrapper(*positional: _Parameters.args, **named: _Parameters.kwargs) -> "Job":
        given = dict(signature.bind_partial(*positional, **named).arguments)
        config, progress = given.pop("config", None), given.pop("progress", None)
        from_config = {} if config is None else read_config(config)
        left_out = signature.parameters.keys() - given.keys()
        given |= require_repeatable({name: value for name, value in from_config.items() if name in left_out})
        for name in ("model", "data"):
            if config is not None and name not in given:
                raise InputError(f"The config file {str(config)!r} names no {name}. Give that as an argument.")
        for name in DATA_ARGUMENTS:
            if name in left_out and isinstance(given.get(name), list):
                given[name] = FileList(given[name])  # a config file names files, and holds no rows

        with showing(progress), activity("Preparing the model and the data"):
            job = prepare(**given)  # type: ignore[call-arg]

        recorded = {name: _recorded(name, value) for name, value in given.items() if value is not None}
        job._setup.arguments = JobArguments(
            {name: value for name, value in recorded.items() if value not in (signature.parameters[name].default, [])},
            {name: value for name, value in from_config.items() if name not in signature.parameters},
            {"model": job.model, "loss": job.loss},
        )
        return job

    return wrapper


def _recorded(name: str, value: object) -> Any:
    """Return an argument as a config file holds it. Data is recorded by its files' names, and never by its rows."""
    if name not in DATA_ARGUMENTS or isinstance(value, Real):
        return config_value(value)
    addresses = named_addresses(value)
    if not addresses:
        return python_object(type(value).__name__)
    return addresses[0] if len(addresses) == 1 else list(addresses)


def options_left_for_run(config: dict[str, Any], job: JobArguments, prepare: Callable[..., object]) -> dict[str, Any]:
    """Return the options of a config file that `finetune` takes. Refuse one that comes too late for `prepare`."""
    parameters = inspect.signature(prepare).parameters
    for name in config.keys() & parameters.keys() - job.given.keys() - {"device"}:
        if config[name] != parameters[name].default:
            raise InputError(f"The config file sets {name}, which is an argument of prepare. Give the file to prepare.")
    return {name: value for name, value in config.items() if name not in parameters or name == "device"}
