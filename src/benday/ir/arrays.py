"""Users' arrays: checked, converted, and shared without a copy."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from benday.base.errors import InputError, ModelError
from benday.base.mapped import InParts, in_pieces
from benday.ir.types import BOOL, FLOAT64, SUPPORTED, Array, DType, is_float


def as_numbers(name: str, value: Any) -> Array:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"The input {name!r} is not a rectangular array ({error}). Pad its rows.") from error
    if array.dtype not in SUPPORTED:
        if array.dtype.kind not in "biuf":
            raise InputError(f"The input {name!r} holds {array.dtype.name} values. Give it numbers.")
        array = array.astype(array.dtype.newbyteorder("=") if array.dtype.itemsize <= 8 else FLOAT64)
    return array


def converted(name: str, array: Array, dtype: DType | None) -> Array:
    """Return the array as `dtype`. Floats may be rounded; whole numbers must survive exactly."""
    if dtype is None or array.dtype == dtype:
        return array
    if dtype not in SUPPORTED:
        raise ModelError(f"The input {name!r} has the element type {dtype.name}, which is not supported.")
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        lost = np.isinf(result) & np.isfinite(array) if is_float(dtype) else result != array
    if lost.any():
        place = [int(index) for index in np.argwhere(lost)[0]]
        kind = (
            "0 or 1" if dtype == BOOL else f"{'numbers' if is_float(dtype) else 'whole numbers'} that fit {dtype.name}"
        )
        raise InputError(f"The input {name!r} has the value {array[tuple(place)]} at {place}, but must hold {kind}.")
    return result


def read_only(array: Array) -> Array:
    if isinstance(array, InParts):  # which is read-only already
        return array
    view = array.view()
    view.flags.writeable = False
    return view


def raw_bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def is_finite(array: Array) -> bool:
    """Return whether every element is finite.

    A NaN or an infinity shows in the extremes, which need no array of flags.
    """
    if not is_float(array.dtype) or not array.size:
        return True
    with np.errstate(invalid="ignore"):
        return bool(np.isfinite([(piece.min(), piece.max()) for piece in in_pieces(array)]).all())


def digest_of_arrays(arrays: Iterable[Array]) -> str:
    """Return a hash of the arrays' shapes, types and values, in order. Mapped ones do not stay resident."""
    summary = hashlib.sha256()
    for array in arrays:
        if array.dtype.hasobject:
            summary.update(b"".join(digested_parts(array)))
            continue
        summary.update(_form_of(array))
        for piece in in_pieces(array):
            summary.update(raw_bytes(piece))
    return summary.hexdigest()


def digested_parts(array: Array) -> tuple[bytes, bytes | memoryview]:
    """Return what stands for an array in a digest: its shape and type, and its values."""
    values = ascii(array.tolist()).encode() if array.dtype.hasobject else raw_bytes(array)
    return _form_of(array), values


def _form_of(array: Array) -> bytes:
    return ascii((array.shape, array.dtype.name)).encode()
