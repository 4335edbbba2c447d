"""Under bfloat16 a product rounds both operands and sums in float32, with dot products or without."""

import os
import platform

import ml_dtypes
import numpy as np
import pytest
from small_bert import small_bert

import benday as bd
from benday.base import system
from benday.runtime import machine
from support import SUPPORT
from support.batching import check_together
from support.helpers import assert_same, normal

FLAGS = {"own": "", "emulated dots": f"-include {SUPPORT / 'dots.h'}"}
if system.has_bfloat16_dots():  # or else this is the processor's own
    FLAGS["widening"] = "-mno-avx512bf16"


@pytest.fixture(params=[pytest.param(core, marks=() if core == "own" else pytest.mark.slow) for core in FLAGS])
def use_core(request, monkeypatch):
    """Gives a function that changes to one of the cores. What a test runs before that needs no build of its own."""

    def change():
        if request.param != "own":
            monkeypatch.setenv("CC", f"{os.environ.get('CC', 'cc')} {FLAGS[request.param]}")
            monkeypatch.setattr(machine, "has_bfloat16_dots", lambda: request.param == "emulated dots")

    if request.param != "own" and platform.machine() != "x86_64":
        pytest.skip("an x86-64 target")
    return change


def rounded(array):
    return array.astype(ml_dtypes.bfloat16).astype(np.float64)


def results_of(product, dtype, prepared, **options):
    op, x, w, attributes = product
    b = bd.Builder()
    y = getattr(b.op, op)(b.input("x", dtype, x.shape), b.parameter("w", prepared(w)), name="y", **attributes)
    loss = b.op.ReduceSum(y * 2 * b.input("slope", dtype, y.shape), keepdims=0, name="loss")
    trainer = bd.Trainer(b.build(y, loss), "loss", outputs=["y", "grad:w", "grad:x"], **options)
    return trainer.step({"x": prepared(x), "slope": prepared(normal(*y.shape, seed=2))})


def check_products(products, use_core):
    """Against float64 on operands that NumPy has rounded. Unrounded ones would be a hundred times as far off."""

    def check(case):
        product, expected = case
        found, other = (
            results_of(product, np.float32, np.asarray, precision="bfloat16", threads=count) for count in (1, 3)
        )
        assert_same(found, other)
        for name in ("y", "grad:w", "grad:x"):
            tolerance = 2e-5 * np.abs(expected[name]).max()
            np.testing.assert_allclose(found[name], expected[name], rtol=2**-8 * (name == "y"), atol=tolerance)

    in_float64 = check_together(lambda product: results_of(product, np.float64, rounded), products)
    use_core()
    check_together(check, {name: (products[name], in_float64[name]) for name in products})


def test_matrix_products(use_core):
    products = {}
    for rows, depth, columns in [(32, 784, 256), (15, 401, 75), (301, 7, 9), (3, 2, 41)]:
        x, w = normal(rows, depth), normal(columns, depth, seed=1)
        products[rows, depth, columns] = "Gemm", x, w.T.copy(), {"transB": 0}
        products[rows, depth, columns, "transposed"] = "Gemm", x, w, {"transB": 1}
    check_products(products, use_core)


def test_convolutions(use_core):
    """Without dot products, the last is done by Winograd's method."""
    products = {}
    for inputs, outputs, side, stride in [(3, 20, 13, 2), (9, 7, 10, 1), (48, 48, 16, 1)]:
        x, w = normal(4, inputs, side, side), normal(outputs, inputs, 3, 3, seed=1)
        products[inputs, outputs, side, stride] = "Conv", x, w, {"pads": [1] * 4, "strides": [stride] * 2}
    check_products(products, use_core)


@pytest.mark.parametrize("length", [29, 301])
def test_attention_rounds_and_stays_near_float32(length, use_core):
    use_core()
    b, shape = bd.Builder(), (1, 2, length, 19)
    q, k, v = (b.parameter(name, normal(*shape, seed=seed)) for seed, name in enumerate("qkv"))
    mask = np.triu(np.full((length, length), -np.inf, np.float32), 1)
    turn = b.input("turn", np.float32, [19, 19])
    scores = (q @ turn) @ b.op.Transpose(k @ turn, perm=[0, 1, 3, 2]) * 0.25 + mask
    model = b.build(b.op.Identity(b.op.Softmax(scores) @ (v @ turn), name="y"))
    batch = {"turn": np.eye(19, dtype=np.float32), "labels": normal(*shape, seed=5)}
    exact, narrow = (bd.Trainer(model, bd.MSE("y"), precision=each) for each in ("float32", "bfloat16"))
    assert any("core_bf16->attention" in source for source in narrow.plan(batch)._image.sources)
    found, expected = narrow.gradients(batch), exact.gradients(batch)
    for name in "qkv":
        assert 0 < np.linalg.norm(found[name] - expected[name]) < 0.02 * np.linalg.norm(expected[name])


@pytest.mark.slow
def test_a_chunked_head_rounds_like_a_whole_one():
    ids = np.random.default_rng(0).integers(0, 4000, (10, 32))
    batch, model = {"input_ids": ids, "labels": ids}, small_bert(words=4000)
    on, off = (
        bd.Trainer(model, bd.CrossEntropy("logits"), precision="bfloat16", patterns=bd.Patterns(disable=each))
        for each in ([], ["ChunkOutputHead"])
    )
    assert on.plan(batch).applied["ChunkOutputHead"]
    assert on.plan(batch)._image.product_types == ["bfloat16"]
    found, expected = (np.concatenate([g.ravel() for g in each.gradients(batch).values()]) for each in (on, off))
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("line", "has_them"),
    [
        ("flags\t\t: fpu avx512f avx512_bf16 clzero", True),
        ("Features\t: fp asimd svebf16 i8mm bf16", True),
        ("flags\t\t: fpu avx512_bf16 amx_bf16", False),
        ("model name\t: bf16", False),
    ],
)
def test_dot_products_are_found_in_the_processors_flags(line, has_them, tmp_path, monkeypatch):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").write_text(f"processor\t: 0\n{line}\n")
    monkeypatch.setattr(system, "ROOT", tmp_path)
    assert system.has_bfloat16_dots.__wrapped__() == has_them
