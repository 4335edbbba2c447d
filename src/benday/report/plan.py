"""The public face of a schedule."""

from benday.planning.schedule import Schedule
from benday.report.sizes import format_bytes


class Plan:
    """How one call uses memory."""

    def __init__(self, schedule: Schedule, state_bytes: int, threads: int) -> None:
        self._schedule = schedule
        fixed = schedule.scratch_bytes(threads)[1] + sum(buffer.size for buffer in schedule.constants())
        #: Everything a step needs but state: inputs, activations, gradients, folded constants and scratch.
        self.arena_bytes = schedule.arena_bytes + fixed
        #: The most bytes live at once in this order. No packing can beat it.
        self.lower_bound_bytes = schedule.lower_bound_bytes + fixed
        #: Weights and optimizer state.
        self.state_bytes = state_bytes
        self.total_bytes = self.state_bytes + self.arena_bytes

    def __str__(self) -> str:
        kernels = sum(entry.kind == "kernel" for entry in self._schedule.all_entries())
        return (
            f"{kernels} kernels; arena {format_bytes(self.arena_bytes)} (lower bound "
            f"{format_bytes(self.lower_bound_bytes)}), state {format_bytes(self.state_bytes)}, "
            f"total {format_bytes(self.total_bytes)}"
        )
