"""An output head and its cross-entropy, in chunks of rows, so that the logits never exist whole.

The rows that count are moved to the front, and the loop stops after the last chunk that holds one.
"""

from collections.abc import Sequence

import numpy as np

from benday.base.sizes import ceil_divide
from benday.ir.definition import Attributes, Backward, Definition, Gradients, register
from benday.ir.graph import Op, Tensor
from benday.ir.target import Target
from benday.ir.types import INT32, INT64, DType, Type
from benday.ops.arrays.contraction import suits_library
from benday.ops.arrays.cumulative import running_total
from benday.ops.compose import (
    cast,
    concat,
    einsum,
    full,
    iota,
    pad,
    reshape,
    split,
    squeeze,
    take,
    total,
    unsqueeze,
    where,
    zeros_like,
)
from benday.ops.control_flow.loops import scan
from benday.ops.layers.divergence import TeacherHead, divergence_and_slope, times_rows
from benday.ops.layers.frozen_head import (
    CLASS,
    FEATURE,
    ROW,
    CountedRows,
    FrozenHead,
    losses_and_gradient,
    slope_of_cap,
    soft_capped,
)
from benday.ops.layers.quantized import multiply_by_gguf_blocks


@register
class OutputHead(Definition):
    """Maps (features, weights, bias, labels, class weights, which rows count) to each row's loss and best class.

    Both are zero for a row that does not count. The features are a matrix, and a chunk has `chunk_rows` of its rows.
    For each class in `adjusted_classes` they have one more column, which is added to that class's logit. With an
    `encoding`, the weights are GGUF's blocks, with a row for each class. With a `cap` that is not zero, the logits
    then become `cap * tanh(logits / cap)`, and any such columns are followed by one that is added to all logits. The
    rest is as for `CrossEntropy`. With the attribute `teacher_cap` it is as for `Divergence`, whose teacher's features
    and weights then follow as operands.
    """

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [Type(inputs[3].shape, inputs[0].dtype), Type(inputs[3].shape, INT32)]

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        return op.graph.emit_all("OutputHeadGrad", [*op.inputs, backward.gradient], op.attributes)[1:]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        return _in_chunks(op, [False] * 3)

    def decompose_for(self, op: Op, target: Target) -> Sequence[Tensor]:
        return _in_chunks(op, [False] * 3, target)


@register
class OutputHeadGrad(Definition):
    """Maps the operands of `OutputHead` and the losses' gradient to the losses and three gradients.

    The gradients are those of the features, the weights and the bias.
    """

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [inputs[-1].type, *(tensor.type for tensor in inputs[:3])]

    def decompose(self, op: Op, target: Target | None = None) -> Sequence[Tensor]:
        return _in_chunks(op, [bool(tensor.uses) for tensor in op.outputs[1:]], target)

    def decompose_for(self, op: Op, target: Target) -> Sequence[Tensor]:
        is_frozen = not any(tensor.uses for tensor in op.outputs[2:])
        has_plain_targets = not (op.attributes["smoothing"] or op.attributes["adjusted_classes"] or _has_teacher(op))
        if not (target.frozen_head_chunk_rows and is_frozen and has_plain_targets):
            return self.decompose(op, target)
        features, weights, bias, labels, class_weights, counts, seeds = op.inputs
        head = FrozenHead(weights, bias, op.attributes.get("encoding"), _stored_as(features), op.attributes["cap"])
        losses, by_features = losses_and_gradient(head, features, labels, _counted_rows(counts, labels.size), target)
        row_weights = class_weights.apply("Gather", labels, axis=0) if class_weights.rank else class_weights
        losses = where(counts, squeeze(losses, 1) * row_weights, 0)
        by_features = where(unsqueeze(counts, 1), by_features * unsqueeze(seeds * row_weights, 1), 0)
        return [losses, by_features, zeros_like(weights), zeros_like(bias)]


def _has_teacher(op: Op) -> bool:
    return "teacher_cap" in op.attributes


def _stored_as(x: Tensor) -> DType | None:
    """Return the 16-bit type that `x` is stored in, looking through views: the loss's own reshapes have no mark."""
    while not x.stored_as and x.producer and x.producer.definition.is_view:
        x = x.producer.inputs[0]
    return x.stored_as


def _counted_rows(counts: Tensor, slots: int) -> CountedRows:
    """List the rows for which `counts` is true, in so many slots."""
    graph, ones = counts.graph, cast(counts, INT64)
    places = where(counts, running_total(ones, 0) - 1, 0)
    sources = full(graph, (slots,), 0, INT64).apply("ScatterAdd", places, iota(graph, counts.shape) * ones, axis=0)
    return CountedRows(sources, places, total(ones, keepdims=False))


def _in_chunks(op: Op, wanted: Sequence[bool], target: Target | None = None) -> list[Tensor]:
    """Return the outputs of an `OutputHead`, or of an `OutputHeadGrad` whose `wanted` gradients are needed."""
    features, weights, bias, labels, class_weights, counts, *others = op.inputs
    teacher, seeds = (others[:2], others[2:]) if _has_teacher(op) else ([], others)
    graph, rows, low_precision = op.graph, labels.size, _stored_as(features)
    size, smoothing = op.attributes["chunk_rows"], op.attributes["smoothing"]
    count, adjusted = ceil_divide(rows, size), np.array(op.attributes["adjusted_classes"], INT64)
    encoding, cap = op.attributes.get("encoding"), op.attributes["cap"]
    adjusts_all = bool(cap and adjusted.size)
    classes = bias.size
    padding = -classes % target.library_side_multiple if target and not encoding else 0
    padded_weights = pad(weights, {1: (0, padding)})
    sources, places, counted = _counted_rows(counts, count * size)
    is_real = iota(graph, sources.shape).apply("Less", counted)
    seeds = [where(is_real, seed.apply("Gather", sources, axis=0), 0) for seed in seeds]

    def step(sums: list[Tensor], chunk: list[Tensor], fixed: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        (chosen, *seed), (all_features, matrix, offsets, all_labels, by_class, *of_teacher) = chunk, fixed
        x, targets = (tensor.apply("Gather", chosen, axis=0) for tensor in (all_features, all_labels))
        x.stored_as = low_precision
        if class_weights.uniform_value == 1:  # the loss's kernel is simpler if it can see that
            by_class = x.like(1)
        if adjusts_all:
            x, common = split(x, 1, [x.shape[1] - 1, 1])
            offsets = offsets + common
        if adjusted.size:
            x, adjustments = split(x, 1, [x.shape[1] - adjusted.size, adjusted.size])
        if encoding:
            logits = multiply_by_gguf_blocks(x, matrix, encoding, transposed=True) + offsets
        else:
            product = x.apply("MatMul", matrix)
            if target and product.producer and suits_library(product.producer, target):
                product.stored_as = low_precision
            logits = take(product, {1: range(classes)}) + offsets
        logits.stored_as = low_precision
        if adjusted.size:
            logits = logits.apply("ScatterAdd", x.graph.constant(adjusted), adjustments, axis=1)
            logits.stored_as = low_precision
        if cap:
            logits = soft_capped(logits, cap)
            logits.stored_as = low_precision
        if teacher:
            teacher_head = TeacherHead(of_teacher[0], of_teacher[1], op.attributes["teacher_cap"])
            losses, slope = divergence_and_slope(logits, teacher_head.logits(targets))
            if not seed:
                return [], [losses, full(x.graph, losses.shape, 0, INT32)]
            g = times_rows(slope, seed[0])
        else:
            operands = [logits, targets, by_class]
            losses, *terms, best = x.graph.emit_all("CrossEntropy", operands, {"smoothing": smoothing})
            if not seed:
                return [], [losses, best]
            g = seed[0].apply("CrossEntropyGrad", *operands, *terms, smoothing=smoothing)
        g = g * slope_of_cap(logits, cap) if cap else g
        g.stored_as = low_precision
        padded_g = pad(g, {1: (0, padding)})
        padded_g.stored_as = low_precision
        parts = einsum(((ROW, FEATURE), (ROW, CLASS), (FEATURE, CLASS)), x, padded_g), total(g, [0], keepdims=False)
        added = [part for part, is_wanted in zip(parts, wanted[1:], strict=True) if is_wanted]
        if encoding:
            by_features = multiply_by_gguf_blocks(g, matrix, encoding, transposed=False)
        else:
            by_features = einsum(((ROW, CLASS), (FEATURE, CLASS), (ROW, FEATURE)), padded_g, matrix)
        if adjusted.size:
            by_features = concat([by_features, g.apply("Gather", x.graph.constant(adjusted), axis=1)], 1)
        if adjusts_all:
            by_features = concat([by_features, total(g, [1])], 1)
        return [running + part for running, part in zip(sums, added, strict=True)], [losses, by_features]

    zeros = [zeros_like(tensor) for tensor in (padded_weights, bias)]
    # A library that adds to the weights' gradient cannot be stopped early. Rows past the last add zeros.
    runs_all = target and target.library_adds and wanted[1]
    sums, stacks = scan(
        count,
        [zero for zero, is_wanted in zip(zeros, wanted[1:], strict=True) if is_wanted],
        [reshape(tensor, (count, size)) for tensor in (sources, *seeds)],
        [features, padded_weights, bias, labels, class_weights, *teacher],
        step,
        needed=None if runs_all else (counted + (size - 1)) / size,
    )
    losses, other = (
        reshape(stack, (count * size, *stack.shape[2:])).apply("Gather", places, axis=0) for stack in stacks
    )
    if not seeds:
        return [where(counts, losses, 0), where(counts, other, 0)]
    by_features = where(unsqueeze(counts, 1), other, 0)
    by_weights, by_bias = [
        sums.pop(0) if is_wanted else zero for zero, is_wanted in zip(zeros, wanted[1:], strict=True)
    ]
    return [where(counts, losses, 0), by_features, take(by_weights, {1: range(weights.shape[1])}), by_bias]
