"""In which type a product, or attention, multiplies."""

from collections.abc import Sequence

from benday.ir.access import Access
from benday.ir.nodes import Node, Product
from benday.ir.types import FLOAT32, DType, widened


def multiplied_in(accesses: Sequence[Access], narrow: DType | None) -> DType:
    """Mixed precision rounds operands only beside its own tensors, which leaves a table of angles, say, exact."""
    types, wide = {each.value.dtype for each in accesses}, widened(accesses[0].value.dtype)
    return narrow if narrow is not None and wide == FLOAT32 and narrow in types else wide


def product_type(node: Node, narrow: DType | None) -> DType:
    return multiplied_in([*node.reads, node.write] if isinstance(node, Product) else node.reads[:3], narrow)
