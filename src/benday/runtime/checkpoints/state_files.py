"""Opening a stored training state: a training checkpoint, or the state of a step that was exported as C."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from benday.base.errors import ModelError
from benday.base.files import PathLike
from benday.formats.safetensors import read_tensors
from benday.ir.types import Array, Type
from benday.runtime.checkpoints import device_state

FORMAT = "benday.checkpoint"
VERSION = 2


class StoredState(NamedTuple):
    """The contents of such a file. Its arrays are read when they are asked for."""

    metadata: dict[str, str]
    types: Mapping[str, str]  # of each tensor, as in F32[2, 3]
    array: Callable[[str], Array]


def describe_type(type: Type) -> str:
    """Spell a tensor's type as safetensors does."""
    return f"{type.dtype.kind.upper()}{8 * type.dtype.itemsize}{list(type.shape)}"


def open_state(path: PathLike) -> StoredState:
    """Open a file of the present or any older version."""
    subject = f"The checkpoint {str(path)!r}"
    try:
        file: Any = safe_open(Path(path), "numpy")
        metadata = file.metadata() or {}
        version = {FORMAT: VERSION, device_state.FORMAT: device_state.VERSION}.get(metadata.get("format", ""))
        if not version or not metadata.get("version", "").isdecimal():
            raise ModelError(
                f"{subject} was not written by Trainer.save. To start from weights, set trainer.parameters."
            )
        if int(metadata["version"]) > version:
            raise ModelError(f"{subject} has the newer format version {metadata['version']}. Upgrade Benday.")
        if not isinstance(json.loads(metadata.get("model", "{}")), dict):
            raise ValueError("its record of the model is damaged")
        if metadata["format"] == FORMAT:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
            types = {name: f"{tensor.get_dtype()}{tensor.get_shape()}" for name, tensor in slices.items()}
            return StoredState(metadata, types, read_tensors(Path(path)).__getitem__)
        arrays = device_state.tensors_in(file.get_tensor("state"), metadata)
    except (SafetensorError, OSError, ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
        raise ModelError(f"{subject} is missing, truncated or not a checkpoint ({error}). Use another.") from error
    types = {name: describe_type(Type(array.shape, array.dtype)) for name, array in arrays.items()}
    return StoredState(metadata, types, arrays.__getitem__)
