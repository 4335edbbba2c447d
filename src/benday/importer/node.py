"""What a converter sees of an ONNX node, and the table of converters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

import onnx

from benday.formats.onnx.protos import attribute_value, numpy_dtype
from benday.ir.definition import DEFINITIONS
from benday.ir.graph import Graph, Tensor
from benday.ir.types import SUPPORTED, Array, DType, RuleError, normalize_axis, require

if TYPE_CHECKING:
    from benday.importer.importer import Importer


@cache
def defaults_of(op_type: str, opset: int, domain: str) -> dict[str, Any]:
    if not onnx.defs.has(op_type, opset, domain):
        return {}
    attributes = onnx.defs.get_schema(op_type, opset, domain).attributes
    return {
        name: attribute_value(attribute.default_value)
        for name, attribute in attributes.items()
        if attribute.default_value.type
    }


def supported_dtype(code: int) -> DType:
    dtype = numpy_dtype(code)
    if dtype is None or dtype not in SUPPORTED:
        known = code in onnx.TensorProto.DataType.values()
        raise RuleError(f"the element type {onnx.TensorProto.DataType.Name(code) if known else code} is not supported")
    return dtype


class OnnxNode:
    """An ONNX node as its converter sees it. `node["axis"]` is an attribute, or its default at the model's opset."""

    def __init__(self, importer: Importer, proto: onnx.NodeProto, inputs: list[Tensor | None]) -> None:
        self.importer, self.proto, self.inputs = importer, proto, inputs
        self.graph: Graph = importer.graph
        self.opset = importer.opsets.get(proto.domain, 0)
        given = {attribute.name: attribute_value(attribute) for attribute in proto.attribute}
        self.attributes = defaults_of(proto.op_type, self.opset, proto.domain) | given

    @property
    def x(self) -> Tensor:
        return self.input(0)

    @property
    def operands(self) -> list[Tensor]:
        return [self.input(position) for position in range(len(self.inputs))]

    def optional(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def input(self, position: int) -> Tensor:
        tensor = self.optional(position)
        if tensor is None:
            raise RuleError(f"its input {position} is missing")
        return tensor

    def __getitem__(self, name: str) -> Any:
        require(name in self.attributes, f"its attribute {name!r} is missing")
        return self.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def choice(self, name: str, *options: str) -> str:
        """Return an attribute that must be one of `options`. In an opset that lacks it, return the first of those."""
        value = self.get(name, options[0])
        require(value in options, f"its {name} is {value!r}, not {' or '.join(map(repr, options))}")
        return str(value)

    def static(self, position: int) -> Array:
        """Return the value of an input that decides a shape."""
        return self.importer.static(self.input(position))

    def setting(self, name: str, position: int, default: Any = None) -> Any:
        """Return a list that older opsets give as an attribute and newer ones as an input."""
        if self.optional(position) is not None:
            return self.static(position).reshape(-1).tolist()
        return self.get(name, default)

    def axis(self, rank: int | None = None) -> int:
        return normalize_axis(self.get("axis", 1), self.x.rank if rank is None else rank)

    def wants(self, position: int) -> bool:
        return position < len(self.proto.output) and bool(self.proto.output[position])

    def default_as(self, op_type: str, opset: int) -> OnnxNode:
        """Fill in the attribute defaults of a standard op, for a node with no schema of its own."""
        self.attributes = defaults_of(op_type, opset, "") | self.attributes
        return self

    def standing_for(self, op_type: str, opset: int, inputs: Sequence[Tensor | None]) -> OnnxNode:
        """Return a node of another op, with these attributes and outputs, for that op's converter."""
        proto = onnx.NodeProto()
        proto.CopyFrom(self.proto)
        proto.op_type = op_type
        node = OnnxNode(self.importer, proto, list(inputs))
        node.opset = opset
        return node.default_as(op_type, opset)

    def require_usual(self, **usual: Any) -> None:
        """Refuse other values of attributes that are not implemented."""
        for name, value in usual.items():
            require(self.get(name, value) == value, f"{name}={self.get(name)!r} is not supported")

    def require_absent(self, first: int, *names: str) -> None:
        """Refuse the inputs from position `first` on, which are not implemented."""
        for position in filter(self.optional, range(first, len(self.inputs))):
            name = names[position - first] if position - first < len(names) else position
            raise RuleError(f"its input {name} is not supported")


Converter = Callable[[OnnxNode], Tensor | Sequence[Tensor | None]]
CONVERTERS: dict[tuple[str, str], Converter] = {}
#: The converters that are also given constants of types which kernels lack.
TAKING_ANY_TYPE: set[Converter] = set()
MICROSOFT, TABULAR = "com.microsoft", "ai.onnx.ml"

_Converter = TypeVar("_Converter", bound=Converter)


def converts(*op_types: str, domain: str = "", any_type: bool = False) -> Callable[[_Converter], _Converter]:
    def add(converter: _Converter) -> _Converter:
        if any_type:
            TAKING_ANY_TYPE.add(converter)
        CONVERTERS.update(((domain, op_type), converter) for op_type in op_types)
        return converter

    return add


def _as_it_is(node: OnnxNode) -> list[Tensor]:
    return node.graph.emit_all(node.proto.op_type, node.operands, node.attributes)


def converter_for(domain: str, op_type: str) -> Converter | None:
    """Return the op's converter, or None. An op whose definition names the domain needs no converter of its own."""
    is_ours = op_type in DEFINITIONS and DEFINITIONS[op_type].domain == domain
    return CONVERTERS.get((domain, op_type), _as_it_is if is_ours else None)


def converted_ops() -> set[tuple[str, str]]:
    """Return the domain and type of each op that has a converter."""
    return {
        *CONVERTERS,
        *((definition.domain, name) for name, definition in DEFINITIONS.items() if definition.domain is not None),
    }
