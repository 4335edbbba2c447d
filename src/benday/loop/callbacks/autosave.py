"""The training checkpoint that a run keeps beside its output by default.

The same command resumes from it, and a run that succeeds removes it. Another command leaves it alone, and keeps its
own under the next free name.
"""

import itertools
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeGuard

from benday.base.errors import InputError, ModelError
from benday.base.files import PathLike
from benday.base.sizes import ceil_divide
from benday.distributed.replicas import Replicas
from benday.loop.callbacks.checkpointing import Progress, defaults_of_run
from benday.loop.run import Fit
from benday.runtime.checkpoints.checkpoint import model_difference
from benday.runtime.checkpoints.state_files import StoredState, open_state

SUFFIX = ".checkpoint"
#: A schedule is a function, so the learning rates that it gave are recorded, at about this many steps of a run.
SCHEDULE_SAMPLES = 32
RATES, PRECISION_CHOICE = "learning rate schedule", "way of choosing the precision"
Tell = Callable[[str], None]


class Autosave(Progress):
    """Its failure to write never ends a run, since the user did not ask for it."""

    is_default = True

    def __init__(self, fit: Fit, output: Path, tell: Tell) -> None:
        self._has_failed = False
        self._rates: dict[str, list[float]] = {}  # of each group, by step
        super().__init__(fit, output.with_name(output.name + SUFFIX), tell)

    @cached_property
    def course(self) -> dict[str, object]:
        """Nobody has asked to resume, so also what a resume may otherwise change must be the same."""
        fit = self.fit
        return self._fixed_settings() | {
            "base model": fit.learner.frozen_digest,
            "number of steps": fit.total_steps,
            "patience": fit.patience,
            PRECISION_CHOICE: "default" if fit.has_usual_precision else "given",
            RATES: self._rates,
        }

    def _prepare(self) -> None:
        """Take the name of this run's checkpoint if there is one, or else a free name."""
        fit, path = self.fit, self.path
        with fit.learner.together():
            if fit.is_leader:
                path = self._find_own() or self._free_name()
        self.path, rates = fit.of_all_ranks((path, self._rates))[0]
        self._rates.update(rates)

    def _difference(self, stored: StoredState, recorded: dict[str, Any]) -> str | None:
        """Return the name of a setting in which the recorded run differs from this one."""
        if difference := model_difference(stored, self.fit.learner.present_model):
            return difference.subject
        for name, value in self.course.items():
            if name != RATES and recorded.get(name) != value:
                return name
        grouping = self.fit.learner.grouping
        if any(grouping.learning_rates(int(step)) != rates for step, rates in recorded.get(RATES, {}).items()):
            return RATES
        return None

    def _find_own(self) -> Path | None:
        notes = []
        for path in _existing(self.path):
            stored = _read_run(path)
            record = stored and self._record_in(stored)
            if not stored or not record:
                notes.append(f"{path} is no training checkpoint that this run can resume from, and is left as it is.")
                continue
            difference = self._difference(stored, record["course"])
            if not difference:
                self._rates.update(record["course"][RATES])
                return path
            notes.append(
                f"{path} is from an unfinished run with another {difference}, so this run starts anew. Repeat that "
                "run's command to resume it, or delete the file."
            )
        for note in notes:
            self._tell(note)
        return None

    def _free_name(self) -> Path:
        suffixes = itertools.chain([""], map(str, itertools.count(2)))
        names = (Path(f"{self.path}{suffix}") for suffix in suffixes)
        return next(path for path in names if not os.path.lexists(path) and not os.path.lexists(f"{path}.best"))

    def _record_rates(self, stride: int) -> None:
        if (last := self.fit.learner.grouping.last_rates) and last[0] % stride == 0:
            self._rates[str(last[0])] = last[1]

    def save_if_due(self) -> None:
        self._record_rates(ceil_divide(self.fit.total_steps, SCHEDULE_SAMPLES))
        super().save_if_due()

    def save(self) -> None:
        self._record_rates(1)
        try:
            super().save()
        except InputError as error:
            if not self._has_failed:
                self._tell(f"The run goes on, but has no new training checkpoint to resume from. {error}")
            self._has_failed = True

    def remove(self) -> None:
        if self.fit.is_leader:
            for path in (self.path, self._best, self._next_best):
                with suppress(OSError):
                    path.unlink()


def _existing(first: Path) -> list[Path]:
    """Return the default checkpoints of one output: `first`, and those with a number after that name."""
    pattern = re.compile(re.escape(first.name) + r"\d*")
    try:
        return sorted(path for path in first.parent.iterdir() if pattern.fullmatch(path.name))
    except OSError:  # a folder may be writable and not readable
        return []


def _read_run(path: Path) -> StoredState | None:
    """Open a file if it is the training checkpoint of a run that saved by default."""
    with suppress(ModelError, ValueError, LookupError, TypeError):
        stored = open_state(path)
        return stored if PRECISION_CHOICE in _recorded_course(stored) else None
    return None


def _recorded_course(stored: StoredState) -> dict[str, Any]:
    return dict(json.loads(stored.metadata["progress"])["course"])


def precision_of_unfinished(output: PathLike, replicas: Replicas | None) -> str | None:
    """Return the default precision that a stopped run got, which another processor or device might not give it."""
    precision = None
    for path in _existing(Path(f"{Path(output)}{SUFFIX}")):
        stored = _read_run(path)
        if stored and _recorded_course(stored)[PRECISION_CHOICE] == "default":
            precision = defaults_of_run(path).get("precision")
            break
    return replicas.agree(precision)[0] if replicas else precision


def is_named(checkpoint: object) -> TypeGuard[PathLike]:
    """Return whether the `checkpoint` argument names a file."""
    if not isinstance(checkpoint, str | os.PathLike | bool | None):
        raise InputError(f"checkpoint is {checkpoint!r}. Give a path, or False for no training checkpoint.")
    return isinstance(checkpoint, str | os.PathLike)


def open_checkpoint(fit: Fit, output: Path, checkpoint: PathLike | bool | None, tell: Tell) -> Progress | None:
    """Return where a run saves its state, and resume from there if it can.

    `checkpoint` is a file, False for none, or else the default.
    """
    if replicas := fit.learner.replicas:
        replicas.require_same((is_named(checkpoint), checkpoint is False), "whether they have a checkpoint")
    if checkpoint is False:
        return None
    progress = Progress(fit, Path(checkpoint), tell) if is_named(checkpoint) else Autosave(fit, output, tell)
    if progress.resume():
        tell(f"Resuming from {progress.path}, after batch {fit.position:,}.")
    return progress
