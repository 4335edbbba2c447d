"""The data of one split, wherever it is."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benday.base.errors import InputError
from benday.data.sources.separated import starts_as_table
from benday.data.tables.decoding import format_suffix
from benday.data.tables.formats import ReadOptions, has_table_suffix, read_files
from benday.data.tables.in_memory import table_in_memory
from benday.data.tables.nested import with_outer_names
from benday.data.tables.table import ColumnSpec, Table

#: They are refused by name, unless `data/sources/` has a format for them.
UNREAD_FORMATS = (".numbers", ".zip", ".zst", ".tar", ".7z", ".pkl", ".pickle", ".pdf", ".docx")


@dataclass(frozen=True)
class DataSource:
    """Files of one format, a folder of images, or rows in memory."""

    name: str  # for messages
    paths: Sequence[Path] = ()
    rows: Any = field(default=None, repr=False)  # a Python object, if there are no paths

    @staticmethod
    def of_path(path: Path) -> "DataSource":
        return DataSource(repr(str(path)), [path])

    @property
    def suffix(self) -> str:
        return format_suffix(self.paths[0]) if self.paths else ""

    @property
    def folders(self) -> list[Path]:
        """For each of its files, where the relative paths in the rows start."""
        return [path.parent for path in self.paths] or [Path()]

    @property
    def is_folder(self) -> bool:
        return bool(self.paths) and self.paths[0].is_dir()

    @property
    def is_surely_table(self) -> bool:
        """Whether it can only be a table. A .txt file may be one too."""
        return not self.paths or has_table_suffix(self.paths[0])

    @property
    def is_arrays(self) -> bool:
        """Whether it has an array for each of a model's inputs, as a .npz file does.

        Under an unknown suffix, a file that starts as a zip archive does is taken for a .npz.
        """
        if not self.paths:
            arrays: list[Any] = list(self.rows.values()) if isinstance(self.rows, Mapping) else [None]
            are_numbers = all(isinstance(array, np.ndarray) and array.dtype.kind in "biuf" for array in arrays)
            return are_numbers and any(np.ndim(array) > 1 for array in arrays)
        is_other = self.is_folder or self.is_surely_table or self.suffix in (".txt", *UNREAD_FORMATS)
        return self.suffix in (".npz", ".npy") or (not is_other and zipfile.is_zipfile(self.paths[0]))

    def starts_as_table(self, column: ColumnSpec, encoding: str | None) -> bool:
        """Return whether the first line of a text file has that column beside another."""
        return starts_as_table(self.paths[0], column, encoding)

    def table(self, options: ReadOptions) -> Table:
        """Read it as a table. A dotted name among the wanted columns is satisfied by the column that it starts with."""
        if self.paths:
            table = read_files(self.name, self.paths, options._replace(wanted=with_outer_names(options.wanted)))
        else:
            table = table_in_memory(self.name, self.rows, options)
        if not table:
            raise InputError(f"{table.name} has no rows of data. Give it a header and a row for each example.")
        return table
