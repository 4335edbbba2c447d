"""Standard error, where Benday tells the user what it is doing. Only results go to standard output."""

import os
import sys
from typing import Any

from rich.console import Console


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


def printable(text: object) -> str:
    """Return the text with control characters made visible, so that a name cannot drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in str(text))


def say(message: object) -> None:
    if notices.is_jupyter:  # rich would make an output of its own of each line
        print(printable(message), flush=True)
    else:
        notices.print(printable(message))


def say_notes(notes: list[str]) -> None:
    """Print the notes and remove them from the list, so that none is said twice."""
    while notes:
        say(f"note: {notes.pop(0)}")
