"""ONNX's own node tests through the compiled path, and the gradient of each against finite differences."""

import tomllib
import warnings
from dataclasses import replace
from functools import cache

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

import benday as bd
from benday.importer import node as node_module
from benday.importer.support import INTEGER_OPS
from benday.ir.network import ValuesNeededError
from benday.ir.types import FLOAT64, Type, is_float
from benday.training.step import build_program
from support import SUPPORT
from support.batching import check_together
from support.helpers import run_onnxruntime
from support.internals import by_references

pytestmark = pytest.mark.slow
LEFT_OUT = tomllib.loads((SUPPORT / "node_cases_left_out.toml").read_text())
REASONS = {name: reason for reason, group in LEFT_OUT.items() for name in group["cases"]}
SHARDS, STEP = 12, 1e-6


@cache
def node_cases():
    """Generating them takes half a minute, so tests take shards of them and are not collected one by one."""
    with warnings.catch_warnings(action="ignore"):
        return {case.name.removeprefix("test_"): case for case in load_model_tests(kind="node")}


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def batch_of(case):
    return dict(zip((info.name for info in case.model.graph.input), map(as_array, case.data_sets[0][0]), strict=True))


def for_each(shard, check):
    chosen = list(node_cases())[shard::SHARDS]
    return check_together(lambda name: check(name, node_cases()[name]), {name: name for name in chosen})


def second_opinion(case):
    if case.model.graph.node[0].op_type != "DFT":
        return run_onnxruntime(case.model, batch_of(case)).values()
    # onnxruntime's float32 transform is noisier than the expected values.
    spectrum = batch_of(case)["x"].astype(np.float64)
    signal = np.fft.ifft(spectrum[..., 0] + 1j * spectrum[..., 1], axis=1)
    return [np.stack([signal.real, signal.imag], axis=-1).astype(np.float32)]


def check_outputs(name, case):
    for inputs, outputs in case.data_sets:
        if REASONS.get(name) not in (None, "random", "disputed"):
            with pytest.raises(bd.ModelError):
                bd.backend.run_model(case.model, inputs)
            continue
        rtol, atol, found = case.rtol, case.atol, bd.backend.run_model(case.model, inputs)
        if REASONS.get(name) == "disputed":
            outputs = second_opinion(case)
            rtol, atol = (2 * rtol, 0) if found[0].dtype == np.float16 else (rtol, atol)
        for actual, expected in zip(found, map(as_array, outputs), strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            if expected.dtype.name == "bfloat16":  # ONNX's runner allows it two units in the last place
                actual, expected, rtol = actual.astype(np.float32), expected.astype(np.float32), max(rtol, 2**-6)
            if REASONS.get(name) != "random":
                np.testing.assert_allclose(actual, expected, rtol, atol)


@pytest.mark.parametrize("shard", range(SHARDS))
def test_outputs(shard):
    for_each(shard, check_outputs)


def test_most_cases_pass():
    assert REASONS.keys() <= node_cases().keys()
    assert len(node_cases()) - len(REASONS) >= 1750


def in_float64(value):
    return value.astype(FLOAT64) if isinstance(value, np.ndarray | np.generic) and is_float(value.dtype) else value


@pytest.fixture
def all_floats_are_doubles(monkeypatch, fresh_executables):
    """Function bodies name float32 too, so the types are changed where the importer reads them."""
    numpy_dtype, attribute_value = node_module.numpy_dtype, node_module.attribute_value

    monkeypatch.setattr(node_module, "numpy_dtype", lambda code: in_float64(np.empty(0, numpy_dtype(code))).dtype)
    monkeypatch.setattr(node_module, "attribute_value", lambda each: in_float64(attribute_value(each)))
    monkeypatch.setattr("benday.importer.converters.shapes.FLOAT32", FLOAT64)
    monkeypatch.setenv("CC", "cc -O0")  # the outputs' test has the usual flags


def forward_function(model, batch):
    """The outputs by the NumPy references, which know nothing of gradients; and the inputs that may vary."""
    runner = bd.Runner(bd.load(model))
    entry_point = replace(runner._entry_point, purpose="gradients")  # with dropout as a trainer applies it
    engine, types = runner._engine, {name: Type(array.shape, array.dtype) for name, array in batch.items()}
    known = {}
    while True:
        try:
            program = build_program(engine.compiler.step_spec, entry_point, types, known)
            break
        except ValuesNeededError as needed:
            known |= {name: batch[name] for name in needed.names}

    def forward(given):
        return {name: each for name, each in by_references(runner, program, given).items() if each.dtype == FLOAT64}

    return forward, [
        each.name for each in program.feeds if each.source == "batch" and batch[each.name].dtype == FLOAT64
    ]


def check_gradients(name, case):
    """Returns whether there was anything to compare."""
    op_types = {node.op_type for node in case.model.graph.node}
    if REASONS.get(name) not in (None, "random", "disputed") or op_types & {
        *INTEGER_OPS,
        "BitCast",
    }:  # the first do not train, and bits have no slope
        return False
    model, random = onnx.ModelProto.FromString(case.model.SerializeToString()), np.random.default_rng(0)
    batch = {key: in_float64(array) for key, array in batch_of(case).items()}
    for info in model.graph.input:
        info.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(batch[info.name].dtype)
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(in_float64(as_array(tensor)), tensor.name))
    forward, sources = forward_function(model, batch)
    # The cases are full of ties, zeros and bounds, so they are moved off them.
    batch |= {key: np.asarray(batch[key] + random.uniform(1e-3, 1e-2, batch[key].shape)) for key in sources}
    outputs = forward(batch)
    if not sources or not any(each.size for each in outputs.values()):
        return False
    counted = {key: np.isfinite(array) & (np.abs(array) < 1e9) for key, array in outputs.items()}
    weights = {key: random.normal(size=array.shape) * counted[key] for key, array in outputs.items()}

    def total(given):
        return sum(np.sum(array[counted[key]] * weights[key][counted[key]]) for key, array in forward(given).items())

    def add(op_type, *inputs, **attributes):
        model.graph.node.append(helper.make_node(op_type, inputs, [f"{len(model.graph.node)}:"], **attributes))
        return model.graph.node[-1].output[0]

    def constant(array):
        return add("Constant", value=numpy_helper.from_array(np.asarray(array)))

    def masked(key):
        return key if counted[key].all() else add("Where", constant(counted[key]), key, constant(0.0))

    loss = add("Sum", *[add("ReduceSum", add("Mul", masked(k), constant(weights[k])), keepdims=0) for k in outputs])
    model.graph.output.append(helper.make_empty_tensor_value_info(loss))
    is_everywhere_finite = all(each.all() for each in counted.values())
    for key, gradient in bd.Trainer(bd.load(model), loss).gradients(batch, wrt=sources).items():
        # Where an output is not finite, the gradient of what feeds it may be NaN, as in PyTorch.
        usable = np.isfinite(batch[key]) & (np.abs(batch[key]) < 1e6) & (is_everywhere_finite | np.isfinite(gradient))
        smooth = 0
        for _ in range(3):
            direction = random.normal(size=gradient.shape) * usable
            below, at, above = (total(batch | {key: batch[key] + each * STEP * direction}) for each in (-1, 0, 1))
            noise = 1e-7 * (1 + np.abs(at))
            if abs(above - 2 * at + below) / STEP < noise + 1e-3 * abs(above - below) / STEP:  # no kink between
                slope = np.sum(gradient * direction, where=usable)
                assert slope == pytest.approx((above - below) / (2 * STEP), rel=1e-4, abs=noise), key
                smooth += 1
        assert smooth, f"every direction of {key} meets a kink"
    return True


@pytest.mark.usefixtures("all_floats_are_doubles")
@pytest.mark.sweep
@pytest.mark.parametrize("shard", range(SHARDS))
def test_gradients(shard):
    checked = for_each(shard, check_gradients).values()
    print(f"{sum(checked)} gradients compared")
    assert sum(checked) > len(checked) / 2
