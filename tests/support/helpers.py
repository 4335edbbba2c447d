"""Small models, and the oracles that tests share."""

import contextlib
import io
import json
import subprocess
import sys
import warnings
from itertools import pairwise
from unittest import mock

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from typer.testing import CliRunner

import benday as bd
from benday.cli import app, main


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def parse(text, opset=21, **initializers):
    """A model from ONNX's text syntax for a graph."""
    domains = "".join(f', "{each}" : 1' for each in ("com.microsoft", "ai.onnx.ml", "local") if f"{each}." in text)
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}{domains}]> g {text}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in initializers.items())
    return proto


def run_onnxruntime(model, batch):
    """Its optimizations are off, because some of them change results."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options)
    results = session.run(None, {each.name: batch[each.name] for each in session.get_inputs()})
    return {each.name: _as_array(result) for each, result in zip(session.get_outputs(), results, strict=True)}


def _as_array(result):
    """A ZipMap's dictionaries become rows, in the order of their keys."""
    is_zipped = isinstance(result, list) and result and isinstance(result[0], dict)
    return np.float32([[row[key] for key in sorted(row)] for row in result]) if is_zipped else result


def perceptron(dtype=np.float32, inputs=5, hidden=7, classes=3, dropout=0.0):
    b = bd.Builder()
    x = b.input("x", dtype, ["batch", inputs])
    w = b.parameter("first.weight", normal(inputs, hidden, dtype=dtype) / inputs**0.5)
    h = b.op.Tanh(x @ w + b.parameter("first.bias", normal(hidden, dtype=dtype)), name="hidden")
    h = b.op.Dropout(h, dropout, True, name="dropped") if dropout else h
    w = b.parameter("second.weight", normal(classes, hidden, dtype=dtype) / hidden**0.5)
    return b.build(b.op.Gemm(h, w, b.parameter("second.bias", normal(classes, dtype=dtype)), transB=1, name="logits"))


def deep_perceptron(dtype=np.float32, width=263, layers=4):
    """For the same batches. Each middle layer fills a bucket, and neither 2 nor 3 divides its size."""
    b = bd.Builder()
    h, sizes = b.input("x", dtype, ["batch", 5]), [5, *[width] * (layers + 1), 3]
    for layer, (inputs, outputs) in enumerate(pairwise(sizes)):
        w = b.parameter(f"{layer}.weight", normal(inputs, outputs, seed=layer, dtype=dtype) / inputs**0.5)
        h = (b.op.Tanh(h) if layer else h) @ w + b.parameter(f"{layer}.bias", normal(outputs, seed=layer, dtype=dtype))
    return b.build(b.op.Identity(h, name="logits"))


def labelled(rows=6, seed=0, dtype=np.float32, inputs=5, classes=3):
    labels = np.random.default_rng(seed).integers(0, classes, rows)
    return {"x": normal(rows, inputs, seed=seed, dtype=dtype), "labels": labels}


def numeric_gradient(function, array, step=1e-6):
    """Central differences of a scalar function of a float64 array."""
    gradient = np.zeros_like(array)
    for index in np.ndindex(array.shape):
        values = []
        for sign in (1, -1):
            moved = array.copy()
            moved[index] += sign * step
            values.append(float(function(moved)))
        gradient[index] = (values[0] - values[1]) / (2 * step)
    return gradient


def assert_same(first, second, **tolerances):
    """Two mappings of arrays are equal: exactly, unless tolerances are given."""
    assert list(first) == list(second)
    for name in first:
        assert first[name].shape == second[name].shape, name
        np.testing.assert_allclose(first[name], second[name], **({"rtol": 0} | tolerances), err_msg=name)


def command(*arguments, cwd=None, env=None):
    """Runs `benday` in this process, and reports as `subprocess.run` does. Another environment needs a new process."""
    if env is not None:
        return command_in_new_process(*arguments, cwd=cwd, env=env)
    line, status = ["benday", *map(str, arguments)], 0
    with (
        mock.patch.object(sys, "argv", line),
        contextlib.chdir(cwd or "."),
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
        warnings.catch_warnings(action="default", category=UserWarning),
    ):
        try:
            main()
        except SystemExit as ending:
            status = ending.code or 0
    return subprocess.CompletedProcess(line, status, stdout.getvalue(), stderr.getvalue())


def command_in_new_process(*arguments, cwd=None, env=None):
    """For a test of what belongs to a process: its signals, streams and memory, or the ops that a plugin defines."""
    line = [sys.executable, "-m", "benday", *map(str, arguments)]
    return subprocess.run(line, cwd=cwd, env=env, capture_output=True, text=True, timeout=120)


def result_of(*arguments, cwd):
    done = command(*arguments, "--json", cwd=cwd)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def train(line):
    """The command, in this process, to out.onnx."""
    done = CliRunner().invoke(app, ["train", *line.split(), "-o", "out.onnx", "--json"], catch_exceptions=False)
    return json.loads(done.stdout)


def tied_model(words, width, transposed_table=False):
    b = bd.Builder()
    ids, table = b.input("ids", np.int64, ["batch", "length"]), normal(words, width) / 8
    stored = b.parameter("table", table.T if transposed_table else table)
    rows, columns = (b.op.Transpose(stored), stored) if transposed_table else (stored, b.op.Transpose(stored))
    return b.build(b.op.MatMul(b.op.Tanh(b.op.Gather(rows, ids)), columns, name="logits"))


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
