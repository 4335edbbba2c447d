"""Keeps the weights of a run's best step. Large ones wait in a temporary file, so they take no memory."""

import math
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from tempfile import SpooledTemporaryFile
from typing import IO, BinaryIO

import numpy as np

from benday.ir.types import Array, DType
from benday.loop.callbacks.callback import Callback
from benday.loop.run import Run

MOST_IN_MEMORY = 4 << 20


class Snapshot(Mapping[str, Array]):
    """Weights in a file, as one .npy array after another. Each is read when it is looked up."""

    def __init__(self, file: IO[bytes], step: int) -> None:
        self.step = step  # how many batches they had seen
        self._file = file
        self._places: dict[str, tuple[int, DType]] = {}

    def append(self, name: str, array: Array) -> None:
        self._places[name] = self._file.tell(), array.dtype  # the format has no word for bfloat16
        np.save(self._file, np.asarray(array, order="C"))
        self._file.flush()

    def __getitem__(self, name: str) -> Array:
        offset, dtype = self._places[name]
        self._file.seek(offset)
        return np.asarray(np.load(self._file)).view(dtype)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def copy_to(self, target: BinaryIO) -> None:
        self._file.seek(0)
        shutil.copyfileobj(self._file, target)

    def close(self) -> None:
        with suppress(OSError):  # a write that has failed is tried again
            self._file.close()

    __del__ = close


class BestWeights(Callback):
    """Keeps a snapshot of the best step's weights, on rank 0 alone.

    A run that writes its last weights keeps its best too, in case a later epoch fails.
    """

    def __init__(self) -> None:
        self.snapshot: Snapshot | None = None
        self._least_loss = math.inf

    def on_weights_checked(self, run: Run) -> None:
        loss = run.history.metrics[run.position]["loss"] if run.validation else run.recent_loss
        if run.chooses_best:
            is_best = run.history.best_step == run.position
        else:
            is_best = 0 < run.position < run.total_steps and loss < self._least_loss
        if is_best and run.ranks.is_leader:
            self._least_loss = loss
            self.keep(run, run.position)

    def keep(self, run: Run, step: int, source: BinaryIO | None = None, stored: Collection[str] = ()) -> None:
        """Keep the trainer's present weights, but take the `stored` ones from `source`, a copy of a snapshot."""
        try:
            self.snapshot = _take_snapshot(run, step, MOST_IN_MEMORY, source, set(stored))
        except OSError:  # a full temporary folder must not end a run
            self.snapshot = _take_snapshot(run, step, 0, source, set(stored))

    def to_write(self, run: Run, distrusts_last: bool = False) -> Snapshot | None:
        """Return the weights that are to be written, or None for the trainer's own."""
        if self.snapshot is None or not (run.chooses_best or distrusts_last):
            return None
        is_present = self.snapshot.step == run.position and not run.task.metrics.has_corrections
        return None if is_present and not distrusts_last else self.snapshot


def _take_snapshot(run: Run, step: int, most_in_memory: int, source: BinaryIO | None, stored: set[str]) -> Snapshot:
    """Copy the weights that training changes into a snapshot. With `most_in_memory` at zero, it never goes to disk."""
    snapshot = Snapshot(SpooledTemporaryFile(most_in_memory), step)  # noqa: SIM115 (the snapshot closes it)
    if source:
        source.seek(0)
    for name in run.changing_names:
        array = run.trainer.parameters[name]
        if source and name in stored:
            array = np.load(source).view(array.dtype).reshape(array.shape)
        snapshot.append(name, array)
    return snapshot
