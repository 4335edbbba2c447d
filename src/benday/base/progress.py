"""Shows what Benday is doing while the user waits.

Any layer wraps slow work in `activity`. Nothing is drawn unless an entry point, such as the command or `finetune`,
has switched the display on with `showing`.
"""

import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import Any, Protocol

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from benday.base.console import notices, printable, say

SECONDS_BETWEEN_FRAMES = 0.2
SECONDS_BEFORE_SHOWING = 0.3  # quicker activities would only flicker
SECONDS_BEFORE_FIRST_LOG_LINE = 10
SECONDS_BETWEEN_LOG_LINES = 30
WIDEST_BAR, NARROWEST_BAR = 40, 5
#: Two spaces around the bar, and room for the ^C that a terminal echoes, which would otherwise wrap the line.
SPARE_COLUMNS = 5


class Activity:
    """A piece of work in progress. With a `total` it is drawn as a bar, and without one as a spinner."""

    def __init__(self, title: str, total: int | None = None) -> None:
        self.title, self.total = title, total
        self.completed = 0
        self.started_at = time.monotonic()
        self._first_advance: tuple[float, int] | None = None  # when it came, and what was then completed

    def advance(self, amount: int = 1) -> None:
        self.completed += amount
        self._first_advance = self._first_advance or (time.monotonic(), self.completed)

    @property
    def seconds_elapsed(self) -> float:
        return time.monotonic() - self.started_at

    def status(self) -> list[str]:
        """Return the figures that follow the title and the bar."""
        if not self.total:
            count = [f"{self.completed:,}"] if self.completed else []
            return [*count, format_duration(self.seconds_elapsed)]
        share = f"{min(self.completed / self.total, 1):.0%}"
        # The speed counts from the first advance, which may have waited for a compile.
        since, completed_then = self._first_advance or (0, self.completed)
        if self.completed <= completed_then:
            return [share]
        seconds_for_one = (time.monotonic() - since) / (self.completed - completed_then)
        return [share, f"{format_duration(seconds_for_one * max(self.total - self.completed, 0))} left"]

    def as_text(self) -> str:
        return printable(f"{self.title}: {', '.join(self.status())}")


def format_duration(seconds: float) -> str:
    """Return a duration as a clock shows it, such as 0:07 or 1:05:00."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


@contextmanager
def activity(title: str, total: int | None = None) -> Iterator[Activity]:
    """Show `title` while the block runs, with a bar if the work has a `total`. Activities may nest."""
    work = Activity(title, total)
    with shown(work):
        yield work


@contextmanager
def shown(work: Activity) -> Iterator[None]:
    """Show an activity while the block runs, if the display is on."""
    display = _displays[-1] if _displays else None
    if display is None:
        yield
        return
    display.add(work)
    try:
        yield
    finally:
        display.remove(work)


@contextmanager
def showing(progress: bool | None = True) -> Iterator[None]:
    """Switch the display on or off for the block. `None` switches it on in a terminal or a notebook."""
    if progress is None:
        progress = is_watched()
    if progress and is_showing():
        yield
        return
    display = _Display(_screen_for_notices()) if progress else None
    _displays.append(display)
    try:
        yield
    finally:
        _displays.remove(display)
        if display:
            display.close()


@contextmanager
def paused() -> Iterator[None]:
    """Clear the display for the block, so that a library can draw a progress bar of its own."""
    display = _displays[-1] if _displays else None
    with display.cleared() if display else nullcontext():
        yield


def is_watched() -> bool:
    """Return whether to show progress by default: as the caller has chosen, or else in a terminal or a notebook."""
    return is_showing() if _displays else notices.is_terminal or notices.is_jupyter


def is_showing() -> bool:
    return bool(_displays) and _displays[-1] is not None


class _Screen(Protocol):
    def draw(self, activities: Sequence[Activity]) -> None:
        """Show these activities, outermost first, in place of those that were drawn before."""


class _Display:
    """Keeps the open activities, and redraws them from a thread while the main thread works."""

    def __init__(self, screen: _Screen) -> None:
        self._screen = screen
        self._activities: list[Activity] = []
        self._pauses = 0  # how many blocks have asked for a clear screen
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_drawing, name="benday-progress", daemon=True)
        self._thread.start()

    def add(self, work: Activity) -> None:
        with self._lock:
            self._activities.append(work)

    def remove(self, work: Activity) -> None:
        with self._lock:
            self._activities.remove(work)
            if work.seconds_elapsed >= SECONDS_BEFORE_SHOWING:  # erase it before anything else is printed
                self._draw()

    @contextmanager
    def cleared(self) -> Iterator[None]:
        with self._lock:
            self._pauses += 1
            self._draw()
        try:
            yield
        finally:
            with self._lock:
                self._pauses -= 1

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._screen.draw([])

    def _keep_drawing(self) -> None:
        while not self._closed.wait(SECONDS_BETWEEN_FRAMES):
            self._draw()

    def _draw(self) -> None:
        with self._lock:
            visible = [work for work in self._activities if work.seconds_elapsed >= SECONDS_BEFORE_SHOWING]
            self._screen.draw([] if self._pauses else visible)


# One entry for each open `showing` block, the innermost last. `None` stands for a block that hides progress.
_displays: list[_Display | None] = []


def _screen_for_notices() -> _Screen:
    if notices.is_jupyter:
        return _Notebook()
    return _Terminal() if notices.is_terminal and not notices.is_dumb_terminal else _LogFile()


class _Terminal:
    """Draws a line for each activity below the text, and erases it afterwards."""

    def __init__(self) -> None:
        self._live: Live | None = None
        self._spinner = Spinner("dots" if notices.encoding.startswith("utf") else "line")

    def draw(self, activities: Sequence[Activity]) -> None:
        if not activities:
            if self._live:
                self._live.stop()
                self._live = None
            return
        if not self._live:
            # What the user's code prints goes above the lines, unless it is meant for a pipe or a file.
            self._live = Live(console=notices, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty())
            self._live.start()
        self._live.update(Group(*map(self._line, activities)), refresh=True)

    def _line(self, work: Activity) -> RenderableType:
        title, status = Text(printable(work.title)), Text(printable("  ".join(work.status())))
        cells: list[RenderableType] = [title, status]
        bar_width = min(notices.width - title.cell_len - status.cell_len - SPARE_COLUMNS, WIDEST_BAR)
        if not work.total:
            cells.insert(0, self._spinner.render(time.monotonic()))
        elif bar_width >= NARROWEST_BAR:
            cells.insert(1, ProgressBar(work.total, work.completed, width=bar_width))
        line = Table.grid(padding=(0, 1))
        for _ in cells:
            line.add_column(no_wrap=True)
        line.add_row(*cells)
        return line


class _Notebook:
    """Updates one output of the notebook's cell in place, which needs no widget extension."""

    def __init__(self) -> None:
        self._output: Any = None  # until there is something to show
        self._text = ""

    def draw(self, activities: Sequence[Activity]) -> None:
        text = "\n".join(map(self._line, activities))
        if text == self._text:
            return
        self._text = text
        if self._output:
            self._output.update({"text/plain": text}, raw=True)
        else:
            self._output = import_module("IPython.display").display({"text/plain": text}, raw=True, display_id=True)

    def _line(self, work: Activity) -> str:
        if not work.total:
            return work.as_text()
        filled = round(WIDEST_BAR / 2 * min(work.completed / work.total, 1))
        bar = ("█" * filled).ljust(WIDEST_BAR // 2, "░")
        return printable(f"{work.title} {bar} {'  '.join(work.status())}")


class _LogFile:
    """Writes a plain line now and then about work that takes long."""

    def __init__(self) -> None:
        self._next_line_at = 0.0

    def draw(self, activities: Sequence[Activity]) -> None:
        slow = [work for work in activities if work.seconds_elapsed >= SECONDS_BEFORE_FIRST_LOG_LINE]
        if slow and time.monotonic() >= self._next_line_at:
            self._next_line_at = time.monotonic() + SECONDS_BETWEEN_LOG_LINES
            say("; ".join(work.as_text() for work in slow))
