"""Every op, through the compiled path: its value against two references, its gradient against finite differences."""

import numpy as np
import pytest
from helpers import run_onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from op_table import CASES, Fed, N

import benday as bd
from benday.ir.graph import evaluate
from benday.onnx_io.node import CONVERTERS
from benday.training.step import build_program

WHOLE_CHECK_SIZE = 150


def instantiate(case, dtype, rows):
    """The model, and a batch that is the same numbers in either precision."""
    random = np.random.default_rng(1)
    batch, constants, names = {}, [], []
    for position, spec in enumerate(case.inputs):
        names.append("" if spec is None else f"in{position}")
        if isinstance(spec, Fed):
            shape = [rows if extent == N else extent for extent in spec.shape]
            if spec.kind == "float":
                batch[names[-1]] = random.uniform(spec.low, spec.high, shape).astype(np.float32).astype(dtype)
            else:
                batch[names[-1]] = random.integers(spec.low, spec.high, shape).astype(spec.kind)
        elif spec is not None:
            array = np.asarray(spec)
            array = array.astype(dtype) if array.dtype.kind == "f" and not isinstance(spec, np.ndarray) else array
            constants.append(helper.make_node("Constant", [], names[-1:], value=numpy_helper.from_array(array)))
    outputs = [f"out{position}" for position in range(case.outputs)]
    precision = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    attributes = {key: precision if key == "stash_type" else value for key, value in case.attributes.items()}
    domain, _, op_type = case.op.rpartition(".")
    node = helper.make_node(op_type, names[:1] if case.op == "If" else names, outputs, domain=domain, **attributes)
    inputs = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for k, v in batch.items()
    ]
    graph = helper.make_graph(
        [*constants, node], "case", inputs, [helper.make_empty_tensor_value_info(o) for o in outputs]
    )
    opsets = [helper.make_opsetid("", case.opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), batch


def by_numpy_references(runner, batch):
    """The ops' own references, which constant folding relies on."""
    engine = runner._engine
    program = build_program(engine.recipe, runner._request, {}, batch)
    given = {tensor: engine.state[feed] for tensor, feed in zip(program.graph.inputs, program.feeds, strict=True)}
    return dict(zip(program.results, evaluate(program.graph.outputs, given), strict=False))


def assert_close(actual, expected, tolerance):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.dtype.kind == "f":
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale)
    else:
        np.testing.assert_array_equal(actual, expected)


def weighted_sum(weights):
    def loss(b):
        terms = [
            b.op.ReduceSum(b.op.Cast(b[name], to=np.float64) * array, keepdims=0) for name, array in weights.items()
        ]
        return b.op.Sum(*terms)

    return loss


def weighted_trainer(proto, outputs):
    random = np.random.default_rng(2)
    weights = {name: random.normal(size=array.shape) for name, array in outputs.items() if array.dtype.kind == "f"}
    if not weights:
        return None
    with pytest.warns(UserWarning, match="Nothing will train"):
        return bd.Trainer(bd.load(proto), weighted_sum(weights)), weights


def differentiable_inputs(batch):
    return [name for name, array in batch.items() if array.dtype.kind == "f"]


def check_against_differences(runner, weights, batch, gradients):
    """Element by element where that is cheap, and along random directions where it is not."""
    random, step = np.random.default_rng(3), 1e-6

    def total(name, direction):
        outputs = runner.run(batch | {name: batch[name] + direction})
        return sum(np.sum(outputs[key] * array) for key, array in weights.items())

    for name, gradient in gradients.items():
        size = gradient.size
        directions = np.eye(size) if size <= WHOLE_CHECK_SIZE else random.normal(size=(6, size))
        for direction in directions.reshape(len(directions), *gradient.shape):
            expected = (total(name, step * direction) - total(name, -step * direction)) / (2 * step)
            assert np.sum(gradient * direction) == pytest.approx(expected, rel=2e-5, abs=2e-6), name


@pytest.mark.parametrize("case", CASES, ids=[f"{case.op}-{number}" for number, case in enumerate(CASES)])
def test_op(case):
    proto, batch = instantiate(case, np.float32, rows=3)
    runner = bd.Runner(bd.load(proto))
    outputs = runner.run(batch)
    if case.oracle == "onnxruntime":
        expected = run_onnxruntime(proto, batch)
    else:
        expected = dict(zip(outputs, ReferenceEvaluator(proto).run(None, batch), strict=True))
    references = by_numpy_references(runner, batch)
    for name, array in outputs.items():
        assert_close(array, np.asarray(expected[name]), 2e-5)
        assert_close(references[name], np.asarray(expected[name]), 2e-5)

    sources = differentiable_inputs(batch)
    single = weighted_trainer(proto, outputs) if sources else None
    if single:
        double_proto, double_batch = instantiate(case, np.float64, rows=3)
        trainer, weights = weighted_trainer(double_proto, outputs)
        gradients = trainer.gradients(double_batch, wrt=sources)
        check_against_differences(bd.Runner(bd.load(double_proto)), weights, double_batch, gradients)
        for name, gradient in single[0].gradients(batch, wrt=sources).items():
            assert_close(gradient, gradients[name].astype(np.float32), 5e-5)


WITH_ROWS = [case for case in CASES if any(isinstance(each, Fed) and N in each.shape for each in case.inputs)]


@pytest.mark.parametrize("case", WITH_ROWS, ids=[f"{case.op}-{number}" for number, case in enumerate(WITH_ROWS)])
def test_op_on_empty_shapes(case):
    proto, batch = instantiate(case, np.float64, rows=0)
    runner = bd.Runner(bd.load(proto))
    outputs = runner.run(batch)
    for name, expected in by_numpy_references(runner, batch).items():
        assert_close(outputs[name], expected, 1e-12)
    sources = differentiable_inputs(batch)
    if built := sources and weighted_trainer(proto, outputs):
        gradients = built[0].gradients(batch, wrt=sources)
        assert [gradients[name].shape for name in sources] == [batch[name].shape for name in sources]
        check_against_differences(runner, built[1], batch, gradients)


def test_the_table_covers_every_converter():
    """Finite differences say nothing about random draws or quantization, which have test files of their own."""
    families = {(f"{domain}.{op}".lstrip("."), each.__module__) for (domain, op), each in CONVERTERS.items()}
    expected = {op for op, family in families if not family.endswith((".random", ".quantized"))}
    assert expected - {case.op for case in CASES} == {"SplitToSequence", "SequenceAt"}  # a pair, in test_known_faults
