"""The kernel of attention to a KV cache, around native/cached_attention.h."""

import numpy as np

from benday.backends.codegen.c_source import stored_type
from benday.backends.codegen.syntax import ZERO, Address, Expression, Procedure, Statement
from benday.backends.codegen.writer import Writer
from benday.backends.cpu.headers import CACHED_ATTENTION, call_of
from benday.base.sizes import ceil_divide, round_up
from benday.ir.nodes import CachedAttentionNode
from benday.ir.types import FLOAT32, INT64

KEY_PANEL, QUERY_TILE = 16, 4  # as in the header
#: The kernel writes up to so many floats past the end of a row of scores or of sums.
OVERRUN = 64
TASKS_PER_THREAD = 2
#: The kernel's operands in the order of its parameters. It gets a null pointer for those that the op lacks.
ROLES = ("queries", "keys", "values", "rows", "slots", "key_scales", "value_scales", "bias")


def cached_attention(writer: Writer, node: CachedAttentionNode, threads: int) -> Procedure:
    """Build the kernel. A unit of work is some of the queries that share one head of keys."""
    reads, result = dict(zip(node.roles, node.reads, strict=True)), node.write
    batch, heads, tokens, depth = reads["queries"].shape
    _, key_heads, capacity, width = reads["values"].shape
    for role, read in reads.items():
        is_row_major = read.is_packed and read.footprint == read.size and read.order == sorted(read.order)
        assert is_row_major or role in ("queries", "bias"), f"the {role} of cached attention must be row-major"
    assert reads["rows"].value.dtype == reads["slots"].value.dtype == INT64

    queries = heads // key_heads * tokens
    wanted_parts = ceil_divide(TASKS_PER_THREAD * threads, batch * key_heads) if threads > 1 else 1
    queries_per_part = round_up(ceil_divide(queries, wanted_parts), QUERY_TILE)
    parts = ceil_divide(queries, queries_per_part)
    score_stride, sum_stride = capacity + OVERRUN, round_up(width, OVERRUN)
    scratch = writer.scratch(FLOAT32, QUERY_TILE * (score_stride + sum_stride + depth))
    described = writer.table(
        [
            *(key_heads, heads // key_heads, tokens, depth, width, capacity, node.window, parts, queries_per_part),
            *np.array([node.scale, node.cap], FLOAT32).view(np.uint32).tolist(),
            *reads["queries"].strides,
            *result.strides,
            *(reads["bias"].strides if "bias" in reads else (0, 0, 0, 0)),
            *(score_stride, sum_stride),
        ]
    )
    top: list[Statement] = []
    body, unit = writer.share(top, batch * key_heads * parts, queries_per_part * capacity * (depth + width))
    arguments: list[Expression] = [described, unit]
    arguments += [Address(writer.operand(reads[role]), ZERO) if role in reads else ZERO for role in ROLES]
    arguments += [Address(writer.operand(result), ZERO), Address(scratch, ZERO)]
    body.append(call_of(CACHED_ATTENTION + stored_type(reads["keys"].value.dtype), arguments))
    return writer.finish(top)
