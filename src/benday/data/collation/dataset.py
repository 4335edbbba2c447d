"""Rows of arrays, and the batches that are drawn from them."""

import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benday.base.errors import InputError
from benday.ir.arrays import as_numbers, converted, digest_of_arrays, is_finite
from benday.ir.network import Signature
from benday.ir.types import Array

#: Holding out one of fewer groups of like rows than this would keep too much of the data from the model.
FEWEST_GROUPS = 10


@dataclass
class Dataset:
    """Arrays whose first axis counts rows. One with no axes goes into every batch as it is."""

    name: str
    arrays: dict[str, Array]

    def __post_init__(self) -> None:
        lengths = {key: len(array) for key, array in self.arrays.items() if array.ndim}
        if len(set(lengths.values())) > 1:
            counts = ", ".join(f"{key!r} has {length}" for key, length in lengths.items())
            raise InputError(f"The arrays of {self.name} differ in rows: {counts}. Give each one row per example.")
        if not len(self):
            raise InputError(f"{self.name} has no rows. Give each array a first axis with one row per example.")

    def __len__(self) -> int:
        return next((len(array) for array in self.arrays.values() if array.ndim), 0)

    def digest(self) -> str:
        """Return a digest of all that decides its batches."""
        parts = (part for array in self.arrays.values() for part in (array if array.dtype.hasobject else [array]))
        return digest_of_arrays(np.fromfile(part, np.uint8) if isinstance(part, Path) else part for part in parts)

    def arrange(self, passes: float) -> None:
        """Choose the shapes of its batches, for so many passes over it."""

    def packed(self, size: int, passes: float, pads_attention: bool) -> "Dataset | None":
        """Return the same rows in batches that ask for sequence packing, if that saves time.

        A model that `pads_attention` saves nothing in its attention.
        """
        return None

    def describe(self, size: int) -> list[str]:
        """Return lines that tell the user about the dataset's batches."""
        return []

    def batch(self, rows: Array) -> dict[str, Array]:
        return {key: array[rows] if array.ndim else array for key, array in self.arrays.items()}

    def stream(self, batches: Iterable[Array]) -> Iterator[dict[str, Array]]:
        """Yield the `batch` for each array of row numbers."""
        return map(self.batch, batches)

    def in_epoch(self, seed: int, epoch: int) -> "Dataset":
        """Return the dataset as that epoch of training sees it."""
        return self

    def batches(self, size: int, shuffle: np.random.Generator | None = None, whole: bool = False) -> list[Array]:
        """Return the row numbers of each batch. The last is short, or left out if batches must be `whole`."""
        order = np.arange(len(self)) if shuffle is None else shuffle.permutation(len(self))
        return [order[start : start + size] for start in range(0, len(order) - (size - 1) * whole, size)]

    def subset(self, rows: Array, name: str) -> "Dataset":
        return replace(self, name=name, arrays=Dataset.batch(self, rows))

    def row_hashes(self) -> Array:
        """Return a number for each row. Duplicate rows have equal ones, which are valid only in this process."""
        return hash_rows(*(array for array in self.arrays.values() if array.ndim))

    def input_hashes(self) -> Array:
        """Return a hash of each row's input: what the model is asked, whatever its answer should be."""
        inputs = [array for name, array in self.arrays.items() if array.ndim and name != "labels"]
        return hash_rows(*inputs) if inputs else self.row_hashes()

    @property
    def answers_are_texts(self) -> bool:
        """Whether rows with one input can still be told apart by more than a label."""
        return "labels" not in self.arrays

    def groups(self) -> Array:
        """Give each row the number of its group: the rows with its input, which are no independent evidence.

        If there are few inputs and the answers are texts, as with many poems for one prompt, a group has duplicates.
        """
        groups = _numbered(self.input_hashes())
        if self.answers_are_texts and groups.max() + 1 < min(FEWEST_GROUPS, len(self)):
            return _numbered(self.row_hashes())
        return groups

    def extreme_rows(self, ignored: Collection[int] = ()) -> list[int]:
        """Return the rows that hold each integer array's least and greatest value.

        If any index is out of range, one of these is.
        """
        rows = []
        for array in self.arrays.values():
            if array.dtype.kind in "iu" and array.ndim and array.size:
                counted = np.where(np.isin(array, list(ignored)), 0, array) if ignored else array
                rows += [
                    int(position) // (array.size // len(array)) for position in (counted.argmin(), counted.argmax())
                ]
        return list(dict.fromkeys(rows))


def hash_rows(*columns: Iterable[Array]) -> Array:
    """Return a 64-bit hash of each row of the columns, whose entries may be arrays of any length."""
    hashes = (hash(tuple(entry.tobytes() for entry in row)) for row in zip(*columns, strict=True))
    return np.fromiter(hashes, np.int64)


def _numbered(hashes: Array) -> Array:
    """Number the distinct values in order of their first appearance, since a hash differs between processes."""
    dtype = np.min_scalar_type(len(hashes))  # np.unique's own indices would take more memory than short rows do
    places = np.searchsorted(distinct := np.unique(hashes), hashes).astype(dtype)
    first_rows = np.full(len(distinct), len(hashes), dtype)
    np.minimum.at(first_rows, places, np.arange(len(hashes), dtype=dtype))
    numbers = np.empty(len(distinct), dtype)
    numbers[np.argsort(first_rows)] = np.arange(len(distinct), dtype=dtype)
    return np.asarray(numbers[places])


def read_npz(path: Path) -> dict[str, Array]:
    try:
        stored = np.load(path)
        if not isinstance(stored, np.lib.npyio.NpzFile):
            raise ValueError("it holds one array with no name")
        with stored:
            return dict(stored)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        detail = "it is not one, or holds Python objects" if "pickle" in str(error) else error
        raise InputError(
            f"{str(path)!r} cannot be read as a .npz file: {detail}. Save named arrays with numpy.savez."
        ) from error


def read_dataset(path: Path, inputs: Mapping[str, Signature], extra: Iterable[str] | None, notes: list[str]) -> Dataset:
    """Read the arrays named like `inputs` or `extra`, in any letter case, or all arrays if `extra` is None.

    Missing ones are left for the model to name.
    """
    stored, arrays = read_npz(path), {}
    takes_all, known = extra is None, {name.lower(): name for name in ("labels", *inputs)}
    extra = [known.get(name.lower(), name) for name in stored] if extra is None else extra
    for name in dict.fromkeys((*inputs, *extra)):
        matches = [name] if name in stored else [k for k in stored if k not in inputs and k.lower() == name.lower()]
        if len(matches) > 1:
            raise InputError(f"{str(path)!r} has both {matches[0]!r} and {matches[1]!r}. Name the right one {name!r}.")
        if matches:
            array = converted(
                name, as_numbers(name, stored[matches[0]]), inputs[name].dtype if name in inputs else None
            )
            _require_finite(name, array, path)
            if name not in inputs and not array.ndim:
                raise InputError(f"{name!r} in {str(path)!r} is a single number. Give it an entry for each row.")
            arrays[name] = array
    if not takes_all and not any(name in arrays for name in inputs):
        raise InputError(
            f"{str(path)!r} has the arrays {list(stored)}, but the model takes {list(inputs)}. Rename them."
        )
    if unread := [key for key in stored if key.lower() not in map(str.lower, (*arrays, "labels"))]:
        notes.append(f"Left out the arrays {unread} of {str(path)!r}, which the model does not take.")
    return Dataset(repr(str(path)), arrays)


def _require_finite(name: str, array: Array, path: Path) -> None:
    if is_finite(array):
        return
    may_hide = any(word in name.lower() for word in ("mask", "bias"))  # those are added to attention's scores
    for place in np.argwhere(~np.isfinite(array) & ~(may_hide & (array == -np.inf)))[:1]:
        value = "NaN" if np.isnan(array[tuple(place)]) else "infinite"
        row = f", in row {place[0]} counted from 0" if array.ndim else ""
        raise InputError(f"{name!r} in {str(path)!r} is {value} at {place.tolist()}{row}. Fill in or remove that row.")
