"""Writes a GGUF file through the `gguf` package, one tensor at a time."""

import math
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np

from benday.base.progress import activity
from benday.base.system import default_threads
from benday.formats.gguf.quantizers import quantize_q4_k, quantize_q6_k
from benday.ir.arrays import raw_bytes
from benday.ir.types import FLOAT32, UINT8, Array, Shape

#: So many weights are encoded at a time. The quantizers' temporary arrays then stay in a core's cache.
WEIGHTS_AT_ONCE = 1 << 17
OWN_QUANTIZERS = {"Q4_K": quantize_q4_k, "Q6_K": quantize_q6_k}


class TensorInfo(NamedTuple):
    """A tensor's shape, rows first, and llama.cpp's name for its type, such as "Q8_0"."""

    shape: Shape
    type: str


class _TensorInPieces(NamedTuple):
    """A tensor's bytes, with as much of an array's interface as the `gguf` package's writer uses."""

    nbytes: int
    pieces: Iterable[Array]

    def tofile(self, file: BinaryIO) -> None:
        written = sum(file.write(raw_bytes(piece)) for piece in self.pieces)
        assert written == self.nbytes


def write_gguf(
    path: Path,
    architecture: str,
    file_type: str,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, TensorInfo],
    pieces_of: Callable[[str], Iterable[Array]],
) -> None:
    """Write the file. `pieces_of` gives a tensor's floats in runs of rows, which are encoded as its type says."""
    import gguf  # which takes a while

    with closing(gguf.GGUFWriter(path, architecture)) as writer:
        writer.add_file_type(gguf.LlamaFileType[file_type])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in metadata.items():
            # The package takes an int for signed, and llama.cpp wants a count or a token's id unsigned.
            value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, value_type)
        sizes = {}
        for name, (shape, type_name) in tensors.items():
            tensor_type = gguf.GGMLQuantizationType[type_name]
            byte_shape = gguf.quant_shape_to_byte_shape(shape, tensor_type)
            sizes[name] = math.prod(byte_shape)
            writer.add_tensor_info(name, byte_shape, UINT8, sizes[name], tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

        total = sum(math.prod(tensor.shape) for tensor in tensors.values())
        threads = ThreadPoolExecutor(default_threads())
        with activity("Writing GGUF", total=total) as bar, threads:
            for name, (shape, type_name) in tensors.items():
                encoded = (_encoded(piece, type_name, threads) for piece in pieces_of(name))
                writer.write_tensor_data(cast(Array, _TensorInPieces(sizes[name], encoded)))
                bar.advance(math.prod(shape))


def _encoded(values: Array, type_name: str, threads: Executor) -> Array:
    """Return a tensor's bytes in that type."""
    import gguf

    quantize = OWN_QUANTIZERS.get(type_name) or partial(gguf.quantize, qtype=gguf.GGMLQuantizationType[type_name])
    rows = values.reshape(-1, values.shape[-1])
    step = max(WEIGHTS_AT_ONCE // rows.shape[1], 1)

    def encode(start: int) -> Array:
        return quantize(np.ascontiguousarray(rows[start : start + step], FLOAT32)).view(UINT8)

    return np.concatenate(list(threads.map(encode, range(0, len(rows), step))))
