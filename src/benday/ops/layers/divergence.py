"""The KL divergence from a teacher's distribution, whose logits are made where they are needed."""

from collections.abc import Sequence
from typing import NamedTuple

from benday.ir.definition import Attributes, Backward, Definition, Gradients, register
from benday.ir.graph import Op, Tensor
from benday.ir.types import Type, widened
from benday.ops.compose import cast, einsum, reshape, squeeze, total, unsqueeze, where, widen
from benday.ops.layers.activations import log_sum_exp
from benday.ops.layers.frozen_head import CLASS, FEATURE, ROW, soft_capped


class TeacherHead(NamedTuple):
    """A teacher's features for each token, and the output head that makes logits of them."""

    features: Tensor  # [tokens, features]
    weights: Tensor  # [classes, features]
    cap: float  # the soft cap of its logits, or zero

    def logits(self, tokens: Tensor) -> Tensor:
        """Return a row of logits for each of those numbers of a token."""
        rows = self.features.apply("Gather", reshape(tokens, (tokens.size,)), axis=0)
        product = einsum(((ROW, FEATURE), (CLASS, FEATURE), (ROW, CLASS)), rows, self.weights)
        return reshape(soft_capped(product, self.cap), (*tokens.shape, self.weights.shape[0]))


def _log_softmax(logits: Tensor) -> Tensor:
    largest, rest = log_sum_exp(logits, -1)
    return logits - largest - rest


def divergence_and_slope(logits: Tensor, teacher_logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's KL(teacher || model), and its derivative by each of the model's logits."""
    own = _log_softmax(widen(logits))
    target = _log_softmax(cast(teacher_logits, own.dtype))
    shares = target.apply("Exp")
    return squeeze(total(shares * (target - own), [-1]), -1), own.apply("Exp") - shares


def times_rows(slope: Tensor, gradients: Tensor) -> Tensor:
    """Multiply each row by its loss's gradient. An ignored row passes on zeros, whatever its logits hold."""
    factors = unsqueeze(widen(gradients), -1)
    return where(factors.apply("Equal", 0), 0, slope * factors)


@register
class Divergence(Definition):
    """Maps (logits, each row's token of the teacher, the teacher's features and weights) to each row's divergence.

    The attribute `teacher_cap` is that of a `TeacherHead`. The teacher gets no gradient.
    """

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [Type(inputs[1].shape, widened(inputs[0].dtype))]

    @staticmethod
    def _computed(op: Op) -> tuple[Tensor, Tensor]:
        logits, tokens, features, weights = op.inputs
        return divergence_and_slope(logits, TeacherHead(features, weights, op.attributes["teacher_cap"]).logits(tokens))

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        return [cast(times_rows(self._computed(op)[1], backward.gradient), op.inputs[0].dtype), None, None, None]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        return [self._computed(op)[0]]
