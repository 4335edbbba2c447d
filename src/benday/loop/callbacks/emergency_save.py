"""Whatever ends a run early, its best weights land somewhere, and the error says where."""

import itertools
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from benday.base.errors import CorruptedStateError, Error, InputError, ModelError, NonFiniteError
from benday.base.progress import activity
from benday.ir.arrays import is_finite
from benday.ir.types import Array, Type, widened
from benday.loop.callbacks.best_weights import BestWeights
from benday.loop.callbacks.callback import Callback
from benday.loop.run import Run
from benday.models.exporting import format_named
from benday.runtime.checkpoints.checkpoint import write_file

NONE_FINITE = "No epoch had ended with finite weights, so there were none to keep."


class EmergencySave(Callback):
    """Writes the weights when the run raises. Benday's own errors get a longer message, and any other gets a note."""

    def __init__(self, best: BestWeights) -> None:
        self._best = best

    @contextmanager
    def around(self, run: Run) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            has_diverged = isinstance(error, NonFiniteError)
            with activity("Writing the best weights so far"):
                outcome = self.save(run, has_diverged) if run.ranks.is_leader and run.trainer.step_count else ""
            if run.ranks.replicas and (isinstance(error, Exception) or run.stopped_by):
                outcome = run.ranks.replicas.fail_together(error, outcome)
            if isinstance(error, Error):
                when = f"after step {run.position:,}" if run.position else "at its first step"
                opening = f"The run failed {when}. " if has_diverged else ""
                error.args = (f"{opening}{error} {outcome}".strip(),)
            elif outcome:
                error.add_note(outcome)
                if isinstance(error, SystemExit) and run.ranks.is_leader:  # Python shows nothing of it
                    with suppress(OSError):
                        print(outcome, file=sys.stderr)
            raise

    def save(self, run: Run, has_diverged: bool) -> str:
        """Write the best weights that can be trusted, and return a sentence that says what became of them."""
        try:
            snapshot = self._best.to_write(run, distrusts_last=not _has_sound_weights(run) or has_diverged)
            step = snapshot.step if snapshot else run.position
            with suppress(ModelError, MemoryError):  # no other place would help
                for place in itertools.chain([run.output] if run.is_complete else [], _new_files(run)):
                    with suppress(InputError):
                        run.trainer.export(place, format=run.format, parameters=snapshot)
                        return f"The weights from step {step:,} are in {place}."
            for place in _new_files(run, ".safetensors"):
                with suppress(InputError):
                    _write_changing_tensors(run, snapshot or run.trainer.parameters, place)
                    return (
                        f"No whole model could be written, but the tensors that trained, from step {step:,}, are in "
                        f"{place}. Assign them to the parameters of a Trainer on the starting model, and export that."
                    )
        except NonFiniteError:
            return NONE_FINITE
        except CorruptedStateError:
            return "No epoch had ended, so there were no whole weights to keep."
        except Error:  # a rank has left, with its shards of the weights
            return ""
        return "The weights could not be written beside the output, nor in the current, home or temporary folder."


def _has_sound_weights(run: Run) -> bool:
    try:
        run.trainer.check_finite()
    except (Error, MemoryError):
        return False
    return True


def _write_changing_tensors(run: Run, weights: Mapping[str, Array], path: Path) -> None:
    """Write only what steps change, as safetensors. That is small under LoRA, and reads nothing of the model's file."""
    types = {}
    for name in run.changing_names:
        array = weights[name]
        if not is_finite(array):
            raise NonFiniteError(NONE_FINITE)
        types[name] = Type(array.shape, widened(array.dtype))
    write_file(path, types, weights.__getitem__, {})


def _new_files(run: Run, suffix: str = "") -> Iterator[Path]:
    """Yield a free name in each folder that may be writable. A file there may be all that is left of a run."""
    output = run.output
    stem = format_named(run.format).stem_of(output)
    suffix = suffix or output.name.removeprefix(stem)
    for find_folder in (lambda: output.parent, Path.cwd, Path.home, tempfile.gettempdir):
        with suppress(OSError, RuntimeError):
            names = (f"{stem}.interrupted{number or ''}{suffix}" for number in itertools.count())
            yield next(path for name in names if not os.path.lexists(path := Path(find_folder(), name)))
