"""Every op, through the compiled path: its value against two references, its gradient against finite differences."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import benday as bd
from benday.importer.node import converted_ops, converter_for
from benday.importer.support import INTEGER_OPS
from benday.training.step import build_program
from support.batching import check_together, in_groups
from support.helpers import assert_close, run_onnxruntime, weighted_sum
from support.internals import by_references, engine_of
from support.op_table import CASES, Fed, N, instantiate

WHOLE_CHECK_SIZE = 150


def groups_of(cases):
    """The first case of each op is a quick test, and its further cases are slow ones."""
    first, further, seen = {}, {}, set()
    for number, case in enumerate(cases):
        (further if case.op in seen else first)[f"{case.op}-{number}"] = case
        seen.add(case.op)
    return in_groups(first, "first cases") + in_groups(further, "further cases", pytest.mark.slow)


def by_numpy_references(runner, batch):
    """The ops' own references, which constant folding relies on."""
    return by_references(
        runner, build_program(engine_of(runner).compiler.step_spec, runner._entry_point, {}, batch), {}
    )


def weighted_trainer(proto, outputs):
    random = np.random.default_rng(2)
    weights = {name: random.normal(size=array.shape) for name, array in outputs.items() if array.dtype.kind == "f"}
    if not weights:
        return None
    b = bd.Builder(bd.load(proto))  # with the loss in the model, the image is cached for the other compilers
    model = b.build(b.op.Identity(weighted_sum(weights)(b), name="total"))
    with pytest.warns(UserWarning, match="Nothing will train"):
        return bd.Trainer(model, "total"), weights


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


def check_op(case):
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

    if case.op.rpartition(".")[2] in INTEGER_OPS:
        with pytest.raises(bd.ModelError, match="computes on integers"):
            bd.Trainer(bd.load(proto), bd.MSE("out0"))
        return
    sources = differentiable_inputs(batch)
    single = weighted_trainer(proto, outputs) if sources else None
    if single:
        double_proto, double_batch = instantiate(case, np.float64, rows=3)
        trainer, weights = weighted_trainer(double_proto, outputs)
        gradients = trainer.gradients(double_batch, wrt=sources)
        check_against_differences(bd.Runner(bd.load(double_proto)), weights, double_batch, gradients)
        for name, gradient in single[0].gradients(batch, wrt=sources).items():
            assert_close(gradient, gradients[name].astype(np.float32), 5e-5)


@pytest.mark.parametrize("cases", groups_of(CASES))
def test_ops(cases):
    check_together(check_op, cases)


def has_rows(case):
    return any(isinstance(operand, Fed) and N in operand.shape for operand in case.inputs)


def check_op_on_empty_shapes(case):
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


@pytest.mark.parametrize("cases", groups_of(filter(has_rows, CASES)))
def test_ops_on_empty_shapes(cases):
    check_together(check_op_on_empty_shapes, cases)


def test_the_table_covers_every_converter():
    """Finite differences say nothing about random draws or quantization, which have test files of their own."""
    families = {(f"{domain}.{op}".lstrip("."), converter_for(domain, op).__module__) for domain, op in converted_ops()}
    expected = {op for op, family in families if not family.endswith((".random", ".quantized"))}
    assert expected - {case.op for case in CASES} == {"SplitToSequence", "SequenceAt"}  # a pair, in test_known_faults
