"""Describes an attention op, or its gradient, to native/attention.h."""

import math
from itertools import accumulate

import numpy as np

from benday.backends.codegen.attention import ROLES, band_of, leading_axes, roles_of
from benday.backends.codegen.c_source import stored_type
from benday.backends.codegen.writer import ALIGNMENT
from benday.backends.commands import Launch
from benday.backends.cpu.cores import (
    DEEPEST_INT16_BLOCK,
    SHORTEST_INT16_SIDE,
    core_for,
    packed_left_size,
    packed_right_size,
    summed_type,
)
from benday.backends.cpu.product import LOW_PRECISION_FORMATS, TILE_COLUMNS, TILE_ROWS
from benday.backends.cpu.tuning import Tuning
from benday.base.sizes import ceil_divide, even_block, round_up
from benday.ir.types import BOOL, FLOAT64, INT32, INT64, DType, widened
from benday.ops.layers.attention import OPTIONAL, POSITIONS
from benday.planning.schedule import Entry

FORMATS = LOW_PRECISION_FORMATS | {BOOL: 3, INT32: 4}
#: A strip of queries meets a block of keys at a time. Its scores stay in the second-level cache. With
#: segments it is half as long, since each query pays for the keys of all.
STRIP_QUERIES, KEY_BLOCK = 96, 256
TASKS_PER_THREAD = 8


def attention_launch(entry: Entry, tuning: Tuning) -> Launch:
    op, operands = entry.nodes[0].op, [*entry.reads, *entry.writes]
    form, wanted = op.attributes["form"], op.attributes.get("wanted")
    roles = roles_of(op)
    accesses = {role: operand.physical for role, operand in zip(roles, operands, strict=True)}
    (*leading, queries, depth), (keys, width) = accesses["queries"].shape, accesses["values"].shape[-2:]
    threads, sides = tuning.threads, (queries, keys, depth, width)
    suits_int16 = min(sides) >= SHORTEST_INT16_SIDE and max(depth, width) <= DEEPEST_INT16_BLOCK
    core = core_for(entry.nodes[0], tuning, suits_int16 and min(depth, width) >= 64)
    strip = even_block(queries, STRIP_QUERIES // (2 if "key_segments" in accesses else 1), TILE_ROWS)
    # The result is the same however its strips are shared out. The gradient's parts are sums, so the op has fixed them.
    result_parts = min(
        ceil_divide(TASKS_PER_THREAD * threads, math.prod(leading)) if threads > 1 else 1, ceil_divide(queries, strip)
    )
    parts = op.attributes["parts"] if wanted else result_parts
    dtype, stride = widened(op.inputs[0].dtype), _spaced(keys)
    fill_bytes = round_up(stride * dtype.itemsize, ALIGNMENT) if "fill" in accesses else 0
    sizes = _scratch(strip, keys, stride, depth, width, bool(wanted), core)
    has_places = not accesses.keys().isdisjoint(("key_segments", *POSITIONS))
    span_bytes = round_up(ceil_divide(keys, TILE_COLUMNS) * 2 * INT64.itemsize, ALIGNMENT)
    place_bytes = round_up(stride * INT32.itemsize, ALIGNMENT) if has_places else 0
    offsets = list(accumulate([*sizes, span_bytes, *[place_bytes] * 4, fill_bytes], initial=0))
    extents, strides = leading_axes(accesses, parts)
    arguments = [queries, keys, depth, width, strip, KEY_BLOCK, stride, parts, *band_of(op)]
    masks = (accesses[role] for role in OPTIONAL if role in accesses and role not in ("keep", "key", "dropout_rows"))
    masks_vary = bool(form.band) or any(len(leading) in mask.moving_axes for mask in masks)
    arguments += [
        form.zero_for_nan,
        form.adds_fill,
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
    routine = f"worker->core_{stored_type(core)}->attention"
    source = f"    {routine}(operands, (const void *)arguments, task, worker->scratch);\n"
    return Launch(f"{source}    return 0;\n", operands, arguments, math.prod(leading) * parts, offsets[-1])


def _spaced(columns: int) -> int:
    """Return the stride of a tile's rows, with space for a vector past the last column.

    It is an odd number of half tiles, so that the rows fall in different sets of the cache.
    """
    return round_up(columns, TILE_COLUMNS) + TILE_COLUMNS // 2


def _scratch(strip: int, keys: int, stride: int, depth: int, width: int, is_gradient: bool, core: DType) -> list[int]:
    """Return the bytes of the scratch arrays in the first two lines of the C code's enumeration."""
    padded_keys, padded_depth, padded_width = (round_up(size, TILE_COLUMNS) for size in (keys, depth, width))
    longest, widest = max(depth, width, KEY_BLOCK + TILE_ROWS), max(padded_depth, padded_width)

    def along_keys(columns: int) -> int:
        blocks, rest = divmod(keys, KEY_BLOCK)
        return blocks * packed_right_size(core, columns, KEY_BLOCK) + packed_right_size(core, columns, rest)

    sizes = [
        packed_right_size(core, padded_keys, depth),
        max(along_keys(padded_width), packed_right_size(core, padded_keys, width)),
        packed_left_size(core, strip, longest),
        strip * stride,
        strip * widest,
    ]
    sizes += [stride] * 4
    summed_rows = padded_keys + TILE_ROWS
    for_gradient = [
        along_keys(padded_depth),
        strip * stride,
        packed_right_size(core, widest, strip),
        summed_rows * padded_depth,
        summed_rows * padded_width,
    ]
    sizes += for_gradient if is_gradient else [0] * len(for_gradient)
    return [round_up(size * summed_type(core).itemsize, ALIGNMENT) for size in sizes]
