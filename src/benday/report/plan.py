"""`Plan`, the public view of a schedule."""

from collections import Counter
from collections.abc import Collection
from dataclasses import asdict
from functools import cached_property
from typing import Any

from benday.backends.commands import kernels_in
from benday.backends.executable import Executable
from benday.base.errors import InputError, suggest
from benday.base.files import PathLike, replacing
from benday.base.sizes import format_bytes
from benday.ir.graph import Graph, Tensor
from benday.ir.printer import format_graph
from benday.planning.schedule import LAUNCHED, Schedule
from benday.report.facts import Facts, Verdict
from benday.report.page import render_page
from benday.report.timeline import Timeline
from benday.training.step_spec import GRADIENT


class Plan:
    """How one step or run uses memory, and why. `Trainer.plan` and `Runner.plan` return it.

    Tensors are named as in the model, and gradients as `"grad:NAME"`.

    Attributes:
        total_bytes: The state and the arena together. A memory limit bounds this.
        state_bytes: The resident weights, large constants and the optimizer's state.
        arena_bytes: The inputs, activations, gradients, folded constants and each thread's scratch memory.
        lower_bound_bytes: The most bytes that are live at once in this order of kernels. No arena can be smaller.
        streams: Whether frozen weights stream: from their memory-mapped files, or to a GPU from the host.
        streamed_bytes: How many bytes of those weights are then not resident.
        copied_bytes: The bytes moved in one call by kernels that only copy.
        applied: How many times each pattern was applied, by its name.
    """

    def __init__(
        self,
        graph: Graph,
        schedule: Schedule,
        executable: Executable,
        in_place: bool,
        applied: Counter[str],
        names: Collection[str],
    ) -> None:
        self._graph, self._schedule, self._executable, self._model_names = graph, schedule, executable, names
        self._facts = [Facts(body, in_place) for body, _ in schedule.with_bodies()]
        self._constant_bytes = sum(buffer.size for buffer in schedule.constants()) - schedule.frozen_bytes()
        fixed = executable.scratch_bytes + self._constant_bytes
        self.arena_bytes = schedule.arena_bytes + fixed
        self.lower_bound_bytes = schedule.lower_bound_bytes + fixed
        self.total_bytes = executable.total_bytes
        self.streams = executable.streams
        self.streamed_bytes = executable.streamable_bytes if executable.streams else 0
        self.state_bytes = self.total_bytes - self.arena_bytes
        self.copied_bytes = sum(
            entry.copied_bytes * runs for body, runs in schedule.with_bodies() for entry in body.entries
        )
        self.applied = applied

    @cached_property
    def _tensors(self) -> dict[str, tuple[Facts, Tensor]]:
        """Each tensor by name, with the facts of its schedule.

        Where a name occurs in a region too, as under micro-batches, the first occurrence stands for it.
        """
        found: dict[str, tuple[Facts, Tensor]] = {}
        for facts in self._facts:
            for tensor in facts.schedule.accesses:
                for name in tensor.names:
                    found.setdefault(name, (facts, tensor))
        return found

    @cached_property
    def _timeline(self) -> Timeline:
        timeline = Timeline(dict(zip(self._schedule.launched(), self._executable.tasks, strict=True)))
        timeline.add(self._schedule)
        return timeline

    def _absence(self, name: str) -> str:
        """Return a sentence on why the plan lacks a tensor of the model. Raise if the model lacks it too."""
        if name.removeprefix(GRADIENT) not in self._model_names:
            raise InputError(f"The model has no tensor {name!r}. {suggest(name, self._tensors)}")
        return f"{name!r} is not in the plan: it was folded, a pattern removed it, or nothing needs it."

    def _find(self, tensor: str) -> tuple[Facts, Tensor]:
        name = str(getattr(tensor, "name", tensor))
        if name not in self._tensors:
            raise InputError(f"{self._absence(name)} Name it in outputs to keep it.")
        return self._tensors[name]

    def variant(self, tensor: str) -> str:
        """Return the variant of the tensor's op, such as "ReluInplace", if it really shares storage.

        Otherwise return the op's type.
        """
        facts, found = self._find(tensor)
        return facts.variant(found)

    def shares_storage(self, a: str, b: str) -> bool:
        """Whether the plan aliases the two tensors. Reusing a freed address does not count."""
        (facts, first), (other_facts, second) = self._find(a), self._find(b)
        return facts is other_facts and facts.share(first, second)

    def explain(self, tensor: str) -> str:
        """Describe the tensor's producer, kernel, storage and lifetime, and what became of each in-place request."""
        name = str(getattr(tensor, "name", tensor))
        if name not in self._tensors:
            return self._absence(name)
        facts, found = self._tensors[name]
        value = facts.schedule.accesses[found].value
        numbers = {entry: number for number, entry in enumerate(self._timeline.entries)}
        entries = facts.schedule.entries
        kernels = [numbers[entries[at]] for at in facts.makers.get(value, []) if entries[at] in numbers]
        source = found.producer.source if found.producer else None
        lines = [
            f"{name}: {found.type}, {format_bytes(found.size * found.dtype.itemsize)}",
            f"producer: {facts.variant(found)}" + (f" {source.name!r}, {source.scope.phase}" if source else ""),
            "kernel: " + ("; ".join(f"{n} ({' + '.join(self._timeline.steps[n].ops)})" for n in kernels) or "none"),
        ]
        if place := facts.place(found):
            buffer, access = place
            offset = buffer.address + access.offset * found.dtype.itemsize
            others = [other.name for other in buffer.values if other is not value]
            more = ", ..." if len(others) > 6 else ""
            shared = f", in one buffer with {', '.join(map(repr, others[:6]))}{more}" if others else ""
            lines.append(f"storage: {buffer.space}, at byte {offset:,}, strides {list(access.strides)}{shared}")
            first, last = facts.lifetime(value)
            alive = [numbers[entry] for entry in entries[first : last + 1] if entry in numbers]
            span = f"kernels {alive[0]} to {alive[-1]}" if alive else "between two kernels"
            lines.append(f"lifetime: {span if buffer.space == 'arena' else 'beyond this plan'}")
        else:
            lines += ["storage: none, it is never stored", "lifetime: within the kernels that use it"]
        return "\n  ".join([*lines, *(f"in-place request: {request}" for request in facts.requests(found))])

    def _requests(self) -> list[Verdict]:
        named = ((facts, tensor) for facts in self._facts for tensor in facts.schedule.accesses if tensor.names)
        return [request for facts, tensor in named for request in facts.requests(tensor)]

    def to_json(self) -> dict[str, Any]:
        """Return the plan as a dict for `json.dumps`.

        It has the sizes, `applied`, the `kernels`, the index of the `peak` among them, the `tensors`, and the in-place
        `requests`.
        """
        timeline = self._timeline
        sizes = ("arena_bytes", "lower_bound_bytes", "state_bytes", "total_bytes", "streamed_bytes", "copied_bytes")
        return {name: getattr(self, name) for name in sizes} | {
            "scratch_bytes": self._executable.scratch_bytes,
            "constant_bytes": self._constant_bytes,
            "applied": dict(self.applied),
            "peak": timeline.peak,
            "kernels": [
                asdict(step) | {"live_bytes": n} for step, n in zip(timeline.steps, timeline.live_bytes, strict=True)
            ],
            "tensors": [asdict(block) for block in timeline.blocks],
            "requests": [asdict(request) for request in self._requests()],
        }

    def ir(self) -> str:
        """Return the graph as text, after autodiff, patterns and decomposition, and before fusion."""
        return format_graph(self._graph)

    def source(self) -> str:
        """Return the source of each distinct kernel, in C or CUDA C++, headed by its launches' numbers and its ops."""
        launches: dict[int, list[int]] = {}
        for launch, source in kernels_in(self._executable.commands.tolist()):
            launches.setdefault(source, []).append(launch)
        numbers = [number for number, step in enumerate(self._timeline.steps) if step.kind in LAUNCHED]
        parts = []
        for index, text in enumerate(self._executable.sources):
            kernels = [numbers[launch] for launch in launches[index]]
            ops = " + ".join(self._timeline.steps[kernels[0]].ops)
            parts.append(f"// Kernel {', '.join(map(str, kernels))}: {ops}\n{text.rstrip()}")
        return "\n\n".join(parts)

    def save_html(self, path: PathLike) -> None:
        """Write the report, as one self-contained page."""
        with replacing(path) as file:
            file.write(render_page(self.to_json()).encode())

    def __str__(self) -> str:
        outcomes = Counter(request.outcome for request in self._requests())
        rows = {
            "Total": format_bytes(self.total_bytes),
            "State": format_bytes(self.state_bytes)
            + (f", and {format_bytes(self.streamed_bytes)} more is streamed" if self.streams else ""),
            "Arena": f"{format_bytes(self.arena_bytes)} (lower bound {format_bytes(self.lower_bound_bytes)})",
            "Copied": format_bytes(self.copied_bytes),
            "Kernels": sum(entry.kind == "kernel" for entry in self._schedule.all_entries()),
            "In place": ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()) or "no requests",
            "Patterns": ", ".join(f"{name} x{count}" for name, count in self.applied.most_common()) or "none applied",
        }
        return "\n".join(f"{title:10}{text}" for title, text in rows.items())
