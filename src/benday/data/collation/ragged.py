"""Rows of token ids, end to end. As an array each, short ones would take thirty times their text's size."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from benday.ir.types import INT32, Array, DType


@dataclass(frozen=True, eq=False)
class RaggedRows:
    """Stands for an array whose objects are the rows. A selection shares its ids."""

    ids: Array
    bounds: Array
    chosen: Array

    ndim: ClassVar[int] = 1
    dtype: ClassVar[DType] = np.dtype(object)

    @staticmethod
    def of(rows: Iterable[Array]) -> "RaggedRows":
        ids, bounds = array("i"), array("q", [0])
        for row in rows:
            ids.frombytes(row.astype(INT32).tobytes())
            bounds.append(len(ids))
        row_count = len(bounds) - 1
        chosen = np.arange(row_count, dtype=np.min_scalar_type(row_count))
        return RaggedRows(_in_smallest_type(ids), _in_smallest_type(bounds), chosen)

    @property
    def lengths(self) -> Array:
        return (self.bounds[1:][self.chosen] - self.bounds[self.chosen]).astype(INT32)

    def __len__(self) -> int:
        return len(self.chosen)

    def __iter__(self) -> Iterator[Array]:
        for row in self.chosen:
            yield self.ids[self.bounds[row] : self.bounds[row + 1]].astype(INT32)

    def __getitem__(self, rows: Any) -> Any:
        selection = replace(self, chosen=np.atleast_1d(self.chosen[rows]))
        return next(iter(selection)) if isinstance(rows, int | np.integer) else selection


def _in_smallest_type(values: "array[int]") -> Array:
    return np.asarray(values).astype(np.min_scalar_type(np.asarray(values).max(initial=0)))
