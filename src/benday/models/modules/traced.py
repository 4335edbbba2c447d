"""A module without its weights, and what tracing it shows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from benday.base.errors import ModelError
from benday.ir.arrays import digest_of_arrays
from benday.ir.graph import Graph
from benday.ir.graph import Tensor as IrTensor
from benday.ir.network import Dimension, Lookup, Mode, Signature
from benday.ir.types import Array, DType
from benday.nn.module import Module
from benday.nn.operations.operation import TensorType
from benday.nn.operations.sizes import Shape, SymbolicSize
from benday.nn.sequences.shared_prefixes import NotCausalError
from benday.nn.tracing.branches import Comparison, SymbolicTrace, trace_all_sizes
from benday.nn.tracing.emitting import Emitter
from benday.nn.tracing.trace import Call, Trace, call_with_keywords


@dataclass(frozen=True, eq=False)
class TracedModule:
    """A module tree, its inputs and how it is called. It is traced when something about it is first asked."""

    module: Module
    inputs: Mapping[str, Signature]
    call: Call = call_with_keywords
    #: For a text model: the call that packs its rows into so many tokens.
    packed_call: Callable[[int], Call] | None = None
    #: The same, with each prefix that rows have in common once. It raises `NotCausalError` if that would be wrong.
    sharing_call: Callable[[int], Call] | None = None

    def axis_names(self, name: str) -> list[int | str]:
        """Return an input's shape, with a name of its own for each free axis that has none."""
        shape = self.inputs[name].shape or ()
        return [f"{name}_axis_{axis}" if size is None else size for axis, size in enumerate(shape)]

    def input_types(self, sizes: Mapping[str, int]) -> dict[str, TensorType]:
        """Return the inputs' types with those sizes for free axes. The other free axes stay symbolic."""
        types = {}
        for name, (dtype, _) in self.inputs.items():
            assert dtype is not None
            shape = [sizes.get(n, SymbolicSize.named(n)) if isinstance(n, str) else n for n in self.axis_names(name)]
            types[name] = TensorType(tuple(shape), dtype)
        return types

    def _trace_with_free_axes(self, is_training: bool) -> SymbolicTrace:
        return trace_all_sizes(lambda: Trace(self.module, self.call, self.input_types({}), is_training))

    @cached_property
    def _inference(self) -> SymbolicTrace:
        return self._trace_with_free_axes(is_training=False)

    @cached_property
    def _training(self) -> SymbolicTrace:
        return self._trace_with_free_axes(is_training=True)

    @property
    def inference(self) -> Trace:
        return self._inference.trace

    @property
    def training(self) -> Trace:
        return self._training.trace

    @property
    def branch(self) -> Comparison | None:
        """A comparison of free axes that decides what `forward` computes, if there is one."""
        return self._inference.branch or self._training.branch

    @cached_property
    def digest(self) -> str | None:
        return None if self.branch else self.inference.digest() + self.training.digest()

    @cached_property
    def all_inputs(self) -> dict[str, Signature]:
        """The declared inputs, and the state that layers have asked a cache for."""
        of_state = {name: signature_of(*type) for name, type in self.inference.input_types.items()}
        return of_state | dict(self.inputs)

    @cached_property
    def outputs(self) -> dict[str, Signature]:
        return {name: signature_of(tensor.shape, tensor.dtype) for name, tensor in self.inference.outputs.items()}

    @cached_property
    def leaf_names(self) -> list[str]:
        """The inputs and weights that `forward` reads, in the order in which it first does."""
        names = [*self.training.readers, *self.inference.readers]
        return list(dict.fromkeys([*names, *self.training.leaf_names.values(), *self.inference.leaf_names.values()]))

    def can_share_prefixes(self, is_training: bool) -> bool:
        """Return whether rows that begin alike have equal activations there: a causal model, with no dropout."""
        if not self.sharing_call:
            return False
        sizes = {axis: 2 for name in self.inputs for axis in self.axis_names(name) if isinstance(axis, str)}
        try:
            trace = Trace(self.module, self.sharing_call(4), self.input_types(sizes), is_training)
        except NotCausalError:
            return False
        operations = (value.operation for value in trace.values if value.operation)
        return all(operation == operation.for_inference() for operation in operations)

    def sources_of(self, names: Iterable[str]) -> set[str]:
        names = list(names)
        return self.inference.sources_of(names) | self.training.sources_of(names)


def signature_of(shape: Shape, dtype: DType) -> Signature:
    def dimension(size: int | SymbolicSize) -> Dimension:
        return size if isinstance(size, int) else size.axis_name

    return Signature(dtype, tuple(map(dimension, shape)))


@dataclass(frozen=True)
class ModuleNetwork:
    """A traced module as the `Network` that the compiler is handed. Each compile runs `forward` at its own shapes."""

    traced: TracedModule
    constants: Mapping[str, Array]
    priorities: Mapping[str, dict[str, float]] = field(default_factory=dict)

    @property
    def inputs(self) -> Mapping[str, Signature]:
        return self.traced.all_inputs

    @property
    def digest(self) -> str | None:
        constants = digest_of_arrays(self.constants[name] for name in sorted(self.constants))
        return self.traced.digest and f"{self.traced.digest} {constants} {self.priorities!r}"

    def dependents(self, names: Iterable[str]) -> set[str]:
        found, trace = set(names), self.traced.training
        reached: set[int] = set()
        for value in trace.values:
            has_rows = any(isinstance(size, SymbolicSize) for size in value.shape[:1])
            if has_rows or trace.leaf_names.get(id(value)) in found or reached.intersection(map(id, value.inputs)):
                reached.add(id(value))
        return found | {name for name, value in trace.named.items() if id(value) in reached}

    def forward(
        self, graph: Graph, wanted: Sequence[str], mode: Mode, outer: Lookup, key: Callable[[], IrTensor]
    ) -> Lookup:
        traced, sizes, given = self.traced, dict[str, int](), dict[str, IrTensor]()
        needed = traced.inputs.keys() if traced.branch else traced.sources_of(wanted)
        for name in (name for name in traced.inputs if name in needed):
            given[name] = outer(name)
            axes = zip(traced.axis_names(name), given[name].shape, strict=True)
            sizes |= {axis: size for axis, size in axes if isinstance(axis, str)}
        packed_call = traced.sharing_call if mode.shares_prefixes else traced.packed_call
        call = packed_call(mode.packed_length) if packed_call and mode.packed_length else traced.call
        trace = Trace(traced.module, call, traced.input_types(sizes), is_training=mode.purpose == "train")
        for name in wanted:
            if name not in trace.named and name in traced.training.named | traced.inference.named:
                purpose = "training" if mode.purpose == "train" else "inference"
                raise ModelError(f"forward gives no {name!r} in {purpose} at these shapes. Have it give that always.")
        emitter = Emitter(trace, graph, mode, lambda name: given.get(name) or outer(name), key, self.priorities)
        emitter.emit(wanted)
        return emitter.__getitem__
