"""The products that a BLAS can do as their operands lie."""

import math
from dataclasses import replace
from typing import NamedTuple

from benday.ir.access import Access, collapse
from benday.ir.nodes import Contraction, Map, Node
from benday.ir.target import Target

LARGEST_SIDE, LARGEST_BATCH = 2**31 - 1, 2**16 - 1
#: Whether the left, the right and the result move along the batch, the rows, the columns and the depth.
_KINDS = (True, True, True), (True, False, True), (False, True, True), (True, True, False)


class Matrices(NamedTuple):
    """result[batch, row, column] is the sum of left[batch, row, depth] * right[batch, depth, column].

    The result's rows are runs in memory, and so are each operand's rows or its columns.
    """

    left: Access
    right: Access
    result: Access


def for_library(node: Node, target: Target) -> Matrices | None:
    """Return the node as plain matrices if it is a product that should go to the target's library, else None."""
    if not isinstance(node, Contraction) or math.prod(node.reads[0].shape) < target.fewest_library_multiplies:
        return None
    if not node.is_plain or node.grouping or node.write.value.dtype not in target.library_types:
        return None
    (left, right), rank = node.reads, len(node.write.shape)
    result = node.write.arrange(left.shape, [axis if axis < rank else None for axis in range(len(left.shape))])
    found = _arranged(left, right, result) or _arranged(right, left, result)
    return found if found and min(*found.left.shape[1:], found.right.shape[2]) >= target.shortest_library_side else None


def addend_for(product: Node, addition: Node, target: Target) -> Access | None:
    """If the library can make a product and its addition in one call, return the matrix that it adds to.

    That has the layout and the type of the sum.
    """
    is_addition = isinstance(addition, Map) and addition.op.type == "Add" and target.library_adds
    others = [read for read in addition.reads if read.value is not product.write.value]
    if not is_addition or len(others) != 1 or not for_library(product, target):
        return None
    (addend,), total = others, addition.write
    is_alike = addend.in_memory and addend.strides == total.strides and addend.value.dtype == total.value.dtype
    is_matrix = for_library(replace(product, writes=[total]), target)
    return addend if is_alike and is_matrix and total.value.dtype == product.write.value.dtype else None


def _arranged(*accesses: Access) -> Matrices | None:
    groups: dict[tuple[bool, ...], list[int]] = {kind: [] for kind in _KINDS}
    for axis in sorted(range(len(accesses[0].shape)), key=lambda axis: [-access.strides[axis] for access in accesses]):
        if accesses[0].shape[axis] > 1:
            groups.setdefault(tuple(bool(access.strides[axis]) for access in accesses), []).append(axis)
    runs = []
    for axes in groups.values():
        parts = [access.select(axes) for access in accesses]
        runs.append(collapse(parts[0].shape, [part.strides for part in parts]))
    if len(runs) > len(_KINDS) or any(len(extents) > 1 for extents, _ in runs):
        return None
    shape = tuple(math.prod(extents) for extents, _ in runs)
    whole = (
        access._replace(shape=shape, strides=tuple(sum(run[n]) for _, run in runs)) for n, access in enumerate(accesses)
    )
    found = Matrices(*map(Access.select, whole, ((0, 1, 3), (0, 3, 2), (0, 1, 2))))
    return found if found.result.strides[2] == 1 and all(map(_is_matrix, found)) else None


def _is_matrix(access: Access) -> bool:
    (inner, length), (leading, count) = sorted(zip(access.strides[1:], access.shape[1:], strict=True))
    fits = max(leading, count) <= LARGEST_SIDE and access.shape[0] <= LARGEST_BATCH
    return fits and inner == 1 and leading >= length and access.strides[0] >= 0
