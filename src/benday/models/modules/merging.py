"""A module tree's weights as plain floats: decoded, and with adapters and token rows merged in."""

from collections.abc import Collection

from benday.ir.types import FLOAT32, Array, Shape
from benday.models.adapters import ArrayOf, Factors, Quantized
from benday.models.modules.layers import adapted_layers, lora_modules, quantized_modules, token_row_modules
from benday.models.modules.traced import TracedModule
from benday.models.modules.weights import Kind, kinds_of
from benday.nn import Module
from benday.nn.adapters.blocks import Blocks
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
            found.append(Factors(name, down, up, adapter.scale))
    return found


def quantized_weight(name: str, layer: QuantizedLinear, array_of: ArrayOf) -> Quantized:
    codes, scales, zeros = (array_of(join_names(name, table)) for table in layer.table_names)
    return Quantized(Blocks(codes, scales, zeros, layer.in_features, layer.bits), not layer.fan_in_fan_out)


class MergedWeights:
    """Call it with a name in `shapes` for that weight. Each is merged only when it is asked for."""

    def __init__(self, traced: TracedModule, names: Collection[str], array_of: ArrayOf) -> None:
        """`names` are those of the model's arrays."""
        self._root, self._array_of = traced.module, array_of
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
        self._adapted = {
            layer.weight if layer.is_stored_plainly else join_names(layer.name, "weight"): layer
            for layer in adapted
            if not layer.is_shared
        }
        self._token_rows = {table: (name, layer) for name, (table, layer) in token_row_modules(self._root).items()}

    def __call__(self, name: str) -> Array:
        if name in self._quantized:
            weight = quantized_weight(*self._quantized[name], self._array_of).decoded()
        else:
            weight = self._array_of(name)
        if layer := self._adapted.get(name):
            for _, down, up, scale in adapter_factors(self._root, self._array_of, [layer.name]):
                change = (down * scale) @ up
                weight = weight.astype(FLOAT32, copy=False) + (change.T if layer.is_transposed else change)
        if name in self._token_rows:
            parameter, wrapper = self._token_rows[name]
            weight = weight.astype(FLOAT32)
            by_token = weight.T if getattr(wrapper, "fan_in_fan_out", False) else weight
            by_token[wrapper.tokens] += self._array_of(parameter)
        return weight
