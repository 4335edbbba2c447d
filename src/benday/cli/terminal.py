"""What the commands print. Only results go to standard output."""

import json
import math
import os
import sys
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


class _Notices(Console):
    """The console for standard error.

    It ignores a broken pipe, so that a run goes on when nobody is left to read its progress.
    """

    def on_broken_pipe(self) -> None:
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # what is buffered would fail again at exit

    def __exit__(self, *exception: Any) -> None:
        """Flush the buffer, and go quiet if that fails. All output is written here, the progress bar too."""
        try:
            super().__exit__(*exception)
        except OSError:  # a terminal that has hung up, or a log on a full disk
            self.on_broken_pipe()


# Names in models and files are text, never markup.
notices = _Notices(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
results = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: object) -> str:
    """Return the text with control characters made visible, so that a name cannot drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in str(text))


def say(message: object) -> None:
    notices.print(printable(message))


def print_text(result: object) -> None:
    results.print(printable(result))


def print_json(result: Any) -> None:
    def finite(value: Any) -> Any:  # JSON has no NaN
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(finite(result), indent=2))


def progress_bar() -> Progress:
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        TimeRemainingColumn(),
    )
    title = TextColumn("{task.description}", markup=False)
    return Progress(title, *columns, TextColumn("left"), console=notices, transient=True, refresh_per_second=4)


def say_notes(notes: list[str]) -> None:
    """Print the notes and remove them from the list, so that none is said twice."""
    while notes:
        say(f"note: {notes.pop(0)}")
