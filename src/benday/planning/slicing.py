"""Cuts the ops that read a very large frozen weight, such as an output head or an embedding, into several.

Each kernel then reads a bounded part of the weight, so a weight that streams from its file is never resident whole.
The cuts follow from the shapes alone. A plan that streams and one that does not thus give the same bits.
"""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import add

from benday.base.sizes import ceil_divide, even_block
from benday.ir.access import Access, Value
from benday.ir.graph import Graph, Op, Tensor
from benday.ir.target import Target
from benday.ops.arrays.contraction import Einsum
from benday.ops.arrays.elementwise import Elementwise
from benday.ops.arrays.indexing import Gather
from benday.ops.base import View
from benday.ops.compose import concat, pad, reshape, take
from benday.ops.control_flow.loops import scan
from benday.ops.layers.quantized import MatMulBlocks

#: How each frozen weight among a graph's inputs lies in memory.
Frozen = Mapping[Tensor, Access]
#: Slices have a multiple of so many rows, so that products keep whole tiles and whole blocks of depth.
ROW_MULTIPLE = 256
#: Looking up one row may make a huge page resident, so a loop looks up only so many at a time.
LOOKUPS_AT_ONCE = 16


def frozen_inputs(graph: Graph) -> Frozen:
    return {x: Access.dense(Value(x.name, x.dtype), x.shape) for x in graph.inputs if x.is_frozen}


def frozen_in_region(op: Op, region: Graph, frozen: Frozen) -> Frozen:
    """Return the inputs of one of the op's regions that stand for frozen weights. They are the op's last operands."""
    pairs = zip(reversed(op.inputs), reversed(region.inputs), strict=False)
    accesses = {inner: _access_to(outer, frozen) for outer, inner in pairs if outer.shape == inner.shape}
    return {inner: access for inner, access in accesses.items() if access}


def _access_to(tensor: Tensor, frozen: Frozen) -> Access | None:
    """Return the tensor as an access to a frozen weight, if it is only a view of one."""
    op = tensor.producer
    if op is None:
        return frozen.get(tensor)
    definition = op.definition
    if not (definition.is_view or definition.is_conversion) or not (access := _access_to(op.inputs[0], frozen)):
        return None
    return definition.view(op, access) if isinstance(definition, View) else access


def _bytes(access: Access | None) -> int:
    return access.footprint * access.value.dtype.itemsize if access else 0


def in_slices(op: Op, frozen: Frozen, target: Target) -> Sequence[Tensor] | None:
    """Return the op's output from ops that each read a slice of its frozen weight, or None if it needs no cutting."""
    definition = op.definition
    if not isinstance(definition, Einsum | MatMulBlocks | Gather) or not op.output.size:
        return None
    accesses = [_access_to(operand, frozen) for operand in op.inputs]
    weight = max(accesses, key=_bytes)
    size = sum(map(_bytes, accesses))
    if weight is None or size <= target.largest_unsliced_weight or not weight.moving_axes:
        return None
    axis = max(weight.moving_axes, key=lambda axis: abs(weight.strides[axis]))  # the outermost in memory
    count = ceil_divide(size, target.weight_slice_bytes)
    if isinstance(definition, Gather):
        return _lookups_in_a_loop(op) if axis == op.attributes["axis"] == 0 and weight is accesses[0] else None
    if isinstance(definition, MatMulBlocks):
        return _block_product_in_slices(op, count)
    return _product_in_slices(op, op.attributes["labels"][accesses.index(weight)][axis], weight.shape[axis], count)


def _slices(extent: int, count: int, multiple: int) -> list[range]:
    """Return about `count` ranges that cover `extent`. All but the last have a multiple of `multiple` positions."""
    length = even_block(extent, ceil_divide(extent, count), multiple)
    starts = range(0, max(extent - multiple + 1, 1), length)  # a short remainder joins the last slice
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], extent], strict=True)]


def _product_in_slices(op: Op, label: int, extent: int, count: int) -> list[Tensor] | None:
    slices = _slices(extent, count, ROW_MULTIPLE if extent >= count * ROW_MULTIPLE else 1)
    *operand_labels, result = op.attributes["labels"]

    def product(rows: range) -> Tensor:
        labelled = zip(op.inputs, operand_labels, strict=True)
        operands = [take(x, {labels.index(label): rows}) if label in labels else x for x, labels in labelled]
        return op.graph.emit(op.type, *operands, **op.attributes)

    if len(slices) < 2:
        return None
    parts = list(map(product, slices))
    return [_joined(op.output, parts, result.index(label), slices) if label in result else reduce(add, parts)]


def _block_product_in_slices(op: Op, count: int) -> list[Tensor] | None:
    (x, *tables), encoding = op.inputs, op.attributes.get("encoding")
    rows_together = (encoding.interleaved_head_size if encoding else 0) or 1
    slices = _slices(tables[0].shape[0], count, math.lcm(ROW_MULTIPLE, rows_together))
    has_row_for_each_output = op.attributes["transposed"]

    def product(rows: range) -> Tensor:
        left = x if has_row_for_each_output else take(x, {x.rank - 1: rows})
        return left.apply(op.type, *(take(table, {0: rows}) for table in tables), **op.attributes)

    if len(slices) < 2 or any(table.shape[0] != tables[0].shape[0] for table in tables):
        return None
    parts = list(map(product, slices))
    return [_joined(op.output, parts, x.rank - 1, slices) if has_row_for_each_output else reduce(add, parts)]


def _joined(whole: Tensor, parts: Sequence[Tensor], axis: int, slices: Sequence[range]) -> Tensor:
    """Return the concatenation that replaces `whole`.

    An elementwise op that alone reads `whole`, such as the addition of a bias, is cut too, so that it still fuses.
    """
    for part in parts:
        part.stored_as = whole.stored_as
    graph, readers = whole.graph, whole.consumers
    if len(whole.uses) == len(readers) == 1 and _can_follow(readers[0], whole):
        (reader,) = readers

        def operand(x: Tensor, part: Tensor, rows: range) -> Tensor:
            own_axis = axis - (whole.rank - x.rank)
            is_broadcast = own_axis < 0 or x.shape[own_axis] == 1
            return part if x is whole else x if is_broadcast else take(x, {own_axis: rows})

        following = [
            graph.emit(reader.type, *(operand(x, part, rows) for x in reader.inputs), **reader.attributes)
            for part, rows in zip(parts, slices, strict=True)
        ]
        for part in following:
            part.stored_as = reader.output.stored_as
        graph.substitute(reader.output, concat(following, axis))
        graph.remove(reader)
    return concat(parts, axis)


def _can_follow(reader: Op, whole: Tensor) -> bool:
    assert whole.producer is not None
    is_pointwise = isinstance(reader.definition, Elementwise) and reader.output.shape == whole.shape
    return is_pointwise and not reader.priorities and reader.scope.phase == whole.producer.scope.phase


def _lookups_in_a_loop(op: Op) -> list[Tensor] | None:
    table, indices = op.inputs
    if indices.size <= LOOKUPS_AT_ONCE:
        return None
    count = ceil_divide(indices.size, LOOKUPS_AT_ONCE)
    padded = pad(reshape(indices, (indices.size,)), {0: (0, count * LOOKUPS_AT_ONCE - indices.size)})

    def look_up(_: list[Tensor], chosen: list[Tensor], fixed: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return [], [fixed[0].apply(op.type, chosen[0], axis=0)]

    _, (stack,) = scan(count, [], [reshape(padded, (count, LOOKUPS_AT_ONCE))], [table], look_up)
    rows = take(reshape(stack, (padded.size, *table.shape[1:])), {0: range(indices.size)})
    return [reshape(rows, op.output.shape)]
