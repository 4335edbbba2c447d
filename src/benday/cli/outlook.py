"""The part of `benday plan` that says what fits this machine, and how long a step takes on it."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from benday.backends.cpu.backend import CpuBackend
from benday.base.errors import ToolchainError
from benday.base.progress import activity, format_duration
from benday.base.sizes import ceil_divide, format_bytes
from benday.base.system import available_bytes
from benday.report.workload import workload_of
from benday.runtime.batches import Batch
from benday.runtime.compiling.pipeline import Compiled
from benday.runtime.engine import Engine
from benday.runtime.speed import measured_speed
from benday.training.step_spec import EntryPoint

#: What a process holds beside its plan: Python, the libraries, the model's description and a tokenizer.
PROCESS_BYTES = 200 << 20
DESCRIPTIONS = {
    "resident": "all in memory",
    "streamed": "frozen weights streamed",
    "limited": "within the limit",
    "smallest": "the smallest plan",
}


@dataclass(frozen=True)
class Way:
    """One way to run the call."""

    name: str  # a key of `DESCRIPTIONS`
    total_bytes: int
    seconds: float | None  # estimated; None for a GPU, or without a C compiler
    fits: bool | None  # None for a GPU, which need not be in this machine


class Outlook:
    """The ways to run a call, from the fastest to the smallest."""

    def __init__(self, engine: Engine, entry_point: EntryPoint, batch: Batch) -> None:
        with activity("Looking for the smallest plan"):
            arrays = self._arrays = engine.validator.arrays(entry_point, batch)
            plain, planned, smallest = engine.compiler.alternatives(entry_point, arrays)
        backend, self._speed = engine.compiler.backend, None
        self._noun = "step" if entry_point.purpose == "step" else "run"
        self._available = available_bytes() if isinstance(backend, CpuBackend) else None
        if isinstance(backend, CpuBackend):
            with suppress(ToolchainError):  # a plan needs no compiler
                self._speed = measured_speed(backend)

        self.ways = [self._way("resident", plain, plain.executable.total_bytes)]
        for name, compiled, executable in (
            ("streamed", plain, plain.executable.streaming()),
            ("limited", planned, planned.executable),
            ("smallest", smallest, smallest.executable),
        ):
            if executable.total_bytes < self.ways[-1].total_bytes:
                self.ways.append(self._way(name, compiled, executable.total_bytes))
        self._planned = self._way("limited", planned, planned.executable.total_bytes)
        self._streamed_bytes = plain.executable.streamable_bytes

    def _way(self, name: str, compiled: Compiled, total_bytes: int) -> Way:
        fed = zip(compiled.program.feeds, compiled.program.graph.inputs, strict=True)
        known = {tensor: self._arrays[feed.name] for feed, tensor in fed if feed.source == "batch"}
        seconds = self._speed.seconds_for(workload_of(compiled.schedule, known)) if self._speed else None
        fits = None if self._available is None else total_bytes + PROCESS_BYTES <= self._available
        return Way(name, total_bytes, seconds, fits)

    def to_json(self) -> dict[str, Any]:
        return {
            "estimated_seconds": self._planned.seconds,
            "available_bytes": self._available,
            "ways": list(map(asdict, self.ways)),
        }

    def __str__(self) -> str:
        lines = []
        for way in self.ways:
            time = "" if way.seconds is None else f"about {_rounded(way.seconds)} a {self._noun}"
            verdict = {None: "", True: "fits", False: "does not fit"}[way.fits]
            lines.append(
                f"{DESCRIPTIONS[way.name].capitalize():25}{format_bytes(way.total_bytes):>11}  {time:24}{verdict}"
            )
        return "\n".join([*map(str.rstrip, lines), *self._advice()])

    def _advice(self) -> list[str]:
        resident, smallest = self.ways[0], self.ways[-1]
        advice = []
        if self._available is not None:
            advice.append(f"This machine has {format_bytes(self._available)} available.")
        if smallest.fits is False:
            advice.append("No plan fits that. Use a smaller batch, --micro-batches, --lora or --base-bits.")
        elif resident.fits is False:
            advice.append(f"A {self._noun} shrinks by itself to fit that.")
            if self._streamed_bytes:
                advice.append(f"Each pass then also reads up to {format_bytes(self._streamed_bytes)} from the disk.")
        if smallest is not resident:
            advice.append(f"The lowest --memory-limit is {ceil_divide(smallest.total_bytes, 1 << 20)}MiB.")
        return [" ".join(advice)] if advice else []


def _rounded(seconds: float) -> str:
    """Return an estimate to two digits, which is more than it is good for."""
    if seconds >= 99:
        return format_duration(seconds)
    return f"{seconds:.2g} s" if seconds >= 0.099 else f"{seconds * 1e3:.2g} ms"
