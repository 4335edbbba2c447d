"""What every op type must say about itself, and the table of op types."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from benday.ir.layout_preferences import LayoutPreference
from benday.ir.target import Target
from benday.ir.types import Array, Type

if TYPE_CHECKING:
    from benday.ir.graph import Op, Tensor

Attributes = Mapping[str, Any]
Gradients = Sequence["Tensor | None"]
Sweep = Callable[[Sequence["Tensor"], Gradients, Sequence["Tensor"]], Gradients]
#: How large an op's results are, which decides whether 16 bits can hold them:
#: "any", so they stay in float32; "moderate", whatever the operands are; "following" the operands that are computed;
#: or "passed on" from any operand, which may be a mask of -3.4e38.
Magnitude = Literal["any", "moderate", "following", "passed on"]
LARGEST_MODERATE = 1000


@dataclass(slots=True)
class Backward:
    """What a gradient rule is given besides its op."""

    gradients: Gradients  # one per output; None is a symbolic zero
    wanted: Sequence[bool]  # one per input
    sweep: Sweep  # (outputs, their gradients, sources) to the sources' gradients, for rules that hold a region

    @property
    def gradient(self) -> Tensor:
        """The gradient of the first output, for ops in which no other output has one."""
        assert self.gradients[0] is not None
        return self.gradients[0]


class Definition:
    """One op type. A composite overrides `decompose`; a primitive has a reference and a lowering instead.

    The rest are traits. The planner asks for those rather than for names, and each default is the safe answer.
    """

    #: If set, files have an op of this name in that domain, with the same operands and attributes.
    domain: str | None = None
    is_view = False
    #: It only changes the element type.
    is_conversion = False
    #: Each operand becomes a part of its output, and so can be made there.
    holds_operands = False
    #: Its decomposition pads an operand. That copy is stored in the operand's own type.
    pads_operands = False
    #: It runs even if nothing reads its output.
    has_effect = False
    #: All ranks take part in it.
    is_collective = False
    #: Whether a small one of constants may become a constant.
    can_fold = True
    #: Whether two equal ones may become one.
    can_merge = True
    #: Whether the backward pass may compute it again instead of keeping its output.
    can_repeat = True
    #: Whether the backward pass always does so, for its output and for what follows from that without a product.
    is_always_recomputed = False
    #: The operands whose storage its output can take. With two, the variants are called Lhs and Rhs.
    overwritable: tuple[int, ...] = ()
    magnitude: Magnitude = "any"
    #: It treats all positions alike, but for those along the axes in its attribute `axis` or `axes`.
    is_row_wise = False
    #: The operand whose value it passes on, which searches follow. In an optimizer's op, the one from the gradient.
    carried: int | None = None

    def magnitude_of(self, op: Op) -> Magnitude:
        return self.magnitude

    def carried_operand(self, op: Op) -> int | None:
        return self.carried

    def member(self, op: Op, operand: Tensor) -> tuple[object, Literal["enters", "leaves"]] | None:
        """If the op puts the operand into a bucket of several tensors or takes one out, return which member and way."""
        return None

    def multiplies(self, op: Op) -> float:
        """Return how many multiplications its products make. Any other op is taken to cost what it reads and writes."""
        return 0

    def returns_operand(self, op: Op, position: int) -> bool:
        """Return whether the output equals the operand at `position`, given that they have the same type."""
        return False

    def passed_layout_preferences(
        self, op: Op, layout_preferences: Mapping[Tensor, LayoutPreference]
    ) -> Iterable[tuple[Tensor, LayoutPreference | None]]:
        """Return the layout preferences for its operands, given those for its outputs."""
        return ()

    def folds_for_free(self, op: Op) -> bool:
        """Return whether, on constant inputs, its reference returns a NumPy view."""
        return self.is_view

    def variant_names(self, op_type: str) -> list[str]:
        return list(_variants(self.overwritable, op_type).values())

    def variants_of(self, op: Op) -> Mapping[int, str]:
        """Return the names of its in-place variants, by the operand that each overwrites or aliases."""
        return _variants(self.overwritable, op.type)

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        """Return the types of the outputs, or raise a `RuleError`. The default is the type of the first input."""
        return [inputs[0].type]

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array] | None:
        """Compute the outputs in NumPy. None means that the decomposition is the reference."""
        return None

    def gradient(self, op: Op, backward: Backward) -> Gradients | None:
        """Return the gradients of the leading inputs. None means that the decomposition is differentiated."""
        return None

    def decompose(self, op: Op) -> Sequence[Tensor] | None:
        """Return the outputs, built from simpler ops. None means that the op is lowered as it is."""
        return None

    def decompose_for(self, op: Op, target: Target) -> Sequence[Tensor] | None:
        """Return the decomposition that is compiled, for an op that has a better one on some targets or shapes."""
        return self.decompose(op)


@cache
def _variants(overwritable: tuple[int, ...], op_type: str) -> Mapping[int, str]:
    sides = ("Lhs", "Rhs") if len(overwritable) == 2 else ("",) * len(overwritable)
    return {position: f"{op_type}{side}Inplace" for position, side in zip(overwritable, sides, strict=True)}


DEFINITIONS: dict[str, Definition] = {}

_Class = TypeVar("_Class", bound=type[Definition])


def register(definition: _Class) -> _Class:
    """Add an op type under its class's name."""
    DEFINITIONS[definition.__name__] = definition()
    return definition
