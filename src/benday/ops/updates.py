"""The parts that optimizers are built from. Each yields a next value; fusion makes an update one pass over memory."""

from collections.abc import Sequence

from benday.ir.definition import Attributes, Definition, register
from benday.ir.graph import Op, Tensor
from benday.ir.types import Type
from benday.ops.compose import zeros_like


@register
class Init(Definition):
    """Zeros to start a chain of `Accumulate` from. They are never stored."""

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [Type(attributes["shape"], attributes["dtype"])]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        return [zeros_like(op.output)]


@register
class Accumulate(Definition):
    """(total, x, decay, gain) to `decay * total + gain * x`, or `... + gain * x * x` if it has `square`."""

    carried = 1
    overwritable = (0,)

    def decompose(self, op: Op) -> Sequence[Tensor]:
        running, x, decay, gain = op.inputs
        kept = running if decay.uniform_value == 1 else running * decay
        added = x if gain.uniform_value == 1 else x * gain
        added = added * x if op.attributes.get("square") else added
        return [added if kept.uniform_value == 0 and added.shape == kept.shape else kept + added]


@register
class AdamUpdater(Definition):
    """(first moment, second moment, their bias corrections as factors on `m` and `sqrt(v)`, epsilon) to a direction."""

    carried = 0

    def decompose(self, op: Op) -> Sequence[Tensor]:
        first, second, first_factor, second_factor, epsilon = op.inputs
        return [first * first_factor / (second.apply("Sqrt") * second_factor + epsilon)]


@register
class AdamVarUpdate(Definition):
    """(weight, direction, learning rate, factor of decoupled decay) to the next weight."""

    carried = 1

    def decompose(self, op: Op) -> Sequence[Tensor]:
        weight, direction, rate, decay = op.inputs
        return [(weight if decay.uniform_value == 1 else weight * decay) - direction * rate]
