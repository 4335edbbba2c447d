"""Random stacks of layers agree with NumPy, with each form of weights, in both precisions and on generation's kernels.

BENDAY_RANDOM_LAYERS sets how many are tried, and BENDAY_RANDOM_SEED which.
"""

import os

import numpy as np
import pytest

import benday as bd
from benday.api.selection import checked_patterns
from benday.runtime.compiling.compiler import Compiler
from benday.runtime.compiling.step_specs import step_spec_for, store_for
from benday.runtime.engine import Engine
from benday.runtime.input_validation import InputValidator
from benday.runtime.machine import Machine
from benday.training.step_spec import EntryPoint
from support.batching import check_together
from support.random_layers import WEIGHT_FORMS, RandomLayers

STACKS = int(os.environ.get("BENDAY_RANDOM_LAYERS", 48))
SEED = int(os.environ.get("BENDAY_RANDOM_SEED", 0))
STACKS_IN_A_GROUP = 4  # one with each form of weights
#: Of an error's norm, relative to the norm of the right answer.
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.05}


def assert_near(found, expected, tolerance):
    assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)


def run_as_generation_does(model, batch, threads):
    """Only generation compiles matrix-vector kernels, and it takes nothing but language models."""
    onnx_graph = model
    step_spec, backend = step_spec_for(onnx_graph), Machine(threads=threads).backend(has_gemv=True)
    compiler = Compiler(step_spec, checked_patterns(None), backend)
    engine = Engine(InputValidator(onnx_graph), compiler, store_for(step_spec, onnx_graph, backend))
    return engine.run(EntryPoint("run", ("y",)), batch)["y"]


def check_stack(number):
    # The periods 4, 8, 3 and 7 meet in every way.
    weight_form, has_few_rows = WEIGHT_FORMS[number % 4], (number + number // 4) % 2 == 0
    precision, threads = "bfloat16" if number % 3 == 1 else "float32", 1 + number % 7
    layers, tolerance = RandomLayers([SEED, number], weight_form, has_few_rows), TOLERANCES[precision]
    expected = layers.reference(layers.arrays)[0]
    if has_few_rows:
        assert_near(run_as_generation_does(layers.model, layers.batch, threads), expected, TOLERANCES["float32"])

    names = ["x", *layers.model.parameters]
    outputs = ["y", *(f"grad:{name}" for name in names)]
    trainer = bd.Trainer(layers.model, "total", bd.SGD(lr=1), outputs=outputs, precision=precision, threads=threads)
    found = trainer.step(layers.batch)
    assert_near(found["y"], expected, tolerance)
    # Rounding errors do not shrink with a gradient that happens to be small, such as the keys' for a lone token.
    floor = np.linalg.norm(found["grad:x"])
    for name in names:
        gradient = found[f"grad:{name}"]
        for direction in layers.random.normal(size=(2, *gradient.shape)):
            error = np.sum(gradient * direction) - layers.slope(name, direction)
            assert abs(error) <= 2 * tolerance * max(np.linalg.norm(gradient), floor), name


@pytest.mark.sweep
@pytest.mark.parametrize(
    "first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in range(0, STACKS, STACKS_IN_A_GROUP)[1:])]
)
def test_values_and_gradients_are_numpys(first):
    check_together(check_stack, {number: number for number in range(first, first + STACKS_IN_A_GROUP)})
