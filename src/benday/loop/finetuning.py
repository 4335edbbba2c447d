"""`finetune`, and the callbacks that every run has."""

import os
import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard

from benday.base.errors import InputError
from benday.base.files import PathLike
from benday.distributed.ranks import Ranks
from benday.distributed.replicas import replicas_of
from benday.loop.building import build_run
from benday.loop.callbacks.autosave import Autosave
from benday.loop.callbacks.best_weights import BestWeights
from benday.loop.callbacks.callback import Callback
from benday.loop.callbacks.checkpointing import Checkpointing, Tell, defaults_of_run
from benday.loop.callbacks.emergency_save import EmergencySave
from benday.loop.callbacks.results import WriteResults, summarize
from benday.loop.callbacks.signals import DeferSignals, RaiseDeferredSignal
from benday.loop.callbacks.user_functions import UserCallback, UserFunctions
from benday.loop.outputs import reserving_outputs
from benday.loop.run import Run
from benday.loop.training import train
from benday.tasks.jobs.preparing import Job, setup_of
from benday.training.optimizers.standard import Optimizer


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
    format: str = "onnx",
    checkpoint: PathLike | bool | None = None,
    callbacks: Iterable[UserCallback] = (),
    **options: Any,
) -> dict[str, Any]:
    """Train, and write the best weights and a picture of the loss. Returns what `benday train --json` prints.

    `lr`, or a number that the `optimizer` was given, is the peak of the task's learning rate schedule. `checkpoint` is
    the file of a training checkpoint, or False for none; by default a long run keeps one beside `output` until it
    succeeds. Each of the `callbacks` gets a dict after each step, with `step`, `loss`, `lr`, and `validation` if that
    was scored. One that returns `True` stops the run as early stopping does. `options` are arguments of `Trainer`.
    """
    user_functions = UserFunctions(callbacks)
    named = checkpoint if _is_named(checkpoint) else None
    ranks = Ranks(replicas_of(options.get("replicas")))
    with reserving_outputs(output, format, named, setup_of(job).files, ranks.replicas):
        defaults = ranks.broadcast(defaults_of_run(Path(named)) if named else {})
        if options.get("precision") is None:
            options["precision"] = defaults.get("precision")
        run = build_run(
            job,
            output,
            options,
            format=format,
            epochs=epochs,
            steps=steps,
            batch_size=batch_size,
            lr=lr,
            optimizer=optimizer,
            patience=patience,
            autosaves=not named and checkpoint is not False,
        )
        fit(run, checkpoint, partial(warnings.warn, stacklevel=2), [user_functions, RaiseDeferredSignal()])
    result = summarize(run)
    if user_functions.functions or run.wants_early_stop:
        result["stopped_early"] = run.position < run.total_steps
    return result


def fit(
    run: Run,
    checkpoint: PathLike | bool | None,
    tell: Tell,
    callbacks: Sequence[Callback],
    more_signals: Iterable[int] = (),
) -> None:
    """Resume the run if it has a checkpoint, train, and write the model.

    `checkpoint` is a file, False for none, or else the default. `more_signals` stop the run as SIGTERM does.
    """
    run.ranks.require_same((_is_named(checkpoint), checkpoint is False), "whether they have a checkpoint")
    best = BestWeights()
    standard: list[Callback] = [DeferSignals(more_signals), EmergencySave(best), best]
    if checkpoint is not False:
        saver = Checkpointing(run, best, Path(checkpoint), tell) if _is_named(checkpoint) else Autosave(run, best, tell)
        if saver.resume():
            tell(f"Resuming from {saver.path}, after batch {run.position:,}.")
        run.checkpoint_path = saver.path
        standard.append(saver)
    train(run, [*standard, *callbacks, WriteResults(best)])


def _is_named(checkpoint: object) -> TypeGuard[PathLike]:
    """Return whether the `checkpoint` argument names a file."""
    if not isinstance(checkpoint, str | os.PathLike | bool | None):
        raise InputError(f"checkpoint is {checkpoint!r}. Give a path, or False for no training checkpoint.")
    return isinstance(checkpoint, str | os.PathLike)
