"""Shows the command to run when a table's columns do not have the usual names."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from benday.base.errors import InputError
from benday.base.options import command_with
from benday.data.chat.layout import ANSWERS, MESSAGES
from benday.data.tables.cells import INDEX_COLUMNS
from benday.data.tables.table import ColumnSpec, MissingColumnError


def _looks_like_chat(header: Sequence[str]) -> bool:
    names = {name.casefold() for name in header}
    return bool(names & set(MESSAGES) or (names & {"prompt", "instruction"} and names & set(ANSWERS)))


@contextmanager
def showing_command(by_option: Mapping[str, ColumnSpec], has_task: bool = True) -> Iterator[None]:
    """Add a command to the error for a missing column, which gives each missing one a column that is left over.

    `by_option` has the wanted columns under the options that name them, in the order in which tables usually have them.
    If no task has been chosen and the table holds conversations, the command chooses `chat` instead.
    """
    try:
        yield
    except MissingColumnError as error:
        header = error.header
        if not has_task and _looks_like_chat(header):
            raise InputError(
                f"The columns {header[:12]!r:.300} look like conversations, which need a task. For example:\n  "
                f"{command_with(task='chat')}"
            ) from error
        taken = {place for column in by_option.values() for place in column.places(header)}
        missing = [name for name, column in by_option.items() if not column.places(header)]
        free = [name for place, name in enumerate(header) if place not in taken and name.lower() not in INDEX_COLUMNS]
        was_named = any(len(by_option[name].names) == 1 for name in missing)
        if not missing or was_named or len(free) < len(missing):
            raise
        guesses = dict(zip(missing, free if "text" in missing else reversed(free), strict=False))
        raise MissingColumnError(f"{str(error).rstrip()} For example:\n  {command_with(**guesses)}") from error
