"""Writes an image as a C program, so that it can be built for a processor that this Python cannot run on."""

import numpy as np

from benday.backends.codegen.c_source import function_source
from benday.backends.cpu.loader import PRELUDE
from benday.backends.image import ARENA, STATE, Image
from support.internals import engine_of

MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include "core.c"
#include "driver.c"
kernel %(kernels)s;
int main(void) {
    const i64 words[] = {%(words)s}, sizes[] = {%(sizes)s};
    kernel *const kernels[] = {%(kernels)s};
    char *bases[%(bases)d];
    for (int i = 0; i < %(bases)d; i++) {
        bases[i] = aligned_alloc(64, sizes[i] / 64 * 64 + 64);
        if (fread(bases[i], 1, sizes[i], stdin) != sizes[i]) return 2;
    }
    struct run_settings run = {.commands = words, .words = sizeof words / 8, .kernels = kernels, .bases = bases,
                               .scratch = bases[0] + %(scratch)d, .scratch_stride = %(stride)d,
                               .team = benday_team(2, 100), .steps = 1, .flush_denormals = 1};
    return benday_run(&run) || fwrite(bases[1], 1, sizes[1], stdout) != sizes[1];
}
"""


def write_step(trainer, batch, folder):
    """Writes main.c and kernels.c. Returns the program's input; its output is the state after the step."""
    image, store = Image.from_bytes(trainer.plan(batch)._image.to_bytes()), engine_of(trainer).store
    arena = store.device.allocate(image.arena_bytes)
    for feed, place in image.inputs:
        store.device.write(
            arena, place, batch[feed.name] if feed.source == "batch" else trainer._learner.coefficients()
        )
    blocks = {ARENA: arena.block, STATE: store.state.block} | image.constants
    blocks |= {base: store.borrow(name).block[offset:] for base, (name, offset) in image.borrowed.items()}
    contents = [blocks.get(base, np.empty(0)).tobytes() for base in range(image.base_count)]
    names = [f"kernel{number}" for number in range(len(image.sources))]
    fields = {"words": ",".join(map(str, image.commands)), "sizes": ",".join(str(len(each)) for each in contents)}
    fields |= {"stride": image.scratch_stride}
    fields |= {"kernels": ",".join(names), "bases": len(contents), "scratch": image.packed_bytes}
    (folder / "main.c").write_text(MAIN % fields)
    (folder / "kernels.c").write_text(PRELUDE + "".join(map(function_source, names, image.sources)))
    return b"".join(contents)
