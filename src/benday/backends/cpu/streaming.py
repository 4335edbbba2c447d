"""Streams frozen weights from their mapped files while a call runs.

The kernels read the mapping as they always do, so streaming cannot change a result. Before a kernel that reads mapped
weights, the driver calls the host. If a new window (backends/windows.py) begins, the host gives back the pages of the
last one, and has a thread fault in those of the next.
"""

import ctypes
import mmap
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from benday.backends.commands import kernel_words, with_commands_before
from benday.backends.cpu.host_calls import HostKernel
from benday.backends.executable import Executable, WeightSpan, Window
from benday.backends.store import WeightStore
from benday.base.mapped import expect_random_reads, release
from benday.ir.types import Array


class WeightStream:
    """The commands of an executable that streams, and the host's part in running them."""

    def __init__(self, executable: Executable, kernel_number: int) -> None:
        """`kernel_number` is where the driver's table of kernels has this stream's `address`."""
        self._windows = executable.windows
        calls = {
            launch: kernel_words(kernel_number, 1, launch, [], [number])
            for number, window in enumerate(self._windows)
            for launch in window.launches
        }
        self.commands = with_commands_before(executable.commands, calls)
        self._callback = HostKernel(self._call)
        self.address = ctypes.cast(self._callback, ctypes.c_void_p).value or 0
        self._pager: _Pager | None = None
        self._failure: BaseException | None = None

    @contextmanager
    def running(self, store: WeightStore) -> Iterator[None]:
        """Serve the driver's calls within the block. No mapped page is resident before or after it."""
        for file in store.files:
            file.give_back_pages()
        with ThreadPoolExecutor(1, "benday-read-ahead") as reader:
            self._pager = _Pager(self._windows, store, reader)
            try:
                yield
            finally:
                self._pager.leave()
                self._pager = None
        if self._failure:
            failure, self._failure = self._failure, None
            raise failure

    def _call(self, pointers: Sequence[int], arguments: Sequence[int]) -> int:
        try:
            assert self._pager is not None
            self._pager.enter(arguments[0])
        except BaseException as error:  # nothing can be raised through C, and the step must not end half way
            self._failure = error
        return 0


class _Pager:
    """Keeps the pages of the running window and of the next one resident, during one call."""

    def __init__(self, windows: Sequence[Window], store: WeightStore, reader: ThreadPoolExecutor) -> None:
        self._windows, self._store, self._reader = windows, store, reader
        self._current: int | None = None
        self._reading_ahead: tuple[int, Future[None]] | None = None

    def enter(self, number: int) -> None:
        """Prepare for a kernel of that window: give back the last window's pages, and start to read the next one's."""
        window = self._windows[number]
        if number == self._current:  # in a loop, each iteration reads another part
            self._release(window.partly_read)
            return
        self.leave(following=number)
        self._current = number
        for span in window.looked_up:
            expect_random_reads(self._bytes_of(span), True)
        if number + 1 < len(self._windows):
            arrays = list(map(self._bytes_of, self._windows[number + 1].spans))
            self._reading_ahead = number + 1, self._reader.submit(_fault_in, arrays)

    def leave(self, following: int | None = None) -> None:
        """Give back all pages but those of the window `following`."""
        held: list[WeightSpan] = []
        if self._reading_ahead:  # it was in vain if a loop begins again, or a branch is not taken
            (ahead, reading), self._reading_ahead = self._reading_ahead, None
            reading.result()
            held += self._windows[ahead].spans
        if self._current is not None:
            current = self._windows[self._current]
            held += [*current.spans, *current.partly_read]
            for span in current.looked_up:
                expect_random_reads(self._bytes_of(span), False)
        needed = [] if following is None else self._windows[following].spans
        self._release([span for span in held if span not in needed])

    def _bytes_of(self, span: WeightSpan) -> Array:
        return self._store.borrow(span.name)[span.start : span.stop]

    def _release(self, spans: Sequence[WeightSpan]) -> None:
        for span in spans:
            release(self._bytes_of(span))  # which leaves alone a weight that was since set to another array


def _fault_in(arrays: Sequence[Array]) -> None:
    """Read a byte of each page. NumPy lets other threads run meanwhile."""
    for array in arrays:
        array[:: mmap.PAGESIZE].max(initial=0)
