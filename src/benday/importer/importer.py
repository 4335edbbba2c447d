"""Turns ONNX nodes into ops with static shapes. What depends only on shapes and constants is folded on the way."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

import benday.importer.converters  # noqa: F401  (fills the table)
from benday.base.errors import MismatchError
from benday.formats.onnx.assembly import own_node
from benday.formats.onnx.functions import standard_body, standard_function
from benday.formats.onnx.limits import check_constant
from benday.formats.onnx.own_ops import CALL, own_op_named
from benday.formats.onnx.protos import label_of, needed_nodes
from benday.importer.node import CONVERTERS, TAKING_ANY_TYPE, OnnxNode, converter_for
from benday.importer.priorities import read_priorities
from benday.ir.graph import Graph, Tensor, ancestors, evaluate
from benday.ir.network import Mode, ValuesNeededError
from benday.ir.types import SUPPORTED, UINT64, Array, RuleError, is_float, require
from benday.ops.arrays.random import derive_key

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, onnx.shape_inference.InferenceError)


@dataclass
class Loops:
    """What the limits on loops count, over a whole import."""

    iterations: int = 1  # of the loops around the node that is being imported
    unrolled_nodes: int = 0


class Importer:
    """Imports the nodes of one ONNX graph. `outer` supplies the tensors that those nodes do not define."""

    def __init__(
        self,
        graph: Graph,
        opsets: Mapping[str, int],
        mode: Mode,
        outer: Callable[[str], Tensor],
        key: Callable[[], Tensor],
    ) -> None:
        self.graph, self.opsets, self.mode, self.outer, self.key = graph, opsets, mode, outer, key
        self.tensors: dict[str, Tensor] = {}
        self.loops = Loops()
        self.splits: dict[Tensor, Callable[[int], Tensor]] = {}  # see SplitToSequence
        self.is_nested = False
        self.is_in_function = False

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.tensors:
            self.tensors[name] = self.outer(name)
        return self.tensors[name]

    def run(self, nodes: Iterable[onnx.NodeProto]) -> None:
        for proto in nodes:
            inputs = [self[name] if name else None for name in proto.input]
            if self.is_in_function:  # the user knows only the node that called it
                self._convert(proto, inputs)
                continue
            with self.graph.scoped(name=label_of(proto)):
                try:
                    self._convert(proto, inputs)
                # A converter states the rules that users meet. Stranger attributes break its arithmetic instead.
                except (RuleError, *MALFORMED) as error:
                    operands = ", ".join(f"{tensor.name!r} {tensor.type}" for tensor in inputs if tensor)
                    cause = error if isinstance(error, RuleError) else f"it is malformed ({error!r})"
                    raise MismatchError(
                        f"The {proto.op_type} node {label_of(proto)!r} cannot run: {cause}. Its inputs are "
                        f"{operands or 'none'}. Check the batch's shapes against what the model was made for."
                    ) from error

    def _convert(self, proto: onnx.NodeProto, inputs: list[Tensor | None]) -> None:
        converter = converter_for(proto.domain, proto.op_type) or _expand
        for tensor in inputs if converter not in TAKING_ANY_TYPE else ():
            if tensor and tensor.dtype not in SUPPORTED:
                kind = "string" if tensor.dtype.hasobject else tensor.dtype.name
                raise RuleError(f"the element type {kind} is not supported")
        mark = self.graph.mark()
        converted = converter(OnnxNode(self, proto, inputs))
        results = [converted] if isinstance(converted, Tensor) else list(converted)
        for position, name in enumerate(proto.output):
            result = results[position] if position < len(results) else None
            if name and result is None:
                raise RuleError(f"it has no output {position} ({name!r})")
            if result and self.is_in_function:
                self.tensors[name] = result
            elif name and result:
                # Each name gets a tensor of its own, so that each has its own gradient.
                own = result.apply("Identity") if result.names else result
                own.names.append(name)
                self.tensors[name] = own
                if priorities := read_priorities(proto).get(name):
                    for op in ancestors([own], within=lambda op: op.number > mark):
                        if priorities.keys() <= set(op.definition.variants_of(op).values()):
                            op.priorities = priorities

    def subgraph(
        self, body: onnx.GraphProto, graph: Graph, given: Mapping[str, Tensor], key: Callable[[], Tensor]
    ) -> list[Tensor]:
        """Import `body` into `graph` and return its outputs. Around it, it sees `given` and the constants here."""
        stored = {tensor.name: tensor for tensor in body.initializer}

        def outer(name: str) -> Tensor:
            if name in given:
                return given[name]
            if name in stored:
                return graph.constant(numpy_helper.to_array(stored[name]))
            return self[name] if graph is self.graph else graph.constant(self.static(self[name]))

        inner = self.within(graph, self.opsets, outer, key)
        outputs = [info.name for info in body.output]
        inner.run(needed_nodes(body.node, outputs)[0])
        return [inner[name] for name in outputs]

    def within(
        self, graph: Graph, opsets: Mapping[str, int], outer: Callable[[str], Tensor], key: Callable[[], Tensor]
    ) -> Importer:
        inner = Importer(graph, opsets, self.mode, outer, key)
        inner.loops, inner.is_in_function = self.loops, self.is_in_function
        inner.is_nested = self.is_nested or graph is not self.graph
        return inner

    @staticmethod
    def known(tensor: Tensor) -> Array | None:
        """Return the value of a tensor that follows from constants alone, or None for any other."""
        if _sources(tensor):
            return None
        for x in (tensor, *(used for op in ancestors([tensor]) for used in (*op.inputs, *op.outputs))):
            check_constant(x.size)
        return evaluate([tensor], {})[0]

    def static(self, tensor: Tensor, from_floats: bool = True) -> Array:
        """Return the value of a tensor that must be known at compile time.

        The inputs that it follows from become static arguments, which join the executable's key.
        """
        if (value := self.known(tensor)) is not None:
            return value
        sources = {x.name for x in _sources(tensor)}
        if not from_floats and any(is_float(x.dtype) for x in _sources(tensor)):
            raise RuleError("its number of iterations depends on data")
        if self.is_nested:
            raise RuleError(f"{tensor.name!r} decides a shape, but is computed inside a loop or a branch")
        if weights := sources & self.mode.changing:
            raise RuleError(f"{tensor.name!r} decides a shape, but depends on {min(weights)!r}, which can change")
        raise ValuesNeededError(sources)

    def key_for(self, node: onnx.NodeProto) -> Tensor:
        """Return a random key that is the node's own, whichever other nodes are imported."""
        return derive_key(self.key(), self.graph.constant(zlib.crc32(node.output[0].encode()), UINT64))


def _sources(tensor: Tensor) -> list[Tensor]:
    operands = (tensor, *(operand for op in ancestors([tensor]) for operand in op.inputs))
    return [operand for operand in operands if operand.value is None and not operand.producer]


def _expand(node: OnnxNode) -> list[Tensor | None]:
    """Convert an op that has no converter of its own, by importing its function body in the standard."""
    proto, importer = node.proto, node.importer
    schema = standard_function(proto.op_type, node.opset, proto.domain)
    if schema is None:
        raise RuleError(f"it needs {proto.op_type}, which is not supported")
    nodes, opsets = standard_body(schema, proto, [operand.type if operand else None for operand in node.inputs])
    given = {name: operand for name, operand in zip(proto.input, node.inputs, strict=True) if operand}
    inner = importer.within(node.graph, opsets, given.__getitem__, lambda: importer.key_for(proto))
    inner.is_in_function = True
    inner.run(needed_nodes(nodes, filter(None, proto.output))[0])
    return [inner[name] if name else None for name in proto.output]


def convert_op(graph: Graph, op_type: str, inputs: list[Tensor | None], attributes: Mapping[str, Any]) -> Tensor:
    """Emit one op and return its first output.

    The op is as the newest ONNX defines it, or as the graph does if only that form fits.
    """
    opset = onnx.defs.onnx_opset_version()

    def absent(*_: str) -> Tensor:
        raise RuleError("it needs the rest of the model")

    importer = Importer(graph, {"": opset}, Mode("evaluate"), absent, absent)
    if own := own_op_named(op_type, attributes.get("domain")):
        call = own_node(
            own, {name: attribute for name, attribute in attributes.items() if name not in ("domain", CALL)}
        )
        return _first(CONVERTERS[own.domain, own.name](OnnxNode(importer, call, inputs)))
    require("domain" not in attributes, f"there is no op {op_type!r} in the domain {attributes.get('domain')!r}")
    schema = onnx.defs.get_schema(op_type) if onnx.defs.has(op_type) and op_type != "Dropout" else None
    formals = [formal.name for formal in schema.inputs] if schema else []
    if schema is None or not attributes.keys() <= {*schema.attributes, *formals}:
        return graph.emit(op_type, *filter(None, inputs), **attributes)

    named = [graph.constant(attributes[name]) if name in attributes else None for name in formals[len(inputs) :]]
    operands = [*inputs, *named]
    names = [f"input {position}" if operand else "" for position, operand in enumerate(operands)]
    converter, proto = converter_for("", op_type) or _expand, onnx.NodeProto(op_type=op_type, input=names)
    proto.output.append(op_type)
    for name in attributes.keys() & schema.attributes.keys() if converter is _expand else ():
        proto.attribute.append(onnx.helper.make_attribute(name, attributes[name]))
    node = OnnxNode(importer, proto, operands)
    node.attributes |= attributes
    if not isinstance(node.get("to", 0), int):
        node.attributes["to"] = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(node["to"]))
    return _first(converter(node))


def _first(converted: Tensor | Sequence[Tensor | None]) -> Tensor:
    return converted if isinstance(converted, Tensor) else next(filter(None, converted))
