"""Weights in safetensors files. The library would copy each on its way in, and hold all on their way out."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from benday.base.errors import ModelError
from benday.base.mapped import MappedFile, can_map_another, in_pieces
from benday.ir.arrays import raw_bytes, read_only
from benday.ir.types import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT8, UINT64, Array, Type

DTYPES = {"F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16, "F64": FLOAT64, "I64": INT64, "U64": UINT64}
DTYPES |= {"I32": INT32, "BOOL": BOOL}
LENGTH_BYTES = 8
ALIGNMENT = 64
FOR_TRANSFORMERS = {"format": "pt"}


def read_tensors(path: Path) -> dict[str, Array]:
    """Return the file's tensors by name, as views of the mapped file.

    One whose type is not in `DTYPES` is given as its bytes.
    """
    try:
        safe_open(path, "numpy")  # checks the header against the file
        mapped = MappedFile.of(path) if can_map_another() else path.read_bytes()
    except (SafetensorError, OSError, ValueError) as error:
        raise ModelError(
            f"{str(path)!r} is truncated or is not a safetensors file ({error}). Download it again; in a git clone, "
            "with git lfs pull."
        ) from error
    start = LENGTH_BYTES + int.from_bytes(mapped[:LENGTH_BYTES], "little")
    content, arrays = np.frombuffer(mapped, UINT8)[start:], {}
    for name, entry in json.loads(mapped[LENGTH_BYTES:start]).items():
        if name != "__metadata__":
            own, dtype = content[slice(*entry["data_offsets"])], DTYPES.get(entry["dtype"])
            try:
                arrays[name] = read_only(own if dtype is None else own.view(dtype).reshape(entry["shape"]))
            except ValueError as error:
                raise ModelError(
                    f"The tensor {name!r} of {str(path)!r} has an impossible shape ({error}). Download it again."
                ) from error
    return arrays


def write_tensors(
    path: Path,
    types: Mapping[str, Type],
    array_of: Callable[[str], Array | Iterator[Array]],
    metadata: Mapping[str, str] = FOR_TRANSFORMERS,
) -> None:
    """Write a safetensors file one array at a time, the widest type first so that all are aligned.

    `array_of` may give an array as an iterator over runs of its rows.
    """
    codes = {dtype: code for code, dtype in DTYPES.items()}
    names, end = sorted(types, key=lambda name: (-types[name].dtype.itemsize, name)), 0
    entries: dict[str, object] = {"__metadata__": dict(metadata)}
    for name in names:
        shape, dtype = types[name]
        span = [end, end := end + math.prod(shape) * dtype.itemsize]
        entries[name] = {"dtype": codes[dtype], "shape": shape, "data_offsets": span}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-(LENGTH_BYTES + len(header)) % ALIGNMENT)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(len(header).to_bytes(LENGTH_BYTES, "little") + header)
        for name in names:
            values = array_of(name)
            for piece in values if isinstance(values, Iterator) else in_pieces(np.asarray(values)):
                file.write(raw_bytes(np.asarray(piece, types[name].dtype)))
