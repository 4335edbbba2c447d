"""The training checkpoint that a run keeps beside its output by default.

The same command resumes from it, and a run that succeeds removes it. Another command leaves it alone, and keeps its
own under the next free name.
"""

import itertools
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TypeGuard

from benday.base.errors import InputError
from benday.base.files import PathLike
from benday.base.sizes import ceil_divide
from benday.tasks.fitting import Fit
from benday.tasks.resuming import Progress, recorded_course

SUFFIX = ".checkpoint"
#: A schedule is a function, so two are compared at this many steps.
SCHEDULE_SAMPLES = 32
Tell = Callable[[str], None]


class Autosave(Progress):
    """Its failure to write never ends a run, since the user did not ask for it."""

    is_default = True

    def __init__(self, fit: Fit, output: Path, tell: Tell) -> None:
        self._has_failed = False
        super().__init__(fit, output.with_name(output.name + SUFFIX), tell)

    @cached_property
    def course(self) -> dict[str, object]:
        """Nobody has asked to resume, so also what a resume may otherwise change must be the same."""
        fit = self.fit
        steps = range(0, fit.total_steps, ceil_divide(fit.total_steps, SCHEDULE_SAMPLES))
        return self._fixed_settings() | {
            "base model": fit.learner.frozen_digest,
            "number of steps": fit.total_steps,
            "patience": fit.patience,
            "learning rate schedule": [fit.learner.grouping.learning_rates(step) for step in steps],
        }

    def _prepare(self) -> None:
        """Take the name of this run's checkpoint if there is one, or else a free name."""
        fit, path = self.fit, self.path
        with fit.learner.together():
            if fit.is_leader:
                path = self._find_own() or self._free_name()
        self.path = fit.of_all_ranks(path)[0]

    def _find_own(self) -> Path | None:
        pattern = re.compile(re.escape(self.path.name) + r"\d*")
        existing = []
        with suppress(OSError):  # a folder may be writable and not readable
            existing = sorted(path for path in self.path.parent.iterdir() if pattern.fullmatch(path.name))
        notes = []
        for path in existing:
            recorded = recorded_course(path)
            if recorded is None:
                notes.append(f"{path} is no training checkpoint that can be read, and is left as it is.")
                continue
            differing = [name for name, value in self.course.items() if recorded.get(name) != value]
            if not differing:
                return path
            notes.append(
                f"{path} is from an unfinished run with another {differing[0]}, so this run starts anew. Repeat that "
                "run's command to resume it, or delete the file."
            )
        for note in notes:
            self._tell(note)
        return None

    def _free_name(self) -> Path:
        suffixes = itertools.chain([""], map(str, itertools.count(2)))
        names = (Path(f"{self.path}{suffix}") for suffix in suffixes)
        return next(path for path in names if not os.path.lexists(path) and not os.path.lexists(f"{path}.best"))

    def save(self) -> None:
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
