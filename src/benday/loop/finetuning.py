"""`finetune`, and the callbacks that every run has."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benday.base.config_files import read_config, require_repeatable
from benday.base.console import say
from benday.base.files import PathLike
from benday.base.progress import activity, is_showing, is_watched, showing
from benday.distributed.ranks import Ranks
from benday.distributed.replicas import replicas_of
from benday.loop.building import build_run
from benday.loop.callbacks.autosave import Autosave
from benday.loop.callbacks.best_weights import BestWeights
from benday.loop.callbacks.callback import Callback
from benday.loop.callbacks.checkpointing import Checkpointing, Tell
from benday.loop.callbacks.emergency_save import EmergencySave
from benday.loop.callbacks.logs import WriteLogs
from benday.loop.callbacks.progress import ShowProgress
from benday.loop.callbacks.results import WriteResults, summarize
from benday.loop.callbacks.signals import DeferSignals, RaiseDeferredSignal
from benday.loop.callbacks.user_functions import UserCallback, UserFunctions
from benday.loop.outputs import reserving_outputs
from benday.loop.run import Run
from benday.loop.settings import communicator_of, run_settings
from benday.loop.training import train
from benday.tasks.jobs.arguments import options_left_for_run
from benday.tasks.jobs.preparing import Job, prepare, setup_of
from benday.tasks.validation.own_metrics import MetricFunction
from benday.training.optimizers.standard import Optimizer


def finetune(
    job: Job,
    output: PathLike,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    schedule: str | None = None,
    warmup: float | None = None,
    optimizer: Optimizer | str | None = None,
    weight_decay: float | None = None,
    momentum: float | None = None,
    patience: int | None = None,
    metrics: Mapping[str, MetricFunction] | None = None,
    maximize: str | None = None,
    minimize: str | None = None,
    format: str | None = None,
    dtype: str | None = None,
    checkpoint: PathLike | bool | None = None,
    log_dir: PathLike | None = None,
    enable: Iterable[str] | None = None,
    disable: Iterable[str] | None = None,
    config: PathLike | None = None,
    callbacks: Iterable[UserCallback] = (),
    progress: bool | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Train a job, and write the model and its loss curve. Return what `benday train --json` prints.

    The other arguments are the flags of `benday train`. One that is None comes from the `config` file of this call or
    of `prepare`, or else has its default.

    Args:
        job: What `prepare` returned.
        output: The file or folder to write.
        optimizer: A name such as `"sgd"`, or an instance. If that was given a number as its `lr`, the number is the
            peak of the learning rate schedule.
        metrics: Your own metrics by name. Each is a function of the validation set's predictions and labels.
        checkpoint: The file of a training checkpoint, or False for none. By default, a long run keeps one beside
            `output` until it succeeds.
        callbacks: Functions that get a dict after each step, with `step`, `loss`, `lr`, any metrics, and `validation`
            if that was scored. One that returns `True` stops the run as early stopping does.
        progress: Whether to show progress. By default it is shown in a terminal or a notebook.
        options: The arguments of `Trainer`. `patterns` and `replicas` may also be names, as in the command. `device`
            defaults to the job's, and `precision` to the task's choice.
    """
    given = dict(locals())  # this comes first, so it has the arguments alone
    for name in ("job", "config", "progress", "options"):
        del given[name]
    user_functions = UserFunctions(callbacks)
    options = _with_config(job, config, given | options | {"callbacks": user_functions.functions or None})
    options.pop("callbacks", None)  # a run.toml has this key if a callback stopped its run
    del options["output"]

    settings = run_settings(options)
    ranks = Ranks(replicas_of(communicator_of(options.get("replicas"))))
    shows_progress = ranks.broadcast(is_watched() if progress is None else progress)
    output_format = settings.output_format(output, job.model)
    with (
        showing(shows_progress and ranks.is_leader),
        reserving_outputs(output, output_format, settings, setup_of(job).files, ranks.replicas),
    ):
        try:
            run = build_run(job, output, options)
        finally:  # the notes may explain an error
            for note in job.notes:
                _say_if_showing(f"note: {note}")
        if shows_progress:
            fit(run, _say_if_showing, [ShowProgress(_say_if_showing), user_functions, RaiseDeferredSignal()])
        else:
            fit(run, partial(warnings.warn, stacklevel=2), [user_functions, RaiseDeferredSignal()])
    result = summarize(run)
    if user_functions.functions or run.wants_early_stop:
        result["stopped_early"] = run.position < run.total_steps
    return result


def _with_config(job: Job, config: PathLike | None, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that are not None, and for the others what a config file has."""
    given = {name: value for name, value in arguments.items() if value is not None}
    job_arguments = setup_of(job).arguments
    options = dict(job_arguments.for_run)
    if config is not None:
        options |= options_left_for_run(read_config(config), job_arguments, prepare)
    options.pop("json", None)  # it only says how the command prints its result
    return require_repeatable({name: value for name, value in options.items() if name not in given}) | given


def _say_if_showing(line: str) -> None:
    if is_showing():
        say(line)


def fit(run: Run, tell: Tell, callbacks: Sequence[Callback], more_signals: Iterable[int] = ()) -> None:
    """Resume the run if it has a checkpoint, train, and write the model. `more_signals` stop it as SIGTERM does."""
    best = BestWeights()
    standard: list[Callback] = [DeferSignals(more_signals), EmergencySave(best), best]
    if log_dir := run.ranks.broadcast(run.log_dir):
        standard.append(WriteLogs(log_dir, tell))
    if run.checkpoint:
        with activity("Looking for a training checkpoint"):
            path = run.checkpoint
            saver = Checkpointing(run, best, path, tell) if isinstance(path, Path) else Autosave(run, best, tell)
            if saver.resume():
                tell(f"Resuming from {saver.path}, after batch {run.position:,}.")
                run.was_resumed = True
        run.checkpoint_path = saver.path
        standard.append(saver)
    train(run, [*standard, *callbacks, WriteResults(best)])
