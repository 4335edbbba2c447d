"""An executable as the library runs it: between kernels that copy the caller's arrays in and out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from benday.backends.codegen.c_source import function_body
from benday.backends.commands import kernel_words
from benday.backends.cpu.series import copying_kernel
from benday.backends.cpu.standalone.constants import Constants
from benday.backends.executable import Executable, Place
from benday.ir.types import FLOAT32, FLOAT64, Array, DType


class Part(NamedTuple):
    """A run of command words, and the caller's array that they work on."""

    pointer: str  # the C expression of the caller's array
    words: list[int]


@dataclass
class Program:
    """An executable's commands, with the copies before and after them that make one function of the library."""

    executable: Executable
    sources: list[str] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    bases: list[str] = field(default_factory=list)

    @staticmethod
    def of(executable: Executable, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> "Program":
        """Return the program for an executable.

        `inputs` and `outputs` map each tensor to its member of the caller's struct.
        """
        program = Program(executable, list(executable.sources))
        for feed, place in executable.inputs:
            if feed.source == "batch":
                program._copy(f"batch->{inputs[feed.name]}", place, place.dtype, inwards=True)
            else:
                pointer = (
                    "coefficients" if feed.source == "coefficients" else f"&(const f64){{{float(executable.terms)!r}}}"
                )
                program._copy(pointer, place, FLOAT64, inwards=True)
        program.parts.append(Part("arena", executable.commands.tolist()))
        for name, place in executable.results.items():
            pointer, dtype = (f"outputs->{outputs[name]}", place.dtype) if outputs else ("loss", FLOAT32)
            program._copy(pointer, place, dtype, inwards=False)
        return program

    def _copy(self, pointer: str, place: Place, dtype: DType, inwards: bool) -> None:
        if place.size:
            procedure, addresses = copying_kernel(place, dtype, self.executable.base_count, inwards)
            words = kernel_words(len(self.sources), procedure.tasks, 0, addresses, procedure.arguments)
            self.sources.append(function_body(procedure))
            self.parts.append(Part(pointer, words))

    def place_constants(self, constants: Constants, borrow: Callable[[str], Array]) -> None:
        """Place the executable's read-only arrays in `constants`, and record their addresses.

        `borrow` gives the bytes of a frozen weight or a large constant.
        """
        self.bases = ["0"] * (self.executable.base_count + 1)  # the last is the caller's array
        for base, content in self.executable.constants.items():
            self.bases[base] = constants.address(content.tobytes(), content)
        for base, (name, offset, _) in self.executable.borrowed.items():
            self.bases[base] = f"{constants.address(name, borrow(name))} + {offset}"

    @property
    def words(self) -> list[int]:
        return [word for part in self.parts for word in part.words]

    @property
    def starts(self) -> list[int]:
        return list(accumulate((len(part.words) for part in self.parts), initial=0))
