"""What the planner makes of small graphs."""

import sys

import numpy as np
import pytest

import benday as bd
from support.helpers import labelled, normal, parse, perceptron


def entries(plan, kind="kernel"):
    return [entry for entry in plan._schedule.all_entries() if entry.kind == kind]


def test_a_chain_with_views_and_row_reductions_is_one_kernel():
    b = bd.Builder()
    x = b.op.Transpose(b.input("x", np.float32, [6, 5, 40]), perm=[1, 0, 2])
    y = b.op.LayerNormalization(b.op.Softmax(b.op.Tanh(x) * 2), b.parameter("s", normal(40)))
    plan = bd.Runner(b.build(b.op.Relu(b.op.Reshape(y, [5, 6, 4, 10])))).plan({"x": normal(6, 5, 40)})
    assert len(entries(plan)) == 1


def test_splitting_and_merging_heads_copies_nothing():
    b = bd.Builder()
    x = b.input("x", np.float32, [2, 9, 32])
    heads = b.op.Transpose(b.op.Reshape(x @ b.parameter("w", normal(32, 32)), [2, 9, 4, 8]), perm=[0, 2, 1, 3])
    mixed = b.op.Softmax(heads @ b.op.Transpose(heads, perm=[0, 1, 3, 2])) @ heads
    y = b.op.MatMul(b.op.Reshape(b.op.Transpose(mixed, perm=[0, 2, 1, 3]), [2, 9, 32]), b["w"], name="y")
    plan = bd.Trainer(b.build(y), bd.L1("y", None)).plan({"x": normal(2, 9, 32)})
    assert not any(entry.copied_bytes for entry in entries(plan))


def test_weights_are_updated_where_they_lie_with_no_gradient_in_memory():
    plan = bd.Trainer(perceptron(inputs=2000, hidden=2000), bd.CrossEntropy("logits"), threads=1).plan(
        labelled(inputs=2000)
    )
    assert plan.arena_bytes < 2000 * 2000 * 4 / 10
    assert not any(entry.copied_bytes for entry in entries(plan))
    assert len(entries(plan, "commit")) == 1


def test_the_order_finishes_one_branch_before_starting_the_next():
    b = bd.Builder()
    x = b.input("x", np.float32, [500, 8])
    wide = [x @ b.parameter(f"up{i}", normal(8, 1000)) for i in range(8)]
    y = b.op.Sum(*(each @ b.parameter(f"down{i}", normal(1000, 8)) for i, each in enumerate(wide)))
    assert bd.Runner(b.build(y), threads=1).plan({"x": normal(500, 8)}).arena_bytes < 1.5 * 500 * 1000 * 4


def test_a_recurrence_is_a_loop_whose_code_does_not_grow():
    text = "(float[t,2,3] x) => (float[t,1,2,4] y) { y = LSTM <hidden_size = 4> (x, w, r) }"
    trainer = bd.Trainer(bd.load(parse(text, w=normal(1, 16, 3), r=normal(1, 16, 4))), bd.MSE("y", None))
    short, long = (trainer.plan({"x": normal(length, 2, 3)}) for length in (5, 500))
    assert [entry.count for entry in entries(long, "repeat")] == [500, 500]
    assert len(entries(long)) == len(entries(short))


def test_equal_layers_share_their_code():
    def distinct_kernels(depth):
        b = bd.Builder()
        x = b.input("x", np.float32, [4, 8])
        for layer in range(depth):
            x = b.op.Tanh(x @ b.parameter(f"w{layer}", normal(8, 8)))
        plan = bd.Trainer(b.build(x), bd.MSE(x.name, None)).plan({"x": normal(4, 8)})
        return len(plan._executable.sources)

    assert distinct_kernels(12) == distinct_kernels(4)


@pytest.mark.slow
def test_no_depth_of_graph_meets_the_recursion_limit():
    b = bd.Builder()
    x = b.input("x", np.float32, [2]) * b.parameter("w", normal(2))
    for _ in range(sys.getrecursionlimit() + 200):
        x = b.op.Sin(b.op.Identity(x))
    plan = bd.Trainer(b.build(x), bd.L1(x.name, None), patterns=bd.Patterns(disable=["Fuse"])).plan({"x": normal(2)})
    assert len(plan.to_json()["kernels"]) > sys.getrecursionlimit()
