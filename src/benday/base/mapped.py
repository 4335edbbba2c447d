"""Memory-mapped files, which could change under the arrays that view them."""

import mmap
import os
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from benday.base.errors import ModelError
from benday.base.platforms import READ_ONLY_ZEROS, advise, drop_pages, open_to_map

#: The start and size of each mapping, in rows that are otherwise zero. Native code survives the loss of these pages.
RANGES = np.zeros((4096, 2), np.int64)
_free_rows = list(range(len(RANGES)))
SAMPLED_BYTES = 32
#: The most that reading one byte of a file makes resident: the system may map all that one page table covers.
FAULT_BYTES = max(2 << 20, mmap.PAGESIZE**2 // 8 if sys.platform == "linux" else 0)
#: `in_pieces` yields about so many bytes at a time.
PIECE_BYTES = 8 << 20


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
    address: int
    _status: os.stat_result
    _sampled: bytes
    #: Whether it is mapped only to load from: whoever keeps an array of it for long takes a `detached` one.
    is_transient: bool
    #: The detached arrays that are in use, by the place and the form of their originals.
    copies: "weakref.WeakValueDictionary[object, NDArray[Any]]"

    @classmethod
    def of(cls, path: Path, is_transient: bool = False) -> "MappedFile":
        with open_to_map(path) as file:
            return cls.of_open(file, path, is_transient)

    @classmethod
    def of_open(cls, file: IO[bytes], path: Path = Path(), is_transient: bool = False) -> "MappedFile":
        status, mapped = os.fstat(file.fileno()), cls(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.address = np.frombuffer(mapped, np.uint8).ctypes.data
        mapped.path, mapped._status, mapped._sampled = path, status, mapped._sample(keeps_pages=False)
        mapped.is_transient, mapped.copies = is_transient, weakref.WeakValueDictionary()
        if _free_rows:
            RANGES[row := _free_rows.pop()] = mapped.address, len(mapped)
            weakref.finalize(mapped, _release, row)
        return mapped

    def give_back_pages(self, start: int = 0, stop: int | None = None) -> None:
        """Drop the resident pages of those bytes, and any that reading them may have brought along.

        They stay in the system's cache while it has room, and a page that is needed again is read back.
        """
        stop = len(self) if stop is None else stop
        start = max(start - (self.address + start) % FAULT_BYTES, 0)
        stop = min(stop + -(self.address + stop) % FAULT_BYTES, len(self))
        if start < stop:
            drop_pages(self, self.address, start, stop - start)

    def _sample(self, keeps_pages: bool) -> bytes:
        stride = len(self) // SAMPLED_BYTES | 1  # an odd one meets every byte of a number
        if keeps_pages:
            return self[::stride]
        sampled = bytearray()
        for position in range(0, len(self), stride):
            sampled.append(self[position])
            self.give_back_pages(position, position + 1)
        return bytes(sampled)

    def _has_changed(self, keeps_pages: bool) -> bool:
        """Return whether the mapped bytes have changed.

        A file that was removed, or replaced by another, lives on unchanged for those that have it open.
        """
        with suppress(OSError):
            status = self.path.stat()
            if os.path.samestat(status, self._status) and _stamp(status) != _stamp(self._status):
                return True
        # It may have been written under another name, or by a copy that sets its time back.
        with suppress(OSError):
            return self.size() != len(self) or self._sample(keeps_pages) != self._sampled
        return True  # a network's server has dropped it

    def require_unchanged(self, keeps_pages: bool = False) -> None:
        """Raise if the file has changed. The check is quicker if the few pages that it reads may stay resident."""
        if self._has_changed(keeps_pages):
            raise ModelError(
                f"The weights in {str(self.path)!r} were overwritten while they were in use. Load the model again, "
                "and write new files under other names while it runs."
            )


class UnnamedFile(MappedFile):
    """A mapping that no other program can reach, so it never changes."""

    def _has_changed(self, keeps_pages: bool) -> bool:
        return False


class BlankFile(UnnamedFile):
    """Zeros that stand for a file which has not been written, so that a plan can treat them as mapped weights."""

    @classmethod
    def of_size(cls, size: int) -> "BlankFile":
        """Return so many zeros. They cannot be written, so the system grants more of them than it has memory."""
        blank = cls(-1, size, **READ_ONLY_ZEROS)
        blank.is_transient, blank.address = False, np.frombuffer(blank, np.uint8).ctypes.data
        return blank


class InParts:
    """It stands in for an array whose rows are those of its `parts`. `base/joined.py` makes one."""

    parts: Sequence[NDArray[Any]]


def files_behind(arrays: Iterable[object]) -> set[MappedFile]:
    found = set()
    for owner in arrays:
        if isinstance(owner, InParts):
            found |= files_behind(owner.parts)
        while isinstance(owner, np.ndarray | memoryview):
            owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
        if isinstance(owner, MappedFile):
            found.add(owner)
    return found


def require_unchanged(files: Iterable[MappedFile], keeps_pages: bool = False) -> None:
    for file in files:
        file.require_unchanged(keeps_pages)


def can_read_in_place(array: NDArray[Any], dtype: DTypeLike) -> bool:
    """Return whether the array lies in a file that stays mapped, in the form in which kernels read `dtype`."""
    if isinstance(array, InParts):  # it will be joined in such a file
        return array.dtype == dtype
    has_form = array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned
    return has_form and any(not file.is_transient for file in files_behind([array]))


def release(array: NDArray[Any]) -> None:
    """Give back the resident pages of an array, if it lies in a mapped file."""
    if isinstance(array, InParts):
        for part in array.parts:
            release(part)
        return
    for file in files_behind([array]) if array.size else ():
        reaches = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True)]
        first = array.ctypes.data - file.address
        lowest, highest = (first + sum(bound(reach, 0) for reach in reaches) for bound in (min, max))
        file.give_back_pages(lowest, highest + array.itemsize)


def expect_random_reads(array: NDArray[Any], are_random: bool) -> None:
    """Say whether a contiguous array in a mapped file is about to be read in no order.

    The system otherwise reads ahead of each missing page, so a few hundred rows would fetch a whole table.
    """
    for file in files_behind([array]):
        first = array.ctypes.data - file.address
        start = first - first % mmap.PAGESIZE
        advise(file, "MADV_RANDOM" if are_random else "MADV_NORMAL", start, first + array.nbytes - start)


def in_pieces(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Yield the array a few rows at a time. If it lies in a mapped file, each piece's pages go back after its use."""
    if isinstance(array, InParts):
        yield from (piece for part in array.parts for piece in in_pieces(part))
        return
    if array.nbytes <= PIECE_BYTES:
        pieces = [array]
    else:
        rows = max(PIECE_BYTES // array[0].nbytes, 1)
        pieces = [array[first : first + rows] for first in range(0, len(array), rows)]
    for piece in pieces:
        yield piece
        release(piece)


def copied_out(array: NDArray[Any], dtype: DTypeLike | None = None) -> NDArray[Any]:
    """Return a contiguous copy. If the array lies in a mapped file, the pages that were read are given back."""
    parts = array.parts if isinstance(array, InParts) else None
    copy = np.concatenate(parts, dtype=dtype, casting="unsafe") if parts else np.array(array, dtype, order="C")
    require_unchanged(files_behind([array]))
    release(array)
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
