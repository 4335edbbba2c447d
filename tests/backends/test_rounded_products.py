"""Under bfloat16 a product multiplies with bfloat16 instructions, in scaled int16, or in float32 after rounding."""

import os
import platform

import ml_dtypes
import numpy as np
import pytest
from small_bert import small_bert

import benday as bd
from benday.backends.cpu.cores import cores_called
from benday.base import system
from benday.ir.nodes import PackedProduct
from benday.ir.types import BFLOAT16, INT16
from benday.runtime import machine
from support import SUPPORT
from support.batching import check_together
from support.helpers import assert_same, normal

#: Each core's method, and the compiler's flags that give it. The first two are quick tests.
CORES = {
    "own": (system.bfloat16_method(), ""),
    "int16": ("int16", ""),
    "emulated AMX and dots": ("x86 dots", f"-include {SUPPORT / 'amx.h'}"),
    "widening": ("widening", "-mno-avx512bf16"),
}
if system.bfloat16_method() == "int16":
    del CORES["int16"]


@pytest.fixture(params=[pytest.param(core, marks=pytest.mark.slow if CORES[core][1] else ()) for core in CORES])
def use_core(request, monkeypatch):
    """Gives a function that changes to one of the cores. What a test runs before that needs no build of its own."""
    method, flags = CORES[request.param]

    def change():
        if flags:
            monkeypatch.setenv("CC", f"{os.environ.get('CC', 'cc')} {flags}")
        monkeypatch.setattr(machine, "bfloat16_method", lambda: method)

    if flags and platform.machine() != "x86_64":
        pytest.skip("an x86-64 target")
    change.method = method
    return change


def rounded(array):
    return array.astype(ml_dtypes.bfloat16).astype(np.float64)


def error_of(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def results_of(product, dtype, prepared, **options):
    """The slope is always rounded, as the result's gradient is when it is stored."""
    op, x, w, attributes = product
    b = bd.Builder()
    y = getattr(b.op, op)(b.input("x", dtype, x.shape), b.parameter("w", prepared(w)), name="y", **attributes)
    loss = b.op.ReduceSum(y * 2 * b.input("slope", dtype, y.shape), keepdims=0, name="loss")
    trainer = bd.Trainer(b.build(y, loss), "loss", outputs=["y", "grad:w", "grad:x"], **options)
    return trainer.step({"x": prepared(x), "slope": rounded(normal(*y.shape, seed=2)).astype(dtype)})


def check_products(products, use_core, is_winograd=()):
    """Against float64. Products in bfloat16 must be those of rounded operands, and all others nearer the exact ones."""

    def check(name):
        found, other = (
            results_of(products[name], np.float32, np.asarray, precision="bfloat16", threads=count) for count in (1, 3)
        )
        assert_same(found, other)
        exact, of_rounded = references[name]
        if use_core.method == "int16" or (name in is_winograd and use_core.method != "arm dots"):
            assert error_of(found["y"], exact["y"]) < error_of(rounded(of_rounded["y"]), exact["y"])
            for key in ("grad:w", "grad:x"):
                share = 1 if name in is_winograd else 1 / 5
                assert error_of(found[key], exact[key]) < share * error_of(of_rounded[key], exact[key])
            return
        for key in ("y", "grad:w", "grad:x"):
            tolerance = 2e-5 * np.abs(of_rounded[key]).max()
            np.testing.assert_allclose(found[key], of_rounded[key], rtol=2**-8 * (key == "y"), atol=tolerance)

    references = check_together(
        lambda product: [results_of(product, np.float64, each) for each in (np.float64, rounded)], products
    )
    use_core()
    check_together(check, {name: name for name in products})


def test_matrix_products(use_core):
    products = {}
    for rows, depth, columns in [(32, 784, 256), (15, 401, 75), (301, 7, 9), (3, 2, 41), (101, 403, 75)]:
        x, w = normal(rows, depth), normal(columns, depth, seed=1)
        products[rows, depth, columns] = "Gemm", x, w.T.copy(), {"transB": 0}
        products[rows, depth, columns, "transposed"] = "Gemm", x, w, {"transB": 1}
    check_products(products, use_core)


def test_convolutions(use_core):
    products = {}
    for inputs, outputs, side, stride in [(3, 20, 13, 2), (9, 7, 10, 1), (40, 33, 9, 1), (48, 48, 16, 1)]:
        x, w = normal(4, inputs, side, side), normal(outputs, inputs, 3, 3, seed=1)
        products[inputs, outputs, side, stride] = "Conv", x, w, {"pads": [1] * 4, "strides": [stride] * 2}
    check_products(products, use_core, is_winograd=[(48, 48, 16, 1)])


@pytest.mark.parametrize(("length", "width"), [(29, 19), (301, 67)])
def test_attention_rounds_and_stays_near_float32(length, width, use_core):
    use_core()
    b, shape = bd.Builder(), (1, 2, length, width)
    q, k, v = (b.parameter(name, normal(*shape, seed=seed)) for seed, name in enumerate("qkv"))
    mask = np.triu(np.full((length, length), -np.inf, np.float32), 1)
    turn = b.input("turn", np.float32, [width, width])
    scores = (q @ turn) @ b.op.Transpose(k @ turn, perm=[0, 1, 3, 2]) * width**-0.5 + mask
    model = b.build(b.op.Identity(b.op.Softmax(scores) @ (v @ turn), name="y"))
    batch = {"turn": np.eye(width, dtype=np.float32), "labels": normal(*shape, seed=5)}
    exact, narrow = (bd.Trainer(model, bd.MSE("y"), precision=each) for each in ("float32", "bfloat16"))
    core = "bf16" if use_core.method != "int16" else "i16" if width > 64 else "f32"
    assert any(f"core_{core}->attention" in source for source in narrow.plan(batch)._executable.sources)
    found, expected = narrow.gradients(batch), exact.gradients(batch)
    for name in "qkv":
        assert 0 < np.linalg.norm(found[name] - expected[name]) < 0.02 * np.linalg.norm(expected[name])


def test_a_loop_rounds_its_products_and_keeps_its_state_in_float32(use_core):
    """The hidden state's 416 are two blocks of the depth, and the weights' gradient is a product after the loop."""
    hidden, b = 416, bd.Builder()
    w, r = (normal(1, hidden, size, seed=size) / size**0.5 for size in (3, hidden))
    x = b.input("x", np.float32, [24, 20, 3])
    y = b.op.RNN(x, b.parameter("w", w), b.parameter("r", r), hidden_size=hidden)
    model = b.build(b.op.Identity(y[0] if isinstance(y, tuple | list) else y, name="y"))
    batch = {"x": normal(24, 20, 3), "labels": normal(24, 1, 20, hidden, seed=1)}
    expected = bd.Trainer(model, bd.MSE("y")).gradients(batch)
    use_core()
    one, three = (bd.Trainer(model, bd.MSE("y"), precision="bfloat16", threads=count) for count in (1, 3))
    found, plan = one.gradients(batch), one.plan(batch)
    assert_same(found, three.gradients(batch))
    assert sum(isinstance(node, PackedProduct) for entry in plan._schedule.launched() for node in entry.nodes) == 2
    assert (INT16 if use_core.method == "int16" else BFLOAT16) in cores_called(plan._executable.sources)
    assert error_of(found["r"], expected["r"]) < 0.01


@pytest.mark.slow
def test_a_chunked_head_rounds_like_a_whole_one():
    ids = np.random.default_rng(0).integers(0, 4000, (10, 32))
    batch, model = {"input_ids": ids, "labels": ids}, small_bert(words=4000)
    on, off = (
        bd.Trainer(model, bd.CrossEntropy("logits"), precision="bfloat16", patterns=bd.Patterns(disable=each))
        for each in ([], ["ChunkOutputHead"])
    )
    assert on.plan(batch).applied["ChunkOutputHead"]
    assert cores_called(on.plan(batch)._executable.sources) == cores_called(off.plan(batch)._executable.sources)
    found, expected = (np.concatenate([g.ravel() for g in each.gradients(batch).values()]) for each in (on, off))
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("processor", "line", "method"),
    [
        ("x86_64", "flags\t\t: fpu avx512f avx512_bf16 clzero", "x86 dots"),
        ("x86_64", "flags\t\t: fpu avx512_bf16 amx_bf16", "x86 dots"),
        ("x86_64", "flags\t\t: fpu avx2 avx_vnni", "int16"),
        ("AMD64", "", "int16"),
        ("aarch64", "Features\t: fp asimd svebf16 i8mm bf16", "arm dots"),
        ("aarch64", "model name\t: bf16", "widening"),
    ],
)
def test_the_method_follows_the_processors_flags(processor, line, method, tmp_path, monkeypatch):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").write_text(f"processor\t: 0\n{line}\n")
    monkeypatch.setattr(system, "ROOT", tmp_path)
    monkeypatch.setattr(platform, "machine", lambda: processor)
    assert system.bfloat16_method.__wrapped__() == method
