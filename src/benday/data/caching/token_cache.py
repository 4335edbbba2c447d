"""Keeps tokenized data from one run to the next.

An entry is one file: the token ids, then a pickle of all else, the pickle's offset, and a digest of all that and of
the entry's key. The ids are memory-mapped. As in the build cache, a damaged entry is a miss.
"""

import hashlib
import io
import mmap
import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np

from benday.base.errors import InputError
from benday.base.file_cache import FileCache
from benday.base.files import replacing
from benday.base.progress import activity
from benday.data.caching.scratch import DATA_SUBFOLDER
from benday.data.collation.ragged import RaggedRows

CACHE = FileCache(DATA_SUBFOLDER, ".tokens", "BENDAY_DATA_CACHE_LIMIT", "20GiB")
IDS_PER_COPY = BYTES_PER_READ = 1 << 20
OFFSET_BYTES, DIGEST_BYTES = 8, 32


class _Pickler(pickle.Pickler):
    """Pickles into memory, but sends the ids of each `RaggedRows` to `write`, which returns their offset."""

    def __init__(self, pickled: BinaryIO, write: Callable[[bytes], int]) -> None:
        super().__init__(pickled)
        self._write = write

    def persistent_id(self, rows: Any) -> Any:
        if not isinstance(rows, RaggedRows):
            return None
        dtype = np.min_scalar_type(rows.largest_id)
        self._write(bytes(-self._write(b"") % dtype.itemsize))  # alignment
        offset = self._write(b"")
        for start in range(0, len(rows.ids), IDS_PER_COPY):
            self._write(rows.read(start, start + IDS_PER_COPY, dtype).tobytes())
        return offset, len(rows.ids), dtype.str, rows.bounds, rows.chosen, rows.counts


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: BinaryIO, mapping: mmap.mmap) -> None:
        super().__init__(pickled)
        self._mapping = mapping

    def persistent_load(self, description: Any) -> RaggedRows:
        offset, count, dtype, bounds, chosen, counts = description
        return RaggedRows(np.frombuffer(self._mapping, dtype, count, offset), bounds, chosen, counts, self._mapping)


def store(key: str, content: Any) -> None:
    """Write an entry, and remove the least recently used ones beyond the limit. A full disk only loses the entry."""
    summary, pickled = hashlib.sha256(key.encode()), io.BytesIO()
    with suppress(InputError), activity("Saving the tokens for later runs"), replacing(CACHE.path_of(key)) as file:

        def write(part: bytes) -> int:
            offset = file.tell()
            file.write(part)
            summary.update(part)
            return offset

        _Pickler(pickled, write).dump(content)
        write(write(pickled.getvalue()).to_bytes(OFFSET_BYTES))
        file.write(summary.digest())
    CACHE.trim(CACHE.limit)


def load(key: str) -> Any:
    """Return an entry's content, or None if the cache has no sound one."""
    with suppress(OSError), CACHE.path_of(key).open("rb") as file:
        end = os.fstat(file.fileno()).st_size - DIGEST_BYTES
        summary = hashlib.sha256(key.encode())
        with activity("Checking the tokens of an earlier run"):
            for start in range(0, end, BYTES_PER_READ):
                summary.update(file.read(min(BYTES_PER_READ, end - start)))
        if end < OFFSET_BYTES or file.read() != summary.digest():
            return None
        CACHE.mark_used(key)
        file.seek(end - OFFSET_BYTES)
        file.seek(int.from_bytes(file.read(OFFSET_BYTES)))
        return _Unpickler(file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)).load()
    return None
