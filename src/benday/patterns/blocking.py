"""Rules that compute a large intermediate tensor piece by piece, so that it never exists whole."""

from collections.abc import Sequence

from benday.base.sizes import even_block
from benday.ir.graph import Graph, Op, Tensor, ancestors
from benday.ir.target import Target
from benday.ir.types import UINT32, widened
from benday.ops.attention import BLOCK_ELEMENTS
from benday.ops.compose import expand, full, iota, reshape
from benday.ops.elementwise import Elementwise
from benday.patterns.edit import Edit
from benday.patterns.matching import both_ways, made_by, only_from
from benday.patterns.rule import Replacement, Rule, Stage

MOST_OPS_IN_ATTENTION = 12


class RecognizeAttention(Replacement):
    """A product, elementwise ops around a softmax along the keys, and a product with the values.

    Whatever scales, masks, mends and drops the scores is kept as it is, so every exporter's spelling is covered.
    Scores that fit in a block or two are left alone.
    """

    stage = Stage.BLOCKING
    roots = ("MatMul",)

    def replacement(self, op: Op) -> Tensor | None:
        weights, values = op.inputs
        scores = weights.shape
        if weights.size <= 2 * BLOCK_ELEMENTS or op.scope.phase != "forward" or not 2 <= values.rank <= len(scores):
            return None
        inner = _between_products(weights)
        if inner is None or op.output.shape[:-1] != scores[:-1]:
            return None
        (queries, keys), made = inner[0].inputs, {each.output for each in inner}
        if any(reader not in (*inner, op) for each in made for reader, _ in each.uses) or values in made:
            return None
        places = []  # a block draws what the whole would, from each element's flat position
        if any(each.type == "Dropout" for each in inner):
            rows = iota(op.graph, (*scores[:-1], 1), dtype=UINT32) * scores[-1]
            places = [rows, iota(op.graph, scores, -1, UINT32)]
        others = dict.fromkeys(each for member in inner[1:] for each in member.inputs if each not in made)
        masks = [*(each for each in others if each.size != 1 or each.value is None), *places]
        operands = [reshape(t, (1,) * (len(scores) - t.rank) + t.shape) for t in (queries, keys, values, *masks)]

        def replay(ops: Sequence[Op], product: Tensor, own_masks: Sequence[Tensor]) -> Tensor:
            graph, result = product.graph, product
            copies = {each: graph.constant(each.value) for each in others if each not in masks}
            copies |= dict(zip(masks, own_masks, strict=True)) | {inner[0].output: product}
            for member in ops:
                inputs = [copies[each] for each in (*member.inputs, *(places if member.type == "Dropout" else ()))]
                result = copies[member.output] = graph.emit(member.type, *inputs, **member.attributes)
            return result

        body, bias = Graph(op.scope), Graph(op.scope)
        own = [body.add_input(each.type) for each in operands]
        body.add_outputs([replay(inner[1:], own[0].apply("MatMul", own[1]), own[3:]).apply("MatMul", own[2])])
        before = _masking_ops(inner)
        no_scores = full(bias, (1,) * len(scores), 0, queries.dtype)
        bias.add_outputs([replay(before, no_scores, [bias.add_input(each.type) for each in operands[3:]])])
        return op.graph.emit("BlockedAttention", *operands, body=body, bias=bias if before else None, scores=scores)


def _between_products(weights: Tensor) -> list[Op] | None:
    """The first product, and then the ops that lead from it to the weights."""
    found: list[Op] = []

    def is_on_scores(op: Op) -> bool:
        kind = isinstance(op.definition, Elementwise) or op.type in ("Softmax", "MatMul", "Dropout")
        feeds_product = any(each.type == "MatMul" and op.output in each.inputs for each in found)
        fits = kind and op.output.shape == weights.shape and made_by(op.output, op.type) and not feeds_product
        if fits and len(found) <= MOST_OPS_IN_ATTENTION:
            found.append(op)
        return op in found

    ops = ancestors([weights], within=is_on_scores)
    products, softmaxes = ([op for op in ops if op.type == kind] for kind in ("MatMul", "Softmax"))
    if len(products) != 1 or [op.attributes["axis"] for op in softmaxes] != [weights.rank - 1]:
        return None
    on_path = {products[0].output}
    for op in ops:  # the others only build a mask
        on_path.update(op.outputs if on_path.intersection(op.inputs) else ())
    is_matrix_product = min(each.rank for each in products[0].inputs) >= 2
    return [op for op in ops if op.output in on_path] if is_matrix_product and softmaxes[0].output in on_path else None


def _masking_ops(inner: list[Op]) -> list[Op]:
    """The ops before the softmax, if they only scale and shift each score, and those after it keep a zero a zero."""
    made, middle = {each.output for each in inner}, [each.type for each in inner].index("Softmax")

    def is_affine(op: Op) -> bool:
        position, *more = (position for position, each in enumerate(op.inputs) if each in made)
        scales = op.type == "Mul" or (op.type == "Div" and position == 0)
        by_constant = scales and op.inputs[1 - position].uniform_value is not None
        return not more and bool(by_constant or op.type in ("Add", "Sub") or (op.type == "Where" and position))

    def keeps_zero(op: Op) -> bool:
        mends = op.type == "Where" and op.inputs[1].uniform_value == 0 and op.inputs[2] in made
        return mends or op.type in ("IsNaN", "Mul", "Dropout")

    earlier = {each.output for each in inner[:middle]}
    is_chain = all(earlier.isdisjoint(each.inputs) for each in inner[middle + 1 :])
    fits = is_chain and all(map(is_affine, inner[1:middle])) and all(map(keeps_zero, inner[middle + 1 :]))
    return inner[1:middle] if fits else []


class ChunkOutputHead(Rule):
    """A product whose only use is a cross-entropy becomes an `OutputHead`, whose gradient then yields the loss too.

    Chunks sum the weights' gradient in a buffer of its own. Where that is larger than the logits, they are kept.
    """

    stage = Stage.BLOCKING
    roots = ("Where", "OutputHeadGrad")

    def rewrite(self, op: Op, edit: Edit) -> None:
        if op.type == "Where":
            if losses := self._chunked(edit.target, *op.inputs):
                edit.replace(op, [losses])
            return
        for twin in op.inputs[3].consumers:
            is_twin = twin.type == "OutputHead" and (twin.inputs, twin.attributes) == (op.inputs[:-1], op.attributes)
            if is_twin and twin not in ancestors(op.inputs[-1:]):
                edit.replace(twin, op.outputs[:1])

    @staticmethod
    def _chunked(target: Target, counts: Tensor, losses: Tensor, otherwise: Tensor) -> Tensor | None:
        loss = only_from(losses, "CrossEntropy")
        if not loss or otherwise.uniform_value != 0 or any(each.uses for each in loss.outputs[1:]):
            return None
        logits, labels, class_weights = loss.inputs
        rows, classes, chunk = labels.size, logits.shape[-1], target.most_head_chunk_rows
        if rows <= chunk or logits.size < target.fewest_head_logits or widened(logits.dtype) != logits.dtype:
            return None
        logits, bias = _unshaped(logits), expand(logits.like(0), (classes,))
        for product, term in both_ways(add) if (add := only_from(logits, "Add")) else ():
            if term.size == classes and term.shape[-1] == classes and product.shape == logits.shape:
                logits, bias = _unshaped(product), reshape(term, (classes,))
        head = only_from(logits, "MatMul")
        if not head or head.inputs[1].rank != 2 or class_weights.value is None or counts.shape != labels.shape:
            return None
        features, weights = head.inputs
        sources = [weights, *(each for op in ancestors([weights]) for each in op.inputs)]
        if rows - chunk < weights.shape[0] and any(each.needs_gradient for each in sources):
            return None
        flat_labels, flat_counts = reshape(labels, (rows,)), reshape(counts, (rows,))
        operands = weights, bias, flat_labels, class_weights, flat_counts
        matrix = reshape(features, (rows, weights.shape[0]))
        # Each chunk packs the weights again, so it has as many rows as its logits allow.
        size = even_block(rows, min(max(target.head_chunk_logits // classes, target.fewest_head_chunk_rows), chunk))
        return reshape(matrix.apply("OutputHead", *operands, **loss.attributes, chunk_rows=size), labels.shape)


def _unshaped(logits: Tensor) -> Tensor:
    """The logits before any reshapes of their rows."""
    while (view := only_from(logits, "Reshape")) and view.inputs[0].shape[-1:] == logits.shape[-1:]:
        logits = view.inputs[0]
    return logits


RULES: list[Rule] = [RecognizeAttention(), ChunkOutputHead()]
