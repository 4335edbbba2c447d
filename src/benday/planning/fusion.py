"""Groups nodes into kernels, so that the values between them stay in registers.

Two kernels can share loops if their domains can be cut into the same axes in a way that makes every value one writes
and the other reads the same access on both sides. That is decided on memory, not on shapes, so reshapes and
transposes between them are no obstacle.
"""

from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter

from benday.ir.access import Access, Value
from benday.ir.matrices import addend_for, for_library
from benday.ir.nodes import BlockProduct, Contraction, Move, Node, PackedProduct, Pointwise, products_in, reduced_axes
from benday.ir.target import Target
from benday.ir.types import FLOAT32, Shape, by_shape, widened
from benday.ops.control_flow.packed_matrices import PACKED_RUN
from benday.ops.layers.quantized import DECODED_RUN
from benday.planning.dependencies import Kernel, contract

MOST_SIBLINGS = 8
MOST_SIDE_PRODUCTS = 3
ANY_VALUE = Value("", FLOAT32)

#: For each axis of a new domain: its extent, and the old axis and the step along it (None for one that is added).
Axis = tuple[int, int | None, int]


def fuse(kernels: Sequence[Kernel], target: Target) -> list[Kernel]:
    """Fuse the kernels, and return those that remain, in order."""
    fuser = _Fuser(kernels, target)
    # A product first takes what only it feeds. The rest waits until maps have had the chance to join reductions, so
    # that an epilogue never stores a value which a reduction's kernel would have kept in registers.
    fuser.sweep(fuser.is_plain_epilogue)
    for _ in range(2):  # a chain of row values can join a kernel only once that has a reduction
        fuser.sweep(
            lambda producer, consumer, _: producer not in fuser.with_product and consumer not in fuser.with_product
        )
    fuser.sweep(lambda *_: True)
    fuser.join_sibling_reductions()
    if target.library_adds:
        fuser.join_library_sums()
    return fuser.finish()


class _Fuser:
    """The state of one fusion pass: the kernels that remain, and which of them read and write each value."""

    def __init__(self, kernels: Sequence[Kernel], target: Target) -> None:
        self.alive, self.target = dict.fromkeys(kernels), target
        self.fusible = set(filter(self._is_fusible, kernels))
        self.with_product = {kernel for kernel in self.fusible if isinstance(kernel.nodes[0], Contraction)}
        self.writer = {write.value: kernel for kernel in kernels if kernel in self.fusible for write in kernel.writes}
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
        return sorted(self.alive, key=attrgetter("position"))

    def sweep(self, allowed: Callable[[Kernel, Kernel, Value], bool]) -> None:
        writer = self.writer
        for kernel in self._in_order():
            if kernel not in self.alive or kernel not in self.fusible:
                continue
            written = {read.value: -writer[read.value].position for read in kernel.reads if read.value in writer}
            for value in sorted(written, key=written.__getitem__):
                producer = writer[value]
                if producer is not kernel and allowed(producer, kernel, value):
                    write, read = _access_to(value, producer.writes), _access_to(value, kernel.reads)
                    if self._merge(producer, write, kernel, read):
                        kernel = producer

    def is_plain_epilogue(self, producer: Kernel, consumer: Kernel, value: Value) -> bool:
        """Return whether a product's value feeds only the consumer, which would not have to store a wider one."""
        result = consumer.writes[0].value
        stores_more = result.dtype.itemsize > value.dtype.itemsize and len(self.readers.get(result, ())) > 1
        return producer in self.with_product and len(self.readers[value]) == 1 and not stores_more

    def join_sibling_reductions(self) -> None:
        """Fuse reductions that read the same value, so that they make one pass over it."""
        for value, readers in self.readers.items():
            if len(readers) < 2:
                continue
            outside = (kernel for kernel in readers if kernel is not self.writer.get(value))
            siblings = [kernel for kernel in outside if kernel in self.fusible and reduced_axes(kernel.nodes)]
            leaders: list[Kernel] = []
            for kernel in siblings[:MOST_SIBLINGS]:
                reads = {other: [read for read in other.reads if read.value is value] for other in (*leaders, kernel)}
                whole = reads[kernel][0].footprint == reads[kernel][0].size
                if whole and not any(
                    self._merge(leader, reads[leader][0], kernel, reads[kernel][0]) for leader in leaders
                ):
                    leaders.append(kernel)

    def join_library_sums(self) -> None:
        """Give the library each addition to one of its products that would otherwise be a kernel by itself."""
        for kernel in self._in_order():
            if kernel not in self.alive or len(kernel.nodes) != 1 or not for_library(kernel.nodes[0], self.target):
                continue
            (write,), readers = kernel.writes, list(self.readers[kernel.writes[0].value])
            if len(readers) != 1 or readers[0] not in self.fusible or len(readers[0].nodes) != 1:
                continue
            read = _access_to(write.value, readers[0].reads)
            nodes = _share_domain(kernel.nodes, write, readers[0].nodes, read, has_product=True)
            if nodes and addend_for(nodes[0], nodes[1], self.target):
                self._merge(kernel, write, readers[0], read)

    def _merge(self, first: Kernel, first_access: Access, second: Kernel, second_access: Access) -> bool:
        if first.is_forward != second.is_forward or len(first.nodes) + len(second.nodes) > self.target.most_fused_nodes:
            return False
        joins_products = first in self.with_product and second in self.with_product
        if joins_products and not self._can_share_a_kernel(*products_in([*first.nodes, *second.nodes])):
            return False
        # The sweeps meet most pairs several times, and a kernel that has changed has more nodes.
        pair = first, len(first.nodes), second, len(second.nodes), second_access
        if pair in self.unfit:
            return False
        has_product = first in self.with_product or second in self.with_product
        nodes = _share_domain(first.nodes, first_access, second.nodes, second_access, has_product)
        if nodes is None or (joins_products and not _have_same_sides(products_in(nodes))):
            self.unfit.add(pair)
            return False
        written = {node.writes[0].value: node.writes[0] for node in nodes}
        outside: dict[Access, None] = {}
        for node in nodes:
            for read in node.reads:
                if read.value not in written:
                    if read.in_memory:
                        outside[read] = None
                elif not _same_elements(read, written[read.value]):
                    return False
        if len(outside) > self.target.most_fused_operands or not contract(first, second):
            return False
        for read in [read for node in second.nodes for read in node.reads if read.in_memory]:
            self.readers[read.value].pop(second, None)
            self.readers[read.value][first] = None
        for write in second.writes:
            self.writer[write.value] = first
        first.nodes = sorted(nodes, key=lambda node: self.rank[node.writes[0].value])
        first.reads, first.writes = list(outside), list(written.values())
        if has_product:
            self.with_product.add(first)
        del self.alive[second]
        return True

    def _can_share_a_kernel(self, main: Contraction, *sides: Contraction) -> bool:
        """Return whether the products are a deep one and a few shallow ones, which its kernel can make too.

        On a target whose deep products go to a library, they must all be shallow.
        """
        deepest = self.target.deepest_side_product
        if self.target.joins_only_shallow_products:
            return len(sides) <= MOST_SIDE_PRODUCTS and main.is_plain and main.depth <= deepest
        are_shallow = all(side.is_plain and side.depth <= deepest < main.depth for side in sides)
        has_same_groups = all(_groups_of(side) == _groups_of(main) for side in sides)
        if not has_same_groups or (main.grouping and main.grouping.axis == "depth"):
            return False
        return are_shallow and len(sides) <= MOST_SIDE_PRODUCTS and not self.target.has_gemv

    def finish(self) -> list[Kernel]:
        for kernel in self.alive:
            if len(kernel.nodes) > 1:
                kernel.writes = [
                    write
                    for write in kernel.writes
                    if any(reader is not kernel for reader in self.readers[write.value])
                ]
        return self._in_order()


def _groups_of(product: Contraction) -> Hashable:
    offsets = product.reads[-1]
    return product.grouping and (product.grouping, offsets.value, offsets.offset, offsets.strides[-1])


def _have_same_sides(products: Sequence[Contraction]) -> bool:
    """Return whether the products' operands divide the domain's axes between them alike, and sum in one type."""

    def sides_of(product: Contraction) -> Hashable:
        rank = len(product.write.shape)
        axes = (frozenset(axis for axis in operand.moving_axes if axis < rank) for operand in product.reads[:2])
        return frozenset(axes), widened(product.write.value.dtype)

    return len(set(map(sides_of, products))) == 1


def _access_to(value: Value, accesses: list[Access]) -> Access:
    for access in accesses:
        if access.value is value:
            return access
    raise LookupError(value.name)


def _same_elements(first: Access, second: Access) -> bool:
    if first.shape != second.shape or first.offset != second.offset:
        return False
    if first.strides == second.strides:
        return True
    return all(a == b or extent == 1 for a, b, extent in zip(first.strides, second.strides, first.shape, strict=True))


def _share_domain(
    first: list[Node], ours: Access, second: list[Node], theirs: Access, has_product: bool
) -> list[Node] | None:
    """Return both lists of nodes over one domain in which the two accesses are the same, or None if there is none."""
    if len(ours.shape) != len(first[0].write.shape) or len(theirs.shape) != len(second[0].write.shape):
        return None  # an operand of a product, or a table: they are read along other axes too
    our_reduced, their_reduced = reduced_axes(first), reduced_axes(second)
    if has_product and (our_reduced or their_reduced):
        return None
    if not _same_elements(ours, theirs):
        if ours.offset != theirs.offset:
            return None
        axes = _match_axes(_anonymous(ours), our_reduced, _anonymous(theirs), their_reduced)
        if axes is None:
            return None
        first, second = _over(first, axes[0]), _over(second, axes[1])
        if has_product and any(map(_splits_decoded_runs, (*first, *second))):
            return None
        our_reduced, their_reduced = reduced_axes(first), reduced_axes(second)
    if our_reduced and their_reduced and our_reduced != their_reduced:
        return None
    # A node that is repeated along an axis must be a row value: anything else would be computed many times over.
    repeated = our_reduced or their_reduced
    for node in (*first, *second):
        still = node.writes[0].repeated_axes
        if still and still != repeated:
            return None
    return [*first, *second]


def _splits_decoded_runs(node: Node) -> bool:
    """Return whether a quantized or packed matrix's columns are cut into groups that its kernel cannot address."""
    if not isinstance(node, BlockProduct | PackedProduct):
        return False
    run = DECODED_RUN if isinstance(node, BlockProduct) else PACKED_RUN
    matrix = node.reads[1].select(range(len(node.write.shape)))
    axes = sorted(matrix.moving_axes, key=lambda axis: matrix.strides[axis])
    return len(axes) > 1 and matrix.shape[axes[0]] % run != 0


def _anonymous(access: Access) -> Access:
    """Return the access with only its shape and strides, which equal layers share."""
    return Access(ANY_VALUE, access.shape, access.strides)


@by_shape
def _match_axes(
    ours: Access, our_reduced: frozenset[int], theirs: Access, their_reduced: frozenset[int]
) -> tuple[tuple[Axis, ...], tuple[Axis, ...]] | None:
    """Return the axes of a domain in which the two accesses are the same, as each of them sees those."""
    if not (ours.is_packed and theirs.is_packed):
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
    pairs = sorted([*pairs, *rest], key=lambda pair: (pair[side][1], -pair[side][2]))
    return tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)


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


def _over(nodes: list[Node], axes: tuple[Axis, ...]) -> list[Node]:
    domain: Shape = tuple(extent for extent, _, _ in axes)
    rank = len(nodes[0].write.shape)
    if domain == nodes[0].write.shape and all(axis == position for position, (_, axis, _) in enumerate(axes)):
        return nodes

    def recut(access: Access) -> Access:
        return Access(access.value, domain + access.shape[rank:], _recut(access.strides, rank, axes), access.offset)

    return [node.with_accesses(recut) for node in nodes]


@by_shape
def _recut(strides: Shape, rank: int, axes: tuple[Axis, ...]) -> Shape:
    return (*(0 if axis is None else strides[axis] * step for _, axis, step in axes), *strides[rank:])
