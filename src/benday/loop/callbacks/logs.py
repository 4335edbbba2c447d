"""The logs of `--log-dir`: metrics.jsonl, and event files that TensorBoard reads."""

import itertools
import json
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from benday.base.claims import claiming
from benday.base.errors import InputError
from benday.loop.callbacks.callback import Callback, StepInfo
from benday.loop.callbacks.checkpointing import Tell
from benday.loop.run import Run
from benday.tasks.metrics.standard import Metrics

METRICS_FILE = "metrics.jsonl"
EVENT_FILES = "events.out.tfevents.*.benday*"


class WriteLogs(Callback):
    """Logs each step and each validation, on rank 0 alone.

    A resumed run goes on in its own logs, without the steps that its checkpoint lacks. It must come before the callback
    that saves checkpoints, so that the logs have every step that a checkpoint has.
    """

    def __init__(self, folder: Path, tell: Tell) -> None:
        self._folder, self._tell = folder, tell
        self._writer: _LogWriter | None = None
        self._logged_step = 0
        self._has_logged_validation = False  # of that step

    @contextmanager
    def around(self, run: Run) -> Iterator[None]:
        with ExitStack() as files:
            with run.ranks.together():
                if run.ranks.is_leader:
                    self._open(run, files)
            yield

    def _open(self, run: Run, files: ExitStack) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            files.enter_context(claiming(self._folder / METRICS_FILE))
            if not _continue_log(self._folder / METRICS_FILE, run) and (place := _set_logs_aside(self._folder)):
                self._tell(f"The logs of an earlier run are now in {place}.")
            first_step = run.position + 1 if run.position else 0
            self._writer = files.enter_context(closing(_LogWriter(self._folder, first_step)))
        except OSError as error:
            raise InputError(
                f"Cannot write logs to {str(self._folder)!r}: {error.strerror}. Choose another folder."
            ) from error
        self._logged_step, self._has_logged_validation = run.position, run.position in run.history.metrics

    def on_weights_checked(self, run: Run) -> None:
        """Log a validation that no step's line will have: the one before training, or the one after an early stop."""
        if run.validation and run.position == self._logged_step and not self._has_logged_validation:
            self._has_logged_validation = True
            self._write(run, {"validation": _numbers_in(run.history.metrics[run.position])})

    def on_step(self, run: Run, step: StepInfo) -> None:
        self._logged_step, self._has_logged_validation = run.position, step.was_validated
        entry: dict[str, Any] = {
            "loss": _finite(run.losses[-1]),
            "lr": run.learning_rates.latest,
            f"{run.pace.unit}_per_second": run.pace.speed(),
            **{name: _finite(value) for name, value in run.step_metrics.items()},
        }
        if run.sample:
            entry["sample"] = run.sample
        if step.was_validated:
            entry["validation"] = _numbers_in(run.history.metrics[run.position])
        self._write(run, entry)

    def _write(self, run: Run, entry: dict[str, Any]) -> None:
        if not self._writer:
            return
        try:
            self._writer.write(run.position, {"epoch": run.position / run.steps_per_epoch, **entry})
        except OSError as error:
            self._writer = None
            self._tell(f"The run goes on without logs, since {self._folder} cannot be written: {error.strerror}.")


class _LogWriter:
    """Appends to metrics.jsonl and to a new event file, and flushes both after each step.

    It uses tensorboardX's writer without the queue and the thread of `SummaryWriter`, which hang on a full disk.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        self._protos: Any = import_module("tensorboardX.proto.event_pb2")  # tensorboardX is slow to import
        self._scalar = import_module("tensorboardX.summary").scalar
        number = len(list(folder.glob(EVENT_FILES)))  # TensorBoard reads the files in the order of their names
        self._events = import_module("tensorboardX.event_file_writer").EventsWriter(
            str(folder.absolute() / "events"), f".benday{number:04}"
        )
        self._lines = (folder / METRICS_FILE).open("a", encoding="utf-8", newline="\n")
        # This tells TensorBoard to drop what earlier files have from that step on.
        self._add_event(first_step, session_log=self._protos.SessionLog(status=self._protos.SessionLog.START))

    def _add_event(self, step: int, **content: object) -> None:
        self._events.write_event(self._protos.Event(wall_time=time.time(), step=step, **content))

    def write(self, step: int, entry: dict[str, Any]) -> None:
        scalars = {f"train/{name}": value for name, value in entry.items() if name not in ("validation", "sample")}
        scalars |= {f"validation/{name}": value for name, value in entry.get("validation", {}).items()}
        for tag, value in scalars.items():
            if value is not None:
                self._add_event(step, summary=self._scalar(tag, value))
        self._events.flush()
        self._lines.write(json.dumps({"step": step, **entry}) + "\n")
        self._lines.flush()

    def close(self) -> None:
        for file in (self._lines, self._events):
            with suppress(OSError):  # `write` has reported it
                file.close()


def _finite(value: float) -> float | None:
    """Return None for NaN and the infinities, which JSON lacks."""
    return value if math.isfinite(value) else None


def _numbers_in(metrics: Metrics) -> dict[str, float | None]:
    return {name: _finite(value) for name, value in metrics.items() if isinstance(value, float)}


def _continue_log(path: Path, run: Run) -> bool:
    """Cut the log off after the step from which the run resumes. Return false if it is not this run's log."""
    if not run.position or not path.exists():
        return False
    with path.open("r+b") as file:
        kept_bytes, is_own = 0, False
        for line in file:
            try:
                entry = json.loads(line)
                if entry["step"] > run.position or not line.endswith(b"\n"):
                    break
            except (ValueError, LookupError, TypeError):  # a kill has cut the line short
                break
            kept_bytes += len(line)
            if entry["step"] == run.position and "loss" in entry:
                is_own = entry["loss"] == _finite(run.losses[-1])
        if is_own:
            file.truncate(kept_bytes)
    return is_own


def _set_logs_aside(folder: Path) -> Path | None:
    """Move another run's logs to a new subfolder, which TensorBoard shows as a run of its own, and return that."""
    logs = [*folder.glob(METRICS_FILE), *folder.glob(EVENT_FILES)]
    if not logs:
        return None
    place = next(path for number in itertools.count(1) if not (path := folder / f"earlier-{number}").exists())
    place.mkdir()
    for path in logs:
        path.rename(place / path.name)
    return place
