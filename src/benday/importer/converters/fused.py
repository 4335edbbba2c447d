"""onnxruntime's fused ops, which its optimizer leaves in hub files. They are expanded, so patterns see the parts."""

import math
from collections.abc import Callable, Sequence

from benday.importer.converters.activations import ACTIVATIONS
from benday.importer.converters.arithmetic import clipped
from benday.importer.converters.decoders import by_head, heads_joined
from benday.importer.converters.products import gemm
from benday.importer.converters.spatial import convolution
from benday.importer.node import MICROSOFT, OnnxNode, converts, defaults_of
from benday.ir.graph import Tensor
from benday.ir.types import BOOL, INT32, require
from benday.ops.compose import (
    along,
    cast,
    concat,
    full,
    iota,
    move_axis,
    pick,
    split,
    total,
    unsqueeze,
    where,
    widen,
)
from benday.ops.control_flow.checks import checked_index


def plus(x: Tensor, term: Tensor | None) -> Tensor:
    return x + term if term else x


@converts("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def gelu(node: OnnxNode) -> Tensor:
    approximate = "tanh" if node.proto.op_type == "FastGelu" else "none"
    return plus(node.x, node.optional(1)).apply("Gelu", approximate=approximate)


@converts("QuickGelu", domain=MICROSOFT)
def quick_gelu(node: OnnxNode) -> Tensor:
    return node.x * (node.x * float(node.get("alpha", 1.702))).apply("Sigmoid")


@converts("FusedMatMul", domain=MICROSOFT)
def fused_matmul(node: OnnxNode) -> Tensor:
    operands = []
    for side, x in zip("AB", node.operands, strict=True):
        x = move_axis(x, 0, -2) if node.get(f"transBatch{side}") else x
        operands.append(move_axis(x, -1, -2) if node.get(f"trans{side}") and x.rank > 1 else x)
    return node.graph.emit("MatMul", *operands) * float(node.get("alpha", 1))


def _activated(node: OnnxNode, x: Tensor, parameters: Sequence[float]) -> Tensor:
    name = node.get("activation", "")
    if name == "Clip":
        return clipped(x, *parameters)
    if name in ACTIVATIONS:
        return cast(ACTIVATIONS[name](widen(x), *parameters), x.dtype)
    require(name in ("", "Relu", "Tanh", "Sigmoid"), f"the activation {name!r} is not supported")
    return x.apply(name) if name else x


@converts("FusedConv", domain=MICROSOFT)
def fused_convolution(node: OnnxNode) -> Tensor:
    y = plus(convolution(node.default_as("Conv", 11)), node.optional(3))
    return _activated(node, y, node.get("activation_params", ()))


@converts("FusedGemm", domain=MICROSOFT)
def fused_gemm(node: OnnxNode) -> Tensor:
    node.default_as("Gemm", 13)
    usual = defaults_of(node.get("activation", ""), 22, "")
    names = [name for name in ("alpha", "beta", "gamma") if name in usual]
    return _activated(node, gemm(node), [node.get(f"activation_{name}", usual[name]) for name in names])


def _normalized(node: OnnxNode, x: Tensor, scale: Tensor, bias: Tensor | None) -> list[Tensor]:
    """Emit the node's normalization, and return the result, the mean and the inverse standard deviation."""
    op_type = "RMSNormalization" if "Simplified" in node.proto.op_type else "LayerNormalization"
    epsilon = node.get("epsilon", 1e-12 if node.proto.domain else 1e-5)
    attributes = {"axes": tuple(range(node.axis() if "axis" in node.attributes else x.rank - 1, x.rank))}
    y, mean, variance = node.graph.emit_all(op_type, [x, scale, bias or x.like(0)], attributes | {"epsilon": epsilon})
    return [y, mean, 1 / (variance + epsilon).apply("Sqrt")]


@converts("SimplifiedLayerNormalization")
def simplified_normalization(node: OnnxNode) -> list[Tensor]:
    return _normalized(node, node.x, node.input(1), None)[::2]


@converts("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_normalization(node: OnnxNode) -> list[Tensor]:
    shift, bias = (None, node.optional(3)) if "Simplified" in node.proto.op_type else map(node.optional, (3, 4))
    joined = plus(node.x, bias) + node.input(1)
    return [*_normalized(node, joined, node.input(2), shift), joined]


@converts("EmbedLayerNormalization", domain=MICROSOFT)
def embed_and_normalize(node: OnnxNode, widened: Callable[[int, Tensor], Tensor] = lambda _, x: x) -> list[Tensor]:
    """Sum the embeddings and normalize them. `widened` makes floats of what the input at a position holds."""
    ids, mask = node.x, node.optional(7)
    require(ids.rank == 2, "its ids must be a matrix")

    def rows(position: int, index: Tensor) -> Tensor:
        table = node.input(position)
        return widened(position, table.apply("Gather", checked_index(index, table.shape[0]), axis=0))

    joined = rows(2, ids) + rows(3, node.optional(8) or iota(node.graph, ids.shape, 1))
    joined = joined + rows(4, node.input(1)) if node.optional(1) else joined
    lengths = total(cast(cast(mask, BOOL), INT32), [1], False) if mask else full(node.graph, ids.shape[:1], 0, INT32)
    shift = node.optional(6)
    return [_normalized(node, joined, widened(5, node.input(5)), shift and widened(6, shift))[0], lengths, joined]


def _is_visible(mask: Tensor, batch: int, keys: int) -> Tensor:
    """Return which keys a mask lets each query see.

    The mask holds lengths, or ends and then starts, or a zero or one for each key or each pair.
    """
    if mask.rank > 1:
        require(mask.rank <= 3, "masks with four axes are not supported")
        return unsqueeze(cast(mask if mask.rank == 3 else unsqueeze(mask, 1), BOOL), 1)
    require(mask.size in (batch, 2 * batch), f"its mask has {mask.size} entries for {batch} rows")
    places = iota(mask.graph, (keys,), dtype=mask.dtype)
    end, *start = (along(tensor, 0, 4) for tensor in split(mask, 0, [batch] * (mask.size // max(batch, 1) or 1)))
    is_before_end = places.apply("Less", end)
    return is_before_end.apply("And", places.apply("GreaterOrEqual", start[0])) if start else is_before_end


def _attend(
    node: OnnxNode, projected: list[Tensor], mask: Tensor | None, bias: Tensor | None, past: list[Tensor]
) -> list[Tensor]:
    """Attend over [batch, position, heads * width], and return the result and the keys and values with their past."""
    heads = node["num_heads"]
    node.require_usual(do_rotary=0, past_present_share_buffer=0)
    queries, keys, values = (x if x.rank == 4 else by_head(x, heads) for x in projected)
    if past:
        keys, values = concat([past[0], keys], 2), concat([past[1], values], 2)
    scores = queries.apply("MatMul", move_axis(keys, 2, 3)) * (node.get("scale") or 1 / math.sqrt(queries.shape[3]))
    scores, (batch, _, length, seen) = plus(scores, bias), scores.shape
    if mask:
        scores = scores + where(_is_visible(mask, batch, seen), 0, scores.like(node.get("mask_filter_value", -10000)))
    if node.get("unidirectional"):
        rows = iota(node.graph, scores.shape, 2)
        is_ahead = (iota(node.graph, scores.shape, 3) - rows).apply("Greater", past[0].shape[2] if past else 0)
        is_hidden = is_ahead.apply("And", rows.apply("Less", length - 1))  # in onnxruntime, the last sees all keys
        scores = scores + where(is_hidden, scores.like(-math.inf), 0)
    return [heads_joined(scores.apply("Softmax", axis=3).apply("MatMul", values)), keys, values]


@converts("Attention", domain=MICROSOFT)
def attention(node: OnnxNode) -> list[Tensor]:
    projected, past = plus(node.x.apply("MatMul", node.input(1)), node.optional(2)), node.optional(4)
    parts = split(projected, 2, node.get("qkv_hidden_sizes") or [projected.shape[2] // 3] * 3)
    earlier = [pick(past, 0, side) for side in range(2)] if past else []
    y, *present = _attend(node, parts, node.optional(3), node.optional(5), earlier)
    return [y, concat([unsqueeze(tensor, 0) for tensor in present], 0)] if node.wants(1) else [y]


@converts("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(node: OnnxNode) -> list[Tensor]:
    node.require_absent(8, "past_sequence_length", "cache_indirection")
    parts = [node.input(position) for position in range(3)]
    if bias := node.optional(3):
        width = parts[0].shape[-1]
        biases = split(bias, 0, [width, width, bias.size - 2 * width])
        parts = [x + own_bias if x.rank == 3 else x for x, own_bias in zip(parts, biases, strict=True)]
    past = [node.input(6), node.input(7)] if node.optional(6) else []
    return _attend(node, parts, node.optional(4), node.optional(5), past)
