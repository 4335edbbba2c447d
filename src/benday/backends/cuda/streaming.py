"""Streams frozen weights from the host through a small region of the card, for models that do not fit it.

The calls are cut into windows by the weights that they read. Windows take the two ends of the region in turn, so the
next one's weights can arrive while this one's kernels run.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from benday.backends.cuda.memory import Queue
from benday.backends.cuda.unrolling import Call, Unrolled
from benday.backends.cuda.weights import Copy, bases_of
from benday.backends.cuda.writer import ALIGNMENT
from benday.backends.executable import Executable
from benday.base.sizes import round_up
from benday.ir.types import Array

WINDOW_BYTES = 64 << 20
#: A smaller weight stays on the card, since a copy of its own would cost more than its memory is worth.
SMALLEST_STREAMED = 64 << 10
#: Until its window is placed, weight n has the address `UNPLACED + n * SPACING`, which no memory has.
UNPLACED, SPACING = 1 << 62, 1 << 40


@dataclass(frozen=True, eq=False)
class Window:
    """The weights that the calls from `first_call` on read, up to the next window's."""

    first_call: int
    addresses: dict[Copy, int]
    span: range


class StreamedWeights:
    """The copies that an executable streams, with their sizes."""

    def __init__(self, sizes: Mapping[Copy, int]) -> None:
        self.sizes = {copy: round_up(size, ALIGNMENT) for copy, size in sizes.items() if size >= SMALLEST_STREAMED}
        self._copies = list(self.sizes)
        self.addresses = {copy: UNPLACED + number * SPACING for number, copy in enumerate(self._copies)}

    def read_by(self, call: Call) -> list[Copy]:
        numbers = ((address - UNPLACED) // SPACING for address in call.addresses if address >= UNPLACED)
        return [self._copies[number] for number in dict.fromkeys(numbers)]

    def region_bytes(self, calls: Sequence[Call]) -> int:
        """Return the size of the region: two windows, or all that one call reads."""
        most = max((sum(self.sizes[copy] for copy in self.read_by(call)) for call in calls), default=0)
        return min(max(2 * WINDOW_BYTES, most), sum(self.sizes.values()))

    def windows(self, calls: Sequence[Call], region: range) -> list[Window]:
        """Return the windows, which lie at the two ends of `region` in turn."""
        groups: list[tuple[int, dict[Copy, int]]] = []
        for sequence, call in enumerate(calls):
            read = {copy: self.sizes[copy] for copy in self.read_by(call)}
            last = groups[-1][1] if groups else {}
            if read.keys() <= last.keys():
                continue
            if groups and sum((last | read).values()) <= WINDOW_BYTES:
                last.update(read)
            else:
                groups.append((sequence, read))
        windows = []
        for number, (sequence, sizes) in enumerate(groups):
            start = address = region.stop - sum(sizes.values()) if number % 2 else region.start
            addresses = {}
            for copy, size in sizes.items():
                addresses[copy], address = address, address + size
            windows.append(Window(sequence, addresses, range(start, address)))
        return windows

    def placed(self, calls: Sequence[Call], windows: Sequence[Window]) -> list[Call]:
        """Return the calls, with the addresses that their weights have in their windows."""
        starting = {window.first_call: window for window in windows}
        placed_calls, current = [], None
        for sequence, call in enumerate(calls):
            current = starting.get(sequence, current)
            addresses = list(call.addresses)
            for position, address in enumerate(addresses):
                if current and address >= UNPLACED:
                    number, offset = divmod(address - UNPLACED, SPACING)
                    addresses[position] = current.addresses[self._copies[number]] + offset
            placed_calls.append(call._replace(addresses=addresses))
        return placed_calls


def unplaced_calls(executable: Executable, streamed: StreamedWeights) -> list[Call]:
    """Return an executable's calls before anything is allocated. They show which streamed weights each reads."""
    return Unrolled(executable.commands.tolist(), bases_of(executable, streamed.addresses)).calls


class WeightStream:
    """Copies the weights of one executable's windows to the card. The card must be current."""

    def __init__(self, windows: Sequence[Window], contents: Mapping[Copy, Array], main: Queue, ahead: Queue) -> None:
        self._contents, self._main, self._ahead = contents, main, ahead
        self._following = dict(pairwise(windows))
        self._arrived: Window | None = None

    def reset(self) -> None:
        """Forget what the region holds, since other executables share it."""
        self._arrived = None

    def bring(self, window: Window) -> None:
        """Wait for the earlier windows' kernels, and for this one's weights."""
        self._main.wait()
        if self._arrived is not window:
            self._copy(window)

    def read_ahead(self, window: Window) -> None:
        """While the kernels of `window` run, bring the next one's weights, if the region has room for both."""
        following = self._following.get(window)
        if following and (following.span.start >= window.span.stop or following.span.stop <= window.span.start):
            self._copy(following)

    def _copy(self, window: Window) -> None:
        try:
            for copy, address in window.addresses.items():
                self._ahead.copy("HtoD", address, self._contents[copy].ctypes.data, self._contents[copy].size)
        finally:
            self._ahead.wait()
        self._arrived = window
