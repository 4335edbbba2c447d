"""Ops that hold subgraphs."""

from collections.abc import Sequence

from benday.ir.graph import Tensor
from benday.ir.types import require
from benday.onnx_io.node import Node, converts
from benday.onnx_io.protos import captured_names
from benday.ops.control import Arm, branch


def captures(node: Node) -> dict[str, Tensor]:
    """What the node's subgraphs read from around them, constants aside."""
    return {name: node.importer[name] for name in captured_names(node.proto) if node.importer[name].value is None}


@converts("If")
def conditional(node: Node) -> Sequence[Tensor]:
    importer, condition = node.importer, node.x
    require(condition.size == 1, f"its condition has shape {list(condition.shape)}, not one element")
    if condition.value is not None:
        chosen = node["then_branch" if condition.value.item() else "else_branch"]
        return importer.subgraph(chosen, node.graph, {}, importer.key)
    captured = captures(node)

    def arm(name: str) -> Arm:
        def build(inputs: list[Tensor]) -> list[Tensor]:
            key, *tensors = inputs
            return importer.subgraph(node[name], key.graph, dict(zip(captured, tensors, strict=True)), lambda: key)

        return build

    return branch(condition, [importer.key(), *captured.values()], arm("then_branch"), arm("else_branch"))
