"""The parts that optimizers are built from. Each yields a next value, and is one node."""

from collections.abc import Sequence

import numpy as np

from benday.ir.definition import DEFINITIONS, Attributes, Definition, register
from benday.ir.graph import Op, Tensor
from benday.ir.nodes import Function
from benday.ir.types import Array, Type
from benday.ops.arrays.elementwise import Elementwise
from benday.ops.compose import zeros_like


@register
class Init(Definition):
    """Zeros to start a chain of `Accumulate` from. They are never stored."""

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [Type(attributes["shape"], attributes["dtype"])]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        return [zeros_like(op.output)]


class _Part(Elementwise):
    """One elementwise step of an optimizer, which no ONNX file has and which stays in float32."""

    def __post_init__(self) -> None:
        self.domain, self.magnitude = None, "any"


class _Accumulate(_Part):
    """Maps (total, x, decay, gain) to `decay * total + gain * x`, or `... + gain * x * x` if it has `square`."""

    overwritable = (0,)

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        running, x, decay, gain = arrays
        return super().reference(op, [running, x * gain, decay, x] if op.attributes.get("square") else arrays)

    def decompose(self, op: Op) -> Sequence[Tensor] | None:
        """Turn a plain addition into an Add, and let the first term of a chain take the place of its Init."""
        running, x, decay, gain = op.inputs
        if decay.uniform_value != 1 or gain.uniform_value != 1 or op.attributes.get("square"):
            return None
        return [x if running.uniform_value == 0 and x.shape == running.shape else running + x]

    def function_for(self, op: Op) -> Function:
        return Function(f"{self.c} * {{1}}", self.cost + 1) if op.attributes.get("square") else super().function_for(op)


DEFINITIONS.update(
    Accumulate=_Accumulate(
        lambda total, x, decay, gain: total * decay + x * gain, "{0} * {2} + {1} * {3}", cost=3, carried=1
    ),
    # The factors are the bias corrections, on the first moment and on the root of the second.
    AdamUpdater=_Part(
        lambda first, second, first_factor, second_factor, epsilon: (
            first * first_factor / (np.sqrt(second) * second_factor + epsilon)
        ),
        "{0} * {2} / (sqrt_{t}({1}) * {3} + {4})",
        cost=13,
        carried=0,
    ),
    # `kept` is the factor of decoupled decay.
    AdamVarUpdate=_Part(
        lambda weight, direction, rate, kept: weight * kept - direction * rate,
        "{0} * {3} - {1} * {2}",
        cost=3,
        carried=1,
    ),
)
