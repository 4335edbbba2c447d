"""Builds a C program around an export, as a user would from its header, and makes calls through it."""

import re
import struct
import subprocess
from typing import NamedTuple

import numpy as np

from benday.backends.cache import current_cache, digest_of

STRICT = "-O2 -Wall -Wextra -Werror"
MAIN = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif
#include "model.h"

static _Alignas(MODEL_ALIGNMENT) char state[MODEL_STATE_BYTES], arena[MODEL_ARENA_BYTES];

static void *next_array(void) {
    int64_t size;
    if (!fread(&size, 8, 1, stdin)) exit(3);
    void *array = size < 0 ? NULL : malloc(size + !size);
    if (size > 0 && !fread(array, size, 1, stdin)) exit(3);
    return array;
}

int main(void) {
#ifdef _WIN32
    _setmode(0, _O_BINARY), _setmode(1, _O_BINARY);
#endif
    if (!fread(state, sizeof state, 1, stdin)) return 2;
    for (int call; (call = getchar()) != EOF;) {
        struct model_batch batch;
        float rate, loss = 0;
        char text[1024] = {0};
        if (!fread(&rate, 4, 1, stdin)) return 3;
        %(inputs)s
        memset(arena, 0xff, sizeof arena);
        int32_t code = call == 's' ? model_step(state, arena, &batch, rate, &loss)
                     : call == 'e' ? model_evaluate(state, arena, &batch, &loss) : 0;
        %(predict)s
        snprintf(text, sizeof text, "%%s", model_error(code));
        fwrite(&code, 4, 1, stdout), fwrite(&loss, 4, 1, stdout), fwrite(text, sizeof text, 1, stdout);
    }
    return !fwrite(state, sizeof state, 1, stdout);
}
"""
PREDICT = """if (call == 'p') {
            struct model_outputs outputs = {%s};
            code = model_predict(state, arena, &batch, &outputs);
            %s
        }"""


class Answer(NamedTuple):
    code: int
    loss: float
    error: str
    outputs: dict


def members_of(header, name):
    body = re.search(rf"struct model_{name} {{(.*?)\n}};", header, re.DOTALL)
    found = re.findall(r"\*(\w+); /\* (\w+)\[(.*?)\]", body[1] if body else "")
    return {member: np.zeros(list(map(int, re.findall(r"\d+", shape))), dtype) for member, dtype, shape in found}


def run(*line, **settings):
    done = subprocess.run(list(map(str, line)), capture_output=True, **settings)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-4000:]
    return done.stdout


def make(folder, *settings):
    """Builds the library. Its cores take the longest and are the same for many models, so their objects are cached."""
    cache = current_cache()
    flags = [line for line in (folder / "Makefile").read_text().splitlines() if re.search("NEEDED|FLAGS", line)]
    names = {
        source.with_suffix(".o"): f"{digest_of(source.read_bytes(), *settings, *flags)}.kernel"
        for source in folder.glob("*_core_*.c")
    }
    for path, name in names.items():
        if content := cache.read(name):
            path.write_bytes(content)
    run("make", *settings, cwd=folder)
    for path, name in names.items():
        cache.write(name, path.read_bytes())


class Exported:
    def __init__(self, folder, compiler="gcc", launcher=(), flags=STRICT, options=(), program="main"):
        self.folder, self._line = folder, [*launcher, folder / program]
        self.state = (folder / "model.state").read_bytes()
        header = (folder / "model.h").read_text()
        self.inputs, self.outputs = members_of(header, "batch"), members_of(header, "outputs")
        sizes = {name: each.nbytes for name, each in self.outputs.items()}
        made = ", ".join(f".{name} = calloc({size} + 1, 1)" for name, size in sizes.items())
        written = " ".join(f"fwrite(outputs.{name}, 1, {size}, stdout);" for name, size in sizes.items())
        inputs = " ".join(f"batch.{name} = next_array();" for name in self.inputs)
        (folder / "main.c").write_text(MAIN % {"inputs": inputs, "predict": PREDICT % (made, written) if sizes else ""})
        make(folder, f"CC={compiler}", f"CFLAGS={flags}", *options)
        threads = ["-fopenmp"] * ("OPENMP=1" in options)
        run(*compiler.split(), *threads, "main.c", "libmodel.a", "-lm", "-o", program, cwd=folder)

    def call(self, calls):
        """Each is ("step", "evaluate" or "predict", the arrays by member, the rate). The state carries on."""
        given = bytearray(self.state)
        for function, batch, rate in calls:
            given += function[:1].encode() + struct.pack("<f", rate)
            for name, blank in self.inputs.items():
                content = np.asarray(batch[name], blank.dtype).reshape(blank.shape).tobytes() if name in batch else b""
                given += struct.pack("<q", len(content) if name in batch else -1) + content
        printed, at, answers = run(*self._line, input=bytes(given)), 0, []
        for function, _, _ in calls:
            outputs = {}
            for name, blank in self.outputs.items() if function == "predict" else ():
                outputs[name] = np.frombuffer(printed, blank.dtype, blank.size, at).reshape(blank.shape)
                at += blank.nbytes
            code, loss, text = struct.unpack_from("<if1024s", printed, at)
            answers.append(Answer(code, loss, text.rstrip(b"\0").decode(), outputs))
            at += 1032
        self.state = printed[at:]
        return answers

    def losses(self, batches, rates):
        answers = self.call([("step", batch, rate) for batch, rate in zip(batches, rates, strict=True)])
        assert [each.error for each in answers if each.code] == []
        return [each.loss for each in answers]

    def saved(self):
        (path := self.folder / "learned.state").write_bytes(self.state)
        return path
