"""Reads the metadata of a GGUF file, and maps its tensors where they lie.

The header is parsed here because `gguf.GGUFReader` makes several NumPy arrays for each string of a vocabulary: it takes
15 seconds and 600 MB for Llama 3's. The types and their sizes are still those of the `gguf` package.
"""

import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benday.base.errors import ModelError
from benday.base.mapped import MappedFile, can_map_another
from benday.formats.gguf.locating import MAGIC
from benday.ir.arrays import read_only
from benday.ir.types import UINT8, Array, Shape

VERSIONS = (2, 3)
USUAL_ALIGNMENT = 32
MOST_AXES = 4
#: The `struct` code of each type of number, by the file's code for that type.
NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
FLOAT32_VALUE, STRING_VALUE, ARRAY_VALUE = 6, 8, 9
LENGTH = struct.Struct("<Q")


class GgufTensor(NamedTuple):
    """A tensor as its file stores it."""

    type_name: str  # such as "F16" or "Q4_K"
    shape: Shape  # in elements, with the rows first
    content: Array  # its bytes, as a read-only view of the file


class GgufContents(NamedTuple):
    """The metadata of a GGUF model as plain Python values, and its tensors."""

    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]


def read_gguf(parts: Sequence[Path]) -> GgufContents:
    """Return the contents of a file, or of all the parts of a split one. The first part has the metadata."""
    metadata, tensors = _read_file(parts[0])
    for part in parts[1:]:
        tensors |= _read_file(part).tensors
    part_count, tensor_count = metadata.get("split.count") or 1, metadata.get("split.tensors.count") or len(tensors)
    if (part_count, tensor_count) != (len(parts), len(tensors)):
        raise ModelError(
            f"{str(parts[0])!r} belongs to a split model, and some of its tensors are missing. Put all its parts into "
            "one folder under their own names, which end like -00001-of-00002.gguf."
        )
    return GgufContents(metadata, tensors)


def _read_file(path: Path) -> GgufContents:
    try:
        content = MappedFile.of(path) if can_map_another() else path.read_bytes()
        return _Parser(content, path).contents()
    except OSError as error:
        raise ModelError(f"{str(path)!r} cannot be read: {error.strerror}. Check it.") from error
    except (struct.error, ValueError, OverflowError, RecursionError) as error:
        raise ModelError(
            f"{str(path)!r} is truncated or is not a GGUF file ({error}). Download it again; in a git clone, with git "
            "lfs pull."
        ) from error


class _Parser:
    """Reads one file from its start. It raises `ValueError` or `struct.error` where the file is damaged."""

    def __init__(self, content: MappedFile | bytes, path: Path) -> None:
        self._content, self._path, self._position = content, path, len(MAGIC)

    def contents(self) -> GgufContents:
        if self._content[: len(MAGIC)] != MAGIC:
            raise ValueError("it does not begin with GGUF")
        if self._number("I") not in VERSIONS:
            raise ModelError(
                f"{str(self._path)!r} is big-endian, or of a version of GGUF other than 2 and 3. Convert the model "
                "again with llama.cpp, or load its safetensors."
            )
        tensor_count, entry_count = self._numbers("Q", 2)
        metadata = {}
        for _ in range(entry_count):
            key = self._string()
            metadata[key] = self._value(self._number("I"))
        places = {}
        for _ in range(tensor_count):
            name, axes = self._string(), self._number("I")
            if axes > MOST_AXES:
                raise ValueError(f"the tensor {name!r:.100} has {axes} axes")
            shape = self._numbers("Q", axes)[::-1]
            if name in places:
                raise ValueError(f"it has two tensors named {name!r}")
            places[name] = shape, self._number("I"), self._number("Q")
        alignment = metadata.get("general.alignment", USUAL_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(f"its alignment is {alignment!r:.20}")
        data = np.frombuffer(self._content, UINT8)[self._position + -self._position % alignment :]
        tensors = {name: self._tensor(name, data, *place) for name, place in places.items()}
        # Tensors follow each other with no gaps. That shows a damaged offset or type, which would give other weights.
        end = 0
        for offset, name in sorted((offset, name) for name, (_, _, offset) in places.items()):
            if offset != end + -end % alignment:
                raise ValueError(f"the tensor {name!r} does not start where the one before it ends")
            end = offset + len(tensors[name].content)
        return GgufContents(metadata, tensors)

    def _tensor(self, name: str, data: Array, shape: Shape, type_code: int, offset: int) -> GgufTensor:
        import gguf  # only a job with a GGUF file pays for the import

        if type_code not in gguf.GGML_QUANT_SIZES:
            raise unreadable_type(name, f"number {type_code}")
        tensor_type = gguf.GGMLQuantizationType(type_code)
        block_elements, block_bytes = gguf.GGML_QUANT_SIZES[tensor_type]
        if not shape or not all(shape) or shape[-1] % block_elements:
            raise ValueError(f"the tensor {name!r} has the shape {list(shape)}")
        end = offset + math.prod(shape) // block_elements * block_bytes
        if end > len(data):
            raise ValueError(f"it ends before the tensor {name!r} does")
        return GgufTensor(tensor_type.name, shape, read_only(data[offset:end]))

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        numbers = layout.unpack_from(self._content, self._position)
        self._position += layout.size
        return numbers

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _string(self) -> str:
        start = self._position + LENGTH.size
        self._position = start + LENGTH.unpack_from(self._content, self._position)[0]
        if self._position > len(self._content):
            raise ValueError("it ends inside its metadata")
        return self._content[start : self._position].decode()

    def _value(self, value_type: int) -> Any:
        if value_type == STRING_VALUE:
            return self._string()
        if value_type == ARRAY_VALUE:
            element_type, count = self._number("I"), self._number("Q")
            if element_type in NUMBER_CODES:
                return list(self._numbers(NUMBER_CODES[element_type], count))
            return [self._value(element_type) for _ in range(count)]
        if value_type not in NUMBER_CODES:
            raise ValueError(f"its metadata has a value of the unknown type {value_type}")
        number = self._number(NUMBER_CODES[value_type])
        # The shortest decimal that rounds to a float32 is what config.json had: 1e-05, and not 9.999999747e-06.
        return float(str(np.float32(number))) if value_type == FLOAT32_VALUE else number


def unreadable_type(tensor_name: str, type_name: str) -> ModelError:
    """Return the error for a tensor of a type that Benday cannot compute with."""
    return ModelError(
        f"The GGUF file's tensor {tensor_name!r} has the type {type_name}, which Benday does not read. Use another "
        "file of the model, such as its Q4_K_M, Q8_0 or F16."
    )
