"""Attention as one op, with its gradient. A target that has a kernel for it never stores the scores.

Each weight of the result is worked out in these steps, of which an op has any that it needs:

    score = scale * (query . key), then cap * tanh(score / cap)
    score = where(mask, score + bias + offset, fill), with score + fill for the last if it `adds_fill`
    score = -inf outside the `band`, and where the query's segment is not among the key's
    weight = softmax(score), with zero for NaN if `zero_for_nan`
    weight = dropout(where(keep, weight, 0))
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from benday.base.sizes import ceil_divide
from benday.ir.access import Access
from benday.ir.definition import Attributes, Backward, Gradients, register
from benday.ir.graph import Op, Tensor
from benday.ir.nodes import FusedKernel, Node
from benday.ir.types import INT64, Shape, Type, broadcast_shapes, require, widened
from benday.ops.arrays.random import dropout_at
from benday.ops.base import Primitive, common_dtype
from benday.ops.compose import cast, iota, move_axis, pad, reshape, sum_to, total, unsqueeze, where, widen

#: The operands that may follow the queries, keys and values. Each broadcasts against the scores, and has their rank.
#: The offset is a second bias, since the sum of one for each head and one for each row is as large as the scores.
#: Segments and positions are int32, with a row for each query or a column for each key. A key of a shared prefix
#: belongs to all segments from its `key_segments` to its `last_segments`. Positions replace indices in the band.
#: The key is the dropout's. If the queries were picked from more, the int32 `dropout_rows` has the flat number that
#: each one's row had in the scores of all, and it draws the same mask as there.
POSITIONS = ("query_positions", "key_positions")
SEGMENTS = ("query_segments", "key_segments", "last_segments")
OPTIONAL = ("bias", "offset", "mask", "fill", *SEGMENTS, *POSITIONS, "keep", "key", "dropout_rows")
#: Positions lie from zero up to this.
POSITION_LIMIT = 2**30
#: With fewer heads than this in a batch, each is differentiated in several parts, of at least so many queries.
FEWEST_UNITS, QUERIES_PER_PART = 8, 128
#: Long rows are worth more parts, since threads would otherwise wait long for the last head.
FEWEST_LONG_UNITS, QUERIES_PER_LONG_PART = 16, 512


@dataclass(frozen=True)
class Form:
    """The settings of an `Attention` or `AttentionGrad` op, which it holds in its attribute `form`."""

    scale: float = 1
    cap: float = 0  # none if zero
    #: The least and the most that a key's position may exceed its query's by. It makes attention causal or windowed.
    band: tuple[int, int] | None = None
    zero_for_nan: bool = False
    dropout: float = 0
    adds_fill: bool = False
    operands: tuple[str, ...] = ()  # those of OPTIONAL that it has


def attend(queries: Tensor, keys: Tensor, values: Tensor, form: Form, **optional: Tensor | None) -> Tensor:
    given = {name: operand for name in OPTIONAL if (operand := optional.get(name))}
    operands = (reshape(tensor, (1,) * (queries.rank - tensor.rank) + tensor.shape) for tensor in given.values())
    return queries.apply("Attention", keys, values, *operands, form=replace(form, operands=tuple(given)))


def operands_of(op: Op) -> dict[str, Tensor]:
    """Return the op's operands by role. An `AttentionGrad` has the output's gradient too, and perhaps the outputs."""
    roles = "queries", "keys", "values", *op.attributes["form"].operands, "gradient", "result", "statistics"
    return dict(zip(roles, op.inputs, strict=False))


def scores_shape(queries: Tensor, keys: Tensor) -> Shape:
    return (*queries.shape[:-1], keys.shape[-2])


def _grouped_matmul(x: Tensor, shared: Tensor) -> Tensor:
    """Multiply each head of `x` by the matrix of its group in `shared`, which is broadcast and never repeated."""
    if x.shape[:-2] == shared.shape[:-2]:
        return x.apply("MatMul", shared)
    by_group = reshape(x, (*shared.shape[:-2], x.shape[-3] // shared.shape[-3], *x.shape[-2:]))
    return reshape(by_group.apply("MatMul", unsqueeze(shared, -3)), (*x.shape[:-1], shared.shape[-1]))


class _Plain:
    """The steps of attention as ordinary ops, for the decompositions."""

    def __init__(self, op: Op) -> None:
        self.form: Form = op.attributes["form"]
        self.given = given = operands_of(op)
        self.queries, self.keys, self.values = (widen(given[role]) for role in ("queries", "keys", "values"))
        self.capped = scores = _grouped_matmul(self.queries, move_axis(self.keys, -1, -2)) * self.form.scale
        if self.form.cap:
            self.capped = scores = (scores / self.form.cap).apply("Tanh") * self.form.cap
        for term in filter(None, map(given.get, ("bias", "offset"))):
            scores = scores + widen(term)
        if "mask" in given:
            fill = widen(given["fill"])
            scores = where(given["mask"], scores, self.capped + fill if self.form.adds_fill else fill)
        if self.form.band:
            query_positions, key_positions = (
                cast(given[role], INT64) if role in given else iota(op.graph, scores.shape, axis)
                for role, axis in zip(POSITIONS, (-2, -1), strict=True)
            )
            relative, (least, most) = key_positions - query_positions, self.form.band
            is_inside = relative.apply("GreaterOrEqual", least).apply("And", relative.apply("LessOrEqual", most))
            scores = where(is_inside, scores, -math.inf)
        if "last_segments" in given:
            own, first, last = (given[role] for role in SEGMENTS)
            is_among = own.apply("GreaterOrEqual", first).apply("And", own.apply("LessOrEqual", last))
            scores = where(is_among, scores, -math.inf)
        elif "query_segments" in given:
            is_same = given["query_segments"].apply("Equal", given["key_segments"])
            scores = where(is_same, scores, -math.inf)
        weights = scores.apply("Softmax", axis=scores.rank - 1)
        self.weights = where(weights.apply("IsNaN"), 0, weights) if self.form.zero_for_nan else weights

    def with_dropout(self, x: Tensor) -> Tensor:
        """Apply the steps after the softmax, the keep mask and dropout, which are their own gradient."""
        x = where(self.given["keep"], x, 0) if "keep" in self.given else x
        if not self.form.dropout:
            return x
        key = reshape(self.given["key"], ())
        if "dropout_rows" not in self.given:
            return x.apply("Dropout", self.form.dropout, key)
        counters = cast(self.given["dropout_rows"], INT64) * x.shape[-1] + iota(x.graph, x.shape, -1)
        return dropout_at(x, x.like(self.form.dropout), key, counters)


def _rows_last(queries: Access) -> list[int]:
    """Return the queries' own order in memory, with each row in one piece."""
    last = len(queries.shape) - 1
    return [*(axis for axis in queries.order if axis != last), last]


@register
class Attention(Primitive):
    """Attention over (queries, keys, values, *optional), the first three as [..., heads, position, width].

    Keys and values may have fewer heads, each of which serves a group of neighbours. `attend` builds the op.

    If it `has_statistics`, a second output has each query's highest score and the reciprocal of its softmax's sum.
    """

    readable = ("memory",)
    magnitude = "moderate"

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        queries, keys, values, *optional = inputs
        require(
            all(operand.size and operand.rank == queries.rank >= 2 for operand in inputs),
            "an operand is empty or of another rank",
        )
        fits = keys.shape[:-1] == values.shape[:-1] and keys.shape[:-3] == queries.shape[:-3]
        fits &= keys.shape[-1] == queries.shape[-1] and not math.prod(queries.shape[:-2]) % math.prod(keys.shape[:-2])
        require(fits, "its queries, keys and values do not fit each other")
        scores = scores_shape(queries, keys)
        require(
            broadcast_shapes(scores, *(tensor.shape for tensor in optional)) == scores,
            "a mask is larger than the scores",
        )
        result = Type((*scores[:-1], values.shape[-1]), common_dtype(inputs[:3]))
        statistics = Type((*scores[:-1], 2), widened(result.dtype))
        return [result, statistics] if "has_statistics" in attributes else [result]

    def multiplies(self, op: Op) -> float:
        queries, keys, values = op.inputs[:3]
        return math.prod(scores_shape(queries, keys)) * (queries.shape[-1] + values.shape[-1])

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        given = operands_of(op)
        roles = [role for role, is_wanted in zip(given, backward.wanted, strict=True) if is_wanted]
        wanted = tuple(dict.fromkeys("scores" if role in OPTIONAL else role for role in roles))
        *leading, rows, _ = given["queries"].shape
        parts = max(
            1,
            min(ceil_divide(FEWEST_UNITS, math.prod(leading)), rows // QUERIES_PER_PART),
            min(ceil_divide(FEWEST_LONG_UNITS, math.prod(leading)), rows // QUERIES_PER_LONG_PART),
        )
        attributes = {**op.attributes, "wanted": wanted, "parts": parts}
        found = dict(
            zip(wanted, op.graph.emit_all("AttentionGrad", [*op.inputs, backward.gradient], attributes), strict=True)
        )

        def gradient_of(role: str, x: Tensor) -> Tensor:
            if role == "queries":
                return found[role]
            if role in ("keys", "values"):
                shares = reshape(
                    found[role], (parts, *x.shape[:-2], found[role].size // parts // x.size, *x.shape[-2:])
                )
                return reshape(shares if shares.size == x.size else total(shares, [0, -3]), x.shape)
            own = found["scores"]
            if "mask" in given:
                own = where(given["mask"], 0, own) if role == "fill" else where(given["mask"], own, 0)
            return sum_to(own, x.shape)

        return [cast(gradient_of(role, x), x.dtype) if role in roles else None for role, x in given.items()]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        plain = _Plain(op)
        return [cast(_grouped_matmul(plain.with_dropout(plain.weights), plain.values), op.output.dtype)]

    def order(self, op: Op, reads: Sequence[Access], output: int) -> list[int]:
        return _rows_last(reads[0])

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        return [FusedKernel(op, list(reads), list(writes))]


@register
class AttentionGrad(Primitive):
    """Maps the operands of `Attention` and the output's gradient to the gradients in `wanted`.

    It recomputes the attention weights. The gradients of the keys and values have a head for each of the queries', and
    a leading axis of `parts` that add up to them, so that a kernel can make each part by itself. "scores" is the
    gradient of what the softmax reads.

    For a target that asks for them, it `has_statistics`, and may be one that `sums_heads` of a group by itself.
    """

    readable = ("memory",)

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        queries, keys, values = inputs[:3]
        leading = (attributes["parts"], *(keys if "sums_heads" in attributes else queries).shape[:-2])
        types = {
            "queries": queries.type,
            "keys": Type((*leading, *keys.shape[-2:]), keys.dtype),
            "values": Type((*leading, *values.shape[-2:]), values.dtype),
            "scores": Type(scores_shape(queries, keys), widened(queries.dtype)),
        }
        return [types[role] for role in attributes["wanted"]]

    def multiplies(self, op: Op) -> float:
        queries, keys, values = op.inputs[:3]
        return math.prod(scores_shape(queries, keys)) * (3 * queries.shape[-1] + 2 * values.shape[-1])

    def decompose(self, op: Op) -> Sequence[Tensor]:
        plain = _Plain(op)
        form, g = plain.form, widen(plain.given["gradient"])
        by_weights = plain.with_dropout(_grouped_matmul(g, move_axis(plain.values, -1, -2)))
        by_scores = by_products = by_weights.apply("SoftmaxGrad", plain.weights, axis=g.rank - 1)
        if "mask" in plain.given and not form.adds_fill:
            by_products = where(plain.given["mask"], by_products, 0)
        if form.cap:
            by_products = by_products * (1 - (plain.capped / form.cap).apply("Pow", 2))
        by_products = by_products * form.scale

        def in_first_part(weights: Tensor, x: Tensor) -> Tensor:
            return pad(
                unsqueeze(move_axis(weights, -1, -2).apply("MatMul", x), 0), {0: (0, op.attributes["parts"] - 1)}
            )

        found = {
            "queries": _grouped_matmul(by_products, plain.keys),
            "keys": in_first_part(by_products, plain.queries),
            "values": in_first_part(plain.with_dropout(plain.weights), g),
            "scores": by_scores,
        }
        return [
            cast(found[role], output.dtype) for role, output in zip(op.attributes["wanted"], op.outputs, strict=True)
        ]

    def order(self, op: Op, reads: Sequence[Access], output: int) -> list[int]:
        role = op.attributes["wanted"][output]
        if role in ("keys", "values"):
            return [0, *(axis + 1 for axis in _rows_last(reads[0]))]
        return _rows_last(reads[0]) if role == "queries" else super().order(op, reads, output)

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        """Lower to a fused kernel.

        With one part, the axis of parts is left out, so that a gradient which has its operand's shape can take that
        one's place.
        """
        writes = [
            write.select(range(len(write.shape))[-op.inputs[0].rank :]) if op.attributes["parts"] == 1 else write
            for write in writes
        ]
        roles = list(operands_of(op))
        pairs = [
            (roles.index(role), position) for position, role in enumerate(op.attributes["wanted"]) if role in roles
        ]
        own = [
            (read, write)
            for read, write in pairs
            if reads[read].shape == writes[write].shape and reads.count(reads[read]) == 1
        ]
        return [FusedKernel(op, list(reads), writes, own)]
