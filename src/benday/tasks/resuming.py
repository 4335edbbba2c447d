"""A run's checkpoint: its place in the data, and the records by which a resume knows that it is the same run."""

import hashlib
import json
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from benday.api.settings import PRECISIONS
from benday.base.errors import Error, InputError
from benday.base.files import check_writable, real_path, replacing
from benday.models.token_rows import SUFFIX as TOKEN_ROWS
from benday.tasks.fitting import Fit
from benday.tasks.preparing import Job, with_frozen_token_rows
from benday.training.recipe import STEPS

MOST_SAVED_LOSSES = 10_000
SECONDS_BEFORE_FIRST_SAVE, SECONDS_BETWEEN_SAVES, MOST_TIME_SAVING = 30, 60, 0.05
DATA_DIGESTS = ("data", "training set", "validation set")
#: Their files give other tokens or labels than in the releases whose checkpoints have no "best_position".
TASKS_READ_DIFFERENTLY = ("chat", "lm", "seq2seq", "tag", "multi-label", "embed")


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
        if record := json.loads(fit.learner.restore(self.path).get("progress", "null")):
            with fit.learner.together():
                record = self._upgraded(record)
                self._require_same(record["course"])
            fit.position, fit.losses = record["position"], record["losses"]
            fit.history = [tuple(each) for each in record.get("history", ())]
            fit.best_position = record.get("best_position", fit.top and fit.top[0])
            fit.top_errors, fit.cautions = record.get("top_errors"), record.get("cautions", [])
            with fit.learner.together():
                if fit.is_leader and fit.chooses_best and fit.best:
                    self._find_best(fit.best[0], record.get("best"))
                elif fit.is_leader and not fit.chooses_best:  # in case the next epoch fails
                    fit.kept.keep(fit.position)
            fit.history = fit.of_all_ranks(fit.history)[0]  # the leader may have given up the best weights
        elif fit.task.name and (steps := fit.learner.count(STEPS)) >= fit.total_steps:
            raise InputError(
                f"The checkpoint {str(self.path)!r} has made {steps:,} steps, and by then this run's learning rate has "
                "fallen to zero. Give more --steps, or train its exported model with a new checkpoint file."
            )
        return True

    def _upgraded(self, record: dict[str, Any]) -> dict[str, Any]:
        """Return the record without what cannot hold, if an earlier release read or split its data differently."""
        fit, recorded = self.fit, record["course"]
        if "best_position" in record or all(recorded.get(name) in (None, self.course[name]) for name in DATA_DIGESTS):
            return record
        inputs = np.concatenate([part.input_hashes() for part in (fit.training, fit.validation) if part])
        has_duplicates = len(np.unique(inputs)) < len(inputs)
        if fit.task.name not in TASKS_READ_DIFFERENTLY and not has_duplicates:
            return record
        caution = (
            "This run began in an earlier release, which read or split its data differently. Benday cannot check that "
            "the data is the same, and the model may have been trained on validation rows. Run `benday evaluate` on "
            "other rows."
        )
        self._tell(caution)
        course = {name: value for name, value in recorded.items() if name not in DATA_DIGESTS}
        history = [] if has_duplicates else record.get("history", [])  # scores of memorized rows must not win
        return record | {"course": course, "history": history, "cautions": [caution]}

    def _require_same(self, recorded: dict[str, Any]) -> None:
        """Older checkpoints have fewer records."""
        for name, value in self.course.items():
            if recorded.get(name, value) != value:
                raise InputError(
                    f"The checkpoint {str(self.path)!r} is from a run with another {name}, so this one cannot go on "
                    "from it. Repeat that run's model, data and options, or choose a new checkpoint file."
                )

    def _find_best(self, position: int, digest: str | None) -> None:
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
                fit.kept.keep(position, file)
                if file.read(1):
                    raise ValueError("it holds more weights than train now")

        except (OSError, ValueError, EOFError) as error:
            raise InputError(
                f"The weights of the best epoch so far cannot be read from {str(self._best)!r}: {error}. Put that "
                "file back or, to go on without them, put an empty file in its place."
            ) from error
        self._saved_best = position, _digest(self._best)


def recorded_course(path: Path) -> dict[str, Any] | None:
    """That of the run whose checkpoint it is, if it is one."""
    with suppress(SafetensorError, OSError, ValueError, LookupError, TypeError):  # a resume says what is wrong with it
        file: Any = safe_open(path, "numpy")
        has_token_rows = any(name.endswith(TOKEN_ROWS) for name in file.keys())  # noqa: SIM118 (it is no dict)
        return dict(json.loads(file.metadata()["progress"])["course"]) | {"token rows": has_token_rows}
    return None


def job_as_begun(job: Job, course: Mapping[str, Any] | None) -> Job:
    """A run that trained no rows of new tokens goes on without them."""
    return with_frozen_token_rows(job) if course and not course["token rows"] else job


def predates_class_weights(course: Mapping[str, Any] | None) -> bool:
    """A run that recorded no loss gave its classes no weights."""
    return course is not None and "loss" not in course


def precision_of(course: Mapping[str, Any] | None) -> str | None:
    """A run keeps its own, on whatever processor it goes on."""
    if course is None:
        return None
    return next((name for name in PRECISIONS if name == course.get("precision")), "float32")
