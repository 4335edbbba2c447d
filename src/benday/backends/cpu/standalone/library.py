"""Writes the sources, the header and the Makefile. docs/guides/c-export.md describes them."""

import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import jinja2

from benday.backends.codegen.c_source import function_source, stored_type
from benday.backends.cpu.compilers import SEMANTIC_FLAGS
from benday.backends.cpu.cores import CORE_MACROS, summed_type
from benday.backends.cpu.headers import headers_for
from benday.backends.cpu.standalone.constants import Constants
from benday.backends.cpu.standalone.program import Program
from benday.backends.cpu.standalone.targets import PROCESSORS
from benday.backends.cpu.standalone.text import ROW_BYTES, identifiers, pasted, string_literal
from benday.backends.executable import Executable, Place
from benday.ir.types import BOOL, FLOAT32, FLOAT64, Array, DType, is_float
from benday.training.step_spec import STEPS

#: Each core's element type, and the macro that chooses it.
CORES = {stored_type(core): (stored_type(summed_type(core)), macro) for core, macro in CORE_MACROS.items()}
#: The members of a core's table, with the file of each that is not in matmul.h.
ROUTINES = {"pack": "", "multiply": "", "complete": "", "attention": "attention.h", "decode": "blocks.h"}


def c_type(dtype: DType) -> str:
    """Return the C type of `dtype` in the library's header. A 16-bit float is given as its bits."""
    named = {BOOL: "bool", FLOAT32: "float", FLOAT64: "double"}
    return named.get(dtype) or f"{'int' if dtype.kind == 'i' else 'uint'}{8 * dtype.itemsize}_t"


def _wrapped(items: Iterable[object]) -> str:
    return textwrap.indent(textwrap.fill(", ".join(map(str, items)), 116, break_on_hyphens=False), "    ")


def _word(number: int) -> str:
    """Return a 64-bit integer as C. The lowest has no literal."""
    return "INT64_MIN" if number == -(2**63) else str(number)


@dataclass
class Library:
    """All that an exported C library is made of. `write` renders it into a folder."""

    name: str
    target: str
    threads: int
    #: By the function that runs each: "step", "evaluate" and perhaps "predict".
    executables: Mapping[str, Executable]
    #: The model's inputs in its own order, and the labels. A C program may fill a struct by position.
    input_order: Sequence[str]
    #: The inputs that may hold infinities and NaN.
    unchecked: Sequence[str]
    #: The C for each of the optimizer's numbers, from `rate` and `step`.
    coefficients: Sequence[str]
    learning_rate: float
    #: The state's first bytes, where its tensors begin, and its size.
    signature: bytes
    state_start: int
    state_bytes: int

    @cached_property
    def inputs(self) -> dict[str, Place]:
        feeds = (pair for executable in self.executables.values() for pair in executable.inputs)
        read = {feed.name: place for feed, place in feeds if feed.source == "batch"}
        return {name: read[name] for name in (*self.input_order, *read) if name in read}

    @cached_property
    def outputs(self) -> dict[str, Place]:
        return self.executables["predict"].results if "predict" in self.executables else {}

    @property
    def arena_bytes(self) -> int:
        alignment = PROCESSORS[self.target].target.alignment
        return max(
            alignment,
            *(executable.arena_bytes + -executable.arena_bytes % alignment for executable in self.executables.values()),
        )

    def write(self, folder: Path, borrow: Callable[[str], Array]) -> list[str]:
        """Write the library into `folder`, and return the files that `make` will add.

        `borrow` gives the bytes of a frozen weight or a large constant.
        """
        name, processor = self.name, PROCESSORS[self.target]
        members, output_members = identifiers(list(self.inputs)), identifiers(list(self.outputs))
        constants, programs = Constants(name, processor.target.alignment), {}
        for function, executable in self.executables.items():
            programs[function] = Program.of(executable, members, output_members if function == "predict" else {})
            programs[function].place_constants(constants, borrow)
        constants.write(folder)
        sources = dict.fromkeys(source for program in programs.values() for source in program.sources)
        kernels = {source: f"kernel{number}" for number, source in enumerate(sources)}
        calls = set(re.findall(r"worker->core_(\w+)->(\w+)", "".join(sources)))
        cores = {core: CORES[core] for core in CORES if any(core == called for called, _ in calls)}
        failures = (failure for executable in self.executables.values() for failure in executable.failures.values())
        stems = [name, f"{name}_kernels", *(f"{name}_core_{core}" for core in cores), *constants.symbols]

        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__ or "", "templates"),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        environment.filters |= {"c_type": c_type, "literal": string_literal, "wrapped": _wrapped, "word": _word}
        environment.tests["floating"] = is_float
        environment.globals |= {"library": self, "name": name, "NAME": name.upper(), "processor": processor}
        environment.globals |= {"pasted": pasted, "programs": programs, "cores": cores}

        def render(template: str, file: str, **given: object) -> None:
            (folder / file).write_bytes(environment.get_template(template).render(given).encode())

        checks = list(dict.fromkeys(failure.general for failure in failures if not failure.is_non_finite))
        render("library.h", f"{name}.h", members=members, output_members=output_members)
        steps_at = self.state_start + self.executables["step"].state_tensors[STEPS].offset
        tables = {"constants": constants.symbols, "row_bytes": ROW_BYTES, "checks": checks, "steps_at": steps_at}
        render("library.c", f"{name}.c", members=members, **tables)
        texts = [function_source(kernel, source, "static") for source, kernel in kernels.items()]
        render("kernels.c", f"{name}_kernels.c", kernels=kernels, texts=texts, headers=headers_for(sources))
        for core in cores:
            routines = {routine: file for routine, file in ROUTINES.items() if (core, routine) in calls}
            render("core.c", f"{name}_core_{core}.c", core=core, routines=routines)
        render("Makefile", "Makefile", stems=stems, flags=SEMANTIC_FLAGS)
        return [f"lib{name}.a", *(f"{stem}.o" for stem in stems)]
