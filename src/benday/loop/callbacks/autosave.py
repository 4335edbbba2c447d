"""The training checkpoint that a run keeps beside its output by default.

The same command resumes from it, and a run that succeeds removes it. Another command leaves it alone, and keeps its
own under the next free name.
"""

import itertools
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from benday.base.errors import InputError, ModelError
from benday.base.files import PathLike
from benday.base.sizes import ceil_divide
from benday.distributed.ranks import Ranks
from benday.loop.callbacks.best_weights import BestWeights
from benday.loop.callbacks.callback import StepInfo
from benday.loop.callbacks.checkpointing import Checkpointing, Tell, defaults_of_run
from benday.loop.run import Run
from benday.runtime.checkpoints.state_files import StoredState, open_state

SUFFIX = ".checkpoint"
#: A schedule is a function, so the learning rates that it gave are recorded, at about this many steps of a run.
SCHEDULE_SAMPLES = 32
SCHEDULE, PRECISION_CHOICE = "learning rate schedule", "way of choosing the precision"


class Autosave(Checkpointing):
    """Checkpointing that a run does by default.

    A failure to write never ends the run, since the user did not ask for the file.
    """

    def __init__(self, run: Run, best: BestWeights, tell: Tell) -> None:
        super().__init__(run, best, _first_name(run.output), tell)
        self._has_failed = False
        self._rates: dict[str, list[float | None]] = {}  # of each schedule, by step

    def _make_config(self) -> dict[str, object]:
        """Return a stricter config.

        Nobody has asked to resume, so even what a resume may otherwise change must be the same.
        """
        run = self._run
        return super()._make_config() | {
            "number of steps": run.total_steps,
            "patience": run.patience,
            PRECISION_CHOICE: "default" if run.has_default_precision else "given",
            SCHEDULE: self._rates,
        }

    # Saving

    def _sample_rates(self, stride: int) -> None:
        sample = self._run.learning_rates.sample()
        if sample and sample[0] % stride == 0:
            self._rates[str(sample[0])] = sample[1]

    def on_step(self, run: Run, step: StepInfo) -> None:
        self._sample_rates(ceil_divide(run.total_steps, SCHEDULE_SAMPLES))
        super().on_step(run, step)

    def on_training_end(self, run: Run) -> None:
        if run.position and not run.is_complete:
            self.save()

    def save(self) -> None:
        self._sample_rates(1)
        try:
            super().save()
        except InputError as error:
            if not self._has_failed:
                self._tell(f"The run goes on, but has no new training checkpoint to resume from. {error}")
            self._has_failed = True

    def on_finish(self, run: Run) -> None:
        if run.is_complete and run.ranks.is_leader:
            for path in (self.path, self._best_path, self._next_best_path):
                with suppress(OSError):
                    path.unlink()

    # Resuming

    def resume(self) -> bool:
        """Go on from this run's own checkpoint if there is one, or else take a free name."""
        ranks, notes = self._run.ranks, []
        for path in ranks.broadcast(_existing(self.path)):
            with ranks.together():
                record, note = self._examine(path) if ranks.is_leader else (None, "")
            record, note = ranks.broadcast((record, note))
            if record and self._restores(path):
                self.path = path
                self._rates.update(record["course"][SCHEDULE])
                self._take_progress(record)
                return True
            notes.append(note or _note_on_other_run(path, "base model, config or graph"))
        for note in notes if ranks.is_leader else ():
            self._tell(note)
        self.path = ranks.broadcast(_free_name(self.path))
        return False

    def _examine(self, path: Path) -> tuple[dict[str, Any] | None, str]:
        """Return the file's record if its run has this one's data and options, or else a note for the user."""
        stored = _open_autosaved(path)
        record = self._record_in(stored) if stored else None
        if not record:
            return None, f"{path} is no training checkpoint that this run can resume from, and is left as it is."
        recorded = record["course"]
        for name, value in self.config.items():
            if name != SCHEDULE and recorded.get(name) != value:
                return None, _note_on_other_run(path, name)
        if not all(
            self._run.learning_rates.agrees_with(int(step), rates) for step, rates in recorded[SCHEDULE].items()
        ):
            return None, _note_on_other_run(path, SCHEDULE)
        return record, ""

    def _restores(self, path: Path) -> bool:
        try:
            self._run.trainer.restore(path)
        except ModelError:  # it is of another model, and nothing has changed
            return False
        return True


def _note_on_other_run(path: Path, difference: str) -> str:
    return (
        f"{path} is from an unfinished run with another {difference}, so this run starts anew. Repeat that run's "
        "command to resume it, or delete the file."
    )


def _first_name(output: PathLike) -> Path:
    return Path(f"{Path(output)}{SUFFIX}")


def _free_name(first: Path) -> Path:
    suffixes = itertools.chain([""], map(str, itertools.count(2)))
    names = (Path(f"{first}{suffix}") for suffix in suffixes)
    return next(path for path in names if not os.path.lexists(path) and not os.path.lexists(f"{path}.best"))


def _existing(first: Path) -> list[Path]:
    """Return the default checkpoints of one output: `first`, and those with a number after that name."""
    pattern = re.compile(re.escape(first.name) + r"\d*")
    try:
        return sorted(path for path in first.parent.iterdir() if pattern.fullmatch(path.name))
    except OSError:  # a folder may be writable and not readable
        return []


def _open_autosaved(path: Path) -> StoredState | None:
    """Open a file if it is a training checkpoint that a run saved by default."""
    with suppress(ModelError, ValueError, LookupError, TypeError):
        stored = open_state(path)
        return stored if PRECISION_CHOICE in _recorded_config(stored) else None
    return None


def _recorded_config(stored: StoredState) -> dict[str, Any]:
    return dict(json.loads(stored.metadata["progress"])["course"])


def precision_of_unfinished(output: PathLike, ranks: Ranks) -> str | None:
    """Return the default precision that a stopped run got, which another processor or device might not give it."""
    precision = None
    for path in _existing(_first_name(output)):
        stored = _open_autosaved(path)
        if stored and _recorded_config(stored)[PRECISION_CHOICE] == "default":
            precision = defaults_of_run(path).get("precision")
            break
    return ranks.broadcast(precision)
