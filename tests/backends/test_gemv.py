"""Products of a few rows, which read the matrix where it lies."""

import numpy as np
import pytest

import benday as bd
from benday.api.selection import checked_patterns
from benday.formats.onnx.graph import Role
from benday.ir.types import BFLOAT16, FLOAT16, FLOAT32
from benday.runtime.compiling.compiler import Compiler
from benday.runtime.compiling.step_specs import step_spec_for, store_for
from benday.runtime.engine import Engine
from benday.runtime.input_validation import InputValidator
from benday.runtime.machine import Machine
from benday.training.step_spec import EntryPoint
from support.internals import stored_weight

SHAPES = [(1, 3, 2), (1, 67, 203), (3, 130, 1101), (4, 32, 64), (5, 17, 9)]


@pytest.mark.parametrize(
    "dtype", [BFLOAT16, *(pytest.param(each, marks=pytest.mark.slow) for each in (FLOAT16, FLOAT32))]
)
def test_thin_products_are_right_in_each_layout_on_any_threads(dtype):
    random, b, batch, expected = np.random.default_rng(0), bd.Builder(), {}, {}
    for rows, depth, columns in SHAPES:
        batch[f"x{depth}"] = x = random.normal(size=(rows, depth)).astype(FLOAT32)
        given, matrix = b.input(f"x{depth}", FLOAT32, x.shape), random.normal(size=(depth, columns)).astype(dtype)
        plain, turned = (
            stored_weight(b, f"w{depth}_{n}", each.copy(), Role(True, "")) for n, each in enumerate((matrix, matrix.T))
        )
        for name, weight in ((f"plain{depth}", plain), (f"turned{depth}", b.op.Transpose(turned))):
            b.op.Relu(given @ weight, name=name)
            expected[name] = np.maximum(x.astype(float) @ matrix.astype(float), 0)
    onnx_graph, results = b.build(*expected), []
    for threads in (1, 3):
        step_spec, backend = step_spec_for(onnx_graph), Machine(threads=threads).backend(has_gemv=True)
        compiler = Compiler(step_spec, checked_patterns(None), backend)
        engine = Engine(InputValidator(onnx_graph), compiler, store_for(step_spec, onnx_graph, backend))
        results.append(engine.run(entry_point := EntryPoint("run", tuple(expected)), batch))
    assert any("multiply_gemv" in each for each in engine.load(entry_point, batch).executable.sources)
    for name, values in expected.items():
        np.testing.assert_allclose(results[0][name], values, atol=1e-4)
        np.testing.assert_array_equal(results[0][name], results[1][name])
