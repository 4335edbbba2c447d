"""Saves passes over the activations that LoRA's adapters read and write."""

import math

from benday.ir.graph import Op, Tensor
from benday.ir.types import FLOAT32
from benday.ops.compose import concat, split
from benday.patterns.edit import Edit
from benday.patterns.matching import both_ways, made_by, only_from, only_reader
from benday.patterns.rule import Replacement, Rule, Stage

#: With fewer rows, joining the matrices in each step costs more than the passes over the input that it saves.
FEWEST_ROWS = 128
#: A narrow operand is at least this many times smaller than its product.
NARROWNESS = 4


class JoinAdapters(Rule):
    """Products of one tensor with several narrow weights become one product with those side by side.

    Each would be a pass over the tensor, and so would each weight's gradient. The tensor's gradient is then one shallow
    product too, which is why the weights together must stay narrow.
    """

    stage = Stage.BLOCKING
    roots = ("MatMul",)

    def rewrite(self, op: Op, edit: Edit) -> None:
        x, widest = op.inputs[0], edit.target.widest_joined_adapters
        if not self._is_narrow(op, widest) or x.size < FEWEST_ROWS * x.shape[-1] or edit.target.has_gemv:
            return
        siblings = [reader for reader in x.consumers if self._is_narrow(reader, widest) and reader.inputs[0] is x]
        siblings = sorted(dict.fromkeys(siblings), key=lambda sibling: sibling.number)
        widths = [sibling.output.shape[-1] for sibling in siblings]
        if len(siblings) < 2 or sum(widths) > widest:
            return
        # A scale that they all have goes on the weights, which are copied side by side anyway.
        scalings = [scaling for sibling in siblings if (scaling := only_reader(sibling.output, "Mul"))]
        scales = {scaling.inputs[1].uniform_value if scaling.inputs[1].size == 1 else None for scaling in scalings}
        is_plain = all(not scaling.priorities and scaling.output.rank == x.rank for scaling in scalings)
        scale = scales.pop() if is_plain and len(scalings) == len(siblings) and len(scales) == 1 else None
        with op.graph.scoped(siblings[0].scope):
            weights = [sibling.inputs[1] if scale is None else sibling.inputs[1] * scale for sibling in siblings]
            parts = split(x.apply("MatMul", concat(weights, 1)), x.rank - 1, widths)
        for old, part in zip(siblings if scale is None else scalings, parts, strict=True):
            edit.replace(old, [part])

    @staticmethod
    def _is_narrow(op: Op, widest: int) -> bool:
        """Return whether the op is a forward product with a weight that trains, and has far fewer columns than rows."""
        if op.type != "MatMul" or op.scope.phase != "forward" or op.priorities:
            return False
        weight, transposing = op.inputs[1], made_by(op.inputs[1], "Transpose")
        stored = transposing.inputs[0] if transposing else weight
        is_trained_matrix = weight.rank == 2 and stored.is_parameter and stored.needs_gradient and not stored.producer
        return is_trained_matrix and 0 < weight.shape[1] < widest < weight.shape[0]


class ScaleNarrowSide(Replacement):
    """`(x @ w) * c` becomes `(x * c) @ w` where x is far narrower than the product, as in an exported LoRA adapter.

    The backward pass would otherwise store a scaled copy of the product's gradient.
    """

    roots = ("Mul",)

    def replacement(self, op: Op) -> Tensor | None:
        for result, factor in both_ways(op):
            product, scale = only_from(result, "MatMul"), factor.uniform_value
            if product and scale is not None and result.shape == op.output.shape and op.scope.phase == "forward":
                x, weight = product.inputs
                is_narrow = x.size * NARROWNESS <= result.size and x.producer and x.producer.type == "MatMul"
                if is_narrow and x.dtype == FLOAT32 and math.isfinite(scale):
                    return (x * float(scale)).apply("MatMul", weight)
        return None


RULES: list[Rule] = [JoinAdapters(), ScaleNarrowSide()]
