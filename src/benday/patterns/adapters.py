"""Gives the LoRA adapters of layers that read one input, such as q, k and v, one product with that input."""

from benday.ir.graph import Op
from benday.ops.compose import concat, split
from benday.patterns.edit import Edit
from benday.patterns.rule import Rule, Stage

#: With fewer rows, joining the matrices in each step costs more than the passes over the input that it saves.
FEWEST_ROWS = 128


class JoinAdapters(Rule):
    """Products of one tensor with several narrow weights become one product with those side by side.

    Each would be a pass over the tensor, and so would each weight's gradient. The tensor's gradient is then one shallow
    product too, which is why the weights together may be only as wide as the target lets that be deep.
    """

    stage = Stage.BLOCKING
    roots = ("MatMul",)

    def rewrite(self, op: Op, edit: Edit) -> None:
        x, widest = op.inputs[0], edit.target.deepest_side_product
        if not self._is_narrow(op, widest) or x.size < FEWEST_ROWS * x.shape[-1] or edit.target.has_gemv:
            return
        siblings = [reader for reader in x.consumers if self._is_narrow(reader, widest) and reader.inputs[0] is x]
        siblings = sorted(dict.fromkeys(siblings), key=lambda sibling: sibling.number)
        widths = [sibling.output.shape[-1] for sibling in siblings]
        if len(siblings) < 2 or sum(widths) > widest:
            return
        with op.graph.scoped(siblings[0].scope):
            parts = split(x.apply("MatMul", concat([sibling.inputs[1] for sibling in siblings], 1)), x.rank - 1, widths)
        for sibling, part in zip(siblings, parts, strict=True):
            edit.replace(sibling, [part])

    @staticmethod
    def _is_narrow(op: Op, widest: int) -> bool:
        """Return whether the op is a forward product with a weight that trains, and has far fewer columns than rows."""
        if op.type != "MatMul" or op.scope.phase != "forward" or op.priorities:
            return False
        weight = op.inputs[1]
        is_trained_matrix = weight.rank == 2 and weight.is_parameter and weight.needs_gradient and not weight.producer
        return is_trained_matrix and 0 < weight.shape[1] < widest < weight.shape[0]


RULES = [JoinAdapters()]
