"""Computes an output head in chunks, so that its logits never exist whole."""

from benday.base.sizes import even_block
from benday.ir.encodings import Encoding
from benday.ir.graph import Op, Tensor, ancestors
from benday.ir.target import Target
from benday.ir.types import Array, widened
from benday.ops.compose import concat, expand, reshape, take, zeros_like
from benday.patterns.edit import Edit
from benday.patterns.matching import both_ways, made_by, only_from
from benday.patterns.quantized import readable_decoding
from benday.patterns.rule import Rule, Stage


class ChunkOutputHead(Rule):
    """A product that only a cross-entropy or a divergence reads becomes an `OutputHead`, whose gradient has the loss.

    Chunks sum the weights' gradient in a buffer of its own. Where that is larger than the logits, they are kept.
    """

    stage = Stage.BLOCKING
    roots = ("Where", "OutputHeadGrad")

    def rewrite(self, op: Op, edit: Edit) -> None:
        if op.type == "Where":
            loss = op.inputs[1].producer
            if loss and (outputs := self._chunked(edit.target, *op.inputs)):
                losses, best = outputs
                edit.replace(op, [losses])
                if loss.type == "CrossEntropy" and loss.outputs[3].uses:
                    edit.replace(loss, [*map(zeros_like, loss.outputs[:3]), best])
            return
        for twin in op.inputs[3].consumers:
            is_twin = twin.type == "OutputHead" and (twin.inputs, twin.attributes) == (op.inputs[:-1], op.attributes)
            if is_twin and not twin.outputs[1].uses and twin not in ancestors(op.inputs[-1:]):
                edit.replace(twin, [op.outputs[0], zeros_like(twin.outputs[1])])

    @staticmethod
    def _chunked(target: Target, counts: Tensor, losses: Tensor, otherwise: Tensor) -> list[Tensor] | None:
        loss = only_from(losses, "CrossEntropy") or only_from(losses, "Divergence")
        if not loss or otherwise.uniform_value != 0 or any(output.uses for output in loss.outputs[1:3]):
            return None
        logits, labels, *others = loss.inputs
        class_weights, teacher = (others[0], []) if loss.type == "CrossEntropy" else (losses.like(1), others)
        rows, classes, chunk = labels.size, logits.shape[-1], target.most_head_chunk_rows
        if rows <= chunk or logits.size < target.fewest_head_logits or widened(logits.dtype) != logits.dtype:
            return None
        logits, picked = _before_picking(_unshaped(logits))
        logits, cap = _before_soft_cap(logits)
        bias = expand(logits.like(0), (classes,))
        for product, term in both_ways(add) if (add := only_from(logits, "Add")) else ():
            if term.size == classes and term.shape[-1] == classes and product.shape == logits.shape:
                logits, bias = _unshaped(product), reshape(term, (classes,))
        logits, lookup = _without_adjustments(logits)
        head = only_from(logits, "MatMul")
        if not head or head.inputs[1].rank != 2 or class_weights.value is None or counts.shape != labels.shape:
            return None
        features, weights = head.inputs
        sources = [weights, *(operand for op in ancestors([weights]) for operand in op.inputs)]
        if rows - chunk < weights.shape[0] and any(source.needs_gradient for source in sources):
            return None
        flat_labels, flat_counts = reshape(labels, (rows,)), reshape(counts, (rows,))
        stored_weights, encoding = _as_stored(weights, target)
        operands = stored_weights, bias, flat_labels, class_weights, flat_counts, *teacher
        matrix = reshape(features, (logits.size // classes, weights.shape[0]))
        adjusted_classes: tuple[int, ...] = ()
        if lookup:
            adjusted_classes, adjustments = _adjustments(lookup, matrix.shape[0], keeps_first=bool(cap))
            matrix = concat([matrix, adjustments], 1)
        if picked:
            matrix = matrix.apply("Gather", picked, axis=0)
        # Each chunk packs the weights into panels again, so it has as many rows as its logits allow.
        size = even_block(rows, min(max(target.head_chunk_logits // classes, target.fewest_head_chunk_rows), chunk))
        attributes = {**loss.attributes, "chunk_rows": size, "adjusted_classes": adjusted_classes, "encoding": encoding}
        attributes = {"smoothing": 0.0, **attributes, "cap": cap}
        outputs = matrix.graph.emit_all("OutputHead", [matrix, *operands], attributes)
        return [reshape(output, labels.shape) for output in outputs]


def _before_picking(logits: Tensor) -> tuple[Tensor, Tensor | None]:
    """If the logits' rows were picked from others, as those of a shared prefix are, return these and the indices."""
    picking = only_from(logits, "Gather")
    if picking and picking.attributes["axis"] == 0 and picking.inputs[0].rank == logits.rank == 2:
        return _unshaped(picking.inputs[0]), picking.inputs[1]
    return logits, None


def _before_soft_cap(logits: Tensor) -> tuple[Tensor, float]:
    """If the logits are `cap * tanh(x / cap)`, as Gemma's are, return x and the cap. Otherwise the cap is zero."""
    for squashed, factor in both_ways(scaling) if (scaling := only_from(logits, "Mul")) else ():
        tanh, cap = only_from(squashed, "Tanh"), factor.uniform_value
        division = tanh and only_from(tanh.inputs[0], "Div")
        has_form = division and cap and cap > 0 and division.inputs[1].uniform_value == cap
        if division and has_form and division.inputs[0].shape == logits.shape:
            return _unshaped(division.inputs[0]), float(cap)
    return logits, 0


def _as_stored(weights: Tensor, target: Target) -> tuple[Tensor, Encoding | None]:
    """Return the blocks and their encoding if the head's weights are GGUF's blocks, and else the weights alone."""
    transposing = made_by(weights, "Transpose")
    decoding = readable_decoding(transposing.inputs[0], target) if transposing else None
    if decoding and decoding.type == "DecodeGguf":
        return decoding.inputs[0], decoding.attributes["encoding"]
    return weights, None


def _without_adjustments(logits: Tensor) -> tuple[Tensor, Op | None]:
    """Split off a term that looks up one of a few numbers for each class, as trainable token rows add."""
    for product, term in both_ways(add) if (add := only_from(logits, "Add")) else ():
        lookup = only_from(term, "Gather")
        if not lookup or lookup.attributes["axis"] != term.rank - 1 or not product.shape == term.shape == logits.shape:
            continue
        slots = _constant_indices(lookup)
        if slots is None or slots.ndim != 1:
            continue
        if slots.min() >= 0 and 0 < slots.max() < lookup.inputs[0].shape[-1]:
            return _unshaped(product), lookup
    return logits, None


def _constant_indices(lookup: Op) -> Array | None:
    """Return a Gather's indices if they are constant, looking through their check: a large one is not folded."""
    check = made_by(lookup.inputs[1], "CheckIndex")
    return check.inputs[0].value if check else lookup.inputs[1].value


def _adjustments(lookup: Op, rows: int, keeps_first: bool) -> tuple[tuple[int, ...], Tensor]:
    """Return the classes that do not take the first number, and by how much theirs exceed it in each row.

    The cross-entropy stays the same when the first number is taken off all of a row's logits, unless a soft cap
    follows. For that, it `keeps_first` as one more column.
    """
    choices, slots = reshape(lookup.inputs[0], (rows, lookup.inputs[0].shape[-1])), _constant_indices(lookup)
    assert slots is not None
    (classes,) = slots.nonzero()
    chosen = choices.apply("Gather", choices.graph.constant(slots[classes]), axis=1)
    first = take(choices, {1: range(1)})
    return tuple(classes.tolist()), concat([chosen - first, first], 1) if keeps_first else chosen - first


def _unshaped(logits: Tensor) -> Tensor:
    """Return the logits as they were before any reshapes of their rows."""
    while (view := only_from(logits, "Reshape")) and view.inputs[0].shape[-1:] == logits.shape[-1:]:
        logits = view.inputs[0]
    return logits


RULES: list[Rule] = [ChunkOutputHead()]
