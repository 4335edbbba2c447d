"""Whatever ends a run early, its best weights land somewhere, and the error says where."""

import itertools
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from benday.base.errors import Error, InputError, ModelError, NonFiniteError, SpoiledError
from benday.base.platforms import STOPPING_SIGNALS
from benday.loop.callbacks.checkpointing import Progress
from benday.loop.run import Fit
from benday.training.recipe import STEPS

SIGNALLED = 128  # plus the signal's number is the exit status, as a shell would give


@contextmanager
def noting_signals(fit: Fit, *more: int) -> Iterator[None]:
    """Signals that would end the process are only noted, so that the run stops between steps and no write is cut.

    They often come twice, as from `timeout`. One that the program handles or ignores stays its own.
    """

    def note(number: int, _: object) -> None:
        fit.signals.append(number)
        is_insisting = number == signal.SIGINT and fit.signals.count(number) == 2 and not fit.learner.replicas
        if is_insisting and (fit.is_validating or not fit.position):  # these may take long, and change no weight
            raise KeyboardInterrupt

    def is_fatal(number: int) -> bool:
        handler = signal.getsignal(number)
        return handler == signal.SIG_DFL or (number == signal.SIGINT and handler is signal.default_int_handler)

    numbers = (*STOPPING_SIGNALS, *more) if threading.current_thread() is threading.main_thread() else ()
    usual = {number: signal.signal(number, note) for number in filter(is_fatal, numbers)}
    try:
        yield
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


@contextmanager
def keeping_work(fit: Fit, output: Path) -> Iterator[None]:
    """Benday's own errors get a longer message, and any other exception a note."""
    try:
        yield
    except BaseException as error:
        is_diverged = isinstance(error, NonFiniteError)
        outcome = _rescue(fit, output, is_diverged) if fit.is_leader and fit.learner.count(STEPS) else ""
        if fit.learner.replicas and (isinstance(error, Exception) or fit.stopped_by):
            outcome = fit.learner.replicas.fail_together(error, outcome)
        if isinstance(error, Error):
            when = f"after step {fit.position:,}" if fit.position else "at its first step"
            error.args = (f"{f'The run failed {when}. ' if is_diverged else ''}{error} {outcome}".strip(),)
        elif outcome:
            error.add_note(outcome)
            if isinstance(error, SystemExit) and fit.is_leader:  # Python shows nothing of it
                with suppress(OSError):
                    print(outcome, file=sys.stderr)
        raise


def conclude(fit: Fit, output: Path, progress: Progress | None) -> dict[str, Any]:
    """After the last step or a signal, save the run's state and, if it is complete, write the model.

    Return the result, or nothing if the run is to be resumed.
    """
    is_resumable = fit.position > 0 and not fit.is_complete
    if progress and (is_resumable or not progress.is_default):
        progress.save()
    if not fit.is_complete:
        return {}
    result = fit.finish(output)
    if progress:
        progress.remove()
    return result


def run_to_end(fit: Fit, output: Path, progress: Progress | None) -> dict[str, Any]:
    """Train inside a user's program, which a signal still ends, even one that comes during the last write."""
    with noting_signals(fit), keeping_work(fit, output):
        for _ in fit.run():
            if progress:
                progress.save_if_due()
        result = conclude(fit, output, progress)
        if fit.should_stop():
            raise KeyboardInterrupt if fit.stopped_by == signal.SIGINT else SystemExit(SIGNALLED + fit.stopped_by)
        return result


def _rescue(fit: Fit, output: Path, is_diverged: bool) -> str:
    learner = fit.learner
    learner.engine.release_arena()
    try:
        position = fit.settle(distrusts_last=is_diverged or not learner.can_export)
        with suppress(ModelError, MemoryError):  # no other place would help
            for place in itertools.chain([output] * fit.is_complete, _new_files(output, fit.format)):
                with suppress(InputError):
                    learner.export(place, fit.format)
                    return f"The weights from step {position:,} are in {place}."
        for place in _new_files(output, fit.format, ".safetensors"):
            with suppress(InputError):
                learner.export_trained(place)
                return (
                    f"No whole model could be written, but the tensors that trained, from step {position:,}, are in "
                    f"{place}. Assign them to the parameters of a Trainer on the starting model, and export that."
                )
    except NonFiniteError:
        return "No epoch had ended with finite weights, so there were none to keep."
    except SpoiledError:
        return "No epoch had ended, so there were no whole weights to keep."
    except Error:  # a rank has left, with its pieces of the weights
        return ""
    return "The weights could not be written beside the output, nor in the current, home or temporary folder."


def _new_files(output: Path, format: str, suffix: str = "") -> Iterator[Path]:
    """None replaces a file, which may be all that is left of an earlier run."""
    stem, suffix = (output.stem, suffix or output.suffix) if format == "onnx" else (output.name, suffix)
    for find_folder in (lambda: output.parent, Path.cwd, Path.home, tempfile.gettempdir):
        with suppress(OSError, RuntimeError):
            names = (f"{stem}.interrupted{number or ''}{suffix}" for number in itertools.count())
            yield next(path for name in names if not os.path.lexists(path := Path(find_folder(), name)))
