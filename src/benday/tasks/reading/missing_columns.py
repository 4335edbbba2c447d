"""Shows the command to run when a table's columns do not have the usual names."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from benday.base.errors import InputError
from benday.base.options import command_with
from benday.data.tables.cells import INDEX_COLUMNS
from benday.data.tables.table import ColumnSpec, MissingColumnError


@contextmanager
def showing_command(by_option: Mapping[str, ColumnSpec]) -> Iterator[None]:
    """Add a command to the error for a missing column, which gives each missing one a column that is left over.

    `by_option` has the wanted columns under the options that name them, in the order in which tables usually have them.
    """
    try:
        yield
    except MissingColumnError as error:
        header = error.header
        taken = {place for column in by_option.values() for place in column.places(header)}
        missing = [name for name, column in by_option.items() if not column.places(header)]
        free = [name for place, name in enumerate(header) if place not in taken and name.lower() not in INDEX_COLUMNS]
        was_named = any(len(by_option[name].names) == 1 for name in missing)
        if not missing or was_named or len(free) < len(missing):
            raise
        guesses = dict(zip(missing, free if "text" in missing else reversed(free), strict=False))
        raise InputError(f"{str(error).rstrip()} For example:\n  {command_with(**guesses)}") from error
