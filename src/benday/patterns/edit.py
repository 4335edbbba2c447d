"""One application of a pattern. All changes go through it, so no rule has to carry names or priorities itself."""

from collections.abc import Mapping, Sequence

from benday.ir.graph import Graph, Op, Tensor
from benday.ir.target import Target
from benday.ir.types import require
from benday.ir.variants import checked_priorities


class Edit:
    """The changes that one application of a rule makes to a graph."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph, self.target = graph, target
        self._mark = self.graph.mark()
        self.changed: list[Op] = []  # the ops whose operands, readers or priorities are not what they were
        self._replaced: list[Op] = []

    def made(self) -> list[Op]:
        return self.graph.ops_since(self._mark)

    def replace(self, op: Op, tensors: Sequence[Tensor]) -> None:
        """Make the readers of the op's outputs read `tensors` instead.

        Outputs that nothing reads may be left out. Ops made by this edit go on reading the old ones.
        """
        require(
            op in self.graph.ops and op not in self._replaced, f"{op!r} is not in the graph, or was replaced already"
        )
        needed = max((position + 1 for position, output in enumerate(op.outputs) if output.uses), default=0)
        require(needed <= len(tensors) <= len(op.outputs), f"it gave {len(tensors)} tensors for {needed} output(s)")
        made = set(self.made())
        for old, new in zip(op.outputs, tensors, strict=False):
            require(new.graph is self.graph, f"{new!r} is from another graph")
            require(new.type == old.type, f"it changes the shape or type of {old.name!r} from {old.type} to {new.type}")
            if new is old:
                continue
            for reader, position in list(old.uses):
                if reader not in made:
                    reader.set_input(position, new)
                    self.changed.append(reader)
            new.names, old.names = new.names + old.names, []
            new.inherit(old)
            if new.producer in made and new.producer and not new.producer.priorities:
                new.producer.priorities = _carried_priorities(op, new.producer)
            self._replaced.append(op)

    def reroute(self, reader: Op, position: int, tensor: Tensor) -> None:
        """Replace one operand of one op by an equal tensor."""
        old = reader.inputs[position]
        require(tensor.type == old.type, f"it changes {old.name!r} from {old.type} to {tensor.type}")
        reader.set_input(position, tensor)
        self.changed.append(reader)
        self._replaced += [old.producer] if old.producer else []

    def prefer_inplace(self, op: Op, priorities: Mapping[str, float]) -> None:
        merged = op.priorities | checked_priorities(repr(op), op.definition.variants_of(op).values(), priorities)
        if merged != op.priorities:
            op.priorities = merged
            self.changed.append(op)

    def finish(self) -> list[Op]:
        """Remove what has become unread. Return the new ops that remain."""
        made = self.graph.ops_since(self._mark)
        if not made and not self._replaced:
            return []
        self.changed += [operand.producer for op in self._replaced for operand in op.inputs if operand.producer]
        self.graph.prune([*self._replaced, *made])
        return [op for op in made if op in self.graph.ops]

    @property
    def is_empty(self) -> bool:
        return not self.changed and not self._replaced


def _carried_priorities(old: Op, new: Op) -> dict[str, float]:
    """Return the old op's in-place priorities under the new op's variant names.

    A priority follows its operand if the new op reads that too, and else its position.
    """
    theirs, carried = new.definition.variants_of(new), {}
    for position, variant in old.definition.variants_of(old).items():
        same = [i for i in (position, *theirs) if i in theirs and new.inputs[i] is old.inputs[position]]
        if variant in old.priorities and (target := next(iter(same), position)) in theirs:
            carried[theirs[target]] = old.priorities[variant]
    return carried
