"""Moves weights between a model's file and arrays, around protobuf, which would hold two more copies of them all.

In the wire format a field is a key (its number and kind), then for a message or bytes a length and the content.
"""

import io
import mmap
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

import numpy as np
import onnx

from benday.base.mapped import in_pieces
from benday.ir.arrays import raw_bytes
from benday.ir.types import Array

GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
NUMBER, DELIMITED = 0, 2
FIXED_SIZES = {1: 8, 5: 4}


def _read_number(file: BinaryIO | mmap.mmap) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)[0]
        number |= (byte & 127) << shift
        if byte < 128:
            return number
    raise ValueError("a number is too long")


def _header(field: int, length: int) -> bytes:
    groups = [length >> shift & 127 for shift in range(0, max(length.bit_length(), 1), 7)]
    return bytes([field << 3 | DELIMITED, *(group | 128 for group in groups[:-1]), groups[-1]])


def _rewritten(file: BinaryIO | mmap.mmap, end: int, field: int, change: Callable[[int], bytes | None]) -> bytes:
    """Return the message that lasts until `end`, with each `field` replaced by what `change` returns.

    `change` is told where the field ends, and returns None to drop it.
    """
    parts = []
    while (start := file.tell()) < end:
        number, kind = divmod(_read_number(file), 8)
        value = FIXED_SIZES[kind] if kind not in (NUMBER, DELIMITED) else _read_number(file)
        stop = file.tell() + (0 if kind == NUMBER else value)
        if stop > end:
            raise ValueError("a field is cut short")
        if (number, kind) != (field, DELIMITED):
            file.seek(start)
            parts.append(file.read(stop - start))
        elif (content := change(stop)) is not None:
            parts += [_header(field, len(content)), content]
    return b"".join(parts)


def read_model(file: BinaryIO | mmap.mmap) -> tuple[onnx.ModelProto, list[Array | None]]:
    """Return the model without its initializers' raw data, and the bytes of each: views, if it is mapped."""
    contents: list[Array | None] = []

    def raw_data(end: int) -> None:
        if isinstance(file, mmap.mmap):
            contents[-1] = np.frombuffer(file, np.uint8, end - file.tell(), file.tell())
            file.seek(end)
        else:
            contents[-1] = array = np.empty(end - file.tell(), np.uint8)
            file.readinto(array)  # type: ignore[attr-defined]

    def initializer(end: int) -> bytes:
        contents.append(None)
        return _rewritten(file, end, RAW_DATA, raw_data)

    file.seek(0, io.SEEK_END)
    size = file.tell()
    file.seek(0)
    skeleton = _rewritten(file, size, GRAPH, lambda end: _rewritten(file, end, INITIALIZER, initializer))
    return onnx.ModelProto.FromString(skeleton), contents


def write_model(file: BinaryIO, proto: onnx.ModelProto, sizes: Sequence[int | None], contents: Iterator[Array]) -> None:
    """Write the model, and empty the proto's graph.

    Each initializer with a size takes the next of `contents` as its raw data.
    """
    heads = []
    for tensor, size in zip(proto.graph.initializer, sizes, strict=True):
        head = tensor.SerializeToString() + (b"" if size is None else _header(RAW_DATA, size))
        heads.append(_header(INITIALIZER, len(head) + (size or 0)) + head)
    proto.graph.ClearField("initializer")
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    length = len(graph) + sum(map(len, heads)) + sum(filter(None, sizes))
    file.write(proto.SerializeToString() + _header(GRAPH, length) + graph)
    for head, size in zip(heads, sizes, strict=True):
        file.write(head)
        if size is not None:
            file.writelines(map(raw_bytes, in_pieces(next(contents))))
