"""Where the operands of an attention op, or of its gradient, lie for each head."""

import math
from collections.abc import Mapping, Sequence

from benday.ir.access import Access, collapse
from benday.ir.graph import Op
from benday.ops.layers.attention import OPTIONAL, POSITION_LIMIT, POSITIONS, operands_of

#: In the order of the enumeration in cpu/native/head.h.
ROLES = (
    "queries",
    "keys",
    "values",
    *OPTIONAL,
    "gradient",
    "result",
    "by queries",
    "by keys",
    "by values",
    "by scores",
)


def roles_of(op: Op) -> list[str]:
    """Return the role of each operand of an attention op's node: first its reads, and then its writes."""
    gradients = [f"by {role}" for role in op.attributes.get("wanted", ())]
    return [*operands_of(op), *(gradients or ["result", "statistics"][: len(op.outputs)])]


def band_of(op: Op) -> tuple[int, int]:
    """Return the op's band, or one that hides nothing. A position plus either edge fits into 32 bits."""
    form, (queries, keys) = op.attributes["form"], (operand.shape[-2] for operand in op.inputs[:2])
    has_positions = any(role in form.operands for role in POSITIONS)
    lowest, highest = (-POSITION_LIMIT, POSITION_LIMIT) if has_positions else (-queries, keys)
    least, most = (min(max(edge, lowest), highest) for edge in form.band or (lowest, highest))
    return least, most


def leading_axes(
    accesses: Mapping[str, Access], parts: int, roles: Sequence[str] = ROLES
) -> tuple[list[int], list[list[int]]]:
    """Return the extents, and each role's strides, of the axes that a task's number runs over.

    Those are the batch, the heads of the keys, the query heads in each one's group, and the part.
    """
    leading, shared = accesses["queries"].shape[:-2], accesses["keys"].shape[:-2]
    group = math.prod(leading) // math.prod(shared)

    def strides_of(role: str) -> list[int]:
        if role not in accesses:
            return [0] * (len(shared) + 2)
        strides = list(accesses[role].broadcast(accesses[role].shape).strides[:-2])
        by_part = strides.pop(0) if len(strides) > len(leading) else 0
        is_shared = accesses[role].shape[-len(shared) - 2 : -2] == shared and role in ("by keys", "by values")
        if role in ("keys", "values") or is_shared or not strides:
            return [*strides, 0, by_part]
        return [*strides[:-1], strides[-1] * group, strides[-1], by_part]

    return collapse((*shared, group, parts), list(map(strides_of, roles)))
