"""Less memory and less arithmetic, each against the plain step: output heads, selections, recomputation."""

import json

import numpy as np
import pytest
from small_bert import small_bert

import benday as bd
from benday.cli.demo import small_network
from support.helpers import command, labelled, normal, parse, perceptron
from support.internals import engine_of, stored
from support.switching import on_and_off

pytestmark = pytest.mark.slow

LOSS = bd.CrossEntropy("logits")


def language_model(spelling, features=16, classes=3000):
    head = {
        "tied": "t = Transpose(table) logits = MatMul(h, t)",
        "biased": "p = MatMul(h, w) logits = Add(bias, p)",
        "adjusted": "p = MatMul(h, w) a = MatMul(h, few) c = Gather <axis = -1> (a, slots) logits = Add(p, c)",
        "gemm": "r = Reshape(h, flat) p = Gemm <transB = 1> (r, table, bias) logits = Reshape(p, whole)",
    }[spelling]
    text = f"(int64[n,401] ids) => (float[n,401,{classes}] logits) {{ e = Gather(table, ids) h = Tanh(e) {head} }}"
    weights = {"table": normal(classes, features), "w": normal(features, classes), "bias": normal(classes)}
    if spelling == "adjusted":
        weights |= {"few": normal(features, 3), "slots": np.maximum(np.arange(classes) % 500 - 497, 0)}
    return bd.load(parse(text, flat=[-1, features], whole=[-1, 401, classes], **weights))


@pytest.mark.parametrize(
    ("spelling", "share_ignored", "loss", "options"),
    [
        ("tied", 0, {"shift": True}, {}),
        ("biased", 0.85, {"label_smoothing": 0.1, "weight": np.linspace(0.5, 2, 3000)}, {"loss_scale": 8}),
        ("gemm", 0.5, {"reduction": "sum"}, {"clip_norm": 1}),
        ("biased", 1, {}, {}),
        ("adjusted", 0.3, {}, {"frozen": ["w"]}),
        ("biased", 0.3, {}, {"frozen": ["w"], "micro_batches": 2}),
    ],
)
def test_the_logits_never_exist_whole(spelling, share_ignored, loss, options):
    random = np.random.default_rng(0)
    ids = random.integers(3000, size=(4, 401))
    batch = {"ids": ids, "labels": np.where(random.random(ids.shape) < share_ignored, -100, ids[::-1])}
    model, loss = language_model(spelling), bd.CrossEntropy("logits", **loss)
    on, off = on_and_off("ChunkOutputHead", model, loss, batch, **options)
    assert on.arena_bytes < 0.5 * off.arena_bytes
    assert "OutputHead" not in {node.op.source.type for entry in on._schedule.entries for node in entry.nodes}
    chunked, whole = (bd.Trainer(model, loss).evaluate(batch, outputs)["loss"] for outputs in ([], None))
    assert chunked == pytest.approx(whole, rel=1e-5)


@pytest.mark.parametrize("spelling", ["tied", "biased", "gemm", "adjusted"])
def test_a_head_is_still_chunked_once_the_scored_rows_are_picked(spelling):
    ids = np.zeros((4, 401), np.int64)
    batch = {"ids": ids, "labels": np.where(np.arange(401) % 2, ids, -100), "scored_share": np.full(4, 0.6)}
    plan = bd.Trainer(language_model(spelling), LOSS).plan(batch)
    assert plan.applied["PushSelection"] and plan.applied["ChunkOutputHead"]
    assert plan.arena_bytes < 0.25 * ids.size * 3000 * 4


def test_a_tied_head_with_few_rows_keeps_its_logits_and_has_no_dense_gradient():
    ids = np.random.default_rng(0).integers(3000, size=(1, 401))
    on, off = on_and_off("SparseGradient", language_model("tied", 1024), LOSS, {"ids": ids, "labels": ids})
    assert not on.applied["ChunkOutputHead"]
    assert on.arena_bytes < 3000 * 1024 * 4 < off.arena_bytes


@pytest.mark.parametrize(("side", "pads"), [((16, 12), [1, 1, 1, 1]), ((13, 18), [0, 2, 3, 1]), ((15, 15), [0] * 4)])
def test_winograd(side, pads):
    text = f"(float[] x) => (float[] y) {{ h = Mul(x, s) y = Conv <pads = {pads}> (h, w) }}"
    model = bd.load(parse(text, s=normal(48, 1, 1), w=normal(51, 48, 3, 3) / 20))
    on, _ = on_and_off("Winograd", model, bd.MSE("y", None), {"x": normal(6, 48, *side)}, outputs=["grad:x", "grad:w"])
    assert on.applied["Winograd"] == 1


def test_pooling_moves_before_a_relu():
    text = "{ h = Mul(x, w) r = Relu(h) y = MaxPool <kernel_shape = [3], strides = [2], pads = [1, 1]> (r) }"
    model = bd.load(parse(f"(float[] x) => (float[] y) {text}", w=normal(3, 40)))
    on, off = on_and_off("PoolBeforeRelu", model, bd.MSE("y", None), {"x": normal(8, 3, 40)})
    assert on.applied["PoolBeforeRelu"] == 1
    assert on.arena_bytes <= off.arena_bytes


@pytest.mark.parametrize("offset", [0, 1000])
def test_one_pass_statistics_survive_a_large_mean_and_an_unusual_first_image(offset):
    x = normal(8, 3, 32, 32) + np.float32(offset)
    x[0] += 50
    text = "(float[] x) => (float[] y) { y, m, v = BatchNormalization <training_mode = 1> (x, one, zero, zero, one) }"
    y = bd.Runner(bd.load(parse(text, one=np.ones(3, "f"), zero=np.zeros(3, "f")))).run({"x": x})["y"]
    exact = x.astype(np.float64) - x.mean((0, 2, 3), np.float64, keepdims=True)
    np.testing.assert_allclose(y, exact / np.sqrt((exact**2).mean((0, 2, 3), keepdims=True) + 1e-5), atol=2e-5)


@pytest.mark.parametrize("chosen", ["first token", "tokens from the batch"])
def test_a_selection_moves_ahead_of_row_wise_ops(chosen):
    b, ids = bd.Builder(small_bert()), np.random.default_rng(0).integers(0, 100, (3, 16))
    index = 0 if chosen == "first token" else b.input("tokens", np.int64, [2])
    model = b.build(b.op.Gather(b["logits"], index, axis=1, name="y"))
    on, off = on_and_off("PushSelection", model, bd.MSE("y", None), {"input_ids": ids, "tokens": [9, -1]})
    assert on.applied["PushSelection"] > 15

    def multiplies(plan):
        return sum(n.reads[0].size for entry in plan._schedule.entries for n in entry.nodes if n.op.type == "Einsum")

    assert multiplies(on) < 0.65 * multiplies(off)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_selection_does_not_cross_an_axis_that_is_mixed(axis):
    text = f"(float[6,6] x) => (float[] y) {{ h = Mul(x, w) p = Softmax <axis = {axis}> (h) y = Slice(p, a, b, b) }}"
    model = bd.load(parse(text, w=normal(6, 6), a=[0], b=[1]))
    on, _ = on_and_off("PushSelection", model, bd.MSE("y", None), {"x": normal(6, 6, seed=1)})
    assert bool(on.applied["PushSelection"]) == (axis == 0)


@pytest.mark.parametrize("options", [{}, {"clip_norm": 0.01}, {"loss_scale": 8}])
def test_an_embedding_has_no_dense_gradient(options):
    model = bd.load(parse("(int64[n,3] i) => (float[n,3,64] y) { y = Gather(table, i) }", table=normal(5000, 64)))
    on, off = on_and_off("SparseGradient", model, bd.MSE("y", None), {"i": [[0, 7, -1], [7, 7, 4999]]}, **options)
    assert on.arena_bytes < 5000 * 64 * 4 / 10 < off.arena_bytes


def bert_case():
    ids = np.random.default_rng(0).integers(0, 100, (8, 32))
    return small_bert(layers=6), {"input_ids": ids, "labels": ids}


def convolutional_case():
    return small_network(0), {"images": normal(256, 1, 8, 8), "labels": np.arange(256) % 10}


@pytest.mark.parametrize(
    ("make", "share", "options"),
    [(bert_case, 0.5, {}), (bert_case, 0.75, {"micro_batches": 2}), (convolutional_case, 0.97, {})],
)
def test_a_memory_limit_changes_no_weight_mask_or_statistic(make, share, options):
    model, batch = make()
    free = bd.Trainer(model, LOSS, threads=1, **options)
    limit = free.plan(batch).state_bytes + int(free.plan(batch).arena_bytes * share)
    limited = bd.Trainer(model, LOSS, threads=1, memory_limit=limit, **options)
    assert limited.plan(batch).total_bytes <= limit
    for _ in range(2):
        assert limited.step(batch)["loss"] == free.step(batch)["loss"]
    assert stored(limited) == stored(free)


def test_an_impossible_limit_names_one_that_works():
    model, batch = small_bert(), bert_case()[1]
    with pytest.raises(bd.MemoryLimitError, match=r"1\.5 KiB.*micro_batches") as caught:
        bd.Trainer(model, LOSS, memory_limit="1.5KiB").step(batch)
    smallest = caught.value.minimum_bytes
    assert bd.Trainer(model, LOSS, memory_limit=smallest).plan(batch).total_bytes <= smallest
    assert smallest < bd.Trainer(model, LOSS).plan(batch).total_bytes
    with pytest.raises(bd.InputError, match="memory_limit"):
        bd.Trainer(model, LOSS, memory_limit="lots")


def test_a_plan_larger_than_the_machine_is_refused_before_allocating():
    trainer = bd.Trainer(perceptron(hidden=10**6), LOSS)
    with pytest.raises(bd.MemoryLimitError, match="the machine has room for"):
        trainer.step(labelled(rows=10**6))
    assert engine_of(trainer).arena.size <= 1


def test_the_profile_times_every_kernel(tmp_path):
    perceptron().save(tmp_path / "m.onnx")
    result = json.loads(command("plan", "m.onnx", "--shape", "x=8x5", "--profile", "--json", cwd=tmp_path).stdout)
    assert len(result["profile"]) == sum(each["kind"] == "kernel" for each in result["kernels"])
    assert all(each["seconds"] > 0 for each in result["profile"])


@pytest.mark.parametrize("make", [bert_case, convolutional_case])
def test_the_arena_grows_in_proportion_to_the_batch(make):
    model, batch = make()
    trainer, larger = bd.Trainer(model, LOSS, threads=1), {name: each.repeat(10, 0) for name, each in batch.items()}
    assert trainer.plan(larger).arena_bytes < 11 * trainer.plan(batch).arena_bytes
