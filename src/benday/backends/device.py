"""The run-time half of the back-end interface: a device's memory, and the executables that it runs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from numpy.typing import ArrayLike

from benday.backends.executable import Executable, Place
from benday.base.errors import Error
from benday.ir.types import Array
from benday.training.step_spec import StateKey

if TYPE_CHECKING:
    from benday.backends.store import WeightStore


class Allocation(Protocol):
    """A block of a device's memory, which goes back when it is dropped."""

    @property
    def size(self) -> int: ...


class Host(Protocol):
    """Runs an executable's transfers in the background. It owns their vectors from `start` until `wait` returns."""

    def start(self, number: int, source: Array, target: Array) -> None: ...

    def wait(self, number: int) -> None: ...


class Stream(NamedTuple):
    """A contiguous array of the caller's, with a row for every `period` steps of a series.

    With a `counter`, the row is how far that counter has advanced, so that a skipped step uses none up.
    """

    rows: Array
    place: Place  # in the arena
    period: int = 1
    counter: StateKey | None = None


class Device(ABC):
    """Allocates, reads and writes memory, and loads executables to run."""

    #: Its memory is the process's own. A page of that costs nothing until it is touched, and may be a file's.
    is_host = False

    @abstractmethod
    def allocate(self, size: int) -> Allocation:
        """Return `size` zeroed bytes."""

    @abstractmethod
    def read(self, memory: Allocation, place: Place) -> Array:
        """Return a read-only array, which may follow the memory's later changes. Copy it to keep it."""

    @abstractmethod
    def write(self, memory: Allocation, place: Place, array: ArrayLike) -> None: ...

    def write_all(self, memory: Allocation, arrays: Sequence[tuple[Place, Array]]) -> None:
        for place, array in arrays:
            self.write(memory, place, array)

    @abstractmethod
    def available_bytes(self) -> int: ...

    @abstractmethod
    def prepare(self) -> None:
        """Start whatever all executables need, so that it overlaps with the planning of the one that is coming."""

    @abstractmethod
    def load(self, executable: Executable) -> LoadedExecutable: ...


class LoadedExecutable(ABC):
    """An executable that is ready to run, in an arena of at least its `arena_bytes`.

    A failed check raises its error.
    """

    executable: Executable

    def error_of(self, number: int, position: int, value: float, context: str) -> Error:
        """Return the error of the check that failed in launch `number`."""
        error = self.executable.failures[number].error(position, value)
        return type(error)(f"{context}{error}")

    @abstractmethod
    def run(
        self,
        arena: Allocation,
        store: WeightStore,
        host: Host,
        inputs: Sequence[ArrayLike],
        seconds: Array | None = None,
    ) -> dict[str, Array]:
        """Run once, and return results that the caller owns.

        If `seconds` is given, each launch adds its time to its element.
        """

    @abstractmethod
    def run_series(
        self,
        arena: Allocation,
        store: WeightStore,
        host: Host,
        steps: int,
        inputs: Sequence[Stream],
        results: Sequence[Stream],
        summing: bool,
    ) -> None:
        """Run `steps` times. Each step's results replace their rows, or with `summing` are added to them."""


def in_series(completed: int, steps: int) -> str:
    return f"In batch {completed} of {steps}, counted from 0 (those before it are done): "
