"""The ops of a mixture of experts, in static shapes.

Each token goes to the same number of experts, so there is always the same number of rows: one for each pair of a token
and an expert. The rows are sorted by expert, and only the `offsets` of the groups depend on the data. Those are int64,
[groups + 1], and rise from zero to the number of rows. No token is dropped, and no row is padding.
"""

from collections.abc import Sequence

from benday.base.sizes import ceil_divide
from benday.ir.access import Access, Value
from benday.ir.definition import Attributes, Backward, Definition, Gradients, register
from benday.ir.graph import Op, Tensor
from benday.ir.nodes import Contraction, Grouping, Node
from benday.ir.target import Target
from benday.ir.types import FLOAT32, INT64, Shape, Type, require
from benday.ops.base import Primitive, common_dtype
from benday.ops.compose import cast, full, iota, move_axis, reshape, take, total, unsqueeze, where
from benday.ops.layers.quantized import block_product, decoded_matrix, with_rounded_activations


@register
class DispatchTokens(Definition):
    """Maps (tokens, sources, places) to the experts' rows. `CombineTokens` is its gradient.

    `sources`, [rows], has the token of each row. `places`, [tokens, experts of each], has the rows of each token.
    """

    magnitude = "following"
    is_always_recomputed = True  # its result is several times as large as its operand

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [Type((inputs[1].size, inputs[0].shape[1]), inputs[0].dtype)]

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        return [backward.gradient.apply("CombineTokens", *op.inputs[1:])]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        return [op.inputs[0].apply("Gather", op.inputs[1], axis=0)]


@register
class CombineTokens(Definition):
    """Maps (rows, sources, places) to the sum of each token's rows, in the order of its places."""

    magnitude = "following"

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [Type((inputs[2].shape[0], inputs[0].shape[1]), inputs[0].dtype)]

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        return [backward.gradient.apply("DispatchTokens", *op.inputs[1:])]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        return [total(op.inputs[0].apply("Gather", op.inputs[2], axis=0), [1], keepdims=False)]


class _Blocks:
    """The rows spread over blocks of one size, each of a single group, for a target that has only batched products.

    The rows are cut into equal runs. A run in which several groups meet becomes a block for each, with zeros in the
    places of the others' rows. That makes at most twice as many blocks as groups.
    """

    def __init__(self, offsets: Tensor, rows: int) -> None:
        graph, groups = offsets.graph, offsets.size - 1
        self.size = ceil_divide(rows, groups)
        self.count = ceil_divide(rows, self.size) + min(groups, rows) - 1
        numbers = iota(graph, (rows,))
        starts, ends = take(offsets, {0: range(groups)}), take(offsets, {0: range(1, groups + 1)})
        has_ended = ends.apply("LessOrEqual", unsqueeze(numbers, 1))
        own_group, filled_before = (
            total(cast(is_counted, INT64), [1], keepdims=False)
            for is_counted in (has_ended, has_ended.apply("And", starts.apply("Less", ends)))
        )
        #: Each row's place among those of all blocks.
        self.places = numbers + filled_before * self.size
        #: Each block's group.
        self.groups = full(graph, (self.count,), 0, INT64).apply(
            "ScatterSet", self.places / self.size, own_group, axis=0
        )
        nowhere = full(graph, (self.count * self.size,), -1, INT64)
        self._sources = reshape(nowhere.apply("ScatterSet", self.places, numbers, axis=0), (self.count, self.size))

    def spread(self, x: Tensor) -> Tensor:
        """Return [rows, features] as [blocks, size, features]."""
        rows = x.apply("Gather", self._sources.apply("Max", 0), axis=0)
        return where(unsqueeze(self._sources.apply("GreaterOrEqual", 0), 2), rows, 0)


def _has_kernel(target: Target, x: Tensor, *sides: int) -> bool:
    return target.has_grouped_products and x.dtype in target.product_types and min(sides) > 1


def _offsets_over(offsets: Access, domain: Shape) -> Access:
    """Return the offsets as an access that has them all at each place of a product's domain."""
    return offsets.arrange((*domain, offsets.size), [*[None] * len(domain), 0])


def _matrix_sides(stack_shape: Shape, groups: int, transposed: bool) -> tuple[int, int]:
    """Return the depth and the columns of each product."""
    rows, length = stack_shape[0] // groups, stack_shape[1]
    return (length, rows) if transposed else (rows, length)


@register
class GroupedMatMul(Primitive):
    """Maps (x, offsets, matrices) to each group of the rows of `x` times its own matrix, or that matrix's transpose.

    The matrices lie one below the other, as one matrix. The attributes are `transposed`, and `most_rows`, which no
    group exceeds.
    """

    magnitude = "moderate"
    readable = ("memory",)

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        x, offsets, matrices = inputs
        depth, columns = _matrix_sides(matrices.shape, offsets.size - 1, attributes["transposed"])
        require(x.size and x.shape[1:] == (depth,), f"it needs rows of {depth} features")
        return [Type((x.shape[0], columns), common_dtype([x, matrices]))]

    def multiplies(self, op: Op) -> float:
        return op.output.size * op.inputs[0].shape[1]

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        (x, offsets, matrices), is_transposed = op.inputs, op.attributes["transposed"]
        by_x = backward.gradient.apply(op.type, offsets, matrices, **{**op.attributes, "transposed": not is_transposed})
        left, right = (backward.gradient, x) if is_transposed else (x, backward.gradient)
        return [by_x, None, reshape(left.apply("GroupedOuterProduct", offsets, right), matrices.shape)]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        x, offsets, matrices = op.inputs
        blocks, groups = _Blocks(offsets, x.shape[0]), offsets.size - 1
        stack = reshape(matrices, (groups, matrices.shape[0] // groups, matrices.shape[1]))
        own = stack.apply("Gather", blocks.groups, axis=0)
        products = blocks.spread(x).apply("MatMul", move_axis(own, 1, 2) if op.attributes["transposed"] else own)
        rows = reshape(products, (blocks.count * blocks.size, op.output.shape[1]))
        return [rows.apply("Gather", blocks.places, axis=0)]

    def decompose_for(self, op: Op, target: Target) -> Sequence[Tensor] | None:
        x = op.inputs[0]
        return None if _has_kernel(target, x, x.shape[1], op.output.shape[1]) else self.decompose(op)

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        (x, offsets, matrices), domain = reads, op.output.shape
        shape, groups = (*domain, x.shape[1]), offsets.size - 1
        across, along = matrices.strides if op.attributes["transposed"] else matrices.strides[::-1]
        by_group = matrices.strides[0] * (matrices.shape[0] // groups)
        right = matrices._replace(shape=(*shape, groups), strides=(0, across, along, by_group))
        operands = [x.arrange(shape, [0, None, 1]), right, _offsets_over(offsets, domain)]
        return [Contraction(op, operands, list(writes), grouping=Grouping("rows", op.attributes["most_rows"]))]


@register
class GroupedMatMulBlocks(Primitive):
    """Maps (x, offsets, *tables) as `GroupedMatMul` does, for matrices in the quantized blocks of `MatMulBlocks`."""

    magnitude = "moderate"
    readable = ("memory",)

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        x, offsets, table = inputs[:3]
        _, columns = _matrix_sides((table.shape[0], attributes["length"]), offsets.size - 1, attributes["transposed"])
        return [Type((x.shape[0], columns), x.dtype)]

    def multiplies(self, op: Op) -> float:
        return op.output.size * op.inputs[0].shape[1]

    def gradient(self, op: Op, backward: Backward) -> Gradients | None:
        if any(backward.wanted[1:]):  # only the decomposition has a gradient for the scales
            return None
        attributes = {**op.attributes, "transposed": not op.attributes["transposed"]}
        return [backward.gradient.apply(op.type, *op.inputs[1:], **attributes)]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        x, offsets, *tables = op.inputs
        settings = {key: op.attributes[key] for key in ("transposed", "most_rows")}
        return [x.apply("GroupedMatMul", offsets, decoded_matrix(tables, op.attributes), **settings)]

    def decompose_for(self, op: Op, target: Target) -> Sequence[Tensor] | None:
        x = op.inputs[0]
        if target.decodes_blocks and _has_kernel(target, x, x.shape[1], op.output.shape[1]):
            return with_rounded_activations(op, target)
        return self.decompose(op)

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        (x, offsets, *tables), domain, length = reads, op.output.shape, op.attributes["length"]
        shape, groups = (*domain, x.shape[1]), offsets.size - 1
        strides = (length, 1) if op.attributes["transposed"] else (1, length)
        by_group = tables[0].shape[0] // groups * length
        right = Access(Value("matrices", FLOAT32, "index"), (*shape, groups), (0, *strides, by_group))
        node = block_product(op, x.arrange(shape, [0, None, 1]), right, tables, writes[0])
        node.reads.append(_offsets_over(offsets, domain))
        node.grouping = Grouping("rows", op.attributes["most_rows"])
        return [node]


@register
class GroupedOuterProduct(Primitive):
    """Maps (left, offsets, right) to `left.T @ right` over the rows of each group. An empty group gives zeros."""

    readable = ("memory",)

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        left, offsets, right = inputs
        return [Type((offsets.size - 1, left.shape[1], right.shape[1]), common_dtype([left, right]))]

    def multiplies(self, op: Op) -> float:
        return op.inputs[0].size * op.inputs[2].shape[1]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        left, offsets, right = op.inputs
        blocks = _Blocks(offsets, left.shape[0])
        products = move_axis(blocks.spread(left), 1, 2).apply("MatMul", blocks.spread(right))
        return [full(op.graph, op.output.shape, 0, left.dtype).apply("ScatterAdd", blocks.groups, products, axis=0)]

    def decompose_for(self, op: Op, target: Target) -> Sequence[Tensor] | None:
        left, _, right = op.inputs
        return None if _has_kernel(target, left, *left.shape, right.shape[1]) else self.decompose(op)

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        (left, offsets, right), domain = reads, op.output.shape
        shape, step = (*domain, left.shape[0]), offsets.strides[0]
        bounds = offsets._replace(shape=(*domain, 2), strides=(step if domain[0] > 1 else 0, 0, 0, step))
        operands = [left.arrange(shape, [None, 1, None, 0]), right.arrange(shape, [None, None, 1, 0]), bounds]
        return [Contraction(op, operands, list(writes), grouping=Grouping("depth", left.shape[0]))]
