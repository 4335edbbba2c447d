"""16-bit storage, and loss scaling."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from small_bert import small_bert

import benday as bd
from benday.cli.demo import small_network
from benday.training import scaling
from support import SUPPORT
from support.helpers import assert_same, labelled, normal, parse, perceptron
from support.internals import stored

LOSS = bd.CrossEntropy("logits")
LOW_PRECISION = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
RECORDED = SUPPORT / "recorded"


def relative_error(found, expected):
    joined = [
        np.concatenate([each[name].ravel() for name in expected]).astype(np.float64) for each in (found, expected)
    ]
    return np.linalg.norm(joined[0] - joined[1]) / np.linalg.norm(joined[1])


@pytest.mark.parametrize("precision", LOW_PRECISION)
def test_conversions_match_numpy_bit_for_bit(precision):
    dtype, b = LOW_PRECISION[precision], bd.Builder()
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    wide = every.astype(np.float32)
    near_ties = (wide.view(np.uint32)[:, None] + np.array([0xFFF, 0x1000, 0x1001, 0x8000, 0x8001], np.uint32)).view(
        np.float32
    )
    x = np.concatenate(
        [near_ties.ravel(), np.arange(0, 2**32, 50021, dtype=np.uint64).astype(np.uint32).view(np.float32)]
    )
    narrowed = b.op.Cast(b.input("x", np.float32, ["n"]), to=np.dtype(dtype), name="narrowed")
    model = b.build(narrowed, b.op.Cast(b.input("h", dtype, ["m"]), to=np.float32, name="widened"))
    results = bd.Runner(model).run({"x": x, "h": every})
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(results["narrowed"].astype(np.float32), x.astype(dtype).astype(np.float32))
    np.testing.assert_array_equal(results["widened"], wide)


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("decoder_dynamo", "bfloat16"),
        ("recurrent", "float16"),
        pytest.param("decoder_dynamo", "float16", marks=pytest.mark.slow),
        pytest.param("recurrent", "bfloat16", marks=pytest.mark.slow),
        pytest.param("residual", "float16", marks=pytest.mark.slow),
        pytest.param("residual", "bfloat16", marks=pytest.mark.slow),
    ],
)
def test_gradients_are_near_those_of_float32_whatever_the_patterns(name, precision):
    record, model = np.load(RECORDED / f"{name}.npz"), bd.load(RECORDED / f"{name}.onnx")
    batch = {"x": record["x0"], "labels": record["labels0"]}
    exact = bd.Trainer(model, LOSS).gradients(batch)
    for patterns in (None, bd.Patterns("none")):
        found = bd.Trainer(model, LOSS, precision=precision, loss_scale=256, patterns=patterns).gradients(batch)
        assert {each.dtype for each in found.values()} == {np.dtype(np.float32)}
        assert 0 < relative_error(found, exact) < (0.02 if precision == "float16" else 0.12)


@pytest.mark.parametrize("precision", LOW_PRECISION)
def test_the_arena_shrinks_and_the_state_does_not(precision):
    ids = np.zeros((16, 128), np.int64)
    plans = [
        bd.Trainer(small_bert(), LOSS, precision=each, threads=1).plan({"input_ids": ids, "labels": ids})
        for each in ("float32", precision)
    ]
    assert plans[1].arena_bytes < 0.65 * plans[0].arena_bytes
    assert plans[1].state_bytes == plans[0].state_bytes


@pytest.mark.parametrize("precision", LOW_PRECISION)
@pytest.mark.parametrize(
    "masking", ["d = Sub(one, keep) b = Mul(d, low) m = Add(s, b)", "c = Cast <to = 9> (keep) m = Where(c, s, low)"]
)
def test_the_largest_masks_stay_finite(masking, precision):
    text = f"(float[2,4] x, float[2,4] keep) => (float[2,4] logits) {{ s = MatMul(x, w) {masking} "
    text += "p = Softmax(m) logits = MatMul(p, w) }"
    model = bd.load(parse(text, w=normal(4, 4), one=np.float32(1), low=np.finfo(np.float32).min))
    batch = {"x": normal(2, 4) * 9, "keep": [[1, 1, 0, 0], [0, 0, 0, 0]], "labels": [0, 1]}
    options = {"precision": precision, "loss_scale": 8, "patterns": bd.Patterns(disable=["Fuse"])}
    trainer = bd.Trainer(model, LOSS, **options)
    assert trainer.step(batch)["loss"] == pytest.approx(bd.Trainer(model, LOSS).step(batch)["loss"], rel=0.02)
    assert trainer.step_count == 1


def test_a_float16_file_trains_on_float32_master_weights(tmp_path):
    batch = labelled()
    half, single = (bd.Trainer(perceptron(dtype), LOSS, bd.SGD(lr=1e-4)) for dtype in (np.float16, np.float32))
    before = dict(half.parameters), dict(single.parameters)
    for _ in range(20):  # each update is below float16's resolution
        half.step(batch)
        single.step(batch)
    moved = [{k: t.parameters[k] - start[k] for k in start} for t, start in zip((half, single), before, strict=True)]
    assert relative_error(*moved) < 0.02
    half.export(tmp_path / "tuned.onnx")
    assert {each.data_type for each in onnx.load(tmp_path / "tuned.onnx").graph.initializer} == {
        onnx.TensorProto.FLOAT16
    }


@pytest.mark.parametrize("parts", [1, 2])
def test_a_scale_beyond_float16_needs_the_pattern(parts):
    batch, name = labelled(rows=64), "RemoveUnnecessaryLossGradCast"
    options = {"precision": "float16", "loss_scale": 2**17, "outputs": ["grad:hidden"], "micro_batches": parts}
    on, off = (bd.Trainer(perceptron(), LOSS, patterns=each, **options) for each in (None, bd.Patterns(disable=[name])))
    assert on.plan(batch).applied[name]
    found, _ = on.step(batch), off.step(batch)
    assert (on.step_count, on.skipped_steps, off.step_count, off.skipped_steps) == (1, 0, 0, 1)
    assert relative_error(found, bd.Trainer(perceptron(), LOSS, outputs=["grad:hidden"]).step(batch)) < 0.01


def test_other_readers_of_the_cast_keep_it():
    class AlsoReadsTheCast(bd.Pattern):
        def matches(self, op):
            return op.type == "LossGrad" and op.inputs[1].dtype == np.float16 and len(op.inputs[1].consumers) == 1

        def apply(self, op, rewriter):
            zero = rewriter.op.Mul(rewriter.op.Cast(op.inputs[1], to=np.float32), rewriter.constant(0.0))
            rewriter.replace(op, rewriter.op.LossGrad(rewriter.op.Add(op.inputs[0], zero), op.inputs[1]))

    trainer = bd.Trainer(
        perceptron(), LOSS, precision="float16", loss_scale=2**17, patterns=bd.Patterns(enable=[AlsoReadsTheCast()])
    )
    assert trainer.plan(labelled(rows=64)).applied["RemoveUnnecessaryLossGradCast"] == 1
    trainer.step(labelled(rows=64))
    assert trainer.skipped_steps == 1  # the other reader still saw infinity


def whole_state(trainer):
    return {key: each for key, each in stored(trainer).items() if key[0] != "counter"}


@pytest.mark.parametrize("scale", [64, "dynamic"])
@pytest.mark.parametrize("options", [{}, {"micro_batches": 2, "clip_norm": 1}])
def test_an_overflow_skips_the_whole_step(scale, options):
    asked = []
    optimizer = bd.AdamW(lr=lambda step: asked.append(step) or 0.01)
    trainer = bd.Trainer(small_network(0), LOSS, optimizer, precision="bfloat16", loss_scale=scale, **options)
    batch = {"images": normal(8, 1, 8, 8), "labels": np.arange(8)}
    trainer.step(batch)
    before, first_scale = whole_state(trainer), trainer.loss_scale
    trainer.step(batch | {"images": batch["images"] * np.inf})
    assert whole_state(trainer) == before
    assert (trainer.step_count, trainer.skipped_steps) == (1, 1)
    assert trainer.loss_scale == (first_scale / 2 if scale == "dynamic" else 64)
    trainer.step(batch)
    assert asked == [0, 1, 1]


def test_a_series_keeps_its_schedule_across_a_skipped_step():
    batches = [labelled(), labelled() | {"x": np.full((6, 5), np.nan, np.float32)}, labelled(seed=1), labelled(seed=2)]
    single, series = (
        bd.Trainer(perceptron(), LOSS, bd.Adam(lr=lambda step: 0.1 / (step + 1)), loss_scale=4) for _ in range(2)
    )
    for batch in batches:
        single.step(batch)
    series.steps(batches)
    assert_same(series.parameters, single.parameters)


@pytest.mark.usefixtures("fresh_executables")
def test_the_dynamic_scale_has_a_ceiling_and_a_floor_and_overflow_an_end(monkeypatch):
    monkeypatch.setattr(scaling, "STEPS_BEFORE_GROWTH", 2)
    trainer, batch = bd.Trainer(perceptron(), LOSS, loss_scale="dynamic"), labelled()
    scales = [(trainer.step(batch), trainer.loss_scale)[1] for _ in range(20)]
    assert (scales[:4], scales[-1]) == ([2**16, 2**17, 2**17, 2**18], 2**24)
    with pytest.raises(bd.NonFiniteError, match="40 steps in a row"):
        for _ in range(100):
            trainer.step(batch | {"x": batch["x"] * np.nan})
    assert (trainer.loss_scale, trainer.skipped_steps) == (1, 39)
