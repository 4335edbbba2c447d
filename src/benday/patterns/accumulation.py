"""Rules that add partial gradients straight into their total, so that only one tensor of its size is ever alive."""

from benday.ir.graph import Op, Tensor
from benday.ir.traversal import find_producers
from benday.ops.arrays.contraction import PRODUCTS
from benday.ops.compose import transpose
from benday.patterns.matching import only_from
from benday.patterns.rule import Replacement, Rule
from benday.patterns.simplification import PadSum


def _is_plain_addition(op: Op) -> bool:
    if op.type == "Accumulate":
        return not op.attributes and all(operand.uniform_value == 1 for operand in op.inputs[2:])
    return op.type == "Sum"


def _terms(op: Op) -> tuple[list[Tensor], list[Tensor]] | None:
    """Return the running total, if the op has one, and the terms added to it.

    Return None unless the op is a sum of gradients.
    """
    if op.scope.phase != "backward" or not _is_plain_addition(op):
        return None
    running, terms = ([], op.inputs) if op.type == "Sum" else (op.inputs[:1], op.inputs[1:2])
    if running and (inner := only_from(terms[0], "Sum")):
        terms = inner.inputs
    return (running, list(terms)) if all(tensor.type == op.output.type for tensor in (*running, *terms)) else None


def _belongs_to_accumulation(op: Op) -> bool:
    """Return whether the op is a Sum that is rewritten together with the accumulator that it is added to."""
    readers = [reader for reader, _ in op.output.uses]
    return op.type == "Sum" and len(readers) == 1 and readers[0].type == "Accumulate" and bool(_terms(readers[0]))


def _add(running: Tensor, term: Tensor) -> Tensor:
    """Add a term to the running total right after the term is made, so that it need not wait for the others."""
    scope = running.graph.scope
    with running.graph.scoped(scope._replace(position=term.producer.scope.position) if term.producer else scope):
        return running.apply("Accumulate", term, 1, 1)


class InitAccumulate(Replacement):
    """A sum of gradients becomes a chain of additions that starts from an Init, or from the micro-batches' total.

    An Init has no storage: the first term takes its place, so there is no zero fill and the total has that term's
    layout. Each later term is a product whose epilogue adds it in place.
    """

    roots = ("Sum", "Accumulate")

    def replacement(self, op: Op) -> Tensor | None:
        running, terms = _terms(op) or ([], [])
        if len(terms) < (2 if running else 3) or _belongs_to_accumulation(op):
            return None
        total = running[0] if running else op.graph.emit("Init", shape=op.output.shape, dtype=op.output.dtype)
        for term in sorted(terms, key=lambda tensor: (tensor.producer.scope.position or 0) if tensor.producer else -1):
            total = _add(total, term)
        return total


def _scatter_into_zeros(term: Tensor) -> tuple[Op, tuple[int, ...]] | None:
    """If the term is the gradient of a Gather, return its scatter and the permutation that it went through."""
    moved = only_from(term, "Transpose")
    scatter = only_from(moved.inputs[0] if moved else term, "ScatterAdd")
    if scatter is None or scatter.inputs[0].uniform_value != 0:
        return None
    return scatter, moved.attributes["perm"] if moved else tuple(range(term.rank))


class ScatterIntoSum(Replacement):
    """A Gather's gradient is scattered into the sum of the other terms, and never made dense by itself."""

    roots = ("Sum", "Accumulate")
    is_for_tied_weights = False

    def replacement(self, op: Op) -> Tensor | None:
        running, terms = _terms(op) or ([], [])
        scatters = {term: found for term in terms if terms.count(term) == 1 and (found := _scatter_into_zeros(term))}
        dense = [term for term in terms if term not in scatters]
        if not scatters or _belongs_to_accumulation(op):
            return None
        if any(find_producers(term, PRODUCTS) for term in dense) != self.is_for_tied_weights:
            return None
        if dense:
            total = op.graph.emit("Sum", *dense) if len(dense) > 1 else dense[0]
            total = _add(running[0], total) if running else total
        else:
            total = running[0] if running else next(iter(scatters))
            scatters.pop(total, None)
        for scatter, permutation in scatters.values():
            target = transpose(total, map(permutation.index, range(total.rank)))
            total = transpose(target.apply("ScatterAdd", *scatter.inputs[1:], **scatter.attributes), permutation)
        return total


class TiedGather(ScatterIntoSum):
    """`ScatterIntoSum` for a table that is also an output head.

    Its gradient goes into the buffer that the head's gradient fills.
    """

    is_for_tied_weights = True


RULES: list[Rule] = [PadSum(), TiedGather(), ScatterIntoSum(), InitAccumulate()]
