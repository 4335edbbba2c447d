"""Trades time for memory: the backward pass computes some forward values again instead of keeping them.

Values are dropped in order of cost per byte. A value's cost includes that of the dropped values around it, which must
be rebuilt with it, so the values that stay spread out along the graph like checkpoints. The boundaries between
layers go last, so that until then the backward pass rebuilds only one layer at a time.
"""

import heapq
from collections.abc import Iterator, Mapping
from itertools import accumulate

from benday.ir.graph import FOLDING_LIMIT, Graph, Op, Tensor, ancestors
from benday.ir.target import Target

#: A value that lives through this share of the forward pass, such as a mask, is at hand in every layer.
LONG_LIFE = 0.25
NEARLY_ALL = 0.95
#: The values between two boundaries may all be rebuilt at once if they are at most this share of the saved bytes.
SMALL_LAYER = 1 / 8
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


def _lifetimes(graph: Graph) -> tuple[set[Tensor], set[Tensor]]:
    """Return the long-lived values of the forward pass, and its boundaries.

    A boundary, such as a residual stream, is nearly all that the rest of the pass needs but the long-lived values.
    """
    forward = [op for op in graph.ordered() if op.scope.phase == "forward"]
    births = {tensor: time for time, op in enumerate(forward) if not op.definition.is_view for tensor in op.outputs}
    deaths = {x.root: time for time, op in enumerate(forward) for x in op.inputs if x.root in births}
    long_lived = {tensor for tensor, death in deaths.items() if death - births[tensor] > LONG_LIFE * len(forward)}
    changes = [0] * len(forward)
    for tensor in deaths.keys() - long_lived:
        changes[births[tensor]] += _bytes(tensor)
        changes[deaths[tensor]] -= _bytes(tensor)
    live_bytes = list(accumulate(changes))
    return long_lived, {x for x in deaths.keys() - long_lived if _bytes(x) >= NEARLY_ALL * live_bytes[births[x]]}


class _Groups:
    """Connected sets of tensors, each with the total of its members' amounts."""

    def __init__(self, neighbours: Mapping[Tensor, list[Tensor]]) -> None:
        self._neighbours = neighbours
        self._leaders: dict[Tensor, Tensor] = {}
        self._totals: dict[Tensor, float] = {}

    def _leader(self, tensor: Tensor) -> Tensor:
        while self._leaders[tensor] is not tensor:
            self._leaders[tensor] = self._leaders[self._leaders[tensor]]
            tensor = self._leaders[tensor]
        return tensor

    def _around(self, tensor: Tensor) -> list[Tensor]:
        return list(dict.fromkeys(self._leader(x) for x in self._neighbours[tensor] if x in self._leaders))

    def total_around(self, tensor: Tensor) -> float:
        """Return the total of the groups that adding the tensor would join."""
        return sum(self._totals[leader] for leader in self._around(tensor))

    def total_of(self, member: Tensor) -> float:
        return self._totals[self._leader(member)]

    def add(self, tensor: Tensor, amount: float) -> None:
        self._totals[tensor] = amount + self.total_around(tensor)
        self._leaders.update(dict.fromkeys((*self._around(tensor), tensor), tensor))


def _dropping_order(graph: Graph, saved: list[Tensor], target: Target) -> Iterator[tuple[Tensor, float]]:
    """Yield the saved tensors, cheapest per byte first, each with its cost once those before it are dropped."""
    kept, (long_lived, boundaries) = set(saved), _lifetimes(graph)
    own_costs: dict[Tensor, float] = {}
    neighbours: dict[Tensor, list[Tensor]] = {tensor: [] for tensor in saved}
    for tensor in saved:

        def is_rebuilt(op: Op, tensor: Tensor = tensor) -> bool:
            return op is tensor.producer or (_can_repeat(op.output) and op.output not in kept)

        ops = ancestors([tensor], within=is_rebuilt)
        own_costs[tensor] = sum(_cost(op, target) for op in ops)
        for source in dict.fromkeys(operand for op in ops for operand in op.inputs if operand in kept):
            if source not in long_lived:  # which would join all layers into one group
                neighbours[tensor].append(source)
                neighbours[source].append(tensor)

    late = {tensor for tensor in saved if tensor in boundaries and own_costs[tensor] >= NEARLY_FREE * tensor.size}
    layers, dropped = _Groups(neighbours), _Groups(neighbours)
    for tensor in (tensor for tensor in saved if tensor not in late):
        layers.add(tensor, _bytes(tensor))
    small_layer_bytes = SMALL_LAYER * sum(map(_bytes, saved))

    def cost_per_byte(tensor: Tensor) -> float:
        """No op is repeated twice, so within a layer that may be in memory whole, only a value's own ops count."""
        is_in_small_layer = tensor not in late and layers.total_of(tensor) <= small_layer_bytes
        return (own_costs[tensor] + (0 if is_in_small_layer else dropped.total_around(tensor))) / max(1, _bytes(tensor))

    heap = [(tensor in late, cost_per_byte(tensor), number) for number, tensor in enumerate(saved)]
    heapq.heapify(heap)
    while heap:
        is_late, earlier, number = heapq.heappop(heap)
        tensor = saved[number]
        if (now := cost_per_byte(tensor)) > earlier * 1.001:
            heapq.heappush(heap, (is_late, now, number))
            continue
        dropped.add(tensor, own_costs[tensor])
        yield tensor, dropped.total_of(tensor)


def droppable_bytes(graph: Graph) -> int:
    return max(sum(map(_bytes, saved_tensors(region))) for region in graph.with_regions())


def _from_constants(graph: Graph) -> set[Tensor]:
    found = {tensor for tensor in graph.inputs if tensor.is_frozen}
    for op in graph.ordered():
        if all(operand.value is not None or operand in found for operand in op.inputs):
            found.update(op.outputs)
    return found


def _always_recomputed(graph: Graph) -> set[Tensor]:
    """Return the outputs of the ops that ask for it, and what follows from those and from weights without a product."""
    found: set[Tensor] = set()
    of_weights = {tensor for tensor in graph.inputs if tensor.is_parameter or tensor.is_frozen}
    for op in graph.ordered():
        computed = [x for x in op.inputs if x.value is None and x not in of_weights]
        if not computed:
            of_weights.update(op.outputs)
        elif op.definition.is_always_recomputed or (found.issuperset(computed) and not op.definition.multiplies(op)):
            found.update(op.outputs)
    return found


def _free_activations(saved: list[Tensor]) -> set[Tensor]:
    """Return the activations, as in a gated MLP, whose input is saved too and which the gradient only multiplies by."""
    found, all_saved = set(), set(saved)
    for tensor in saved:
        if tensor.producer and tensor.producer.type in ("Silu", "Gelu") and tensor.producer.inputs[0].root in all_saved:
            readers = (op for op in tensor.consumers if op.scope.phase == "backward" or op.definition.is_view)
            if all(op.type == "Mul" for op in readers):
                found.add(tensor)
    return found


def recompute(top: Graph, share: float, target: Target, is_thrifty: bool = False) -> None:
    """Make the backward pass compute again that `share` of the bytes of the forward values which it reads.

    What follows from constants and frozen weights is always dropped, or all would be held decoded at once.

    A thrifty plan also drops what is nearly free, unless 16-bit values could then be rounded at other places.
    """
    for graph in top.with_regions():
        saved, fixed = saved_tensors(graph), _from_constants(graph)
        dropped = {tensor for tensor in saved if tensor in fixed and tensor.size > FOLDING_LIMIT}
        dropped |= _always_recomputed(graph).intersection(saved)
        if target.recomputes_activations:
            dropped |= _free_activations(saved)
        remaining = sum(map(_bytes, saved)) * share
        free = NEARLY_FREE * (is_thrifty and all((tensor.stored_as or tensor.dtype).itemsize != 2 for tensor in saved))
        for tensor, cost in _dropping_order(graph, saved, target) if share or free else ():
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
