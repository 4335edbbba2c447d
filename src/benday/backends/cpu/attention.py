"""Describes an attention op, or its gradient, to native/attention.h."""

import math
from collections.abc import Mapping
from itertools import accumulate

import numpy as np

from benday.backends.codegen.c_source import stored_type
from benday.backends.codegen.writer import ALIGNMENT
from benday.backends.commands import Launch
from benday.backends.cpu.product import NARROW_FORMATS, TILE_COLUMNS, TILE_ROWS
from benday.base.sizes import ceil_divide, even_block, round_up
from benday.ir.access import Access, collapse
from benday.ir.types import BOOL, FLOAT64, INT32, INT64, DType, widened
from benday.ops.attention import OPTIONAL, operands_of
from benday.planning.schedule import Entry

#: In the order of the C's enumerations.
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
FORMATS = NARROW_FORMATS | {BOOL: 3, INT32: 4}
#: A strip of queries meets a block of keys at a time. Its scores stay in the second-level cache.
STRIP_QUERIES, KEY_BLOCK = 96, 256
TASKS_PER_THREAD = 4


def attention_launch(entry: Entry, threads: int) -> Launch:
    op, operands = entry.nodes[0].op, [*entry.reads, *entry.writes]
    form, wanted = op.attributes["form"], op.attributes.get("wanted")
    roles = [*operands_of(op), *((f"by {role}" for role in wanted) if wanted else ["result"])]
    accesses = {role: operand.physical for role, operand in zip(roles, operands, strict=True)}
    (*leading, queries, depth), (keys, width) = accesses["queries"].shape, accesses["values"].shape[-2:]
    strip = even_block(queries, STRIP_QUERIES, TILE_ROWS)
    # The result is the same however its strips are shared out. The gradient's parts are sums, so the op has fixed them.
    shares = min(
        ceil_divide(TASKS_PER_THREAD * threads, math.prod(leading)) if threads > 1 else 1, ceil_divide(queries, strip)
    )
    parts = op.attributes["parts"] if wanted else shares
    dtype, stride = widened(op.inputs[0].dtype), _spaced(keys)
    offsets = list(accumulate(_scratch(strip, keys, stride, depth, width, bool(wanted), dtype), initial=0))
    extents, strides = _leading_axes(accesses, parts)
    arguments = [queries, keys, depth, width, strip, KEY_BLOCK, stride, parts, *(form.band or (-queries, keys))]
    masks = (accesses[role] for role in OPTIONAL if role in accesses and role not in ("keep", "key"))
    masks_vary = bool(form.band) or any(len(leading) in each.moving_axes for each in masks)
    arguments += [
        form.mends,
        masks_vary,
        *np.array([form.scale, form.cap, form.dropout], FLOAT64).view(INT64).tolist(),
        *offsets[:-1],
    ]
    for role in ROLES:
        access = accesses.get(role)
        arguments += (
            [roles.index(role), FORMATS.get(access.value.dtype, 0), *access.broadcast(access.shape).strides[-2:]]
            if access
            else [-1, 0, 0, 0]
        )
    arguments += [len(extents), *(word for axis in zip(extents, *strides, strict=True) for word in axis)]
    source = (
        f"    worker->core_{stored_type(dtype)}->attention(operands, (const void *)arguments, task, worker->scratch);\n"
    )
    return Launch(f"{source}    return 0;\n", operands, arguments, math.prod(leading) * parts, offsets[-1])


def _spaced(columns: int) -> int:
    """The stride of a tile's rows, with room for a vector past the last column.

    It is an odd number of half tiles, so that the rows fall in different sets of the cache.
    """
    return round_up(columns, TILE_COLUMNS) + TILE_COLUMNS // 2


def _scratch(strip: int, keys: int, stride: int, depth: int, width: int, is_gradient: bool, dtype: DType) -> list[int]:
    """The bytes of each array of the C's enumeration."""
    padded_keys, padded_depth, padded_width = (round_up(each, TILE_COLUMNS) for each in (keys, depth, width))
    longest, widest = max(depth, width, KEY_BLOCK + TILE_ROWS), max(padded_depth, padded_width)
    sizes = [
        padded_keys * depth,
        padded_keys * padded_width,
        strip * longest + TILE_COLUMNS,
        strip * stride,
        strip * widest,
    ]
    sizes += [stride] * 4
    summed_rows = padded_keys + TILE_ROWS
    for_gradient = [
        keys * padded_depth,
        strip * stride,
        strip * widest,
        summed_rows * padded_depth,
        summed_rows * padded_width,
    ]
    return [
        round_up(each * dtype.itemsize, ALIGNMENT) for each in (*sizes, *(each * is_gradient for each in for_gradient))
    ]


def _leading_axes(accesses: Mapping[str, Access], parts: int) -> tuple[list[int], list[list[int]]]:
    """What a task's number stands for: the batch, the heads of the keys, those in each one's group, and the part."""
    leading, shared = accesses["queries"].shape[:-2], accesses["keys"].shape[:-2]
    group = math.prod(leading) // math.prod(shared)

    def strides_of(role: str) -> list[int]:
        if role not in accesses:
            return [0] * (len(shared) + 2)
        strides = list(accesses[role].broadcast(accesses[role].shape).strides[:-2])
        by_part = strides.pop(0) if len(strides) > len(leading) else 0
        if role in ("keys", "values") or not strides:
            return [*strides, 0, by_part]
        return [*strides[:-1], strides[-1] * group, strides[-1], by_part]

    return collapse((*shared, group, parts), list(map(strides_of, ROLES)))
