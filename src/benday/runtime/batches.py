"""Checks a caller's batch against what the model declares, before anything runs."""

from collections.abc import Iterable, Mapping
from typing import Any

from benday.base.errors import InputError, suggest
from benday.ir.network import Signature
from benday.ir.types import Array

Batch = Mapping[str, Any]


def require_mapping(batch: object) -> None:
    if not isinstance(batch, Mapping):
        raise InputError(f"A batch is a dict from input names to arrays, not {type(batch).__name__}.")


def check_present(batch: Batch, names: Iterable[str]) -> None:
    names = list(names)
    if missing := [name for name in names if name not in batch]:
        spare = [str(key) for key in batch if key not in names]
        hint = (
            f" It has {', '.join(map(repr, spare[:8]))}, which nothing reads. {suggest(spare[0], missing)}"
            if spare
            else ""
        )
        raise InputError(f"The batch lacks the input {' and '.join(map(repr, missing))}. Add an array for it.{hint}")


def check_shapes(arrays: Mapping[str, Array], signatures: Mapping[str, Signature]) -> None:
    seen: dict[str, tuple[str, int]] = {}
    for name, array in arrays.items():
        declared = signatures[name].shape if name in signatures else None
        if declared is None:
            continue
        fits = len(declared) == array.ndim
        if not fits or any(isinstance(d, int) and d != n for d, n in zip(declared, array.shape, strict=True)):
            raise InputError(
                f"The input {name!r} has shape {list(array.shape)}, but the model takes {signatures[name]}. "
                "Reshape it, or export the model with that axis dynamic."
            )
        for symbol, extent in zip(declared, array.shape, strict=True):
            if isinstance(symbol, str) and symbol.isidentifier() and symbol != "None":
                other, expected = seen.setdefault(symbol, (name, extent))
                if extent != expected:
                    raise InputError(
                        f"The input {name!r} has shape {list(array.shape)}, so {symbol} is {extent}, but in {other!r} "
                        f"of shape {list(arrays[other].shape)} it is {expected}. Make them agree."
                    )


def first_of_series(arrays: Mapping[str, Array]) -> dict[str, Array]:
    lengths = {name: len(array) if array.ndim else None for name, array in arrays.items()}
    if len(set(lengths.values())) != 1 or not all(lengths.values()):
        raise InputError(f"Each array needs a leading axis with one entry per step, but their lengths are {lengths}.")
    return {name: array[0, ...] for name, array in arrays.items()}


def stacked(batches: Batch | Iterable[Batch]) -> Batch:
    """Return a list of batches of one shape as one dict with a leading axis of steps."""
    if isinstance(batches, Mapping):
        return batches
    listed = list(batches) if isinstance(batches, Iterable) else [batches]
    for batch in listed:
        require_mapping(batch)
    return {
        name: [batch[name] for batch in listed]
        for name in (listed or [{}])[0]
        if all(name in batch for batch in listed)
    }
