"""Saves a run's training checkpoint, with its place in the data, and resumes from that if it is of the same run."""

import json
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from benday.base.errors import Error, InputError, ModelError
from benday.base.files import check_writable, real_path, replacing
from benday.base.folders import file_digest
from benday.base.options import option
from benday.base.progress import activity
from benday.loop.callbacks.best_weights import BestWeights
from benday.loop.callbacks.callback import Callback, StepInfo
from benday.loop.run import Run
from benday.runtime.checkpoints.state_files import StoredState, open_state
from benday.runtime.migrations import PresentRun, kept_defaults, upgrade_progress

MOST_SAVED_LOSSES = 10_000
SECONDS_BEFORE_FIRST_SAVE, SECONDS_BETWEEN_SAVES, MOST_TIME_SAVING = 30, 60, 0.05
#: A function that shows a sentence to the user.
Tell = Callable[[str], None]


def _digest(path: Path) -> str | None:
    try:
        return file_digest(path)
    except OSError:
        return None


class Checkpointing(Callback):
    """Saves every minute and at the end, in a file that the user has named. Make it before the run's first step."""

    def __init__(self, run: Run, best: BestWeights, path: Path, tell: Tell) -> None:
        self.path = path
        self._run = run
        self._best = best
        self._tell = tell
        self._fingerprint = run.trainer.fingerprint()
        self._defaults: dict[str, Any] = {"precision": run.evaluator.settings.precision}
        self._saved_best: tuple[int | None, str | None] = None, None  # its step, and the digest of its file
        self._due = time.monotonic() + SECONDS_BEFORE_FIRST_SAVE

    @cached_property
    def config(self) -> dict[str, object]:
        """All that must be the same in a run that resumes from this one, by names that users know."""
        return self._make_config()

    def _make_config(self) -> dict[str, object]:
        settings = dict(self._fingerprint)
        settings["starting model"] = settings.pop("weights")
        return self._run.config() | settings

    @property
    def _best_path(self) -> Path:
        return real_path(f"{self.path}.best")

    @property
    def _next_best_path(self) -> Path:
        """Where better weights wait until the checkpoint that names them is whole, so a kill never parts the two."""
        return Path(f"{self._best_path}.next")

    # Saving

    @contextmanager
    def around(self, run: Run) -> Iterator[None]:
        """Save if a reward function fails, so that the run goes on from that step once it is mended."""
        try:
            yield
        except InputError:
            if run.is_sampling and run.position:
                self.save()
            raise

    def on_step(self, run: Run, step: StepInfo) -> None:
        self.save_if_due()

    def on_training_end(self, run: Run) -> None:
        self.save()

    def save_if_due(self) -> None:
        """Save every minute, or less often if saving would take more than a twentieth of the run."""
        run, started = self._run, time.monotonic()
        if run.position < run.total_steps and any(run.ranks.all_gather(started > self._due)):
            self.save()
            now = time.monotonic()
            self._due = now + max(SECONDS_BETWEEN_SAVES, (now - started) / MOST_TIME_SAVING)

    def save(self) -> None:
        run = self._run
        snapshot = self._best.snapshot if run.chooses_best else None
        has_new_best = snapshot is not None and snapshot.step != self._saved_best[0]
        best = self._saved_best
        with run.ranks.together():
            config = self.config
            if snapshot is not None and has_new_best:
                with replacing(self._next_best_path) as file:
                    snapshot.copy_to(file)
                best = snapshot.step, _digest(self._next_best_path)
        record = {
            "course": config,
            "defaults": self._defaults,
            "position": run.position,
            "losses": run.losses[-MOST_SAVED_LOSSES:],
            "history": list(run.history.metrics.items()),
            "best": best[1],
            "best_position": run.history.best_step,
            "best_names": run.changing_names,
            "top_errors": run.history.top_errors,
            "cautions": run.warnings,
        }
        try:
            progress = json.dumps(record, default=lambda scalar: scalar.item())
            with activity("Saving a training checkpoint"):
                run.trainer.save(self.path, metadata={"progress": progress})
        except Error:
            if has_new_best:
                self._next_best_path.unlink(missing_ok=True)
            raise
        with run.ranks.together():
            if has_new_best:
                self._promote_next_best()
        self._saved_best = best

    def _promote_next_best(self) -> None:
        try:
            if self._best_path.exists():
                shutil.copymode(self._best_path, self._next_best_path)
            self._next_best_path.replace(self._best_path)
        except OSError as error:
            raise InputError(
                f"Cannot write {str(self._best_path)!r}: {error.strerror}. Choose another place."
            ) from error

    # Resuming

    def resume(self) -> bool:
        """Go on from the file if it exists, and return whether it does. A file of another run is refused."""
        run = self._run
        with run.ranks.together():
            config = self.config  # data that cannot be read again must fail now
            if run.ranks.is_leader and run.chooses_best:
                check_writable(self._best_path)
        if not run.ranks.broadcast(self.path.exists()):
            return False
        run.trainer.restore(self.path)
        with run.ranks.together():
            record = self._record_in(open_state(self.path)) if run.ranks.is_leader else None
        record = run.ranks.broadcast(record)
        if record is None:  # `Trainer.save` wrote it, with no place in the data, so the first batch comes next
            self._require_steps_left()
            return True
        for name, value in config.items():
            if record["course"].get(name) != value:
                raise InputError(
                    f"The checkpoint {str(self.path)!r} is from a run with another {name}, so this one cannot go on "
                    "from it. Repeat that run's model, data and options, or choose a new checkpoint file."
                )
        self._take_progress(record)
        return True

    def _record_in(self, stored: StoredState) -> dict[str, Any] | None:
        """Return the record of the run that wrote a file, or None if `Trainer.save` wrote it."""
        run = self._run
        return upgrade_progress(stored, PresentRun(self.config, run.training, run.validation, run.changing_names))

    def _require_steps_left(self) -> None:
        steps = self._run.trainer.step_count
        if self._run.task.name and steps >= self._run.total_steps:
            raise InputError(
                f"The checkpoint {str(self.path)!r} has made {steps:,} steps, and by then this run's learning rate has "
                f"fallen to zero. Give more {option('steps')}, or train its exported model with a new checkpoint file."
            )

    def _take_progress(self, record: dict[str, Any]) -> None:
        """Put the run where the record says that it was. The trainer has been restored."""
        run, history = self._run, self._run.history
        run.position, run.losses, run.warnings = record["position"], record["losses"], record["cautions"]
        history.metrics, history.top_errors = dict(record["history"]), record["top_errors"]
        history.best_step = record["best_position"] or history.top_step
        self._defaults = record["defaults"]
        for warning in run.warnings:
            self._tell(warning)
        with run.ranks.together():
            if run.ranks.is_leader and not run.chooses_best:  # in case the next epoch fails
                self._best.keep(run, run.position)
            elif run.ranks.is_leader and history.best_step in history.metrics:
                self._load_best(history.best_step, record["best"], record["best_names"])
        history.metrics = run.ranks.broadcast(history.metrics)  # the leader may have given up the best weights

    def _load_best(self, step: int, digest: str | None, names: list[str]) -> None:
        run, path = self._run, self._best_path
        if step == run.position and not (digest and run.task.metrics.has_corrections):
            self._best.keep(run, step)
            return
        if digest and _digest(self._next_best_path) == digest:
            self._promote_next_best()
        try:
            if not path.stat().st_size:  # the user has given them up, and with them their scores
                run.history.metrics = {0: run.history.metrics[0]} if 0 in run.history.metrics else {}
                return
            if digest and _digest(path) != digest:
                raise ValueError("it holds other weights")
            with path.open("rb") as file:
                self._best.keep(run, step, file, names)
                if file.read(1):
                    raise ValueError("it holds more weights than train now")
        except (OSError, ValueError, EOFError) as error:
            raise InputError(
                f"The weights of the best epoch so far cannot be read from {str(path)!r}: {error}. Put that "
                "file back or, to go on without them, put an empty file in its place."
            ) from error
        if names == run.changing_names:
            self._saved_best = step, _digest(path)


def defaults_of_run(path: Path) -> dict[str, Any]:
    """Return the defaults that a checkpoint's run began with, by option. A resume keeps them."""
    with suppress(ModelError, ValueError, LookupError, TypeError):  # a resume says what is wrong with the file
        return kept_defaults(open_state(path))
    return {}
