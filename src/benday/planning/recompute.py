"""Trades time for memory: the backward pass computes some forward values again instead of keeping them.

Values are dropped in order of cost per byte. A value's cost includes that of the dropped values around it, which must
be rebuilt with it, so the values that stay spread out along the graph like checkpoints.
"""

import heapq
from collections.abc import Iterator

from benday.ir.graph import FOLDING_LIMIT, Graph, Op, Tensor, ancestors
from benday.ir.target import Target

#: Level n drops n / LEVELS of the bytes that the backward pass reads.
LEVELS = 16
#: Elements moved for each one that is rebuilt: an activation or a norm, and no product.
NEARLY_FREE = 3


def _bytes(tensor: Tensor) -> int:
    return tensor.size * (tensor.stored_as or tensor.dtype).itemsize


def _can_repeat(tensor: Tensor) -> bool:
    """Return whether the backward pass may compute the tensor again.

    Dropout repeats its mask, since that follows from its key. Statistics are updated by ops of another phase.
    """
    op = tensor.producer
    if op is None or op.scope.phase != "forward" or op.scope.context != "micro_batch" or tensor.is_requested:
        return False
    return op.definition.can_repeat


def _cost(op: Op, target: Target) -> float:
    moved = 0 if op.definition.is_view else sum(tensor.size for tensor in (*op.inputs, op.output))
    return moved + op.definition.multiplies(op) / target.multiplies_per_element_moved


def saved_tensors(graph: Graph) -> list[Tensor]:
    """Return the forward values that the backward pass reads, and that could be computed again."""
    read = (operand.root for op in graph.ops if op.scope.phase == "backward" for operand in op.inputs)
    return [tensor for tensor in dict.fromkeys(read) if _can_repeat(tensor)]


def _dropping_order(saved: list[Tensor], target: Target) -> Iterator[tuple[Tensor, float]]:
    """Yield the saved tensors, cheapest per byte first, each with its cost once those before it are dropped."""
    kept = set(saved)
    own_costs: dict[Tensor, float] = {}
    neighbours: dict[Tensor, list[Tensor]] = {tensor: [] for tensor in saved}
    for tensor in saved:

        def is_rebuilt(op: Op, tensor: Tensor = tensor) -> bool:
            return op is tensor.producer or (_can_repeat(op.output) and op.output not in kept)

        ops = ancestors([tensor], within=is_rebuilt)
        own_costs[tensor] = sum(_cost(op, target) for op in ops)
        for source in {operand for op in ops for operand in op.inputs if operand in kept}:
            neighbours[tensor].append(source)
            neighbours[source].append(tensor)

    leaders: dict[Tensor, Tensor] = {}  # the dropped values, in connected sets
    totals: dict[Tensor, float] = {}

    def leader(tensor: Tensor) -> Tensor:
        while leaders[tensor] is not tensor:
            leaders[tensor] = leaders[leaders[tensor]]
            tensor = leaders[tensor]
        return tensor

    def around(tensor: Tensor) -> list[Tensor]:
        return list(dict.fromkeys(leader(neighbour) for neighbour in neighbours[tensor] if neighbour in leaders))

    def cost(tensor: Tensor) -> float:
        return own_costs[tensor] + sum(totals[x] for x in around(tensor))

    heap = [(cost(tensor) / max(1, _bytes(tensor)), number) for number, tensor in enumerate(saved)]
    heapq.heapify(heap)
    while heap:
        earlier, number = heapq.heappop(heap)
        tensor = saved[number]
        if (now := cost(tensor) / max(1, _bytes(tensor))) > earlier * 1.001:
            heapq.heappush(heap, (now, number))
            continue
        own = totals[tensor] = cost(tensor)
        leaders.update(dict.fromkeys((*around(tensor), tensor), tensor))
        yield tensor, own


def droppable_bytes(graph: Graph) -> int:
    return max(sum(map(_bytes, saved_tensors(region))) for region in graph.with_regions())


def _from_constants(graph: Graph) -> set[Tensor]:
    found = {tensor for tensor in graph.inputs if tensor.is_frozen}
    for op in graph.ordered():
        if all(operand.value is not None or operand in found for operand in op.inputs):
            found.update(op.outputs)
    return found


def recompute(top: Graph, level: int, target: Target, is_thrifty: bool = False) -> None:
    """Make the backward pass compute some forward values again, the more the higher the `level`.

    What follows from constants and frozen weights is always dropped, or all would be held decoded at once.

    A thrifty plan also drops what is nearly free, unless 16-bit values could then be rounded at other places.
    """
    for graph in top.with_regions():
        saved, fixed = saved_tensors(graph), _from_constants(graph)
        dropped = {tensor for tensor in saved if tensor in fixed and tensor.size > FOLDING_LIMIT}
        remaining = sum(map(_bytes, saved)) * level / LEVELS
        free = NEARLY_FREE * (is_thrifty and all((tensor.stored_as or tensor.dtype).itemsize != 2 for tensor in saved))
        for tensor, cost in _dropping_order(saved, target) if level or free else ():
            if remaining > 0 or cost < free * tensor.size:
                dropped.add(tensor)
                remaining -= _bytes(tensor)
        if dropped:
            _rewire(graph, dropped, set(saved) - dropped)
    top.prune()


def _rewire(graph: Graph, dropped: set[Tensor], kept: set[Tensor]) -> None:
    """Make the backward pass read recomputed copies of the `dropped` tensors.

    Each copy stands just before its first reader. No pass merges equal ops after this one.
    """
    copies: dict[Tensor, Tensor] = {}

    def is_missing(op: Op) -> bool:
        wanted = (output for output in op.outputs if output.uses and output not in copies)
        return any(_can_repeat(tensor.root) and tensor.root not in kept for tensor in wanted)

    for reader in graph.ordered():
        for position, tensor in enumerate(reader.inputs):
            if reader.scope.phase == "backward" and tensor.root in dropped:
                for op in ancestors([tensor], within=is_missing):
                    with graph.scoped(op.scope._replace(phase="backward", position=reader.scope.position)):
                        inputs = [x if x in kept else copies.get(x, x) for x in op.inputs]
                        copy = graph.add_op(op.type, inputs, op.attributes)
                    copy.priorities = op.priorities
                    for old, new in zip(op.outputs, copy.outputs, strict=True):
                        new.names, new.stored_as = [f"{old.name} (again)"], old.stored_as
                        copies[old] = new
                reader.set_input(position, copies[tensor])
