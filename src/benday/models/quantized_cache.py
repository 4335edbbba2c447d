"""Quantizes a model's matrices into a file of the cache, and maps that.

So a large model is quantized once, is never in memory whole, and can stream like any other mapped weights. An entry
has the tables of each matrix in turn, and then a digest of each matrix's tables and of the entry's key. The key covers
the matrices' contents, and a damaged entry is a miss.
"""

import hashlib
import math
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from benday.base.errors import InputError, ModelError
from benday.base.file_cache import FileCache
from benday.base.files import replacing
from benday.base.mapped import BlankFile, MappedFile, can_map_another, files_behind, in_pieces, require_unchanged
from benday.base.platforms import reserve
from benday.base.progress import Activity, activity
from benday.base.sizes import format_bytes, round_up
from benday.base.system import default_threads
from benday.ir.arrays import digest_of_arrays, raw_bytes
from benday.ir.types import FLOAT32, UINT8, Array, DType, Type
from benday.nn.adapters.blocks import Blocks

CACHE = FileCache("weights", ".blocks", "BENDAY_WEIGHT_CACHE_LIMIT", "50GiB")
FORMAT_VERSION = 1
#: Fewer weights are quantized in a moment, and stay in memory.
FEWEST_CACHED_WEIGHTS = 1 << 24
ALIGNMENT, DIGEST_CHARACTERS = 64, 64
#: Each holds a piece of a matrix in memory, and a few keep up with any disk.
MOST_HASHING_THREADS = 4

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Matrix(NamedTuple):
    """A weight to quantize."""

    name: str
    values: Array  # with a row for each output
    scale_dtype: DType


def quantize_matrices(matrices: Sequence[Matrix], bits: int, block: int, is_blank: bool = False) -> list[Blocks]:
    """Return each matrix in blocks. With `is_blank` they have only the right sizes, which is enough for a plan."""
    layout = _Layout(matrices, bits, block)
    is_cached = layout.weight_count >= FEWEST_CACHED_WEIGHTS and can_map_another()
    if is_blank:
        return layout.blocks_in(
            np.frombuffer(BlankFile.of_size(layout.size), UINT8) if is_cached else np.zeros(layout.size, UINT8)
        )
    if is_cached:
        limit = CACHE.limit
        try:
            return _through_cache(layout, limit)
        except (InputError, OSError) as error:
            warnings.warn(
                f"The quantized weights ({format_bytes(layout.size)}) stay in memory, since the cache cannot take "
                f"them. {error} To keep them on disk, free some space or set BENDAY_CACHE_DIR.",
                stacklevel=2,
            )
    content = np.zeros(layout.size, UINT8)
    for offset, part in layout.encoded_parts():
        content[offset : offset + len(part)] = part
    return layout.blocks_in(content)


def _tables_of(blocks: Blocks) -> tuple[Array, Array, Array]:
    return blocks.codes, blocks.scales, blocks.zeros


class _Layout:
    """Where the tables of each matrix lie in one run of bytes."""

    def __init__(self, matrices: Sequence[Matrix], bits: int, block: int) -> None:
        self.matrices, self.bits, self.block = matrices, bits, block
        self.weight_count = sum(matrix.values.size for matrix in matrices)
        #: For each matrix, the offset and the type of each table.
        self._places: list[list[tuple[int, Type]]] = []
        self.size = 0
        for matrix in matrices:
            self._places.append([])
            for table in _tables_of(self._blank(matrix.values[:1], matrix.scale_dtype)):
                shape = (len(matrix.values), *table.shape[1:])
                self._places[-1].append((self.size, Type(shape, table.dtype)))
                self.size += round_up(math.prod(shape) * table.dtype.itemsize, ALIGNMENT)

    def _blank(self, rows: Array, scale_dtype: DType) -> Blocks:
        return Blocks.blank(rows.shape, scale_dtype, self.bits, self.block)

    def blocks_in(self, content: Array) -> list[Blocks]:
        """Return each matrix's blocks as views of the bytes `content`."""
        found = []
        for matrix, places in zip(self.matrices, self._places, strict=True):
            codes, scales, zeros = (np.ndarray(*type, content.data, offset) for offset, type in places)
            found.append(Blocks(codes, scales, zeros, matrix.values.shape[1], self.bits))
        return found

    def encoded_parts(self) -> Iterator[tuple[int, memoryview]]:
        """Quantize a few rows at a time, and yield each part of a table with its offset."""
        with activity(f"Quantizing to {self.bits} bits", self.weight_count) as progress:
            for matrix, places in zip(self.matrices, self._places, strict=True):
                first_row = 0
                for rows in in_pieces(matrix.values):
                    blocks = self._blank(rows, matrix.scale_dtype)
                    blocks.encode(rows)
                    if not np.isfinite(blocks.scales).all():
                        require_unchanged(files_behind([rows]))
                        raise ModelError(
                            f"The weight {matrix.name!r} has values that are not finite, so it cannot be quantized. "
                            "Fix it."
                        )
                    for table, (offset, _) in zip(_tables_of(blocks), places, strict=True):
                        yield offset + first_row * table[0].nbytes, raw_bytes(table)
                    first_row += len(rows)
                    progress.advance(rows.size)
                require_unchanged(files_behind([matrix.values]))

    def key(self) -> str:
        """Return a digest of all that decides the bytes.

        What the quantizer makes of a fixed sample stands for its method, so that an upgrade of Benday which leaves
        that alone keeps the entries.
        """
        ramp = np.arange(16 * 1000, dtype=np.int64).reshape(16, -1)
        sample = (ramp * ramp % 1009 - 500).astype(FLOAT32) / (1 + ramp % 37).astype(FLOAT32)
        quantized_sample = self._blank(sample, FLOAT32)
        quantized_sample.encode(sample)

        def contents(matrix: Matrix) -> tuple[bool, str]:
            flags = matrix.values.flags if isinstance(matrix.values, np.ndarray) else None
            is_transposed = bool(flags and not flags.c_contiguous and flags.f_contiguous)
            return is_transposed, digest_of_arrays([matrix.values.T if is_transposed else matrix.values])

        with activity("Looking for these weights in the cache", len(self.matrices)) as progress:
            digests = _on_threads(contents, self.matrices, progress)
        method = FORMAT_VERSION, self.bits, self.block, digest_of_arrays(_tables_of(quantized_sample))
        return hashlib.sha256(ascii((method, self._places, digests)).encode()).hexdigest()[:32]

    def checksums(self, key: str, file: MappedFile) -> bytes:
        """Return what follows the tables in a sound entry."""

        def checksum(numbered: tuple[int, Blocks]) -> str:
            number, blocks = numbered
            return digest_of_arrays([np.array(f"{key} {number}"), *_tables_of(blocks)])

        all_blocks = list(enumerate(self.blocks_in(np.frombuffer(file, UINT8))))
        with activity("Checking the quantized weights", len(all_blocks)) as progress:
            return "".join(_on_threads(checksum, all_blocks, progress)).encode()

    @property
    def file_size(self) -> int:
        return self.size + DIGEST_CHARACTERS * len(self.matrices)


def _on_threads(work: Callable[[_Item], _Result], items: Sequence[_Item], progress: Activity) -> list[_Result]:
    results = []
    pool = ThreadPoolExecutor(min(default_threads(), MOST_HASHING_THREADS))
    try:
        for result in pool.map(work, items):
            results.append(result)
            progress.advance()
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C need not wait for the whole model
    return results


def _through_cache(layout: _Layout, limit: int) -> list[Blocks]:
    key = layout.key()
    with CACHE.one_at_a_time(key, "Waiting for another process to quantize the same weights"):
        file = _sound_entry(layout, key)
        if file is None:
            _make_room(layout.file_size, limit)
            file = _write_entry(layout, key)
    require_unchanged(files_behind(matrix.values for matrix in layout.matrices))
    CACHE.mark_used(key)
    CACHE.trim(limit)  # an entry beyond the limit goes at once, and lives on until this job ends
    return layout.blocks_in(np.frombuffer(file, UINT8))


def _sound_entry(layout: _Layout, key: str) -> MappedFile | None:
    with suppress(OSError, ValueError):  # an empty file cannot be mapped
        file = MappedFile.of(CACHE.path_of(key))
        if len(file) == layout.file_size and file[layout.size :] == layout.checksums(key, file):
            return file
    return None


def _make_room(size: int, limit: int) -> None:
    """Evict old entries until one of `size` bytes fits the limit and the disk, or raise if the disk is too small.

    No entry is evicted in vain, for one that can never fit.
    """
    CACHE.trim(limit - size if size <= limit else limit)
    missing = size - shutil.disk_usage(CACHE.folder).free
    if 0 < missing <= CACHE.size():
        CACHE.trim(CACHE.size() - missing)
    if (free := shutil.disk_usage(CACHE.folder).free) < size:
        raise InputError(f"The disk of {str(CACHE.folder)!r} has {format_bytes(free)} free.")


def _write_entry(layout: _Layout, key: str) -> MappedFile:
    """Quantize into a new entry, and map it."""
    with replacing(CACHE.path_of(key)) as file:
        reserve(file, layout.file_size)
        for offset, part in layout.encoded_parts():
            file.seek(offset)
            file.write(part)
        file.flush()
        checksums = layout.checksums(key, MappedFile.of(Path(file.name)))
        file.seek(layout.size)
        file.write(checksums)
    return MappedFile.of(CACHE.path_of(key))
