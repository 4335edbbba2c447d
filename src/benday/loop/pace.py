"""Measures how fast a run goes, and estimates the time that it has left."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

import numpy as np

from benday.data.collation.dataset import Dataset
from benday.data.collation.groups import MEMBERS, GroupDataset
from benday.data.collation.ragged import RaggedRows
from benday.data.collation.targets import TARGETS, TargetDataset
from benday.data.collation.texts import TOKENS, TextDataset
from benday.ir.types import INT64, Array

#: The speed is that of so many recent steps, which is enough to even out batches of different lengths.
STEPS_AVERAGED = 100
#: Until a validation has been timed, a forward pass is taken to cost this share of a step.
FORWARD_SHARE = 1 / 3


class Pace:
    """Times steps and validations apart, and leaves compiles out of both.

    It knows only this process's steps, so the steps before a resume do not count either.
    """

    def __init__(self, training: Dataset, seconds_compiling: Callable[[], float]) -> None:
        """`seconds_compiling` returns all the time that compiles have taken so far."""
        self._seconds_compiling = seconds_compiling
        self._tokens_per_row = _tokens_per_row(training)
        self.unit = "rows" if self._tokens_per_row is None else "tokens"
        self._recent: deque[tuple[float, int]] = deque(maxlen=STEPS_AVERAGED)  # each step's seconds, and its units
        self._steps_counted = 0
        self._step_began = self._clock()
        self._validation_seconds: float | None = None

    def _clock(self) -> float:
        """Return the seconds on a clock that stands still during compiles."""
        return time.perf_counter() - self._seconds_compiling()

    def start(self) -> None:
        self._step_began = self._clock()

    def count_step(self, rows: Array) -> None:
        """Record a step on those rows, with all else that has happened since the last one, such as a save."""
        now = self._clock()
        units = len(rows) if self._tokens_per_row is None else int(self._tokens_per_row[rows].sum())
        if self._steps_counted == 1:  # the first step also had to touch all its memory
            self._recent.clear()
        self._recent.append((now - self._step_began, units))
        self._steps_counted += 1
        self._step_began = now

    @contextmanager
    def validating(self) -> Iterator[None]:
        """Time a check of the weights, with its scoring of the validation set if there is one."""
        began = self._clock()
        yield
        self._validation_seconds = self._clock() - began
        self._step_began += self._validation_seconds

    def speed(self) -> float | None:
        """Return the tokens or rows per second of all ranks, without padding, or None before the first step."""
        recent = list(self._recent)  # another thread may be drawing the progress bar
        seconds = sum(seconds for seconds, _ in recent)
        return sum(units for _, units in recent) / seconds if seconds > 0 else None

    def seconds_for(self, steps: int, validations: int, validation_batches: int) -> float | None:
        """Estimate the time for so many more steps and validations, or return None before the first step."""
        recent = list(self._recent)
        if not recent:
            return None
        step_seconds = sum(seconds for seconds, _ in recent) / len(recent)
        validation_seconds = self._validation_seconds
        if validation_seconds is None:
            validation_seconds = validation_batches * step_seconds * FORWARD_SHARE
        return steps * step_seconds + validations * validation_seconds


def _tokens_per_row(dataset: Dataset) -> Array | None:
    """Return how many tokens each row has, or None if the rows are not text."""
    if isinstance(dataset, GroupDataset):
        tokens: Array = dataset.texts.lengths[dataset.arrays[MEMBERS]].sum(1)
        return tokens
    if isinstance(dataset, TargetDataset):
        sources, targets = (cast(RaggedRows, dataset.arrays[side]) for side in (TOKENS, TARGETS))
        return np.add(sources.lengths, targets.lengths, dtype=INT64)
    if isinstance(dataset, TextDataset) and TOKENS in dataset.arrays:
        return dataset.lengths
    return None
