"""Writes one training step as a C program, so that it can be built for a processor that this Python cannot run on."""

import numpy as np

from benday.codegen.c_source import PRELUDE, function_body, function_source
from benday.runtime.table import Table

MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include "core.c"
#include "driver.c"
%(declarations)s
int main(void) {
    const i64 words[] = {%(words)s}, sizes[] = {%(sizes)s};
    char *bases[%(bases)d];
    for (int i = 0; i < %(bases)d; i++) {
        bases[i] = aligned_alloc(64, sizes[i] / 64 * 64 + 64);
        if (fread(bases[i], 1, sizes[i], stdin) != sizes[i]) return 2;
    }
    struct call call = {.table = words, .words = sizeof words / 8, .bases = bases, .threads = 1, .steps = 1,
                        .scratch = bases[0] + %(scratch)d, .flush_denormals = 1};
    return benday_run(&call) || fwrite(bases[1], 1, sizes[1], stdout) != sizes[1];
}
"""
FIRST_KERNEL = 1 << 62  # stands for a kernel's address in the table


def write_step(trainer, batch, folder):
    """Writes main.c and kernels.c. Returns the program's input; its output is the state after the step."""
    engine, schedule = trainer._engine, trainer.plan(batch)._schedule
    bodies = {entry: function_body(entry.procedure) for entry in schedule.all_entries() if entry.procedure}
    numbers = {body: number for number, body in enumerate(dict.fromkeys(bodies.values()))}
    table = Table(schedule, {entry: FIRST_KERNEL + numbers[body] for entry, body in bodies.items()})
    call, arrays = engine._prepare(trainer._step, batch, in_series=False)
    arena = type(engine.arena)()
    arena.reserve(schedule.arena_bytes + schedule.scratch_bytes(engine.options.threads)[1])
    for feed, view in zip(call.feeds, arena.views(call.executable.inputs), strict=True):
        view[...] = arrays[feed] if isinstance(feed, str) else trainer._grouping.coefficients(trainer.step_count)
    blocks = {0: arena.block, 1: engine.state.block} | table.constants
    contents = [blocks.get(base, np.empty(0)).tobytes() for base in range(table.base_count)]
    words = (f"(i64)kernel{word - FIRST_KERNEL}" if word >= FIRST_KERNEL else str(word) for word in table.words)
    fields = {"words": ",".join(words), "sizes": ",".join(str(len(each)) for each in contents), "bases": len(contents)}
    declarations = "".join(f"kernel kernel{number};" for number in numbers.values())
    (folder / "main.c").write_text(MAIN % (fields | {"declarations": declarations, "scratch": schedule.arena_bytes}))
    (folder / "kernels.c").write_text(PRELUDE + "".join(function_source(f"kernel{n}", b) for b, n in numbers.items()))
    return b"".join(contents)
