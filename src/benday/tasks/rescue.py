"""Whatever ends a run early, its best weights land somewhere, and the error says where."""

import itertools
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from benday.base.errors import Error, InputError, NonFiniteError
from benday.tasks.fitting import Fit
from benday.training.recipe import STEPS


@contextmanager
def keeping_work(fit: Fit, output: Path) -> Iterator[None]:
    """Benday's own errors get a longer message, and any other exception a note."""
    try:
        yield
    except BaseException as error:
        is_diverged = isinstance(error, NonFiniteError)
        outcome = _rescue(fit, output, is_diverged) if fit.is_leader and fit.learner.count(STEPS) else ""
        if isinstance(error, Error):
            when = f"after step {fit.position:,}" if fit.position else "at its first step"
            error.args = (f"{f'The run failed {when}. ' if is_diverged else ''}{error} {outcome}".strip(),)
        elif outcome:
            error.add_note(outcome)
        raise


def _rescue(fit: Fit, output: Path, is_diverged: bool) -> str:
    position = fit.settle(distrusts_last=is_diverged or not fit.learner.is_finite)
    if not fit.learner.is_finite:
        return "No epoch had ended with finite weights, so there were none to keep."
    for place in _places(output, fit.is_complete):
        try:
            fit.learner.export(place)
        except InputError:
            continue
        except Error:  # no place would help
            return "So its weights cannot be written."
        return f"The weights from step {position:,} are in {place}."
    return "The weights could not be written beside the output, nor in the current, home or temporary folder."


def _places(output: Path, is_complete: bool) -> Iterator[Path]:
    """The output itself is only for a run that has made all its steps. In other folders, no file is replaced."""
    if is_complete:
        yield output
    yield output.with_name(f"{output.stem}.interrupted{output.suffix}")
    for find_folder in (Path.cwd, Path.home, tempfile.gettempdir):
        with suppress(OSError, RuntimeError):
            names = (f"{output.stem}.interrupted{number or ''}{output.suffix}" for number in itertools.count())
            yield next(path for name in names if not os.path.lexists(path := Path(find_folder(), name)))
