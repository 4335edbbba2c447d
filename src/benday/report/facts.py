"""What a schedule says about the user's tensors and ops. A label is read off the storage, so it is always true."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from benday.ir.access import Access, Value
from benday.ir.graph import Op, Tensor
from benday.planning.inplace import DEFAULT_PRIORITY, Decision
from benday.planning.schedule import Schedule
from benday.planning.storage import Buffer, intersect

Outcome = Literal["granted", "fused away", "forbidden", "refused"]


@dataclass(frozen=True, slots=True)
class Verdict:
    """What became of one in-place variant of an op, for one operand."""

    tensor: str
    variant: str
    operand: str
    priority: float
    is_default: bool
    outcome: Outcome
    reason: str

    def __str__(self) -> str:
        priority = f"{'default ' if self.is_default else ''}priority {self.priority:g}"
        return f"{self.variant} on {self.operand!r} ({priority}): {self.outcome}{self.reason and ': '}{self.reason}"


@dataclass
class Facts:
    """Answers questions about tensors' storage in one schedule: the step's own, or that of a region within it."""

    schedule: Schedule
    in_place: bool  # whether that pass ran

    @cached_property
    def makers(self) -> dict[Value, list[int]]:
        """The entries that compute each value, whether or not they store it."""
        found: dict[Value, list[int]] = {}
        for position, entry in enumerate(self.schedule.entries):
            for value in dict.fromkeys(write.value for node in entry.nodes for write in node.writes):
                found.setdefault(value, []).append(position)
        return found

    @cached_property
    def _last_reads(self) -> dict[Value, int]:
        return {read.logical.value: at for at, entry in enumerate(self.schedule.entries) for read in entry.reads}

    @cached_property
    def _decisions(self) -> dict[tuple[Op, str], list[Decision]]:
        found: dict[tuple[Op, str], list[Decision]] = {}
        for decision in self.schedule.decisions:
            found.setdefault((decision.op, decision.variant), []).append(decision)
        return found

    def lifetime(self, value: Value) -> tuple[int, int]:
        first = self.makers.get(value, [0])[0]
        return first, self._last_reads.get(value, first)

    def place(self, tensor: Tensor) -> tuple[Buffer, Access] | None:
        """Return the tensor's buffer and its access there, or None if it is never in memory."""
        access = self.schedule.accesses.get(tensor)
        home = self.schedule.homes.get(access.value) if access and access.size else None
        return (home.buffer, home.locate(access) or home.place) if access and home else None

    def share(self, first: Tensor, second: Tensor) -> bool:
        ours, theirs = self.place(first), self.place(second)
        return bool(ours and theirs and ours[0] is theirs[0] and intersect(ours[1], theirs[1]))

    def requests(self, result: Tensor) -> Iterator[Verdict]:
        """Yield a verdict on each in-place request of the op that makes `result`.

        They are those that the user made, and the default ones that were not hopeless from the start.
        """
        op = result.producer.source if result.producer else None
        if op is None or result.type != op.output.type or not result.size:
            return
        placed: set[Tensor] = set()
        for position, variant in op.definition.variants_of(op).items():
            operand, given_priority = op.inputs[position], op.priorities.get(variant)
            is_part = op.definition.holds_operands or op.definition.is_view
            if given_priority is None and (operand.value is not None or (operand.size != result.size and not is_part)):
                continue
            if given_priority is not None and given_priority <= 0:
                outcome: tuple[Outcome, str] = "forbidden", "its priority is zero or less"
            elif operand in placed:
                outcome = "refused", "it is an operand twice, and a value has one home"
            elif self.share(operand, result):
                outcome = "granted", ""
                placed.add(operand)
            else:
                outcome = self._why_not(op, variant, operand, result)
            priority = DEFAULT_PRIORITY if given_priority is None else given_priority
            yield Verdict(result.name, variant, operand.name, priority, given_priority is None, *outcome)

    def _why_not(self, op: Op, variant: str, operand: Tensor, result: Tensor) -> tuple[Outcome, str]:
        decisions = self._decisions.get((op, variant), [])
        access = self.schedule.accesses.get(operand)
        if operand.value is not None:
            return "refused", "it is a constant"
        if not operand.size:
            return "refused", "it is empty"
        if access is None or not self.place(operand) or not self.place(result):
            absent = result if self.place(operand) else operand
            instead = "".join(
                f"; its kernel overwrites {decision.operand.name!r}" for decision in decisions if not decision.refusal
            )
            return "fused away", f"{absent.name!r} is never stored{instead}"
        if op.definition.is_view:
            return "refused", "strides cannot express it, so it is a copy"
        if not self.in_place:
            return "refused", "InPlace is off"
        if refusal := next(
            (decision.refusal for decision in decisions if decision.operand is access.value and decision.refusal), None
        ):
            return "refused", refusal
        if self.makers.get(access.value) == self.makers.get(self.schedule.accesses[result].value):
            return "refused", "one kernel stores both, since both are needed afterwards"
        if access.footprint != result.size:
            return "refused", "it is broadcast, so it is smaller than the result"
        return "refused", "the op's kernels do not read it element for element as they write the result"

    def variant(self, tensor: Tensor) -> str:
        if not tensor.producer:
            return "Constant" if tensor.value is not None else "Parameter" if tensor.is_parameter else "Input"
        granted = [request for request in self.requests(tensor) if request.outcome == "granted"]
        return max(granted, key=lambda verdict: verdict.priority).variant if granted else tensor.producer.source.type
