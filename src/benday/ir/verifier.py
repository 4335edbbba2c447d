"""The invariants that every pass over the graph must keep."""

from benday.base.errors import CompilerBugError
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.types import RuleError


def verify_graph(top: Graph, after: str) -> None:
    for graph in top.with_regions():
        inputs = set(graph.inputs)
        faults = [f"{op!r} {fault}" for op in (*graph.ops, graph.sink) if (fault := _fault(op, inputs))]
        if not faults and len(graph.ordered()) != len(graph.ops):
            faults.append("its ops form a cycle")
        if faults:
            raise CompilerBugError(f"The graph is broken after {after}: {faults[0]}. Please report this.")


def _fault(op: Op, graph_inputs: set[Tensor]) -> str | None:
    """Return how the op breaks an invariant, or None if it breaks none."""
    graph = op.graph
    for index, tensor in enumerate(op.inputs):
        if (op, index) not in tensor.uses:
            return f"is missing from the uses of {tensor!r}"
        if tensor.graph is not graph:
            return f"reads {tensor!r} of another graph"
        if tensor.value is None and tensor not in graph_inputs and tensor.producer not in graph.ops:
            return f"reads {tensor!r}, which nothing produces"
    if op is graph.sink:
        return None
    for tensor in op.outputs:
        for reader, _ in tensor.uses:
            if reader not in graph.ops and reader is not graph.sink:
                return f"has an output, {tensor!r}, that a removed op still reads"
    try:
        expected = list(op.definition.infer(op.inputs, op.attributes))
    except RuleError as error:
        return f"breaks its rule: {error}"
    if expected != [(tensor.shape, tensor.dtype) for tensor in op.outputs]:
        return f"yields {op.outputs}, but its rule gives {', '.join(map(str, expected))}"
    return None
