"""Measures this machine with two small programs, to estimate how long a plan takes on it."""

from functools import cache
from typing import NamedTuple

import numpy as np

from benday.backends.backend import Backend
from benday.base.progress import activity
from benday.ir.types import FLOAT32
from benday.models.builder import Builder
from benday.models.model import Model
from benday.report.workload import Workload
from benday.runtime.compiling.compiler import Compiler
from benday.runtime.compiling.pattern_set import PatternSet
from benday.runtime.compiling.step_specs import step_spec_for
from benday.runtime.engine import Engine
from benday.runtime.input_validation import InputValidator
from benday.training.step_spec import EntryPoint

#: The product has a transformer layer's proportions, and the elementwise op outgrows a core's own caches.
ROWS, WIDTH, ELEMENTS = 512, 1536, 1 << 22
#: The best of so many profiles counts, since other work only ever slows one down.
ROUNDS = 3
SECONDS_PER_KERNEL = 1e-6


class Speed(NamedTuple):
    """The rates at which a machine runs Benday's kernels."""

    multiplies_per_second: float
    bytes_per_second: float

    def seconds_for(self, work: Workload) -> float:
        arithmetic, traffic = work.multiplies / self.multiplies_per_second, work.moved_bytes / self.bytes_per_second
        return arithmetic + traffic + work.kernels * SECONDS_PER_KERNEL


@cache
def measured_speed(backend: Backend) -> Speed:
    """Time the back end's kernels, on its threads and in its precision. This takes a fraction of a second."""
    random = np.random.default_rng(0)
    product, elementwise = Builder(), Builder()
    weight = product.parameter("weight", random.random((WIDTH, WIDTH), FLOAT32))
    product_model = product.build(-(product.input("x", FLOAT32, [ROWS, WIDTH]) @ weight))
    elementwise_model = elementwise.build(elementwise.op.Neg(elementwise.input("x", FLOAT32, [ELEMENTS])))
    with activity("Measuring this machine"):
        product_seconds = _seconds(product_model, backend, (ROWS, WIDTH))
        elementwise_seconds = _seconds(elementwise_model, backend, (ELEMENTS,))
    return Speed(ROWS * WIDTH * WIDTH / product_seconds, 2 * ELEMENTS * FLOAT32.itemsize / elementwise_seconds)


def _seconds(model: Model, backend: Backend, shape: tuple[int, ...]) -> float:
    step_spec = step_spec_for(model, low_precision=backend.low_precision)
    engine = Engine(InputValidator(model), Compiler(step_spec, PatternSet([], ["Fuse"]), backend))
    engine.load_weights(model)
    entry_point, batch = EntryPoint("run", tuple(model.outputs)), {"x": np.ones(shape, FLOAT32)}
    return min(float(engine.profile(entry_point, batch).sum()) for _ in range(ROUNDS))
