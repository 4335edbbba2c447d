"""Damaged models and batches give results or a `bd.Error`, in bounded time and memory.

`python tests/importer/test_mutations.py FIRST COUNT` tries more seeds.
"""

import faulthandler
import os
import random
import resource
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
from google.protobuf.message import Message

import benday as bd
from benday.backends.cpu.device import CpuDevice
from benday.base.errors import CompilerBugError
from benday.runtime.compiling import available_memory
from support.control_graphs import CONTROL_GRAPHS, FUNCTIONS, LOOP_CONSTANTS
from support.helpers import parse
from support.op_table import CASES, instantiate
from support.quantized_forms import FORMS

NUMBERS = [0, 1, -1, 2, 3, -2, 5, 7, 8, 9, 10, 16, 17, 22, 64, 1000, 2**20, 2**31 - 1, 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1e-30, 1e30, np.inf, np.nan]
SECONDS_EACH, MEMORY = 60, 2**29
#: Many mutations leave a valid model, so refusing them all is a failure too. These shares of the seeds must get so far.
LEAST_SHARES = {"ran": 0.15, "trained": 0.1, "refused": 0.5}


def valid_model(choose):
    kind = choose.randrange(12)
    if kind == 0:
        text = f"(double[3] x) => (double[] y) {{ {choose.choice(list(CONTROL_GRAPHS.values()))} }}"
        return parse(text, w=np.ones(3), **LOOP_CONSTANTS), {"x": np.ones(3)}
    if kind == 1:
        nodes, constants = choose.choice([*FORMS.values(), ("y = local.Block(h, w)", {"w": np.eye(40, dtype="f")})])
        text = f"(float[n,40] x) => (float[] y) {{ h = Add(x, s0) {nodes} }} {FUNCTIONS}"
        return parse(text, s0=np.ones(40, "f"), **constants), {"x": np.ones((2, 40), "f")}
    return instantiate(choose.choice(CASES), np.float32, rows=2)


def fields_in(message):
    for field, value in message.ListFields():
        yield message, field
        for each in [value] if isinstance(value, Message) else value if field.message_type else ():
            yield from fields_in(each)


def mutate_model(proto, choose):
    places = list(fields_in(proto))
    weights = [8 if field.name in ("ints", "i", "f", "raw_data", "dims", "input") else 1 for _, field in places]
    ((message, field),) = choose.choices(places, weights)
    words = [getattr(m, f.name) for m, f in places if f.type == f.TYPE_STRING and not f.is_repeated]

    def changed(old):
        if isinstance(old, bytes):
            filled = np.full(len(old) // 8, choose.choice(NUMBERS)).tobytes() + old[: len(old) % 8]
            return choose.choice([old[:-1], old * 2, filled, filled[:8] + old[8:], choose.randbytes(len(old))])
        if isinstance(old, str):
            return choose.choice([*words, "", choose.choice(CASES).op])
        return choose.choice(FLOATS if isinstance(old, float) else NUMBERS)

    value = getattr(message, field.name)
    with suppress(ValueError):  # a number that the field cannot hold
        if choose.random() < 0.1 or isinstance(value, Message):
            message.ClearField(field.name)
        elif not field.is_repeated:
            setattr(message, field.name, changed(value))
        elif (action := choose.random()) < 0.15:
            value.append(choose.choice(value))
        elif action < 0.3 or field.message_type:
            del value[choose.randrange(len(value))]
        else:
            value[choose.randrange(len(value))] = changed(value[0])


def mutate_batch(proto, batch, choose):
    name = choose.choice(sorted(batch))
    array = batch[name]
    for info in proto.graph.input:
        info.type.tensor_type.ClearField("shape")
    extents = [choose.choice([0, 1, extent, extent, extent + 1]) for extent in array.shape]
    batch[name] = choose.choice(
        [
            np.resize(array, extents),
            array[None],
            np.resize(array, array.shape[1:]),
            np.full(array.shape, choose.choice([*NUMBERS, *FLOATS])),
            array.astype(array.dtype.newbyteorder()).T,
            np.broadcast_to(np.ones((), array.dtype), array.shape),
            array.astype(choose.choice([np.int8, np.complex64, object, str, bool])),
        ]
    )


def try_seed(seed, folder, outcomes):
    choose = random.Random(seed)
    proto, batch = valid_model(choose)
    for _ in range(choose.choice([1, 1, 2])):
        mutate_batch(proto, batch, choose) if batch and choose.random() < 0.3 else mutate_model(proto, choose)
    content = bytearray(proto.SerializeToString())
    if seed % 5 == 0:
        content[choose.randrange(len(content))] = choose.randrange(256)
    try:
        model = bd.load(content)
        with suppress(bd.Error):
            bd.Runner(model).run(batch)
            outcomes["ran"] += 1
        sources = [name for name, each in model.inputs.items() if each.dtype is not None and each.dtype.kind == "f"]
        trainer = bd.Trainer(model, bd.MSE(next(iter(model.outputs), ""), None), outputs=[f"grad:{s}" for s in sources])
        trainer.step(batch)
        trainer.export(f"{folder}/tuned.onnx")
        outcomes["trained"] += 1
    except bd.Error:
        outcomes["refused"] += 1


def main(first, count):
    warnings.simplefilter("ignore")
    os.environ["CC"] = "cc -O0"
    CpuDevice.available_bytes = available_memory.physical_bytes = lambda *_: MEMORY
    resource.setrlimit(resource.RLIMIT_DATA, (8 * MEMORY, 8 * MEMORY))
    CompilerBugError.__init__ = lambda _, message: sys.exit(message)
    faulthandler.enable()
    failures, outcomes = 0, Counter()
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(first, first + count):
            print(f"seed {seed}", end="\r", flush=True)
            faulthandler.dump_traceback_later(SECONDS_EACH, exit=True)
            try:
                try_seed(seed, folder, outcomes)
            except (Exception, SystemExit):
                print(f"\nseed {seed}:", traceback.format_exc(limit=-3))
                failures += 1
    print(f"\nOf {count} seeds: {dict(outcomes)}")
    return int(failures > 0 or any(outcomes[name] < share * count for name, share in LEAST_SHARES.items()))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("first", "count"), [(0, 80), *(pytest.param(first, 314, marks=pytest.mark.slow) for first in range(80, 1650, 314))]
)
def test_mutations(first, count):
    done = subprocess.run([sys.executable, __file__, str(first), str(count)], capture_output=True)
    assert done.returncode == 0, done.stdout.decode()[-3000:] + done.stderr.decode()[-3000:]


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
