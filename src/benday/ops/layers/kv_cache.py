"""Writing to a KV cache, and attention that reads one.

A layer's keys and its values are each [rows, heads, capacity, features], with a row for each sequence. A token's slot
along the capacity is its position. They are float32, or int16 with a float32 scale for each slot of each head, which is
[rows, heads, capacity]. Scaled integers are finer than float16 for all but a vector's smallest features, and cannot
overflow.

With a `panel` above 1, each so many slots of the keys lie transposed, as [features, panel].

A step has a batch of entries. `rows`, [batch], has each entry's row of the cache, and `slots`, [batch, tokens], the
slot of each of its tokens. A batch with as many entries as the cache has rows must have them in the cache's order.
"""

import math
from collections.abc import Sequence

import numpy as np

from benday.ir.access import Access
from benday.ir.definition import Attributes, register
from benday.ir.graph import Op, Tensor
from benday.ir.nodes import CachedAttentionNode, Node
from benday.ir.target import Target
from benday.ir.types import FLOAT32, Type, require
from benday.ops.base import Primitive
from benday.ops.compose import cast, iota, reduce, reshape, transpose, unsqueeze, where
from benday.ops.layers.attention import Form, attend

INT16 = np.dtype(np.int16)
LARGEST_CODE = 32767
#: A scale is no smaller, so that a vector of zeros divides by it.
LEAST_SCALE = 2.0**-120


def scales_of(vectors: Tensor) -> Tensor:
    """Return the scale of each vector along the last axis. It is not finite if one of the vector's features is not."""
    largest = reduce("ReduceMax", vectors.apply("Abs"), [vectors.rank - 1], keepdims=False)
    return largest * (1 / LARGEST_CODE) + LEAST_SCALE


def codes_of(vectors: Tensor, scales: Tensor) -> Tensor:
    """Return the vectors as int16 multiples of their scales."""
    multiples = (vectors / unsqueeze(scales, scales.rank)).apply("Round")
    return cast(where(multiples.apply("IsNaN"), 0, multiples), INT16)


def stored_in(cache: Tensor, new: Tensor, rows: Tensor, slots: Tensor, panel: int) -> Tensor:
    """Return the cache with `new`, [batch, heads, tokens] or [batch, heads, tokens, features], in its slots."""
    (batch, heads, tokens), capacity = new.shape[:3], cache.shape[2]
    head_starts = (reshape(rows, (batch, 1, 1)) * heads + iota(new.graph, (1, heads, 1), 1)) * capacity
    places = head_starts + reshape(slots, (batch, 1, tokens))
    if panel == 1:
        flat = reshape(cache, (math.prod(cache.shape[:3]), *cache.shape[3:]))
    else:
        flat, features, in_panel = reshape(cache, (cache.size,)), cache.shape[3], places.apply("And", panel - 1)
        firsts = unsqueeze((places - in_panel) * features + in_panel, 3)
        places = firsts + iota(new.graph, (1, 1, 1, features), 3) * panel
    return reshape(flat.apply("ScatterSet", places, new, axis=0), cache.shape)


def rows_of(cache: Tensor, rows: Tensor) -> Tensor:
    """Return the rows of the batch's entries. A full batch reads the cache as it lies."""
    return cache if rows.size == cache.shape[0] else cache.apply("Gather", rows, axis=0)


def with_rows(cache: Tensor, rows: Tensor, new: Tensor) -> Tensor:
    """Return the cache with `new` in the rows of the batch's entries."""
    return new if rows.size == cache.shape[0] else cache.apply("ScatterSet", rows, new, axis=0)


@register
class CachedAttention(Primitive):
    """Maps (queries, keys, values, rows, slots, *optional) to causal attention, [batch, heads, tokens, features].

    The attribute `roles` names all the operands, of which "key_scales" with "value_scales" and a "bias" for the scores
    are optional. A query sees its own slot and up to `window` slots before it, which must have been written. The
    other attributes are the scores' `scale` and soft `cap`, and the keys' `panel`. It has no gradient.
    """

    readable = ("memory",)
    can_lower_precision = False

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        queries, keys, values, rows, slots = inputs[:5]
        batch, heads, tokens, depth = queries.shape
        fits = keys.shape == (*values.shape[:3], depth) and heads % keys.shape[1] == 0
        require(fits and keys.shape[2] % attributes["panel"] == 0, "its queries, keys and values do not fit each other")
        require(rows.shape == (batch,) and slots.shape == (batch, tokens), "it needs a slot for each query")
        is_scaled = "key_scales" in attributes["roles"]
        require(keys.dtype == values.dtype == (INT16 if is_scaled else FLOAT32), "its cache is of another type")
        return [Type((batch, heads, tokens, values.shape[3]), FLOAT32)]

    def multiplies(self, op: Op) -> float:
        queries, keys = op.inputs[:2]
        return (queries.size + op.output.size) * keys.shape[2]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        """Attend to the whole capacity, under a mask."""
        given, panel = dict(zip(op.attributes["roles"], op.inputs, strict=True)), op.attributes["panel"]
        keys, values = (rows_of(given[role], given["rows"]) for role in ("keys", "values"))
        batch, heads, capacity, depth = keys.shape
        if panel > 1:
            panels = reshape(keys, (batch, heads, capacity // panel, depth, panel))
            keys = reshape(transpose(panels, (0, 1, 2, 4, 3)), keys.shape)
        if "key_scales" in given:
            keys = cast(keys, FLOAT32) * unsqueeze(rows_of(given["key_scales"], given["rows"]), 3)
            values = cast(values, FLOAT32) * unsqueeze(rows_of(given["value_scales"], given["rows"]), 3)
        behind = unsqueeze(unsqueeze(given["slots"], 1), 3) - iota(op.graph, (1, 1, 1, capacity), 3)
        mask = behind.apply("GreaterOrEqual", 0)
        if op.attributes["window"] < capacity:
            mask = mask.apply("And", behind.apply("LessOrEqual", op.attributes["window"]))
        optional = {"bias": given.get("bias"), "mask": mask, "fill": keys.like(-math.inf)}
        return [attend(given["queries"], keys, values, Form(op.attributes["scale"], op.attributes["cap"]), **optional)]

    def decompose_for(self, op: Op, target: Target) -> Sequence[Tensor] | None:
        return None if target.key_panel and target.key_panel == op.attributes["panel"] else self.decompose(op)

    def order(self, op: Op, reads: Sequence[Access], output: int) -> list[int]:
        return [0, 2, 1, 3]  # a token's heads side by side, as the next product reads them

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        roles, scores = op.attributes["roles"], (*op.inputs[0].shape[:3], op.inputs[1].shape[2])
        reads = [read.broadcast(scores) if role == "bias" else read for role, read in zip(roles, reads, strict=True)]
        settings = (op.attributes[key] for key in ("scale", "cap", "window"))
        return [CachedAttentionNode(op, reads, list(writes), roles, *settings)]
