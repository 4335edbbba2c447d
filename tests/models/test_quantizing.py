"""Linear layers in blocks of 4 or 8 bits, against onnxruntime and against their decoded floats."""

import numpy as np
import onnx
import pytest

import benday as bd
from support.checkpoints import batch_for, recorded, write_recorded
from support.helpers import assert_same, labelled, normal, parse, perceptron, result_of, run_onnxruntime
from support.internals import engine_of


def layer(weight, dtype=np.float32):
    b = bd.Builder()
    x = b.input("x", dtype, ["batch", len(weight)]) + b.parameter("shift", np.zeros(len(weight), dtype))
    return b.build(b.op.MatMul(x, b.parameter("w", weight.astype(dtype)), name="y"))


def decoded(model):
    return {name: each.decoded() for name, each in model.quantized_weights(model.arrays.get).items()}


@pytest.mark.parametrize(("bits", "most_error"), [(4, 0.08), (8, 0.005)])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "block"), [(50, 800, 401, 32), (1, 96, 7, 64), (5, 48, 40, 16), (3, 21, 5, 32)]
)
def test_a_layer_has_the_values_of_onnxruntime(rows, inputs, outputs, block, bits, most_error, tmp_path):
    weight, x = normal(inputs, outputs), normal(rows, inputs, seed=1)
    model = bd.quantize(layer(weight), bits=bits, block=block)
    model.save(tmp_path / "q.onnx")
    onnx.checker.check_model(tmp_path / "q.onnx")
    matrix = run_onnxruntime(tmp_path / "q.onnx", {"x": np.eye(inputs, dtype="f")})["y"]
    np.testing.assert_allclose(decoded(model)["w"], matrix, atol=1e-6)
    assert np.linalg.norm(matrix - weight) < most_error * (block / 32) ** 0.3 * np.linalg.norm(weight) * 1.1
    assert list(bd.load(tmp_path / "q.onnx").parameters) == list(model.parameters) == ["shift"]

    loss, options = bd.MSE("y", None, reduction="sum"), {"outputs": ["y", "grad:shift"]}
    on, off, threaded = (
        bd.Trainer(model, loss, threads=threads, patterns=bd.Patterns(disable=disabled), **options)
        for threads, disabled in ((1, []), (1, ["ReadBlocks"]), (3, []))
    )
    assert on.plan({"x": x}).applied["ReadBlocks"] == (inputs % 16 == 0)
    found, y = on.step({"x": x}), x.astype(float) @ matrix
    for name, expected in {"y": y, "grad:shift": (2 * y @ matrix.T).sum(0)}.items():
        np.testing.assert_allclose(found[name], expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    assert_same(found, threaded.step({"x": x}))
    assert_same(found, off.step({"x": x}), rtol=1e-4, atol=1e-5 * np.abs(found["grad:shift"]).max())


def test_the_matrix_never_exists_in_floats():
    model, batch = bd.quantize(layer(normal(2048, 1024))), {"x": normal(8, 2048)}
    plan = bd.Trainer(model, bd.MSE("y", None), threads=1).plan(batch)
    assert plan.arena_bytes + plan.state_bytes < 2048 * 1024


@pytest.mark.parametrize("options", [{"precision": "bfloat16"}, {"micro_batches": 2}, {"memory_limit": "1GiB"}])
def test_other_settings_keep_the_gradients(options):
    model, loss = bd.lora(bd.quantize(perceptron(inputs=32, hidden=48))), bd.CrossEntropy("logits")
    batch = labelled(rows=8, inputs=32)
    found, expected = (bd.Trainer(model, loss, **each).gradients(batch) for each in (options, {}))
    assert_same(found, expected, atol=0.02 if "precision" in options else 1e-6)


def test_scales_have_the_gradient_of_the_decoded_matrix():
    model, batch = bd.quantize(layer(normal(48, 40)), block=16), {"x": normal(5, 48)}
    on, off = (
        bd.Trainer(model, bd.MSE("y", None), patterns=bd.Patterns(disable=disabled)).gradients(batch, ["w.scales"])
        for disabled in ([], ["ReadBlocks"])
    )
    assert np.abs(on["w.scales"]).min() > 0
    assert_same(on, off, rtol=1e-4, atol=1e-4)


def test_the_store_and_the_plan_count_each_table_once():
    model, batch = bd.quantize(layer(normal(2048, 1024))), {"x": normal(8, 2048)}
    tables = sum(array.nbytes for name, array in model.arrays.items() if name.startswith("w."))
    for device in ("cpu", "cuda"):
        trainer = bd.Trainer(model, bd.MSE("y", None), device=device)
        assert trainer.plan(batch).state_bytes == engine_of(trainer).store.layout.total_bytes
        assert trainer.plan(batch).state_bytes == pytest.approx(tables, rel=0.03)


def test_a_float16_file_keeps_its_type(tmp_path):
    model, batch = bd.quantize(layer(normal(64, 9), np.float16)), {"x": normal(3, 64, dtype=np.float16)}
    model.save(tmp_path / "q.onnx")
    assert_same(bd.Runner(model).run(batch), run_onnxruntime(tmp_path / "q.onnx", batch), atol=0.03)


def test_blocks_of_zeros_and_of_one_value_are_exact():
    weight = np.repeat(np.float32([[0, 3, -2e-30]]), 32, 0)
    np.testing.assert_allclose(decoded(bd.quantize(layer(weight)))["w"], weight, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("adapts_first", [False, True])
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel"])
def test_a_tuned_checkpoint_computes_the_same_in_each_format(name, adapts_first, tmp_path):
    base = bd.load(write_recorded(tmp_path / "base", name))
    model = bd.quantize(bd.lora(base), block=16) if adapts_first else bd.lora(bd.quantize(base, block=16))
    assert list(model.parameters) == list(bd.lora(base).parameters)
    batch = batch_for(recorded()[name]["config"], model.inputs)
    trainer = bd.Trainer(model, bd.CrossEntropy("logits"), bd.SGD(lr=1))
    before = trainer.evaluate(batch | {"labels": batch["input_ids"]})["logits"]
    trainer.step(batch | {"labels": batch["input_ids"]})
    expected = trainer.evaluate(batch | {"labels": batch["input_ids"]})["logits"]
    assert np.abs(expected - before).max() > 0.01
    trainer.export(tmp_path / "tuned.onnx")
    trainer.export(tmp_path / "merged", format="transformers")
    trainer.export(tmp_path / "adapter", format="peft")
    np.testing.assert_allclose(run_onnxruntime(tmp_path / "tuned.onnx", batch)["logits"], expected, atol=1e-4)
    assert set(bd.load(tmp_path / "merged").parameters) == set(base.parameters)
    for each in (bd.load(tmp_path / "merged"), bd.quantize(bd.load(tmp_path / "adapter"), block=16)):
        np.testing.assert_allclose(bd.Runner(each).run(batch)["logits"], expected, atol=1e-4)


def test_only_vectors_still_train(tmp_path):
    model = bd.quantize(bd.load(write_recorded(tmp_path, "LlamaForCausalLM")))
    assert {each.ndim for each in model.parameters.values()} == {1}


def test_a_plan_counts_the_blocks(tmp_path):
    layer(normal(2048, 1024)).save(tmp_path / "m.onnx")
    line = "plan", "m.onnx", "--shape", "x=2x2048", "--loss", "mse", "--base-bits", "4"
    assert result_of(*line, cwd=tmp_path)["state_bytes"] == pytest.approx(2048 * 1024 * 0.64, rel=0.05)


@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        (normal(32, 4), {"bits": 3}, "4 or 8"),
        (normal(32, 4), {"bits": "4"}, "bits"),
        (normal(32, 4), {"block": 24}, "16, 32"),
        (normal(32, 4) * np.float32(np.inf), {}, "'w' has values that are not finite"),
        (normal(32, 4) * np.float32(np.nan), {}, "'w' has values that are not finite"),
    ],
)
def test_refusals(weight, options, message):
    with pytest.raises(bd.Error, match=message):
        bd.quantize(layer(weight), **options)


def test_a_model_with_nothing_to_quantize_is_refused():
    scaled = parse("(float[2,32] x) => (float[2,4] y) { y = Gemm <alpha = 2.0> (x, w) }", w=normal(32, 4))
    for model in (bd.quantize(layer(normal(32, 4))), bd.load(scaled)):
        with pytest.raises(bd.ModelError, match="no float32 or float16 linear layer"):
            bd.quantize(model)
