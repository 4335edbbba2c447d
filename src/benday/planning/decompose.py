"""Replaces composite ops by views and primitives."""

from benday.base.errors import ModelError
from benday.ir.graph import Graph, Op
from benday.ir.target import Target
from benday.ir.types import RuleError
from benday.planning.slicing import Frozen, frozen_in_region, frozen_inputs, in_slices


def decompose(graph: Graph, target: Target, frozen: Frozen | None = None) -> None:
    """Decompose a graph and its regions. For a region, `frozen` has the inputs that stand for frozen weights."""
    frozen = frozen_inputs(graph) if frozen is None else frozen
    graph.prune()
    with graph.scoped():
        _decompose_all(graph, graph.ordered(), target, frozen)
    graph.prune()
    # Readers go first here, because trimming a loop can leave outputs of an earlier one unread.
    for op in reversed([op for op in graph.ordered() if op.regions]):
        with graph.scoped():
            _decompose_all(graph, [op], target, frozen)
    for op in graph.ops:
        for region in op.regions:
            decompose(region, target, frozen_in_region(op, region, frozen))


def _decompose_all(graph: Graph, ops: list[Op], target: Target, frozen: Frozen) -> None:
    """Decompose the ops depth first, so that an op's inputs are final by the time it is replaced.

    This changes the graph's scope.
    """
    pending = ops[::-1]
    while pending:
        op = pending.pop()
        if op not in graph.ops or op.type in target.fused_ops:
            continue
        mark, graph.scope = graph.mark(), op.scope
        try:
            parts = in_slices(op, frozen, target) or op.definition.decompose_for(op, target)
        except RuleError as error:
            raise ModelError(f"{op.source!r} cannot be compiled: {error}. Change that node.") from error
        if parts is None:
            continue
        made = graph.ops_since(mark)
        for new_op in made:
            new_op.source = op.source
        for old, new in zip(op.outputs, parts, strict=True):
            graph.substitute(old, new)
        graph.remove(op)
        pending += made
