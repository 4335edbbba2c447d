"""The record of one run of a module's `forward`."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

from benday.base.errors import ModelError
from benday.ir.arrays import digest_of_arrays
from benday.ir.types import RuleError
from benday.nn.context import SourceLine, TraceContext, current_trace
from benday.nn.module import Module
from benday.nn.operations.operation import TensorType
from benday.nn.operations.sizes import SymbolicSize, free_axes
from benday.nn.parameter import StoredTensor
from benday.nn.tensor import Constant, Input, Tensor
from benday.nn.value import Value, ancestors, mismatch, next_number

#: It calls a module with a model's inputs, and returns what `forward` does.
Call = Callable[[Module, dict[str, Tensor]], Any]
#: A trainer's results and batches have these, so no module's output is listed under them.
RESERVED_NAMES = ("loss", "labels")


def call_with_keywords(module: Module, inputs: dict[str, Tensor]) -> Any:
    return module(**inputs)


class Trace:
    """The operations that one run of `forward` has recorded, and the names of their values."""

    def __init__(self, module: Module, call: Call, input_types: Mapping[str, TensorType], is_training: bool) -> None:
        """Run `forward` once. `module` is left as it was."""
        first_number = next_number()
        inputs: dict[str, Tensor] = {name: Input(name, *type) for name, type in input_types.items()}
        context = TraceContext(is_training, {id(child): name for name, child in module.named_modules()})
        #: What `forward` returned, by name.
        self.outputs = _named_outputs(_run(context, call, module, inputs), type(module).__name__)
        for output in self.outputs.values():
            output.refuse_if_overwritten()
        stored_names = {tensor.key: name for name, tensor in module.named_tensors(StoredTensor)}
        taken = {*inputs, *stored_names.values()}
        for name in taken.intersection(self.outputs):
            raise ModelError(f"The output {name!r} has the name of an input or a weight. Return it under another.")
        of_modules = {
            name: output
            for name, output in context.module_outputs.items()
            if isinstance(output, Tensor) and name not in taken and name not in RESERVED_NAMES
        }
        #: The outputs, and each module's result under the module's name.
        self.named: dict[str, Tensor] = of_modules | self.outputs
        #: All that those are computed from, each after its inputs.
        self.values = ancestors(self.named.values())

        #: The name of each input, parameter and buffer among the values, by its `id`.
        self.leaf_names: dict[int, str] = {}
        #: The declared inputs, and then the state that layers have asked a cache for.
        self.input_types = dict(input_types)
        for value in self.values:
            if isinstance(value, StoredTensor) and value.key in stored_names:
                self.leaf_names[id(value)] = stored_names[value.key]
            elif isinstance(value, StoredTensor):
                raise ModelError(
                    f"{value.line}: forward uses this parameter or buffer, but it is no part of the model. Assign its "
                    "module to an attribute, and put a list of modules into nn.ModuleList."
                )
            elif isinstance(value, Input) and value.number > first_number:
                self.leaf_names[id(value)] = value.name
                self.input_types.setdefault(value.name, TensorType(value.shape, value.dtype))
            elif isinstance(value, Input):
                raise ModelError("forward uses a tensor that it has kept from an earlier call. Compute it anew.")

    @cached_property
    def names_of(self) -> dict[int, list[str]]:
        """The names in `named` of each value, by its `id`."""
        names: dict[int, list[str]] = {}
        for name, value in self.named.items():
            names.setdefault(id(value), []).append(name)
        return names

    @cached_property
    def readers(self) -> dict[str, list[Value]]:
        """The values that are computed directly from each input, parameter and buffer."""
        found: dict[str, list[Value]] = {}
        for value in self.values:
            for operand in value.inputs:
                if name := self.leaf_names.get(id(operand)):
                    found.setdefault(name, []).append(value)
        return found

    def needed_for(self, names: Iterable[str]) -> list[Value]:
        return ancestors(self.named[name] for name in names if name in self.named)

    def sources_of(self, names: Iterable[str]) -> set[str]:
        """Return those names, and the names of all whose values or sizes they need."""
        sources, axes = set(names), set[str]()
        for value in self.needed_for(list(sources)):
            sources.update(self.names_of.get(id(value), ()))
            if id(value) in self.leaf_names:
                sources.add(self.leaf_names[id(value)])
            elif value.operation:
                for setting in vars(value.operation).values():
                    axes.update(_free_axes_in(setting))
        for name in sorted(self.input_types, key=lambda name: name not in sources):
            own_axes = _free_axes_in(self.input_types[name].shape)
            if axes & own_axes:
                sources.add(name)
                axes -= own_axes
        return sources

    def digest(self, for_inference: bool = False) -> str:
        """Return a hash of all that the trace computes, or would compute with dropout and batch statistics off."""
        positions = {id(value): position for position, value in enumerate(self.values)}
        summary = hashlib.sha256()
        for value in self.values:
            operation = value.operation.for_inference() if value.operation and for_inference else value.operation
            leaf = digest_of_arrays([value.values]) if isinstance(value, Constant) else self.leaf_names.get(id(value))
            operands = [positions[id(operand)] for operand in value.inputs]
            scope = value.scope if operation else None
            summary.update(ascii((operation, leaf, operands, value.shape, value.dtype.num, scope)).encode())
            if isinstance(value, StoredTensor) and value.encoding:
                summary.update(ascii(value.encoding).encode())
        summary.update(ascii([(name, positions[id(value)]) for name, value in self.named.items()]).encode())
        return summary.hexdigest()


def _free_axes_in(setting: object) -> set[str]:
    sizes = setting if isinstance(setting, tuple) else (setting,)
    return {axis for size in sizes if isinstance(size, SymbolicSize) for axis in free_axes(size)}


def _run(context: TraceContext, call: Call, module: Module, inputs: dict[str, Tensor]) -> object:
    token = current_trace.set(context)
    try:
        return call(module, inputs)
    except RuleError as error:  # from arithmetic on a size, outside any operation
        raise mismatch("Python", error, (), _line_of(error), "") from None
    finally:
        current_trace.reset(token)
        for changed, attributes in context.saved_attributes.values():
            vars(changed).clear()
            vars(changed).update(attributes)


def _line_of(error: BaseException) -> SourceLine:
    lines, traceback = [], error.__traceback__
    while traceback:
        lines.append(SourceLine(traceback.tb_frame.f_code.co_filename, traceback.tb_lineno))
        traceback = traceback.tb_next
    return next((line for line in reversed(lines) if not line.is_in_nn), lines[-1])


def _named_outputs(result: object, class_name: str) -> dict[str, Tensor]:
    outputs: dict[str, Any] = dict(result) if isinstance(result, Mapping) else {"logits": result}
    if not outputs or not all(isinstance(name, str) and isinstance(x, Tensor) for name, x in outputs.items()):
        raise ModelError(
            f"{class_name}.forward returned {result!r:.200}. Return one tensor, or a dict from names to tensors."
        )
    return outputs
