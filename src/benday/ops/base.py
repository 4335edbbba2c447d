"""What survives decomposition, beside `Iota`: views, which become accesses, and primitives, which become nodes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter

from benday.ir.access import Access
from benday.ir.definition import Definition
from benday.ir.graph import Op, Tensor
from benday.ir.layout_preferences import LayoutPreference
from benday.ir.nodes import Node
from benday.ir.types import DType, RuleError


class View(Definition, ABC):
    """An op that only changes how its input is read. It lowers to an access, and needs no kernel."""

    magnitude = "following"
    carried = 0
    is_view = True
    overwritable = (0,)

    @abstractmethod
    def view(self, op: Op, access: Access) -> Access | None:
        """Return the output as an access to the input, or None if that must first be copied to row-major order."""


class Primitive(Definition, ABC):
    """An op that lowers directly to the nodes of `ir/nodes.py`."""

    #: The kinds of value that its nodes can read. Lowering stores an operand of another kind first.
    readable: tuple[str, ...] = ("memory", "literal", "index")
    #: Whether its nodes can store a float32 result in 16 bits.
    can_lower_precision = True

    @abstractmethod
    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        """Return the nodes that compute `writes`. If all are empty, only an op with an effect is lowered."""

    def order(self, op: Op, reads: Sequence[Access], output: int) -> list[int]:
        """Return the order in memory, outermost axis first, in which an output is cheapest to write."""
        return list(range(op.outputs[output].rank))

    def overwritten(self, op: Op) -> Sequence[int]:
        """Return the positions of the inputs that the op changes in place.

        Lowering gives it a copy of each, which planning may elide.
        """
        return ()

    def passed_layout_preferences(
        self, op: Op, layout_preferences: Mapping[Tensor, LayoutPreference]
    ) -> Iterable[tuple[Tensor, LayoutPreference | None]]:
        return [
            (op.inputs[position], layout_preferences.get(op.outputs[position])) for position in self.overwritten(op)
        ]


def follow_layout(rank: int, reads: Sequence[Access]) -> list[int]:
    """Return the axis order in memory of the largest read that has `rank` axes."""
    candidates = [read for read in reads if read.in_memory and len(read.shape) == rank]
    return max(candidates, key=attrgetter("footprint")).order if candidates else list(range(rank))


def common_dtype(tensors: Sequence[Tensor]) -> DType:
    dtype = tensors[0].dtype
    for tensor in tensors:
        if tensor.dtype != dtype:
            names = dict.fromkeys(operand.dtype.name for operand in tensors)
            raise RuleError(f"its operands must have one type, not {' and '.join(names)}")
    return dtype
