"""A module tree's weights as plain floats: decoded, and with adapters and token rows merged in."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from benday.base import mapped
from benday.base.mapped import release
from benday.ir.encodings import EncodedMatrix, Encoding
from benday.ir.types import FLOAT32, Array, Shape
from benday.models.adapters import ArrayOf, Factors, Quantized
from benday.models.modules.layers import (
    LinearModule,
    adapted_layers,
    dora_modules,
    lora_modules,
    quantized_modules,
    token_row_modules,
)
from benday.models.modules.traced import TracedModule
from benday.models.modules.weights import Kind, kinds_of
from benday.nn import Module
from benday.nn.adapters.blocks import Blocks
from benday.nn.adapters.lora import MAGNITUDES, SMALLEST_NORM, DoraLinear
from benday.nn.adapters.quantized import QuantizedLinear
from benday.nn.module import join_names
from benday.nn.operations.sizes import concrete
from benday.nn.parameter import StoredTensor


def adapter_factors(root: Module, array_of: ArrayOf, layers: Collection[str] | None = None) -> list[Factors]:
    """Return each adapter, or each of those on the named layers."""
    found = []
    for name, adapter in lora_modules(root):
        if layers is None or name in layers:
            down, up = (array_of(join_names(name, f"lora_{side}{adapter.suffix}")) for side in "AB")
            magnitudes = array_of(join_names(name, MAGNITUDES)) if isinstance(adapter, DoraLinear) else None
            found.append(Factors(name, down, up, adapter.scale, magnitudes))
    return found


def quantized_weight(name: str, layer: QuantizedLinear, array_of: ArrayOf) -> Quantized:
    codes, scales, zeros = (array_of(join_names(name, table)) for table in layer.table_names)
    return Quantized(Blocks(codes, scales, zeros, layer.in_features, layer.bits), not layer.fan_in_fan_out)


class MergedWeights:
    """Call it with a name in `shapes` for that weight. Each is merged only when it is asked for."""

    def __init__(
        self, traced: TracedModule, names: Collection[str], array_of: ArrayOf, encodings: Mapping[str, Encoding]
    ) -> None:
        """`names` are those of the model's arrays, and `encodings` has those that are GGUF's blocks."""
        self._root, self._array_of, self._encodings = traced.module, array_of, encodings
        kinds, tensors = kinds_of(self._root), dict(self._root.named_tensors(StoredTensor))
        self.shapes: dict[str, Shape] = {
            name: concrete(tensors[name].shape) for name in names if kinds[name] in (Kind.PARAMETER, Kind.BUFFER)
        }
        self._quantized = {
            join_names(name, "weight"): (name, layer) for name, layer in quantized_modules(self._root).items()
        }
        for name, (_, layer) in self._quantized.items():
            shape = layer.in_features, layer.out_features
            self.shapes[name] = shape if layer.fan_in_fan_out else shape[::-1]
        adapted = adapted_layers(traced)
        #: The layers whose adapter cannot be merged, since something else reads their weight too.
        self.unmerged = [layer.name for layer in adapted if layer.is_shared]
        self._adapted = {layer.float_name: layer for layer in adapted if not layer.is_shared}
        self._dora_layers, self._gains = dora_modules(self._root), dict[str, Array]()
        self._token_rows = {table: (name, layer) for name, (table, layer) in token_row_modules(self._root).items()}

    def __call__(self, name: str) -> Array:
        if not any(name in changed for changed in (self._quantized, self._encodings, self._adapted, self._token_rows)):
            return self._array_of(name)
        whole, first = np.empty(self.shapes[name], FLOAT32), 0
        for piece in self.pieces(name):
            whole[first : first + len(piece)] = piece
            first += len(piece)
        return whole

    def pieces(self, name: str, wanted: slice = slice(None)) -> Iterator[Array]:
        """Yield the `wanted` rows of a weight a few at a time, so that it is never in memory whole."""
        if len(self.shapes[name]) != 2:
            array = self._array_of(name)
            yield from mapped.in_pieces(array[wanted] if array.ndim else array)
            return
        layer = self._adapted.get(name)
        gains = self.dora_gains(layer) if layer and layer.name in self._dora_layers else None
        for rows, piece in self._adapted_pieces(name, wanted):
            if layer and gains is not None:
                piece = piece * (gains[rows, None] if layer.is_transposed else gains)
            yield self._with_token_rows(name, rows, piece) if name in self._token_rows else piece

    def norms(self, layer: LinearModule) -> Array:
        """Return the length of each output's weights, with LoRA's change added."""
        pieces = (piece.astype(FLOAT32, copy=False) for _, piece in self._adapted_pieces(layer.float_name, slice(None)))
        squares = [np.square(piece).sum(int(layer.is_transposed), np.float64) for piece in pieces]
        return np.sqrt(np.concatenate(squares) if layer.is_transposed else sum(squares)).astype(FLOAT32)

    def dora_gains(self, layer: LinearModule) -> Array:
        """Return what `DoraLinear` multiplies each output by."""
        if layer.name not in self._gains:
            magnitudes = self._array_of(join_names(layer.name, MAGNITUDES))
            gains = magnitudes / np.maximum(self.norms(layer), np.float32(SMALLEST_NORM))
            self._gains[layer.name] = gains if magnitudes.any() else np.ones_like(gains)
        return self._gains[layer.name]

    def _adapted_pieces(self, name: str, wanted: slice) -> Iterator[tuple[slice, Array]]:
        """Yield what `_base_pieces` does, with LoRA's change added."""
        layer = self._adapted.get(name)
        adapters = adapter_factors(self._root, self._array_of, [layer.name]) if layer else []
        for rows, piece in self._base_pieces(name, wanted):
            for adapter in adapters:
                piece = piece.astype(FLOAT32, copy=False) + adapter.change(rows, bool(layer and layer.is_transposed))
            yield rows, piece

    def _base_pieces(self, name: str, wanted: slice) -> Iterator[tuple[slice, Array]]:
        """Yield runs of a matrix's rows as floats, each with its place."""
        count, length = self.shapes[name]
        first, end, _ = wanted.indices(count)
        step = max(mapped.PIECE_BYTES // max(length * FLOAT32.itemsize, 1), 1)
        runs = [slice(start, min(start + step, end)) for start in range(first, max(end, 1), step)]
        if name in self._quantized:
            weight = quantized_weight(*self._quantized[name], self._array_of)
            if weight.is_transposed:
                yield from ((rows, weight.decoded(rows)) for rows in runs)
            else:  # its blocks run down the columns, so it is decoded whole
                yield slice(first, end), weight.decoded()[wanted]
        elif encoding := self._encodings.get(name):
            matrix = EncodedMatrix(self._array_of(name), encoding)
            for rows in [slice(first, end)] if encoding.is_transposed else runs:
                yield rows, matrix[rows]
        else:
            array = self._array_of(name)
            for rows in runs:
                yield rows, np.asarray(array[rows])
                release(array[rows])

    def _with_token_rows(self, name: str, rows: slice, piece: Array) -> Array:
        """Return those rows of a table, with the trained changes of any tokens among them added."""
        parameter, wrapper = self._token_rows[name]
        piece, tokens, changes = piece.astype(FLOAT32), np.array(wrapper.tokens), self._array_of(parameter)
        if getattr(wrapper, "fan_in_fan_out", False):
            piece[:, tokens] += changes.T[rows]
        else:
            is_here = (rows.start <= tokens) & (tokens < rows.stop)
            piece[tokens[is_here] - rows.start] += changes[is_here]
        return piece
