"""From a trace at concrete shapes to the compiler's graph."""

import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from benday.ir.graph import Graph, ancestors
from benday.ir.graph import Tensor as IrTensor
from benday.ir.network import Lookup, Mode
from benday.ir.types import UINT64, RuleError
from benday.nn.parameter import StoredTensor
from benday.nn.tensor import Constant
from benday.nn.tracing.trace import Trace
from benday.nn.value import Value, mismatch
from benday.ops.arrays.random import derive_key
from benday.ops.layers.gguf_blocks import decoded_weight


class Emitter:
    """Emits the ops for named values. It is the `IrContext` of their operations."""

    def __init__(
        self,
        trace: Trace,
        graph: Graph,
        mode: Mode,
        outer: Lookup,
        key: Callable[[], IrTensor],
        priorities: Mapping[str, dict[str, float]],
    ) -> None:
        """`outer` gives the inputs and weights, and `priorities` are those for in-place variants, by name."""
        self.graph, self.mode = graph, mode
        self._trace, self._outer, self._key, self._priorities = trace, outer, key, priorities
        self._emitted: dict[int, IrTensor] = {}
        self._by_name: dict[str, IrTensor] = {}
        self._value: Value = trace.values[0]
        # Numbered over the whole trace, so that a dropout's mask does not depend on what else is asked for.
        counts, self._ordinals = Counter[object](), {}
        for value in trace.values:
            counts[value.scope, type(value.operation)] += 1
            self._ordinals[id(value)] = counts[value.scope, type(value.operation)]

    def __getitem__(self, name: str) -> IrTensor:
        if name not in self._by_name:
            self._by_name[name] = self._outer(name)
        return self._by_name[name]

    def random_key(self) -> IrTensor:
        value = self._value
        stream = f"{value.scope} {type(value.operation).__name__} {self._ordinals[id(value)]}"
        return derive_key(self._key(), self.graph.constant(zlib.crc32(stream.encode()), UINT64))

    def buffer_name(self, position: int) -> str:
        return self._trace.leaf_names[id(self._value.inputs[position])]

    def emit(self, wanted: Sequence[str]) -> None:
        for value in self._trace.needed_for(wanted):
            with self.graph.scoped(name=value.scope or f"line {value.line.number}"):
                mark, tensor = self.graph.mark(), self._tensor_for(value)
                for name in self._trace.names_of.get(id(value), ()):
                    if tensor.names and name not in wanted:
                        continue
                    tensor = tensor.apply("Identity") if tensor.names else tensor  # so that it has its own gradient
                    tensor.names.append(name)
                    self._by_name[name] = tensor
                for name in self._priorities.keys() & self._trace.names_of.get(id(value), ()):
                    _set_priorities(tensor, mark, self._priorities[name])
            self._emitted[id(value)] = tensor

    def _tensor_for(self, value: Value) -> IrTensor:
        if isinstance(value, Constant):
            return self.graph.constant(value.values)
        if value.operation is None:
            leaf = self[self._trace.leaf_names[id(value)]]
            return decoded_weight(leaf, value.encoding) if isinstance(value, StoredTensor) and value.encoding else leaf
        self._value = value
        try:
            return value.operation.to_ir(self, [self._emitted[id(operand)] for operand in value.inputs])
        except RuleError as error:
            raise mismatch(value.operation.describe(), error, value.inputs, value.line, value.scope) from error


def _set_priorities(tensor: IrTensor, mark: int, priorities: dict[str, float]) -> None:
    for op in ancestors([tensor], within=lambda op: op.number > mark):
        if priorities.keys() <= set(op.definition.variants_of(op).values()):
            op.priorities = priorities
