"""A user's op in the graph: a composite whose parts and gradient come from the user's functions."""

from collections.abc import Sequence
from typing import NoReturn

from benday.base.errors import ModelError
from benday.formats.onnx.own_ops import CALL, OwnOp, Tracer
from benday.formats.onnx.protos import needed_nodes, opsets_of
from benday.importer.importer import Importer
from benday.importer.node import OnnxNode
from benday.ir.definition import Attributes, Backward, Definition, Gradients
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.network import Mode, Signature, ValuesNeededError
from benday.ir.types import RuleError, Type, is_float
from benday.ops.control_flow.branches import or_zeros


def _no_key() -> NoReturn:
    raise RuleError("it draws random numbers, which its gradient could not repeat. Pass them in as an input")


def _run(
    tracer: Tracer, graph: Graph, operands: Sequence[Tensor | None], attributes: Attributes
) -> list[Tensor | None]:
    signatures = [Signature(operand.dtype, operand.shape) if operand else None for operand in operands]
    body = tracer(
        attributes[CALL][0], signatures, {name: attribute for name, attribute in attributes.items() if name != CALL}
    )
    given = {name: operand for name, operand in zip(body.inputs, operands, strict=True) if operand}
    importer = Importer(graph, opsets_of(body.model), Mode("evaluate"), given.__getitem__, _no_key)
    importer.is_in_function = True
    try:
        importer.run(needed_nodes(body.model.graph.node, filter(None, body.results))[0])
    except ValuesNeededError:
        raise RuleError("the values of one of its inputs decide a shape. Pass those as an attribute") from None
    return [importer[name] if name else None for name in body.results]


def _with_absent(inputs: Sequence[Tensor], attributes: Attributes) -> list[Tensor | None]:
    present = iter(inputs)
    return [next(present) if is_present else None for is_present in attributes[CALL][1]]


class OwnDefinition(Definition):
    """The definition of a user's op, which traces the user's functions for its types, parts and gradient."""

    can_merge = False

    def __init__(self, own: OwnOp) -> None:
        self._own = own

    def convert(self, node: OnnxNode) -> list[Tensor]:
        present, opset = tuple(operand is not None for operand in node.inputs), node.importer.opsets.get("")
        attributes = node.attributes | {CALL: (opset, present)}
        return node.graph.emit_all(self._own.type, list(filter(None, node.inputs)), attributes)

    def _parts(self, graph: Graph, inputs: Sequence[Tensor], attributes: Attributes) -> list[Tensor]:
        return list(filter(None, _run(self._own.forward, graph, _with_absent(inputs, attributes), attributes)))

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        graph = Graph()
        stand_ins = [
            graph.add_input(operand.type) if operand.value is None else graph.constant(operand.value)
            for operand in inputs
        ]
        return [tensor.type for tensor in self._parts(graph, stand_ins, attributes)]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        return self._parts(op.graph, op.inputs, op.attributes)

    def gradient(self, op: Op, backward: Backward) -> Gradients | None:
        if not self._own.gradient:
            return None
        inputs, subject = _with_absent(op.inputs, op.attributes), f"The gradient function of {op!r}"
        operands = [*inputs, *op.outputs, *or_zeros(backward.gradients, op.outputs)]
        try:
            found = _run(self._own.gradient(len(inputs)), op.graph, operands, op.attributes)
        except RuleError as error:
            raise ModelError(f"{subject} cannot run: {error}.") from error
        if len(found) != len(inputs):
            raise ModelError(
                f"{subject} returns {len(found)} gradients for {len(inputs)} inputs. Return one for each, or None."
            )
        for position, (tensor, gradient) in enumerate(zip(inputs, found, strict=True)):
            if tensor and gradient and is_float(tensor.dtype) and gradient.type != tensor.type:
                raise ModelError(
                    f"{subject} returns {gradient.type} for input {position}, which is {tensor.type}. Give it that "
                    "shape and type: sum over any axes along which the input was broadcast."
                )
        return [gradient for tensor, gradient in zip(inputs, found, strict=True) if tensor]
