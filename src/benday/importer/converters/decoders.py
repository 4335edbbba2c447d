"""The ops of the decoders that onnxruntime-genai builds. They are expanded, so patterns see the parts."""

import math

from benday.importer.converters.indexing import element_positions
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
    pad,
    pick,
    reshape,
    split,
    take,
    transpose,
    unsqueeze,
    where,
)
from benday.ops.control_flow.checks import checked_index


def by_head(x: Tensor, heads: int) -> Tensor:
    require(x.rank == 3 and heads > 0 and not x.shape[2] % heads, f"{list(x.shape)} does not divide into {heads} heads")
    return transpose(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def heads_joined(x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    return reshape(transpose(x, (0, 2, 1, 3)), (batch, length, heads * width))


def _rotated(x: Tensor, positions: Tensor, tables: tuple[Tensor, Tensor], half: int, is_interleaved: bool) -> Tensor:
    """Apply RoPE to the first `half` pairs of features of each head.

    `x` is [batch, head, position, width], and `positions` [batch or 1, position].
    """
    require(0 < 2 * half <= x.shape[3] and half == tables[0].shape[-1], "its tables do not fit a head")
    cosine, sine = (
        unsqueeze(table.apply("Gather", checked_index(positions, table.shape[0]), axis=0), 1) for table in tables
    )
    rotated, rest = split(x, 3, [2 * half, x.shape[3] - 2 * half])
    axis = 4 if is_interleaved else 3
    pairs = reshape(rotated, (*x.shape[:3], *((half, 2) if is_interleaved else (2, half))))
    first, second = pick(pairs, axis, 0), pick(pairs, axis, 1)
    parts = first * cosine - second * sine, second * cosine + first * sine
    rotated = reshape(concat([unsqueeze(part, axis) for part in parts], axis), rotated.shape)
    return concat([rotated, rest], 3) if rest.shape[3] else rotated


@converts("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(node: OnnxNode) -> Tensor:
    x, positions, tables = node.x, cast(node.input(1), INT64), (node.input(2), node.input(3))
    node.require_usual(is_packed_batching=0, scale=1)
    half = node.get("rotary_embedding_dim", 0) // 2 or tables[0].shape[-1]
    heads = x if x.rank == 4 else by_head(x, node.get("num_heads") or x.shape[-1] // (2 * half))
    if positions.rank < 2:  # that of the first token
        positions = reshape(positions, (1, 1)) + iota(node.graph, (1, heads.shape[2]), 1)
    y = _rotated(heads, positions, tables, half, bool(node.get("interleaved")))
    return y if x.rank == 4 else heads_joined(y)


def _at_positions(cache: Tensor, positions: Tensor) -> Tensor:
    """Read the KV cache at `positions`, which is [batch, 1, position, 1]. Those past the end give zeros."""
    padded, shape = pad(cache, {2: (0, 1)}), (*cache.shape[:2], positions.shape[2], cache.shape[3])
    sources = element_positions(padded, expand(positions.apply("Min", cache.shape[2]), shape), 2)
    return reshape(padded, [padded.size]).apply("Gather", sources, axis=0)


def _after_past(past: Tensor, new: Tensor, held: Tensor, size: int) -> Tensor:
    """Return each row's KV cache of `size` positions: those that it holds, then what is new, then zeros."""
    places = iota(new.graph, (1, 1, size, 1), 2)
    return _at_positions(
        concat([past, new], 2), where(places.apply("Less", held), places, places - held + past.shape[2])
    )


def _evicted(tokens: Tensor, capacity: int, window: int) -> Tensor:
    """Return how many of so many tokens a windowed KV cache has dropped.

    When it is full, it keeps less than one window.
    """
    require(0 < window <= capacity, f"its cache of {capacity} positions cannot hold a window of {window}")
    gap = capacity - window + 1
    return ((tokens - capacity).apply("Max", 0) + (gap - 1)) / gap * gap


@converts("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(node: OnnxNode) -> list[Tensor]:
    heads, shared = node["num_heads"], node["kv_num_heads"]
    require(shared > 0 and not heads % shared, f"its {heads} heads do not form {shared} groups")
    require(node.get("smooth_softmax", 0) <= 0, "smooth_softmax is not supported")
    node.require_usual(qk_output=0, causal=1, k_quant_type="NONE", v_quant_type="NONE")
    node.require_absent(11, "head_sink", "k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens")
    if node.optional(1):
        queries, keys, values = map(by_head, map(node.input, range(3)), (heads, shared, shared))
    else:
        queries, keys, values = split(by_head(node.x, heads + 2 * shared), 1, [heads, shared, shared])
    batch, _, length, width = queries.shape
    require(keys.shape[2] == length, "it needs as many new keys as queries")
    last = along(reshape(cast(node.input(5), INT64), (batch,)), 0, 4)
    places, window = iota(node.graph, (1, 1, length, 1), 2), node.get("local_window_size", -1)
    capacity = past.shape[2] if (past := node.optional(3)) and past.size else 0
    starts = (last + 1 - length).apply("Max", 0)
    places = places + starts if capacity else places
    if node.get("do_rotary"):
        positions = reshape(places, (places.shape[0], length))
        if given := node.optional(9):  # a first prompt counts on from the first one
            is_first = not capacity or int(node.static(6).item()) == length
            positions = positions + take(given, {0: range(min(batch, 1)), 1: range(1)}) if is_first else given
        tables = node.input(7), node.input(8)
        queries, keys = (
            _rotated(x, positions, tables, tables[0].shape[-1], bool(node.get("rotary_interleaved")))
            for x in (queries, keys)
        )
    seen, kept = length, None
    if capacity:
        if node.get("sliding_window_cache"):  # from here on, positions count from the oldest that it holds
            require(not node.optional(10), "attention_bias is not supported with sliding_window_cache")
            seen, gone = capacity + length, _evicted(starts, capacity, window)
            kept = iota(node.graph, (1, 1, capacity, 1), 2) + _evicted(last + 1, capacity, window) - gone
            starts, places, last = starts - gone, places - gone, last - gone
        else:
            seen = max(capacity, int(node.static(6).item()))
        subject, remedy = f"the length of the past of node {node.graph.scope.name!r}", "Fit the mask to the cache."
        limit = min(capacity, seen - length) + 1
        held = starts.apply("CheckIndex", low=0, limit=limit, ignore=None, subject=subject, remedy=remedy)
        keys, values = _after_past(node.input(3), keys, held, seen), _after_past(node.input(4), values, held, seen)

    def for_each_head(x: Tensor) -> Tensor:
        grouped = expand(unsqueeze(x, 2), (batch, shared, heads // shared, seen, width))
        return reshape(grouped, (batch, heads, seen, width))

    scores = queries.apply("MatMul", move_axis(for_each_head(keys), 2, 3)) * (node.get("scale") or width**-0.5)
    if cap := node.get("softcap"):
        scores = (scores / cap).apply("Tanh") * cap
    scores = scores + pad(bias, {3: (0, seen - bias.shape[3])}) if (bias := node.optional(10)) else scores
    # Padding sees what its row's last token sees.
    # Each comparison is made apart, so that without a past the mask splits into a band and vectors.
    key_places = iota(node.graph, scores.shape, 3)
    behind_query, behind_last = places - key_places, last.apply("Max", 0) - key_places
    is_near = behind_query.apply("GreaterOrEqual", 0).apply("And", behind_last.apply("GreaterOrEqual", 0))
    if window > 0:
        is_near = is_near.apply(
            "And", behind_query.apply("Less", window).apply("Or", behind_last.apply("Less", window))
        )
    scores = where(is_near, scores, -math.inf)
    y = heads_joined(scores.apply("Softmax", axis=3).apply("MatMul", for_each_head(values)))
    return [y, *(_at_positions(tensor, kept) if kept else tensor for tensor in (keys, values))]
