"""From a model's weights to the tensors of a GGUF file, and back, as a layout's tables say."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from benday.base.errors import ModelError
from benday.base.joined import joined_rows, stored_side_by_side
from benday.formats.gguf.reading import GgufTensor, unreadable_type
from benday.ir.encodings import BLOCK_SIZES, EncodedMatrix, Encoding
from benday.ir.types import BFLOAT16, FLOAT16, FLOAT32, Array, Shape
from benday.models.gguf.layout import GATE_UP_EXPERTS, GgufLayout, Order, tensor_kind

FLOAT_TYPES = {"F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}
#: Most files have each expert's two halves of `GATE_UP_EXPERTS` in these two tensors.
GATE_AND_UP_EXPERTS = "ffn_gate_exps", "ffn_up_exps"
ROWS_DECODED_AT_ONCE = 256


class FileTensor(NamedTuple):
    """A tensor that a file has for one of the model's weights."""

    name: str
    shape: Shape
    runs: list[slice]  # of the weight's rows, which it is made of


def floats_in(name: str, tensor: GgufTensor) -> Array:
    if tensor.type_name not in FLOAT_TYPES:
        raise unreadable_type(name, tensor.type_name)
    return tensor.content.view(FLOAT_TYPES[tensor.type_name]).reshape(tensor.shape)


def unused_tensor(name: str) -> ModelError:
    """Return the error for a tensor that llama.cpp may compute with, and Benday would not."""
    return ModelError(
        f"The GGUF file has a tensor for {name!r}, which Benday's model of this architecture has no place for. Load "
        "the model's safetensors."
    )


def _runs_in(order: Array) -> list[slice]:
    """Cut an order of rows where the next one is not the neighbour of the last."""
    return [slice(run[0], run[-1] + 1) for run in np.split(order, np.flatnonzero(np.diff(order) != 1) + 1)]


class TensorMapping:
    """A layout, for the sizes of one model. `config` has its architecture's defaults filled in."""

    def __init__(self, layout: GgufLayout, config: Mapping[str, Any]) -> None:
        self.layout, self._config = layout, config

    def _is_transposed(self, name: str) -> bool:
        return name.endswith(".weight") and tensor_kind(name) in self.layout.transposed

    def _interleaved_head_size(self, name: str) -> int:
        if tensor_kind(name) not in self.layout.interleaved:
            return 0
        return int(self._config.get("head_dim") or self._config["hidden_size"] // self._config["num_attention_heads"])

    def _listed_order(self, orders: Mapping[str, Order], name: str) -> Array | None:
        order = orders[kind](self._config) if (kind := tensor_kind(name)) in orders else None
        return None if order is None or np.array_equal(order, np.arange(len(order))) else order

    def row_order(self, name: str, rows: int) -> Array | None:
        """Return which of the model's rows each of the file's rows is, or None if they are in the same order."""
        if head_size := self._interleaved_head_size(name):
            return np.arange(rows).reshape(-1, 2, head_size // 2).swapaxes(1, 2).reshape(-1)
        return self._listed_order(self.layout.row_orders, name)

    def column_order(self, name: str) -> Array | None:
        return self._listed_order(self.layout.column_orders, name)

    def _norm_offset(self, name: str) -> float:
        is_offset = name.endswith("_norm.weight") and tensor_kind(name) not in self.layout.plain_norms
        return self.layout.norm_offset if is_offset else 0

    # To the file.

    def file_tensors(self, name: str, shape: Shape, experts: int | None, joins_experts: bool) -> list[FileTensor]:
        """Return the tensors for a weight of that shape, which `name` is the file's name for.

        `experts` is how many have their matrices in it.
        """
        if experts and tensor_kind(name) == GATE_UP_EXPERTS and not joins_experts:
            rows = shape[0] // experts // 2
            runs = [slice(start, start + rows) for start in range(0, shape[0], rows)]
            names = (name.replace(GATE_UP_EXPERTS, half) for half in GATE_AND_UP_EXPERTS)
            return [FileTensor(own, (experts, rows, shape[1]), runs[half::2]) for half, own in enumerate(names)]
        if experts:
            shape = experts, shape[0] // experts, shape[1]
        elif (axis := self.layout.squeezed.get(tensor_kind(name))) is not None:
            shape = *shape[:axis], *shape[axis + 1 :]
        return [FileTensor(name, shape[::-1] if self._is_transposed(name) else shape, [slice(None)])]

    def keeps_rows(self, tensor: FileTensor) -> bool:
        """Return whether the file has the weight's rows in their order, so that it can be written in pieces."""
        return not self._is_transposed(tensor.name) and self.row_order(tensor.name, tensor.shape[0]) is None

    def to_file(self, name: str, weight: Array) -> Array:
        """Return a weight, or some rows of one that `keeps_rows`, with the values that the file holds."""
        tensor = weight.T if self._is_transposed(name) else weight
        if (rows := self.row_order(name, len(tensor))) is not None:
            tensor = tensor[rows]
        if (columns := self.column_order(name)) is not None:
            tensor = tensor[:, columns]
        if offset := self._norm_offset(name):
            tensor = tensor.astype(FLOAT32) + offset
        return -np.exp(tensor.astype(FLOAT32)) if tensor_kind(name) in self.layout.negative_exponentials else tensor

    # From the file.

    def weights_in(self, tensors: Mapping[str, GgufTensor]) -> dict[str, Array | EncodedMatrix]:
        """Return the model's weights. Quantized ones stay in their blocks, if their columns are in order."""
        weights = {}
        for name, tensor in _with_experts_as_matrices(tensors):
            if (weight_name := self.layout.weight_name(name)) is None:
                raise unused_tensor(name)
            is_encoded = tensor.type_name in BLOCK_SIZES and len(tensor.shape) == 2
            weights[weight_name] = self._encoded(name, tensor) if is_encoded else self._floats(name, tensor)
        return weights

    def _floats(self, name: str, tensor: GgufTensor) -> Array:
        weight = floats_in(name, tensor)
        if tensor_kind(name) in self.layout.negative_exponentials:
            with np.errstate(divide="ignore", invalid="ignore"):
                weight = np.log(-weight.astype(FLOAT32))
        if offset := self._norm_offset(name):
            weight = weight.astype(FLOAT32) - offset
        if (rows := self.row_order(name, len(weight))) is not None:
            weight = weight[np.argsort(rows)]
        if (columns := self.column_order(name)) is not None:
            weight = weight[:, np.argsort(columns)]
        if (axis := self.layout.squeezed.get(tensor_kind(name))) is not None and weight.shape[axis] != 1:
            weight = np.expand_dims(weight, axis)
        return weight.T if self._is_transposed(name) else weight

    def _encoded(self, name: str, tensor: GgufTensor) -> Array | EncodedMatrix:
        blocks = tensor.content.reshape(tensor.shape[0], -1)
        if (rows := self._listed_order(self.layout.row_orders, name)) is not None:
            blocks = joined_rows([blocks[run] for run in _runs_in(np.argsort(rows))])
        encoding = Encoding(tensor.type_name, self._interleaved_head_size(name), self._is_transposed(name))
        matrix = EncodedMatrix(blocks, encoding)
        if (columns := self.column_order(name)) is None:
            return matrix
        starts, in_model = range(0, len(matrix), ROWS_DECODED_AT_ONCE), np.argsort(columns)
        pieces = (matrix[start : start + ROWS_DECODED_AT_ONCE][:, in_model] for start in starts)
        return stored_side_by_side(pieces, matrix.shape, FLOAT32)


def _each_expert(tensor: GgufTensor) -> Iterable[Array]:
    """Return each expert's rows of bytes."""
    return tensor.content.reshape(*tensor.shape[:2], -1)


def _with_experts_as_matrices(tensors: Mapping[str, GgufTensor]) -> Iterator[tuple[str, GgufTensor]]:
    """Yield the tensors, with the experts of each layer one below the other, as `GroupedLinear` has them."""
    gate_kind, up_kind = GATE_AND_UP_EXPERTS
    for name, tensor in tensors.items():
        if len(tensor.shape) != 3 or not tensor_kind(name).endswith("_exps"):
            yield name, tensor
            continue
        experts, rows, columns = tensor.shape
        if tensor_kind(name) == gate_kind:
            up = tensors[name.replace(gate_kind, up_kind)]
            if (up.type_name, up.shape) != (tensor.type_name, tensor.shape):
                raise ModelError(
                    f"The GGUF file has {name!r} in {tensor.type_name} and its other half in {up.type_name}, and "
                    "Benday needs one type and shape for both. Take another quantization of the model."
                )
            halves = [half for pair in zip(_each_expert(tensor), _each_expert(up), strict=True) for half in pair]
            joined = tensor._replace(shape=(2 * experts * rows, columns), content=joined_rows(halves))
            yield name.replace(gate_kind, GATE_UP_EXPERTS), joined
        elif tensor_kind(name) != up_kind:
            yield name, tensor._replace(shape=(experts * rows, columns))
