"""The products that go to Accelerate on Apple silicon. Elsewhere OpenBLAS stands in, through the same interface."""

import ctypes.util
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from small_bert import small_bert

import benday as bd
from benday.backends.codegen.c_source import function_body
from benday.backends.codegen.placing import Placed
from benday.backends.cpu import blas
from benday.backends.cpu.backend import TARGET
from benday.backends.cpu.kernels import build_procedure
from benday.backends.cpu.tuning import Tuning
from support import checkpoints
from support.export_cases import LOSS, tokens
from support.helpers import assert_close, assert_same, normal, perceptron

LIBRARY = blas.blas_library() or ctypes.util.find_library("openblas")
needs_library = [pytest.mark.slow, pytest.mark.skipif(not LIBRARY, reason="OpenBLAS is not installed")]


def with_library(test):
    return needs_library[0](needs_library[1](test))


def calls_in(plan):
    return sum("multiply_by_blas" in source for source in plan._executable.sources)


@pytest.fixture
def on_and_off(monkeypatch):
    """Does some work with even its smallest products in the library, and then with none."""

    def eagerly(target):
        return replace(blas.with_blas(target), fewest_library_multiplies=1, shortest_library_side=2)

    def run(work):
        monkeypatch.setattr("benday.runtime.machine.with_blas", eagerly)
        found = []
        for name in (LIBRARY, "none"):
            monkeypatch.setenv("BENDAY_BLAS", name)
            found.append(work())
        return found

    return run


@with_library
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ik,kj->ij", ((130, 270), (270, 1100))),
        ("ki,jk->ji", ((270, 130), (1100, 270))),
        ("bik,bjk->bij", ((3, 130, 70), (3, 700, 70))),
        ("ibk,kbj->ibj", ((130, 3, 70), (70, 3, 700))),
    ],
)
@pytest.mark.parametrize("stored", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_matrices_are_read_as_they_lie(equation, shapes, stored, monkeypatch):
    monkeypatch.setenv("BENDAY_BLAS", LIBRARY)
    b, batch = bd.Builder(), {"x": normal(*shapes[0]), "w": normal(*shapes[1], seed=1).astype(stored)}
    x, w = (b.input(name, array.dtype, array.shape) for name, array in batch.items())
    runner = bd.Runner(b.build(b.op.Einsum(x, b.op.Cast(w, to=np.float32), equation=equation, name="y")))
    assert calls_in(runner.plan(batch)) == 1
    assert_close(
        runner.run(batch)["y"],
        np.einsum(equation, *(each.astype(float) for each in batch.values()), optimize=True).astype(np.float32),
        1e-5,
    )


@with_library
@pytest.mark.parametrize("options", [{}, {"micro_batches": 2, "clip_norm": 0.1}, {"precision": "float16"}], ids=str)
def test_lora_trains_alike(options, on_and_off):
    def work():
        trainer = bd.Trainer(bd.lora(small_bert(), rank=4), LOSS, bd.SGD(lr=0.1), **options)
        losses = np.array([trainer.step(tokens(step))["loss"] for step in range(3)])
        return calls_in(trainer.plan(tokens(0))), {"losses": losses, **trainer.parameters}

    (calls, found), (no_calls, expected) = on_and_off(work)
    assert calls and not no_calls
    assert_same(found, expected, atol=1e-2 if "precision" in options else 1e-5)


@with_library
@pytest.mark.parametrize("name", ["Qwen3_5MoeForCausalLM", "ResNetForImageClassification"])
def test_experts_and_convolutions_train_alike(name, on_and_off, tmp_path):
    case, model = checkpoints.recorded()[name], bd.load(checkpoints.write_recorded(tmp_path, name))
    batch = checkpoints.batch_for(case["config"], model.inputs)
    direction = checkpoints.direction_for(batch, case["output"].shape)
    found, expected = on_and_off(lambda: checkpoints.trainer_for(model, direction).gradients(batch))
    for weight, gradient in found.items():
        assert_close(gradient, expected[weight], 1e-4)


def test_a_product_that_was_fused_keeps_its_epilogue(monkeypatch):
    """Fusion decides before in-placing, which can still give the operands a layout that suits the library."""
    monkeypatch.setenv("BENDAY_BLAS", "none")
    b, batch = bd.Builder(), {"x": normal(256, 256)}
    x = b.input("x", np.float32, (256, 256))
    plan = bd.Runner(b.build(b.op.Relu(b.op.MatMul(x, x), name="y"))).plan(batch)
    (fused,) = (Placed(entry) for entry in plan._schedule.entries if len(entry.nodes) > 1)
    procedure, _ = build_procedure(fused.nodes, fused.stored, Tuning(threads=1), blas.with_blas(TARGET))
    assert "multiply_by_blas" not in function_body(procedure)


def test_accelerate_is_the_default_on_apple_silicon_alone(monkeypatch):
    monkeypatch.delenv("BENDAY_BLAS", raising=False)
    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    assert blas.blas_library() is None
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    assert blas.blas_library() == blas.ACCELERATE
    monkeypatch.setenv("BENDAY_BLAS", "None")
    assert blas.blas_library() is None


def test_a_missing_library_is_named_and_an_export_needs_none(monkeypatch, tmp_path):
    monkeypatch.setenv("BENDAY_BLAS", "absent")
    trainer = bd.Trainer(perceptron(hidden=512, classes=512), LOSS)
    batch = {"x": normal(512, 5), "labels": np.arange(512)}
    with pytest.raises(bd.ToolchainError, match=r"'absent' cannot be used.*BENDAY_BLAS"):
        trainer.step(batch)
    trainer.export_c(tmp_path / "library", batch)
    assert "multiply_by_blas" not in (tmp_path / "library/model_kernels.c").read_text()
