"""What every op type must say about itself, and the table of op types."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from benday.ir.target import Target
from benday.ir.types import Array, Type

if TYPE_CHECKING:
    from benday.ir.graph import Op, Tensor

Attributes = Mapping[str, Any]
Gradients = Sequence["Tensor | None"]
Sweep = Callable[[Sequence["Tensor"], Gradients, Sequence["Tensor"]], Gradients]


@dataclass(frozen=True, slots=True)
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
    """One op type. A composite overrides `decompose`; a primitive has a reference and a lowering instead."""

    is_view = False
    #: Its regions are patterns for its decomposition to copy at other shapes, so no rule may change them.
    holds_templates = False
    #: The operands whose storage its output can take. With two, the variants are called Lhs and Rhs.
    overwritable: tuple[int, ...] = ()

    def folds_for_free(self, op: Op) -> bool:
        """Whether, on constant inputs, its reference returns a NumPy view."""
        return self.is_view

    def variant_names(self, op_type: str) -> list[str]:
        sides = ("Lhs", "Rhs") if len(self.overwritable) == 2 else ("",) * len(self.overwritable)
        return [f"{op_type}{side}Inplace" for side in sides]

    def variants_of(self, op: Op) -> Mapping[int, str]:
        """The names of its in-place variants, by the operand that each overwrites or aliases."""
        return dict(zip(self.overwritable, self.variant_names(op.type), strict=True))

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        """The types of the outputs, or a `RuleError`. By default, that of the first input."""
        return [inputs[0].type]

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array] | None:
        """The outputs in NumPy. None means that the decomposition is the reference."""
        return None

    def gradient(self, op: Op, backward: Backward) -> Gradients | None:
        """The gradients of the leading inputs. None means that the decomposition is differentiated."""
        return None

    def decompose(self, op: Op) -> Sequence[Tensor] | None:
        """The outputs, built from simpler ops. None means that the op is lowered as it is."""
        return None

    def decompose_for(self, op: Op, target: Target) -> Sequence[Tensor] | None:
        """The decomposition that is compiled, for an op that has a better one on some targets or shapes."""
        return self.decompose(op)


DEFINITIONS: dict[str, Definition] = {}

_Class = TypeVar("_Class", bound=type[Definition])


def register(definition: _Class) -> _Class:
    """Add an op type under its class's name."""
    DEFINITIONS[definition.__name__] = definition()
    return definition
