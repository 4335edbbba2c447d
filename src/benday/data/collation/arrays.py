"""A dataset from named arrays, such as those of a .npz file."""

import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from benday.base.errors import InputError
from benday.data.collation.dataset import Dataset
from benday.ir.arrays import as_numbers, converted, is_finite
from benday.ir.network import Signature
from benday.ir.types import Array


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


def dataset_of_arrays(
    source: str,
    stored: Mapping[str, Array],
    inputs: Mapping[str, Signature],
    extra: Iterable[str] | None,
    notes: list[str],
) -> Dataset:
    """Take the arrays named like `inputs` or `extra`, in any letter case, or all arrays if `extra` is None.

    Missing ones are left for the model to name.
    """
    arrays = {}
    takes_all, known = extra is None, {name.lower(): name for name in ("labels", *inputs)}
    extra = [known.get(name.lower(), name) for name in stored] if extra is None else extra
    for name in dict.fromkeys((*inputs, *extra)):
        matches = [name] if name in stored else [k for k in stored if k not in inputs and k.lower() == name.lower()]
        if len(matches) > 1:
            raise InputError(f"{source} has both {matches[0]!r} and {matches[1]!r}. Name the right one {name!r}.")
        if matches:
            array = converted(
                name, as_numbers(name, stored[matches[0]]), inputs[name].dtype if name in inputs else None
            )
            _require_finite(name, array, source)
            if name not in inputs and not array.ndim:
                raise InputError(f"{name!r} in {source} is a single number. Give it an entry for each row.")
            arrays[name] = array
    if not takes_all and not any(name in arrays for name in inputs):
        raise InputError(f"{source} has the arrays {list(stored)}, but the model takes {list(inputs)}. Rename them.")
    if unread := [key for key in stored if key.lower() not in map(str.lower, (*arrays, "labels"))]:
        notes.append(f"Left out the arrays {unread} of {source}, which the model does not take.")
    return Dataset(source, arrays)


def _require_finite(name: str, array: Array, source: str) -> None:
    if is_finite(array):
        return
    may_hide = any(word in name.lower() for word in ("mask", "bias"))  # those are added to attention's scores
    for place in np.argwhere(~np.isfinite(array) & ~(may_hide & (array == -np.inf)))[:1]:
        value = "NaN" if np.isnan(array[tuple(place)]) else "infinite"
        row = f", in row {place[0]} counted from 0" if array.ndim else ""
        raise InputError(f"{name!r} in {source} is {value} at {place.tolist()}{row}. Fill in or remove that row.")
