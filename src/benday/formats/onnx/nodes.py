"""An ONNX model's nodes in plain Python types, for the code that studies and edits a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx
from onnx import helper, numpy_helper

from benday.formats.onnx.own_ops import own_op_of
from benday.formats.onnx.protos import attribute_value, metadata_of, numpy_dtype, subgraphs
from benday.ir.types import Array, DType

FLOAT_CODE = int(onnx.TensorProto.FLOAT)


def type_code(dtype: DType) -> int:
    """Return ONNX's number for an element type."""
    return int(helper.np_dtype_to_tensor_dtype(dtype))


class FileNode:
    """A view of one node of an ONNX graph. It goes stale when nodes are added to its graph or removed from it."""

    __slots__ = ("_proto",)

    def __init__(self, proto: onnx.NodeProto) -> None:
        self._proto = proto

    @property
    def op_type(self) -> str:
        """The node's type. A user's op is never taken for a standard one of the same name."""
        own = own_op_of(self._proto)
        return own.type if own else self._proto.op_type

    @property
    def domain(self) -> str:
        return self._proto.domain

    @property
    def name(self) -> str:
        return self._proto.name

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(self._proto.input)

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(self._proto.output)

    @property
    def metadata(self) -> dict[str, str]:
        return metadata_of(self._proto)

    @property
    def bodies(self) -> list[tuple[list[FileNode], list[str]]]:
        """The nodes and the outputs of each graph that it holds."""
        return [
            (list(map(FileNode, graph.node)), [info.name for info in graph.output]) for graph in subgraphs(self._proto)
        ]

    def attribute(self, name: str, default: Any = None) -> Any:
        return next(
            (attribute_value(attribute) for attribute in self._proto.attribute if attribute.name == name), default
        )

    def type_attribute(self, name: str) -> DType | None:
        return numpy_dtype(self.attribute(name, 0))

    def set_input(self, position: int, name: str) -> None:
        self._proto.input[position] = name

    def set_output(self, position: int, name: str) -> None:
        self._proto.output[position] = name


class NewNode(NamedTuple):
    """A node to be added. A Constant has a `value`."""

    op_type: str
    inputs: Sequence[str]
    output: str
    value: Array | None = None
    attributes: Mapping[str, Any] | None = None
    name: str | None = None
    domain: str | None = None
    earlier_outputs: Sequence[str] = ()  # those that come before `output`, such as a loop's last state


def loop_body(name: str, inputs: Sequence[str], nodes: Sequence[NewNode], outputs: Sequence[str]) -> onnx.GraphProto:
    """Return the graph for a loop's attribute `body`. Its inputs and outputs are float32."""
    given, returned = ([helper.make_tensor_value_info(x, FLOAT_CODE, None) for x in xs] for xs in (inputs, outputs))
    return helper.make_graph(list(map(proto_of, nodes)), name, given, returned)


def proto_of(node: NewNode) -> onnx.NodeProto:
    attributes: dict[str, Any] = {} if node.value is None else {"value": numpy_helper.from_array(node.value)}
    outputs = [*node.earlier_outputs, node.output]
    return helper.make_node(
        node.op_type, node.inputs, outputs, node.name, domain=node.domain, **attributes, **(node.attributes or {})
    )
