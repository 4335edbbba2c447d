"""A run's checkpoint: its place in the data, and the records by which a resume knows that it is the same run."""

import hashlib
import json
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from benday.base.errors import Error, InputError, ModelError
from benday.base.files import check_writable, real_path, replacing
from benday.loop.run import Fit
from benday.runtime.checkpoints.state_files import StoredState, open_state
from benday.runtime.migrations import PresentRun, kept_defaults, upgrade_progress
from benday.training.recipe import STEPS

MOST_SAVED_LOSSES = 10_000
SECONDS_BEFORE_FIRST_SAVE, SECONDS_BETWEEN_SAVES, MOST_TIME_SAVING = 30, 60, 0.05


def _digest(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


class Progress:
    """A run's training checkpoint, in a file that the user has named."""

    is_default = False

    def __init__(self, fit: Fit, path: Path, tell: Callable[[str], None]) -> None:
        """Make it before the run's first step. `tell` shows a sentence to the user."""
        self.fit, self.path, self._tell = fit, path, tell
        self._starting_model = fit.learner.digest()
        self._saved_best: tuple[int | None, str | None] = None, None  # its position and digest
        self._defaults: dict[str, Any] = {
            "precision": fit.learner.recipe.narrow.name if fit.learner.recipe.narrow else "float32"
        }
        self._prepare()
        self._due = time.monotonic() + SECONDS_BEFORE_FIRST_SAVE

    def _prepare(self) -> None:
        with self.fit.learner.together():
            _ = self.course  # data that cannot be read again must fail now
            if self.fit.is_leader and self.fit.chooses_best:
                check_writable(self._best)

    def _fixed_settings(self) -> dict[str, object]:
        return self.fit.course() | {"starting model": self._starting_model}

    @cached_property
    def course(self) -> dict[str, object]:
        """All that must be the same in a run that resumes from this one, by a name that users know."""
        return self._fixed_settings()

    @property
    def _best(self) -> Path:
        return real_path(f"{self.path}.best")

    @property
    def _next_best(self) -> Path:
        """Better weights wait here until the checkpoint that names them is whole, so a kill never parts the two."""
        return Path(f"{self._best}.next")

    def save_if_due(self) -> None:
        """Save every minute, or less often if saving would take more than a twentieth of the run."""
        started = time.monotonic()
        if self.fit.position < self.fit.total_steps and any(self.fit.of_all_ranks(started > self._due)):
            self.save()
            now = time.monotonic()
            self._due = now + max(SECONDS_BETWEEN_SAVES, (now - started) / MOST_TIME_SAVING)

    def remove(self) -> None:
        """Clean up after the model has been written. A file that the user has named stays."""

    def save(self) -> None:
        fit = self.fit
        position = fit.kept.position if fit.chooses_best else None
        is_new = position != self._saved_best[0]
        with fit.learner.together():
            course = self.course
            if is_new:
                with replacing(self._next_best) as file:
                    fit.kept.write(file)
        best = (position, _digest(self._next_best)) if is_new else self._saved_best
        record = {"course": course, "position": fit.position, "losses": fit.losses[-MOST_SAVED_LOSSES:]}
        record |= {"history": fit.history, "best": best[1], "best_position": fit.best_position}
        record |= {"top_errors": fit.top_errors, "cautions": fit.cautions}
        record |= {"best_names": fit.kept.names, "defaults": self._defaults}
        try:
            fit.learner.save(self.path, {"progress": json.dumps(record, default=lambda scalar: scalar.item())})
        except Error:
            if is_new:
                self._next_best.unlink(missing_ok=True)
            raise
        with fit.learner.together():
            if is_new:
                self._promote()
        self._saved_best = best

    def _promote(self) -> None:
        try:
            if self._best.exists():
                shutil.copymode(self._best, self._next_best)
            self._next_best.replace(self._best)
        except OSError as error:
            raise InputError(f"Cannot write {str(self._best)!r}: {error.strerror}. Choose another place.") from error

    def resume(self) -> bool:
        """If the checkpoint exists. One from the Python API has no place in the data, so the first batch comes next."""
        fit = self.fit
        if not fit.of_all_ranks(self.path.exists())[0]:
            return False
        fit.learner.restore(self.path)
        with fit.learner.together():
            record = self._record_in(open_state(self.path)) if fit.is_leader else None
        if record := fit.of_all_ranks(record)[0]:
            with fit.learner.together():
                self._require_same(record["course"])
            fit.position, fit.losses = record["position"], record["losses"]
            fit.history = [tuple(entry) for entry in record["history"]]
            fit.best_position = record["best_position"] or (fit.top and fit.top[0])
            fit.top_errors, fit.cautions, self._defaults = record["top_errors"], record["cautions"], record["defaults"]
            for caution in fit.cautions:
                self._tell(caution)
            with fit.learner.together():
                if fit.is_leader and fit.chooses_best and fit.best:
                    self._find_best(fit.best[0], record["best"], record["best_names"])
                elif fit.is_leader and not fit.chooses_best:  # in case the next epoch fails
                    fit.kept.keep(fit.position)
            fit.history = fit.of_all_ranks(fit.history)[0]  # the leader may have given up the best weights
        elif fit.task.name and (steps := fit.learner.count(STEPS)) >= fit.total_steps:
            raise InputError(
                f"The checkpoint {str(self.path)!r} has made {steps:,} steps, and by then this run's learning rate has "
                "fallen to zero. Give more --steps, or train its exported model with a new checkpoint file."
            )
        return True

    def _record_in(self, stored: StoredState) -> dict[str, Any] | None:
        """Return the record of the run that wrote a file, or None if `Trainer.save` wrote it."""
        fit = self.fit
        return upgrade_progress(stored, PresentRun(self.course, fit.training, fit.validation, fit.kept.names))

    def _require_same(self, recorded: dict[str, Any]) -> None:
        for name, value in self.course.items():
            if recorded.get(name) != value:
                raise InputError(
                    f"The checkpoint {str(self.path)!r} is from a run with another {name}, so this one cannot go on "
                    "from it. Repeat that run's model, data and options, or choose a new checkpoint file."
                )

    def _find_best(self, position: int, digest: str | None, names: list[str]) -> None:
        fit = self.fit
        if position == fit.position and not (digest and fit.task.has_corrections):
            fit.kept.keep(position)
            return
        if digest and _digest(self._next_best) == digest:
            self._promote()
        try:
            if not self._best.stat().st_size:
                fit.history = [entry for entry in fit.history if not entry[0]]
                return
            if digest and _digest(self._best) != digest:
                raise ValueError("it holds other weights")
            with self._best.open("rb") as file:
                fit.kept.keep(position, file, names)
                if file.read(1):
                    raise ValueError("it holds more weights than train now")

        except (OSError, ValueError, EOFError) as error:
            raise InputError(
                f"The weights of the best epoch so far cannot be read from {str(self._best)!r}: {error}. Put that "
                "file back or, to go on without them, put an empty file in its place."
            ) from error
        if names == fit.kept.names:
            self._saved_best = position, _digest(self._best)


def defaults_of_run(path: Path) -> dict[str, Any]:
    """Return the defaults that a checkpoint's run began with, by option. A resume keeps them."""
    with suppress(ModelError, ValueError, LookupError, TypeError):  # a resume says what is wrong with the file
        return kept_defaults(open_state(path))
    return {}
