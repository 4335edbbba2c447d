"""Less memory and less arithmetic, each against the plain step: blocked attention, selections, recomputation."""

import json

import numpy as np
import pytest
from helpers import assert_same, command, labelled, normal, parse, perceptron
from small_bert import small_bert

import benday as bd
from benday.cli.demo import small_network

LOSS = bd.CrossEntropy("logits")


def on_and_off(pattern, model, loss, batch, **options):
    """The two plans, once two steps under each are seen to agree."""
    found, plans = [], []
    for patterns in (None, bd.Patterns(disable=[pattern])):
        trainer = bd.Trainer(
            model, loss, bd.SGD(lr=0.1, momentum=0.5, weight_decay=0.1), patterns=patterns, threads=2, **options
        )
        plans.append(trainer.plan(batch))
        found.append([trainer.step(batch) for _ in range(2)][-1] | dict(trainer.parameters))
    assert all(np.isfinite(each).all() for each in found[0].values())
    assert_same(*found, rtol=2e-4, atol=2e-5)
    return plans


ATTENTION = {
    "scaled before": "a = Mul(q, c) b = Mul(t, c) s = MatMul(a, b) m = Add(s, minus_infinity) p = Softmax(m) "
    "n = IsNaN(p) w = Where(n, zero, p)",
    "scaled after": "s = MatMul(q, t) d = Div(s, c) m = Add(d, lowest) w = Softmax(m)",
    "selected": "s = MatMul(q, t) e = IsNaN(lowest) m = Where(e, zero, s) w = Softmax(m)",
}


def attention(spelling, shape):
    dims = ",".join(map(str, shape))
    masks = f"float[{shape[0]},1,{shape[2]},{shape[2]}] minus_infinity, float[{shape[0]},1,1,{shape[2]}] lowest"
    nodes = "q = Add(x, dq) k = Mul(x, dk) v = Add(x, dv) t = Transpose <perm = [0, 1, 3, 2]> (k)"
    text = f"(float[{dims}] x, {masks}) => (float[{dims}] y) {{ {nodes} {ATTENTION[spelling]} y = MatMul(w, v) }}"
    weights = {name: normal(*shape[1:], seed=seed) for seed, name in enumerate(("dq", "dk", "dv"))}
    causal = np.triu(np.full((shape[0], 1, shape[2], shape[2]), -np.inf, np.float32), 1)
    causal[0, :, :, :3] = -np.inf  # left padding, which leaves three rows fully masked
    padding = np.zeros((shape[0], 1, 1, shape[2]), np.float32)
    padding[0], padding[-1, ..., 5:] = np.finfo(np.float32).min, np.finfo(np.float32).min
    model = bd.load(parse(text, c=np.float32(0.7), zero=np.float32(0), **weights))
    return model, {"x": normal(*shape), "minus_infinity": causal, "lowest": padding}


@pytest.mark.parametrize("shape", [(37, 3, 101, 4), (2, 2, 787, 4)], ids=["by batch", "by query"])
@pytest.mark.parametrize("spelling", ATTENTION)
def test_attention_in_blocks(spelling, shape):
    model, batch = attention(spelling, shape)
    on, off = on_and_off("RecognizeAttention", model, bd.MSE("y", None), batch, outputs=["y"])
    assert on.applied["RecognizeAttention"] == 1
    assert max(each["bytes"] for each in on.to_json()["tensors"] if each["kind"] != "input") < 2**21
    assert on.arena_bytes < 0.7 * off.arena_bytes


def test_requested_attention_weights_are_kept():
    model, batch = attention("scaled after", (37, 3, 101, 4))
    assert not bd.Runner(model, outputs=["y", "w"]).plan(batch).applied["RecognizeAttention"]


def test_the_arena_grows_in_proportion_to_the_sequence():
    trainer = bd.Trainer(small_bert(longest=5120), LOSS, threads=1)
    short, long = (trainer.plan(dict.fromkeys(("input_ids", "labels"), np.zeros((2, n), int))) for n in (512, 5120))
    assert long.arena_bytes < 11 * short.arena_bytes


@pytest.mark.parametrize("chosen", ["first token", "tokens from the batch"])
def test_a_selection_moves_ahead_of_row_wise_ops(chosen):
    b, ids = bd.Builder(small_bert()), np.random.default_rng(0).integers(0, 100, (3, 16))
    index = 0 if chosen == "first token" else b.input("tokens", np.int64, [2])
    model = b.build(b.op.Gather(b["logits"], index, axis=1, name="y"))
    for node in model._document.graph.node:  # a Dropout stops it, since its mask follows positions
        del node.input[2 if node.op_type == "Dropout" else len(node.input) :]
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
    assert limited._engine.state.block.tobytes() == free._engine.state.block.tobytes()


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
    assert trainer._engine.arena.block.size <= 1


def test_the_profile_times_every_kernel(tmp_path):
    perceptron().save(tmp_path / "m.onnx")
    result = json.loads(command("plan", "m.onnx", "--shape", "x=8x5", "--profile", "--json", cwd=tmp_path).stdout)
    assert len(result["profile"]) == sum(each["kind"] == "kernel" for each in result["kernels"])
    assert all(each["seconds"] > 0 for each in result["profile"])
