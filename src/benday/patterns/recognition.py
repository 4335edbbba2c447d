"""Rules that find a composite op in the pieces that exporters spell it with.

The whole op keeps one tensor for its gradient where the pieces keep several. A rule applies only if no piece is read
from outside, and it checks every constant, axis and shape, since look-alikes are common.
"""

import math

from benday.ir.graph import Op, Tensor
from benday.ir.types import Shape, broadcast_shapes, is_float
from benday.ops.compose import cast, transpose
from benday.ops.layers.activations import TANH_CUBIC, TANH_SCALE
from benday.ops.layers.losses import LEAST_PROBABILITY
from benday.ops.layers.normalization import by_channel
from benday.patterns.edit import Edit
from benday.patterns.matching import both_ways, is_near, made_by, only_from, only_reader
from benday.patterns.rule import Replacement, Rule

Polynomial = dict[int, float]  # power to coefficient
DEEPEST_EXPRESSION = 6


def _factors(op: Op, depth: int = 2) -> tuple[float, list[Tensor]]:
    """Split a tree of products into one number and its other factors."""
    number = 1.0
    others: list[Tensor] = []
    for position, tensor in enumerate(op.inputs):
        divides = op.type == "Div" and position == 1
        if tensor.uniform_value:
            number *= 1 / tensor.uniform_value if divides else tensor.uniform_value
        elif divides:
            return 1.0, [op.output]
        elif depth and (inner := only_from(tensor, "Mul", "Div")):
            inner_number, inner_others = _factors(inner, depth - 1)
            number, others = number * inner_number, others + inner_others
        else:
            others.append(tensor)
    return number, others


def _polynomial(tensor: Tensor, x: Tensor, depth: int = DEEPEST_EXPRESSION) -> Polynomial | None:
    """Return the tensor as a polynomial in `x`, or None if it is not recognized as one."""
    if tensor is x:
        return {1: 1.0}
    if tensor.uniform_value is not None:
        return {0: tensor.uniform_value}
    op = only_from(tensor, "Add", "Mul", "Div", "Pow") if depth else None
    left, right = (_polynomial(operand, x, depth - 1) for operand in op.inputs) if op else (None, None)
    if op is None or left is None or right is None:
        return None
    if op.type == "Add":
        return {power: left.get(power, 0) + right.get(power, 0) for power in {*left, *right}}
    if op.type == "Div":
        if list(right) != [0] or not right[0]:
            return None
        return {power: coefficient / right[0] for power, coefficient in left.items()}
    if op.type == "Pow":
        return {int(right[0]): 1.0} if left == {1: 1} and right in ({0: 2}, {0: 3}) else None
    product: Polynomial = {}
    for power, coefficient in left.items():
        for other_power, other in right.items():
            product[power + other_power] = product.get(power + other_power, 0) + coefficient * other
    return product


class RecognizeGelu(Replacement):
    """Finds GELU: x * (1 + gate) / 2, in any order, where the gate is erf(x / sqrt 2) or the tanh of GPT-2's cubic."""

    roots = ("Mul", "Div")

    def replacement(self, op: Op) -> Tensor | None:
        if not is_float(op.output.dtype):
            return None
        for depth in (1, 2):  # x may itself be a product
            number, others = _factors(op, depth)
            for x, shifted in (others, others[::-1]) if number == 0.5 and len(others) == 2 else ():
                if x.type == op.output.type and (form := self._form(shifted, x)):
                    return x.apply("Gelu", approximate=form)
        return None

    @staticmethod
    def _form(shifted: Tensor, x: Tensor) -> str | None:
        addition = only_from(shifted, "Add")
        gates = (
            (only_from(a, "Erf", "Tanh") for a, b in both_ways(addition) if b.uniform_value == 1) if addition else ()
        )
        gate = next(filter(None, gates), None)
        found = _polynomial(gate.inputs[0], x) if gate else None
        if gate is None or found is None:
            return None
        expected = {1: math.sqrt(0.5)} if gate.type == "Erf" else {1: TANH_SCALE, 3: TANH_SCALE * TANH_CUBIC}
        if found.keys() != expected.keys() or not all(is_near(found[power], expected[power], x) for power in found):
            return None
        return "none" if gate.type == "Erf" else "tanh"


class RecognizeSilu(Replacement):
    """Finds SiLU: x * sigmoid(x)."""

    roots = ("Mul",)

    def replacement(self, op: Op) -> Tensor | None:
        gated = (x for x, other in both_ways(op) if (gate := only_from(other, "Sigmoid")) and gate.inputs[0] is x)
        return next((x.apply("Silu") for x in gated), None)


class RecognizeLogSoftmax(Replacement):
    """Finds a log-softmax: x - log(sum(exp(x)))."""

    roots = ("Sub",)

    def replacement(self, op: Op) -> Tensor | None:
        x, logarithm = op.inputs[0], only_from(op.inputs[1], "Log")
        summed = only_from(logarithm.inputs[0], "ReduceSum") if logarithm else None
        if not summed or not summed.attributes["keepdims"] or len(summed.attributes["axes"]) != 1:
            return None
        powers = only_from(summed.inputs[0], "Exp")
        return x.apply("LogSoftmax", axis=summed.attributes["axes"][0]) if powers and powers.inputs[0] is x else None


def _mean_over(tensor: Tensor) -> tuple[Tensor, Shape] | None:
    """Return the operand and the axes, if the tensor is a mean that keeps its axes.

    Without keepdims the result would broadcast along the wrong axes.
    """
    op = only_from(tensor, "ReduceMean")
    return (op.inputs[0], op.attributes["axes"]) if op and op.attributes["keepdims"] else None


def _spread(tensor: Tensor, x: Tensor) -> tuple[Shape, float] | None:
    """Return the axes and epsilon, if the tensor is mean(x * x) + epsilon."""
    addition = only_from(tensor, "Add")
    for variance, epsilon in both_ways(addition) if addition else ():
        averaged = _mean_over(variance)
        if averaged and epsilon.uniform_value is not None and _polynomial(averaged[0], x, 1) == {2: 1}:
            return (averaged[1], epsilon.uniform_value) if averaged[0].shape == x.shape else None
    return None


def _normalized(op: Op) -> tuple[Tensor, Shape, float] | None:
    """Return (x, axes, epsilon) if the op is x / sqrt(mean(x * x) + epsilon), with a division or a reciprocal."""
    for x, other in both_ways(op)[: 2 if op.type == "Mul" else 1]:
        root: Tensor | None = other
        if op.type == "Mul":
            inverse = only_from(other, "Reciprocal", "Div")
            is_inverse = inverse and (inverse.type == "Reciprocal" or inverse.inputs[0].uniform_value == 1)
            root = inverse.inputs[-1] if inverse and is_inverse else None
        square_root = only_from(root, "Sqrt") if root else None
        if square_root and x.type == op.output.type and (found := _spread(square_root.inputs[0], x)):
            return x, *found
    return None


def _centered(deviation: Tensor, axes: Shape) -> Tensor | None:
    """Return x if the tensor is x - mean(x) and only the normalization reads it."""
    subtraction = made_by(deviation, "Sub")
    if subtraction is None or len({op for op, _ in deviation.uses}) != 2:
        return None
    x, average = subtraction.inputs
    return x if _mean_over(average) == (x, axes) else None


def _with_affine(op: Op, x: Tensor, widest: Shape) -> tuple[Op, list[Tensor]]:
    """Return the last op of the chain from `op` through a Mul and an Add, and the scale and bias that those apply.

    Each counts only if it broadcasts to `widest`.
    """
    last, affine = op, [x.like(1), x.like(0)]
    for position, step in enumerate(("Mul", "Add")):
        reader = None if last.priorities else only_reader(last.output, step)
        other = next(operand for operand in reader.inputs if operand is not last.output) if reader else x
        if reader and other.size < x.size and broadcast_shapes(other.shape, widest) == widest:
            last, affine[position] = reader, other
    return last, affine


def _replace_with_norm(op: Op, edit: Edit, op_type: str, x: Tensor, axes: Shape, epsilon: float) -> None:
    last, affine = _with_affine(op, x, x.shape)
    with op.graph.scoped(last.scope):
        edit.replace(last, [x.apply(op_type, *affine, axes=axes, epsilon=epsilon)])


class RecognizeGroupNorm(Rule):
    """Finds a group normalization spelled as an instance normalization of [batch, groups, all the rest].

    Those reshapes would force a channels-first layout.
    """

    roots = ("Reshape",)

    def rewrite(self, op: Op, edit: Edit) -> None:
        norm = only_from(op.inputs[0], "GroupNormalization")
        merge = made_by(norm.inputs[0], "Reshape") if norm else None
        if not norm or not merge or any(output.uses for output in norm.outputs[1:]):
            return
        x, (batch, groups, *_) = merge.inputs[0], merge.output.shape
        if x.shape != op.output.shape or x.rank < 2 or not x.size or x.shape[0] != batch or x.shape[1] % groups:
            return
        last, (scale, bias) = _with_affine(op, x, (*x.shape[:2], *[1] * (x.rank - 2)))
        with op.graph.scoped(last.scope):
            own_scale, own_bias = (by_channel(operand, x) for operand in norm.inputs[1:])
            attributes = {**norm.attributes, "axes": tuple(range(2, x.rank))}
            edit.replace(last, [x.apply(norm.type, own_scale * scale, own_bias * scale + bias, **attributes)])


class RecognizeLayerNorm(Rule):
    """Finds a layer normalization, with its scale and bias: an RMS normalization of x - mean(x)."""

    roots = ("Div", "Mul")

    def rewrite(self, op: Op, edit: Edit) -> None:
        if (found := _normalized(op)) and (x := _centered(found[0], found[1])):
            _replace_with_norm(op, edit, "LayerNormalization", x, *found[1:])


class RecognizeRMSNorm(Rule):
    """Finds an RMS normalization, with its scale and bias: x / sqrt(mean(x * x) + epsilon)."""

    roots = ("Div", "Mul")

    def rewrite(self, op: Op, edit: Edit) -> None:
        if (found := _normalized(op)) and not _centered(found[0], found[1]):
            _replace_with_norm(op, edit, "RMSNormalization", *found)


class SoftmaxNLL(Replacement):
    """Turns the negative log-likelihood of a softmax into a cross-entropy.

    That has a direct gradient, and stores no probabilities.
    """

    roots = ("NegativeLogLikelihood",)

    def replacement(self, op: Op) -> Tensor | None:
        (scores, labels), takes_logs = op.inputs, op.attributes["log"]
        moved = made_by(scores, "Transpose")
        scores, permutation = (moved.inputs[0], moved.attributes["perm"]) if moved else (scores, range(scores.rank))
        logarithm = made_by(scores, "Log") if takes_logs else None
        wanted = "LogSoftmax" if takes_logs and not logarithm else "Softmax"
        softmax = made_by(logarithm.inputs[0] if logarithm else scores, wanted)
        if softmax is None or softmax.attributes["axis"] != permutation[-1]:
            return None
        logits = transpose(softmax.inputs[0], permutation)
        rows = logits.apply("CrossEntropy", labels, cast(logits.like(1), op.output.dtype), smoothing=0.0)
        return rows if takes_logs else rows.apply("Min", -math.log(LEAST_PROBABILITY))


RULES: list[Rule] = [
    RecognizeGelu(),
    RecognizeSilu(),
    RecognizeLogSoftmax(),
    RecognizeLayerNorm(),
    RecognizeRMSNorm(),
    RecognizeGroupNorm(),
    SoftmaxNLL(),
]
