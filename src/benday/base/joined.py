"""A matrix whose rows lie in several arrays, as the experts of a layer do in many pretrained models' files."""

import math
import tempfile
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from benday.base.errors import InputError
from benday.base.mapped import InParts, UnnamedFile, files_behind, in_pieces, require_unchanged
from benday.base.sizes import format_bytes
from benday.base.system import cache_folder

#: A smaller matrix is joined in memory.
FEWEST_MAPPED_BYTES = 32 << 20


def joined_rows(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Return matrices of one type and width, one below the other. A large result is not copied until it must be."""
    if sum(part.nbytes for part in parts) < FEWEST_MAPPED_BYTES:
        return np.concatenate(parts)
    return cast(NDArray[Any], JoinedRows(parts))


class JoinedRows(InParts):
    """It stands in for a read-only array.

    Its shape and type cost nothing, and `in_pieces` and slices of rows read the parts where they lie. That is all that
    planning, quantizing and exporting need. For anything else, such as a kernel, the parts are copied into a temporary
    file in the cache folder, which is then mapped like the model's own.
    """

    ndim = 2

    def __init__(self, parts: Sequence[NDArray[Any]]) -> None:
        self.parts, self.dtype = parts, parts[0].dtype
        self.shape = sum(map(len, parts)), parts[0].shape[1]
        self.size, self.nbytes = sum(part.size for part in parts), sum(part.nbytes for part in parts)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice) or not (rows := range(len(self))[index]) or rows.step != 1:
            return self._whole[index]
        starts = np.cumsum([0, *map(len, self.parts)])
        first, last = np.searchsorted(starts, [rows[0], rows[-1]], "right") - 1
        found = [self.parts[n][max(rows.start - starts[n], 0) : rows.stop - starts[n]] for n in range(first, last + 1)]
        return found[0] if len(found) == 1 else JoinedRows(found)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self._whole, dtype, copy=copy)

    def astype(self, dtype: DTypeLike, copy: bool = True, **options: Any) -> Any:
        return self if self.dtype == dtype and not copy else self._whole.astype(dtype, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._whole, name)

    @cached_property
    def _whole(self) -> NDArray[Any]:
        whole = stored_side_by_side(in_pieces(cast(NDArray[Any], self)), self.shape, self.dtype)
        require_unchanged(files_behind(self.parts))
        return whole


def stored_side_by_side(pieces: Iterable[NDArray[Any]], shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return the array that has those runs of rows. A large one is mapped from a temporary file in the cache folder."""
    if (size := math.prod(shape) * dtype.itemsize) < FEWEST_MAPPED_BYTES:
        return np.concatenate([np.array(piece) for piece in pieces])
    try:
        cache_folder().mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryFile(dir=cache_folder()) as file:
            for piece in pieces:
                file.write(np.ascontiguousarray(piece).view(np.uint8).data)
            file.flush()
            return np.frombuffer(UnnamedFile.of_open(file), dtype).reshape(shape)
    except OSError as error:
        raise InputError(
            f"Some of the model's weights must be copied in another order into {str(cache_folder())!r}, and a further "
            f"{format_bytes(size)} cannot be written there: {error.strerror}. Free some space, or set BENDAY_CACHE_DIR."
        ) from error
