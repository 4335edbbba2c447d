"""Hive partitioning, which keeps some of a table's columns in the names of folders, as in label=good/part.parquet."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import repeat, takewhile
from pathlib import Path
from urllib.parse import unquote

from benday.data.tables.table import ColumnSpec, Table, cell_of

PARTITION_FOLDER = re.compile(r"([^=]+)=(.*)")
NULL = "__HIVE_DEFAULT_PARTITION__"


def shared_depth(paths: Sequence[Sequence[str]]) -> int:
    """Return how many leading parts all the paths have in common."""
    return len(list(takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))))


def _named_values(folders: Sequence[str]) -> dict[str, str | None]:
    matches = filter(None, map(PARTITION_FOLDER.fullmatch, folders))
    return {unquote(match[1]): None if match[2] == NULL else unquote(match[2]) for match in matches}


def partition_values(paths: Sequence[Path]) -> list[dict[str, str | None]]:
    """Return each file's value for each column that the folders of all the files name.

    A folder that holds all the files does not count, since it may be anything on the way to the data, such as lr=0.1.
    """
    folders = [Path(os.path.abspath(path)).parent.parts for path in paths]
    depth = shared_depth(folders)
    found = [_named_values(own[depth:]) for own in folders]
    keys = [key for key in found[0] if all(key in own for own in found)]
    return [{key: own[key] for key in keys} for own in found]


def add_partition_columns(table: Table, values: Mapping[str, str | None]) -> None:
    """Give one file's table a constant column for each of the values, unless the file has that column itself."""
    for name, value in values.items():
        if not ColumnSpec((name,)).places(table.header):
            table.header.append(name)
            table.columns.append(table.new_column(repeat(cell_of(value), len(table))))
