"""The ops of the decoders that onnxruntime-genai builds. They are expanded, so patterns see the parts."""

import math

from benday.importer.node import MICROSOFT, OnnxNode, converts
from benday.ir.graph import Tensor
from benday.ir.types import INT64, require
from benday.ops.compose import (
    along,
    cast,
    concat,
    expand,
    iota,
    move_axis,
    pick,
    reshape,
    split,
    transpose,
    unsqueeze,
    where,
)
from benday.ops.indexing import checked_index


def _by_head(x: Tensor, heads: int) -> Tensor:
    require(x.rank == 3 and heads > 0 and not x.shape[2] % heads, f"{list(x.shape)} does not divide into {heads} heads")
    return transpose(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def _joined(x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    return reshape(transpose(x, (0, 2, 1, 3)), (batch, length, heads * width))


def _rotated(x: Tensor, positions: Tensor, tables: tuple[Tensor, Tensor], half: int, is_interleaved: bool) -> Tensor:
    """`x` is [batch, head, position, width], and `positions` [batch or 1, position]. It turns `half` pairs of each."""
    require(0 < 2 * half <= x.shape[3] and half == tables[0].shape[-1], "its tables do not fit a head")
    cosine, sine = (
        unsqueeze(each.apply("Gather", checked_index(positions, each.shape[0]), axis=0), 1) for each in tables
    )
    turned, rest = split(x, 3, [2 * half, x.shape[3] - 2 * half])
    axis = 4 if is_interleaved else 3
    pairs = reshape(turned, (*x.shape[:3], *((half, 2) if is_interleaved else (2, half))))
    first, second = pick(pairs, axis, 0), pick(pairs, axis, 1)
    parts = first * cosine - second * sine, second * cosine + first * sine
    turned = reshape(concat([unsqueeze(each, axis) for each in parts], axis), turned.shape)
    return concat([turned, rest], 3) if rest.shape[3] else turned


@converts("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(node: OnnxNode) -> Tensor:
    x, positions, tables = node.x, cast(node.input(1), INT64), (node.input(2), node.input(3))
    require(not node.get("is_packed_batching") and node.get("scale", 1) == 1, "that form is not supported")
    half = node.get("rotary_embedding_dim", 0) // 2 or tables[0].shape[-1]
    heads = x if x.rank == 4 else _by_head(x, node.get("num_heads") or x.shape[-1] // (2 * half))
    if positions.rank < 2:  # that of the first token
        positions = reshape(positions, (1, 1)) + iota(node.graph, (1, heads.shape[2]), 1)
    y = _rotated(heads, positions, tables, half, bool(node.get("interleaved")))
    return y if x.rank == 4 else _joined(y)


@converts("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(node: OnnxNode) -> list[Tensor]:
    heads, shared = node["num_heads"], node["kv_num_heads"]
    require(shared > 0 and not heads % shared, f"its {heads} heads do not form {shared} groups")
    require(not any(each.size for each in filter(None, map(node.optional, (3, 4)))), "it only takes an empty cache")
    is_plain = node.get("smooth_softmax", 0) <= 0 and not any(map(node.optional, range(11, len(node.inputs))))
    require(is_plain and not node.get("qk_output"), "that form is not supported")
    if node.optional(1):
        queries, keys, values = map(_by_head, map(node.input, range(3)), (heads, shared, shared))
    else:
        queries, keys, values = split(_by_head(node.x, heads + 2 * shared), 1, [heads, shared, shared])
    batch, _, length, width = queries.shape
    if node.get("do_rotary"):
        positions, tables = node.optional(9) or iota(node.graph, (1, length), 1), (node.input(7), node.input(8))
        queries, keys = (
            _rotated(each, positions, tables, tables[0].shape[-1], bool(node.get("rotary_interleaved")))
            for each in (queries, keys)
        )

    def for_each_head(x: Tensor) -> Tensor:
        return reshape(expand(unsqueeze(x, 2), (batch, shared, heads // shared, length, width)), queries.shape)

    scores = queries.apply("MatMul", move_axis(for_each_head(keys), 2, 3)) * (node.get("scale") or width**-0.5)
    if cap := node.get("softcap"):
        scores = (scores / cap).apply("Tanh") * cap
    scores = scores + bias if (bias := node.optional(10)) else scores
    last = along(reshape(cast(node.input(5), INT64), (batch,)), 0, 4)  # padding sees what its row's last token sees
    behind = iota(node.graph, scores.shape, 2).apply("Min", last.apply("Max", 0)) - iota(node.graph, scores.shape, 3)
    window = node.get("local_window_size", -1)
    is_near = behind.apply("GreaterOrEqual", 0).apply("And", behind.apply("Less", window if window > 0 else length))
    scores = where(is_near, scores, -math.inf)
    return [_joined(scores.apply("Softmax", axis=3).apply("MatMul", for_each_head(values))), keys, values]
