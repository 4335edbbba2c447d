"""Memory-mapped files, which could change under the arrays that view them."""

import mmap
import os
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from benday.base.errors import ModelError
from benday.base.platforms import advise, open_to_map

#: The start and size of each mapping, in rows that are otherwise zero. Native code survives the loss of these pages.
RANGES = np.zeros((4096, 2), np.int64)
_free_rows = list(range(len(RANGES)))
SAMPLED_BYTES = 32


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _release(row: int) -> None:
    RANGES[row] = 0
    _free_rows.append(row)


def can_map_another() -> bool:
    """Return whether one more file can be mapped. Each holds a descriptor, and half of those are left to other uses."""
    most_open = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1  # which stands for no limit
    return bool(_free_rows) and (most_open < 0 or len(RANGES) - len(_free_rows) < most_open // 2)


class MappedFile(mmap.mmap):
    """A read-only mapping of a file, which can tell whether the file has changed since it was mapped."""

    path: Path
    _status: os.stat_result
    _sampled: bytes
    #: Whether it is mapped only to load from: whoever keeps an array of it for long takes a `detached` one.
    is_transient: bool
    #: The detached arrays that are in use, by the place and the form of their originals.
    copies: "weakref.WeakValueDictionary[object, NDArray[Any]]"

    @classmethod
    def of(cls, path: Path, is_transient: bool = False) -> "MappedFile":
        with open_to_map(path) as file:
            status, mapped = os.fstat(file.fileno()), cls(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.path, mapped._status, mapped._sampled = path, status, mapped._sample()
        mapped.is_transient, mapped.copies = is_transient, weakref.WeakValueDictionary()
        if _free_rows:
            RANGES[row := _free_rows.pop()] = np.frombuffer(mapped, np.uint8).ctypes.data, len(mapped)
            weakref.finalize(mapped, _release, row)
        return mapped

    def give_back_pages(self) -> None:
        """Drop the resident pages, since those that were read only to be copied would count against the process.

        Any page that is needed again is read back.
        """
        advise(self, "MADV_DONTNEED")

    def _sample(self) -> bytes:
        return self[:: len(self) // SAMPLED_BYTES | 1]  # an odd stride meets every byte of a number

    def _has_changed(self) -> bool:
        """Return whether the mapped bytes have changed.

        A file that was removed, or replaced by another, lives on unchanged for those that have it open.
        """
        with suppress(OSError):
            status = self.path.stat()
            if os.path.samestat(status, self._status) and _stamp(status) != _stamp(self._status):
                return True
        # It may have been written under another name, or by a copy that sets its time back.
        with suppress(OSError):
            return self.size() != len(self) or self._sample() != self._sampled
        return True  # a network's server has dropped it

    def require_unchanged(self) -> None:
        if self._has_changed():
            raise ModelError(
                f"The weights in {str(self.path)!r} were overwritten while they were in use. Load the model again, "
                "and write new files under other names while it runs."
            )


def files_behind(arrays: Iterable[object]) -> set[MappedFile]:
    found = set()
    for owner in arrays:
        while isinstance(owner, np.ndarray | memoryview):
            owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
        if isinstance(owner, MappedFile):
            found.add(owner)
    return found


def require_unchanged(files: Iterable[MappedFile]) -> None:
    for file in files:
        file.require_unchanged()


def copied_out(array: NDArray[Any], dtype: DTypeLike | None = None) -> NDArray[Any]:
    """Return a contiguous copy. If the array lies in a mapped file, the pages that were read are given back."""
    copy = np.array(array, dtype, order="C")
    for file in files_behind([array]):
        file.require_unchanged()
        file.give_back_pages()
    return copy


def detached(array: NDArray[Any]) -> NDArray[Any]:
    """Return the array or, if it lies in a transient file, a read-only copy that all callers share."""
    for file in files_behind([array]):
        if file.is_transient:
            key = array.ctypes.data, array.shape, array.strides, array.dtype
            if (copy := file.copies.get(key)) is None:
                copy = file.copies[key] = copied_out(array)
                copy.flags.writeable = False
            return copy
    return array
