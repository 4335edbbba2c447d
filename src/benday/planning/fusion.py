"""Groups nodes into kernels, so that the values between them stay in registers.

Two kernels can share loops if their domains can be cut into the same axes in a way that makes every value one writes
and the other reads the same access on both sides. That is decided on memory, not on shapes, so reshapes and
transposes between them are no obstacle.
"""

from collections.abc import Callable, Hashable, Sequence

from benday.ir.access import Access, Value
from benday.ir.matrices import for_library
from benday.ir.nodes import BlockProduct, Move, Node, Pointwise, Product, reduced_axes
from benday.ir.target import Target
from benday.ir.types import Shape
from benday.ops.quantized import DECODED_RUN
from benday.planning.dependencies import Kernel, contract

MOST_SIBLINGS = 8

#: For each axis of a new domain: its extent, and the old axis and the step along it (None for one that is added).
Axis = tuple[int, int | None, int]


def fuse(kernels: Sequence[Kernel], target: Target) -> list[Kernel]:
    """Returns the kernels that remain, in order."""
    fuser = _Fuser(kernels, target)
    # A product first takes what only it feeds. The rest waits until maps have had the chance to join reductions, so
    # that an epilogue never stores a value which a reduction's kernel would have kept in registers.
    fuser.sweep(lambda producer, _, value: _has_product(producer) and len(fuser.readers[value]) == 1)
    for _ in range(2):  # a chain of row values can join a kernel only once that has a reduction
        fuser.sweep(lambda producer, consumer, _: not _has_product(producer) and not _has_product(consumer))
    fuser.sweep(lambda *_: True)
    fuser.join_sibling_reductions()
    return fuser.finish()


def _has_product(kernel: Kernel) -> bool:
    return any(isinstance(node, Product) for node in kernel.nodes)


class _Fuser:
    def __init__(self, kernels: Sequence[Kernel], target: Target) -> None:
        self.alive, self.target = dict.fromkeys(kernels), target
        self.writer = {write.value: kernel for kernel in kernels if self._is_fusible(kernel) for write in kernel.writes}
        self.readers: dict[Value, dict[Kernel, None]] = {}
        for kernel in kernels:
            for read in kernel.reads:
                self.readers.setdefault(read.value, {})[kernel] = None
        self.unfit: set[Hashable] = set()
        # Not by position, which depends on what is around a kernel: equal layers must get their nodes in one order.
        self.rank = {write.value: number for number, kernel in enumerate(kernels) for write in kernel.writes}

    def _is_fusible(self, kernel: Kernel) -> bool:
        first = kernel.nodes[0] if kernel.nodes else None
        return isinstance(first, Pointwise) and not isinstance(first, Move) and not for_library(first, self.target)

    def _in_order(self) -> list[Kernel]:
        return sorted(self.alive, key=lambda kernel: kernel.position)

    def sweep(self, allowed: Callable[[Kernel, Kernel, Value], bool]) -> None:
        for kernel in self._in_order():
            if kernel not in self.alive or not self._is_fusible(kernel):
                continue
            written = [read.value for read in kernel.reads if read.value in self.writer]
            for value in sorted(dict.fromkeys(written), key=lambda each: -self.writer[each].position):
                producer = self.writer[value]
                if producer is not kernel and allowed(producer, kernel, value):
                    write = next(write for write in producer.writes if write.value is value)
                    read = next(read for read in kernel.reads if read.value is value)
                    if self._merge(producer, write, kernel, read):
                        kernel = producer

    def join_sibling_reductions(self) -> None:
        """Reductions that read the same value make one pass over it."""
        for value, readers in self.readers.items():
            outside = (kernel for kernel in readers if kernel is not self.writer.get(value))
            siblings = [kernel for kernel in outside if self._is_fusible(kernel) and reduced_axes(kernel.nodes)]
            leaders: list[Kernel] = []
            for kernel in siblings[:MOST_SIBLINGS]:
                reads = {each: [read for read in each.reads if read.value is value] for each in (*leaders, kernel)}
                whole = reads[kernel][0].footprint == reads[kernel][0].size
                if whole and not any(self._merge(each, reads[each][0], kernel, reads[kernel][0]) for each in leaders):
                    leaders.append(kernel)

    def _merge(self, first: Kernel, first_access: Access, second: Kernel, second_access: Access) -> bool:
        if first.is_forward != second.is_forward or len(first.nodes) + len(second.nodes) > self.target.most_fused_nodes:
            return False
        # The sweeps meet most pairs several times, and a kernel that has changed has more nodes.
        pair = first, len(first.nodes), second, len(second.nodes), second_access
        nodes = None if pair in self.unfit else _share_domain(first.nodes, first_access, second.nodes, second_access)
        if nodes is None:
            self.unfit.add(pair)
            return False
        written = {node.write.value: node.write for node in nodes}
        reads = dict.fromkeys(read for node in nodes for read in node.reads if read.in_memory)
        if any(read.value in written and not _same_elements(read, written[read.value]) for read in reads):
            return False
        outside = [read for read in reads if read.value not in written]
        if len(outside) > self.target.most_fused_operands or not contract(first, second):
            return False
        for read in (read for node in second.nodes for read in node.reads if read.in_memory):
            self.readers[read.value].pop(second, None)
            self.readers[read.value][first] = None
        for write in second.writes:
            self.writer[write.value] = first
        first.nodes = sorted(nodes, key=lambda node: self.rank[node.write.value])
        first.reads, first.writes = outside, list(written.values())
        del self.alive[second]
        return True

    def finish(self) -> list[Kernel]:
        for kernel in self.alive:
            if len(kernel.nodes) > 1:
                kernel.writes = [
                    write for write in kernel.writes if any(each is not kernel for each in self.readers[write.value])
                ]
        return self._in_order()


def _same_elements(first: Access, second: Access) -> bool:
    if first.shape != second.shape or first.offset != second.offset:
        return False
    return all(a == b or extent == 1 for a, b, extent in zip(first.strides, second.strides, first.shape, strict=True))


def _share_domain(first: list[Node], ours: Access, second: list[Node], theirs: Access) -> list[Node] | None:
    """Both lists of nodes over one domain in which the two accesses are the same, if there is such a domain."""
    if len(ours.shape) != len(first[0].write.shape) or len(theirs.shape) != len(second[0].write.shape):
        return None  # an operand of a product, or a table: they are read along other axes too
    products = sum(isinstance(node, Product) for node in (*first, *second))
    if products > 1 or (products and (reduced_axes(first) or reduced_axes(second))):
        return None
    if not _same_elements(ours, theirs):
        pairs = _match_axes(ours, reduced_axes(first), theirs, reduced_axes(second))
        if pairs is None:
            return None
        first, second = (_over(nodes, [pair[side] for pair in pairs]) for side, nodes in enumerate((first, second)))
        if any(map(_splits_decoded_runs, (*first, *second))):
            return None
    reductions = {reduced_axes(first), reduced_axes(second)} - {frozenset()}
    if len(reductions) > 1:
        return None
    # A node that is repeated along an axis must be a row value: anything else would be computed many times over.
    repeated = next(iter(reductions), frozenset())
    for node in (*first, *second):
        still = {axis for axis, extent in enumerate(node.write.shape) if extent > 1 and not node.write.strides[axis]}
        if still and still != repeated:
            return None
    return [*first, *second]


def _splits_decoded_runs(node: Node) -> bool:
    """Return whether a quantized matrix's columns are cut into groups that are not whole runs of the decoder."""
    if not isinstance(node, BlockProduct):
        return False
    matrix = node.reads[1].select(range(len(node.write.shape)))
    axes = sorted(matrix.moving_axes, key=lambda axis: matrix.strides[axis])
    return len(axes) > 1 and matrix.shape[axes[0]] % DECODED_RUN != 0


def _match_axes(
    ours: Access, our_reduced: frozenset[int], theirs: Access, their_reduced: frozenset[int]
) -> list[tuple[Axis, Axis]] | None:
    if not (ours.is_packed and theirs.is_packed and ours.offset == theirs.offset):
        return None

    def axes_of(access: Access, moving: bool) -> list[tuple[int, int]]:
        long_axes = (axis for axis in access.order if access.shape[axis] > 1)
        return [(axis, access.shape[axis]) for axis in long_axes if bool(access.strides[axis]) == moving]

    pairs = _common_factors(axes_of(ours, True), axes_of(theirs, True))
    our_rest, their_rest = axes_of(ours, False), axes_of(theirs, False)
    if our_rest and their_rest:
        rest = _common_factors(our_rest, their_rest)
    elif (our_rest and their_reduced) or (their_rest and our_reduced):
        rest = None  # a reduction cannot be repeated along the other's rows
    else:
        rest = [((extent, axis, 1), (extent, None, 0)) for axis, extent in our_rest]
        rest += [((extent, None, 0), (extent, axis, 1)) for axis, extent in their_rest]
    if pairs is None or rest is None:
        return None
    side = 0 if our_rest or not their_rest else 1  # the one that has every axis
    return sorted([*pairs, *rest], key=lambda pair: (pair[side][1], -pair[side][2]))


def _common_factors(ours: list[tuple[int, int]], theirs: list[tuple[int, int]]) -> list[tuple[Axis, Axis]] | None:
    """Cut two nests of (axis, extent), outermost first, into the same nest."""
    pairs: list[tuple[Axis, Axis]] = []
    our_step = their_step = 1
    while ours and theirs:
        (our_axis, our_extent), (their_axis, their_extent) = ours[-1], theirs[-1]
        smaller, larger = sorted((our_extent // our_step, their_extent // their_step))
        if larger % smaller:
            return None
        pairs.append(((smaller, our_axis, our_step), (smaller, their_axis, their_step)))
        our_step, their_step = our_step * smaller, their_step * smaller
        if our_step == our_extent:
            ours, our_step = ours[:-1], 1
        if their_step == their_extent:
            theirs, their_step = theirs[:-1], 1
    return None if ours or theirs else pairs


def _over(nodes: list[Node], axes: Sequence[Axis]) -> list[Node]:
    domain: Shape = tuple(extent for extent, _, _ in axes)
    rank = len(nodes[0].write.shape)
    if domain == nodes[0].write.shape and all(axis == position for position, (_, axis, _) in enumerate(axes)):
        return nodes

    def recut(access: Access) -> Access:
        strides = tuple(0 if axis is None else access.strides[axis] * step for _, axis, step in axes)
        return Access(access.value, (*domain, *access.shape[rank:]), (*strides, *access.strides[rank:]), access.offset)

    return [node.with_accesses(recut) for node in nodes]
