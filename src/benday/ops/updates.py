"""The parts that optimizers are built from. Each yields a next value; fusion makes an update one pass over memory."""

from collections.abc import Sequence

from benday.ir.definition import Definition, register
from benday.ir.graph import Op, Tensor


@register
class Accumulate(Definition):
    """(total, x, decay, gain) to `decay * total + gain * x`, or `... + gain * x * x` if it has `square`."""

    def decompose(self, op: Op) -> Sequence[Tensor]:
        running, x, decay, gain = op.inputs
        kept = running if decay.uniform_value == 1 else running * decay
        added = x if gain.uniform_value == 1 else x * gain
        return [kept + (added * x if op.attributes.get("square") else added)]


@register
class AdamUpdater(Definition):
    """(first moment, second moment, their bias corrections as factors on `m` and `sqrt(v)`, epsilon) to a direction."""

    def decompose(self, op: Op) -> Sequence[Tensor]:
        first, second, first_factor, second_factor, epsilon = op.inputs
        return [first * first_factor / (second.apply("Sqrt") * second_factor + epsilon)]


@register
class AdamVarUpdate(Definition):
    """(weight, direction, learning rate, factor of decoupled decay) to the next weight."""

    def decompose(self, op: Op) -> Sequence[Tensor]:
        weight, direction, rate, decay = op.inputs
        return [(weight if decay.uniform_value == 1 else weight * decay) - direction * rate]
