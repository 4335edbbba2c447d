"""In which type a product, or attention, multiplies."""

from collections.abc import Sequence

from benday.ir.access import Access
from benday.ir.nodes import Contraction, Node, RoundedProduct
from benday.ir.types import FLOAT32, DType, widened


def multiplied_in(accesses: Sequence[Access], low_precision: DType | None) -> DType:
    """Return the type in which a product over these accesses multiplies.

    Mixed precision rounds the operands only if one of the tensors is in low precision already. That leaves a table of
    angles, say, exact.
    """
    types, wide = {access.value.dtype for access in accesses}, widened(accesses[0].value.dtype)
    return low_precision if low_precision is not None and wide == FLOAT32 and low_precision in types else wide


def product_type(node: Node, low_precision: DType | None) -> DType:
    if isinstance(node, RoundedProduct) and low_precision is not None:
        return low_precision
    return multiplied_in([*node.reads, node.write] if isinstance(node, Contraction) else node.reads[:3], low_precision)
