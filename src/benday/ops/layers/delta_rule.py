"""The gated delta rule, which is the linear attention of Qwen3.5, as one op with its own gradient.

Each head keeps a state S, a matrix from keys to values. A token decays it, corrects what it holds for its key, and then
reads it with its query:

    S = exp(log_decay) * S
    S = S + outer(key, beta * (value - key @ S))
    result = query @ S

Differentiating that loop would keep a state for each token. So the tokens are taken a chunk at a time, in matrix
products, and the gradient computes the states again. Within a chunk that starts from the state S:

    D[i, j] = the decay from token j to token i, or 0 if j > i
    a[i]    = the decay from the start of the chunk to token i
    e[j]    = the decay from token j to the end of the chunk
    N = (K @ K.T) * D, below the diagonal       P = (Q @ K.T) * D
    E = V - a * (K @ S)                         U solves (I + beta * N) @ U = beta * E
    result = a * (Q @ S) + P @ U                next S = a[-1] * S + (e * K).T @ U

A log decay of -inf clears the state, which is how a packed row keeps its sequences apart. Decays are therefore never
found as differences of running sums. The decompositions here are the reference, and what a target without a kernel
runs. `backends/cpu/native/delta_rule.h` takes the same steps.
"""

from collections.abc import Sequence

import numpy as np

from benday.base.sizes import ceil_divide
from benday.ir.access import Access
from benday.ir.definition import Attributes, Backward, Gradients, register
from benday.ir.graph import Op, Tensor
from benday.ir.nodes import FusedKernel, Node
from benday.ir.types import Type, require
from benday.ops.base import Primitive, common_dtype
from benday.ops.compose import expand, flip, full, move_axis, pad, reshape, take, total, transpose, unsqueeze
from benday.ops.control_flow.loops import scan

CHUNK = 64
#: Its exponential is zero even in float64, and unlike -inf it can be multiplied by zero.
LOWEST_LOG_DECAY = -1000


def _times(left: Tensor, right: Tensor) -> Tensor:
    return left.apply("MatMul", right)


def _transposed(x: Tensor) -> Tensor:
    return move_axis(x, -1, -2)


def _row_sums(x: Tensor) -> Tensor:
    return total(x, [-1])


class _Chunks:
    """The operands of an op as [chunks, batch, heads, tokens, features], and what follows from them without a state."""

    def __init__(self, op: Op) -> None:
        queries, keys, values, log_decays, betas = op.inputs[:5]
        self.batch, self.length, self.heads, _ = values.shape
        self.size = min(CHUNK, self.length)
        self.count = ceil_divide(self.length, self.size)
        self.queries, self.keys, self.values = map(self.split, (queries, keys, values))
        self.betas = self.split(unsqueeze(betas, -1))
        log_decays = self.split(unsqueeze(log_decays.apply("Max", LOWEST_LOG_DECAY), -1))

        self.lower, self.strictly_lower = (op.graph.constant(np.tri(self.size, k=k), values.dtype) for k in (0, -1))
        self.from_start = _times(self.lower, log_decays).apply("Exp")  # a
        self.between = _times(self.lower, log_decays * self.strictly_lower).apply("Exp") * self.lower  # D
        last = {3: range(self.size - 1, self.size)}
        self.to_end, self.across = _transposed(take(self.between, last)), take(self.from_start, last)  # e, a[-1]
        self.overlaps = _times(self.keys, _transposed(self.keys)) * self.between * self.strictly_lower  # N
        self.scores = _times(self.queries, _transposed(self.keys)) * self.between  # P
        self.inverse = self._inverse_of_unit_lower(self.betas * self.overlaps)
        self.state_shape = (self.batch, self.heads, keys.shape[-1], values.shape[-1])

    def split(self, x: Tensor) -> Tensor:
        """Cut [batch, length, heads, features] into chunks, and repeat each head of keys for its heads of values."""
        own_heads, features = x.shape[2:]
        x = pad(x, {1: (0, self.count * self.size - self.length)})
        x = expand(unsqueeze(x, 3), (*x.shape[:3], self.heads // own_heads, features))
        return transpose(reshape(x, (self.batch, self.count, self.size, self.heads, features)), (1, 0, 3, 2, 4))

    def joined(self, x: Tensor) -> Tensor:
        """Undo `split`, but for the repeated heads."""
        rows = reshape(transpose(x, (1, 0, 3, 2, 4)), (self.batch, self.count * self.size, self.heads, x.shape[-1]))
        return take(rows, {1: range(self.length)})

    def _inverse_of_unit_lower(self, below: Tensor) -> Tensor:
        """Return the inverse of I + `below`, by doubling the blocks on the diagonal that are inverted already.

        A series in powers of `below` would take no more products, but its terms grow huge where keys repeat.
        """
        inverse = expand(below.graph.constant(np.eye(self.size), below.dtype), below.shape)
        rows, columns = np.indices((self.size, self.size))
        for width in (1 << level for level in range((self.size - 1).bit_length())):
            joins_blocks = (rows // (2 * width) == columns // (2 * width)) & (rows // width > columns // width)
            corners = below * below.graph.constant(joins_blocks, below.dtype)
            inverse = inverse - _times(inverse, _times(corners, inverse))
        return inverse

    def run(self, first_state: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the state after the last chunk, and for each chunk the state before it, E and U."""

        def step(carried: list[Tensor], chunk: list[Tensor], _: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            (state,), (keys, values, betas, from_start, to_end, across, inverse) = carried, chunk
            errors = values - from_start * _times(keys, state)
            updates = _times(inverse, betas * errors)
            return [across * state + _times(_transposed(to_end * keys), updates)], [state, errors, updates]

        scanned = [self.keys, self.values, self.betas, self.from_start, self.to_end, self.across, self.inverse]
        (last_state,), (states, errors, updates) = scan(self.count, [first_state or self.no_state()], scanned, [], step)
        return last_state, states, errors, updates

    def no_state(self) -> Tensor:
        return full(self.values.graph, self.state_shape, 0, self.values.dtype)

    def run_backward(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Return for each chunk the gradient of the state after it, and that of beta * E."""

        def step(carried: list[Tensor], chunk: list[Tensor], _: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            (by_next,), (keys, betas, from_start, to_end, across, inverse, by_updates, by_state) = carried, chunk
            solved = _times(_transposed(inverse), by_updates + _times(to_end * keys, by_next))
            by_state = by_state + across * by_next - _times(_transposed(from_start * keys), betas * solved)
            return [by_state], [by_next, solved]

        scanned = [self.keys, self.betas, self.from_start, self.to_end, self.across, self.inverse]
        scanned += [_times(_transposed(x), gradient) for x in (self.scores, self.from_start * self.queries)]
        _, (by_next, solved) = scan(self.count, [self.no_state()], [flip(x, [0]) for x in scanned], [], step)
        return flip(by_next, [0]), flip(solved, [0])


def _multiplies(op: Op, with_state: int, within_chunk: int) -> float:
    """Count the multiplications of so many products with the state, and of so many among a chunk's tokens."""
    keys, values = op.inputs[1:3]
    return values.size * (with_state * keys.shape[-1] + within_chunk * min(CHUNK, values.shape[1]))


@register
class GatedDeltaRule(Primitive):
    """Maps (queries, keys, values, log decays, betas) to the results, which are shaped like the values.

    The first three are [batch, length, heads, features], and the others [batch, length, heads]. Queries and keys may
    have fewer heads, each of which serves a group of neighbours. A sixth operand is the state to start from,
    [batch, heads, key features, value features]. The op then has the last state as its second output.
    """

    readable = ("memory",)
    magnitude = "moderate"

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        queries, keys, values, log_decays, betas, *state = inputs
        require(all(operand.size for operand in inputs), "an operand is empty")
        fits = queries.shape == keys.shape and keys.shape[:2] == values.shape[:2]
        fits &= values.shape[2] % keys.shape[2] == 0 and log_decays.shape == betas.shape == values.shape[:3]
        fits &= all(x.shape == (values.shape[0], values.shape[2], keys.shape[3], values.shape[3]) for x in state)
        require(fits, "its operands do not fit each other")
        return [Type(x.shape, common_dtype(inputs)) for x in (values, *state)]

    def multiplies(self, op: Op) -> float:
        return _multiplies(op, with_state=3, within_chunk=4)

    def gradient(self, op: Op, backward: Backward) -> Gradients | None:
        if len(op.outputs) > 1:
            return None
        found = list(op.graph.emit_all("GatedDeltaRuleGrad", [*op.inputs, backward.gradient], {}))
        batch, length, key_heads, features = op.inputs[1].shape
        if (group := op.output.shape[2] // key_heads) > 1:
            found[:2] = (total(reshape(x, (batch, length, key_heads, group, features)), [3], False) for x in found[:2])
        return found

    def decompose(self, op: Op) -> Sequence[Tensor]:
        chunks = _Chunks(op)
        last_state, states, _, updates = chunks.run(op.inputs[5] if len(op.outputs) > 1 else None)
        results = chunks.from_start * _times(chunks.queries, states) + _times(chunks.scores, updates)
        return [chunks.joined(results), last_state][: len(op.outputs)]

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        next_state_over_old = [(5, 1)] if len(writes) > 1 else []
        return [FusedKernel(op, list(reads), list(writes), next_state_over_old)]


@register
class GatedDeltaRuleGrad(Primitive):
    """Maps the five operands of `GatedDeltaRule` and its result's gradient to the gradients of those five.

    Those of the queries and keys have a head for each head of the values.
    """

    readable = ("memory",)

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        _, keys, values, log_decays, betas, _ = inputs
        by_head = Type((*values.shape[:3], keys.shape[3]), keys.dtype)
        return [by_head, by_head, values.type, log_decays.type, betas.type]

    def multiplies(self, op: Op) -> float:
        return _multiplies(op, with_state=9, within_chunk=12)

    def decompose(self, op: Op) -> Sequence[Tensor]:
        c = _Chunks(op)
        gradient = c.split(op.inputs[5])
        _, states, errors, updates = c.run(None)
        by_next, solved = c.run_backward(gradient)
        by_values = c.betas * solved
        by_scores = _times(gradient, _transposed(updates))
        by_system = -_times(solved, _transposed(updates))  # the gradient of beta * N
        by_query_products, by_key_products = by_scores * c.between, c.betas * by_system * c.between * c.strictly_lower

        # What reaches the queries and keys through the state that they read, and through the one that the keys write.
        queries_reading = c.from_start * _times(gradient, _transposed(states))
        keys_reading = -c.from_start * _times(by_values, _transposed(states))
        keys_writing = c.to_end * _times(updates, _transposed(by_next))
        by_queries = queries_reading + _times(by_query_products, c.keys)
        by_keys = keys_reading + keys_writing + _times(_transposed(by_query_products), c.queries)
        by_keys += _times(by_key_products + _transposed(by_key_products), c.keys)
        by_betas = _row_sums(solved * errors) + _row_sums(by_system * c.overlaps)

        # A token's log decay gets the terms of all decays that span it: of D, of a, of e and of a[-1].
        from_here_on = _transposed(c.lower)
        of_pairs = by_scores * c.scores + c.betas * by_system * c.overlaps
        by_log_decays = _row_sums(_times(from_here_on, of_pairs) * c.strictly_lower)
        by_log_decays += _times(from_here_on, _row_sums(queries_reading * c.queries + keys_reading * c.keys))
        by_log_decays += _times(c.strictly_lower, _row_sums(keys_writing * c.keys))
        by_log_decays += c.across * total(states * by_next, [-2, -1])
        found = by_queries, by_keys, by_values, by_log_decays, by_betas
        return [reshape(c.joined(x), output.shape) for x, output in zip(found, op.outputs, strict=True)]

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        values_over_gradient = [(5, 2)] if reads.count(reads[5]) == 1 else []
        return [FusedKernel(op, list(reads), list(writes), values_over_gradient)]
