"""Each spelling of attention, as one op against the file's own ops."""

import math

import numpy as np
import pytest
from onnx import helper, numpy_helper
from small_bert import small_bert

import benday as bd
from benday.ops.layers.attention import Form
from support.helpers import normal, parse
from support.switching import on_and_off

PRODUCT = "s = MatMul(q, t)"
SPELLINGS = {
    "scaled before": "a = Mul(q, c) b = Mul(t, c) s = MatMul(a, b) m = Add(s, minus_infinity) p = Softmax(m) "
    "n = IsNaN(p) w = Where(n, zero, p)",
    "scaled after": f"{PRODUCT} d = Div(s, c) m = Add(d, lowest) w = Softmax(m)",
    "scaled with its mask": f"{PRODUCT} m = Add(lowest, s) d = Mul(c, m) w = Softmax(d)",
    "dropped": f"{PRODUCT} m = Add(s, lowest) p = Softmax(m) w = Dropout(p, c, yes)",
    "selected": f"{PRODUCT} e = Less(lowest, zero) m = Where(e, floor, s) w = Softmax(m)",
    "selected, then shifted": f"{PRODUCT} e = Less(minus_infinity, zero) o = Not(e) m = Where(o, s, c) "
    "b = Sub(m, learned) w = Softmax(b)",
    "selected twice": f"{PRODUCT} e = Less(lowest, zero) m = Where(e, c, s) f = Less(minus_infinity, zero) "
    "n = Where(f, floor, m) w = Softmax(n)",
    "capped": f"{PRODUCT} d = Div(s, c) e = Tanh(d) f = Mul(e, c) m = Add(f, learned) w = Softmax(m)",
    "emptied afterwards": f"{PRODUCT} m = Add(s, minus_infinity) p = Softmax(m) e = Less(minus_infinity, zero) "
    "w = Where(e, zero, p)",
    "biased twice": f"{PRODUCT} b = Add(s, learned) m = Add(b, lowest) d = Mul(m, c) w = Softmax(d)",
    "causal": f"{PRODUCT} m = Add(s, triangle) w = Softmax(m)",
    "windowed": f"{PRODUCT} m = Where(window, s, never) n = Add(m, triangle) w = Softmax(n)",
    "a fill over a band": f"{PRODUCT} m = Add(s, triangle) e = Less(lowest, zero) n = Where(e, c, m) w = Softmax(n)",
    "with the heads in the batch": "a = Reshape(q, rows) b = Reshape(t, columns) s = MatMul(a, b) "
    "e = Reshape(s, whole) m = Add(e, lowest) f = Reshape(m, flat) p = Softmax(f) w = Reshape(p, whole)",
    "by Einsum": 's = Einsum <equation = "bhkd,bhqd->bhqk"> (k, q) m = Add(s, learned) w = Softmax(m)',
}
LOOK_ALIKES = {
    "a floor that scores reach": f"{PRODUCT} m = Max(s, c) w = Softmax(m)",
    "a cap after the mask": f"{PRODUCT} m = Add(s, learned) e = Tanh(m) w = Softmax(e)",
    "along the queries": f"{PRODUCT} w = Softmax <axis = 2> (s)",
    "a negative scale": f"{PRODUCT} m = Add(s, learned) n = Neg(c) d = Mul(m, n) w = Softmax(d)",
    "weights that are filled": f"{PRODUCT} p = Softmax(s) e = Less(lowest, zero) w = Where(e, c, p)",
    "two softmaxes": f"{PRODUCT} p = Softmax(s) w = Softmax(p)",
    "dropped scores": f"{PRODUCT} d = Dropout(s, c, yes) w = Softmax(d)",
}
LOSS = bd.MSE("y", None)


def attention(steps, shape):
    (batch, heads, length, width), dims = shape, ",".join(map(str, shape))
    masks = f"float[{batch},1,{length},{length}] minus_infinity, float[{batch},1,1,{length}] lowest"
    nodes = "q = Add(x, dq) k = Mul(x, dk) v = Add(x, dv) t = Transpose <perm = [0, 1, 3, 2]> (k)"
    proto = parse(
        f"(float[{dims}] x, {masks}) => (float[{dims}] y) {{ {nodes} {steps} y = MatMul(w, v) }}",
        **{name: normal(*shape[1:], seed=seed) for seed, name in enumerate(("dq", "dk", "dv"))},
        c=np.float32(0.7),
        zero=np.float32(0),
        floor=np.finfo("f").min,
        never=np.float32(-np.inf),
        rows=[-1, length, width],
        columns=[-1, width, length],
        flat=[-1, length, length],
        whole=[batch, heads, length, length],
        learned=normal(heads, 1, length),
        window=np.tri(length, k=40, dtype=bool) & ~np.tri(length, k=-40, dtype=bool),
        yes=True,
    )
    triangle = np.triu(np.full((length, length), -np.inf, np.float32), 1)
    proto.graph.node.append(helper.make_node("Constant", [], ["triangle"], value=numpy_helper.from_array(triangle)))
    causal, padding = np.tile(triangle, (batch, 1, 1, 1)), np.zeros((batch, 1, 1, length), np.float32)
    causal[0, :, :, :3] = -np.inf  # left padding, which leaves three rows fully masked
    padding[0], padding[-1, ..., 5:] = np.finfo(np.float32).min, np.finfo(np.float32).min
    return bd.load(proto), {"x": normal(*shape), "minus_infinity": causal, "lowest": padding}


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(7, 3, 37, 4), (2, 2, 531, 4)], ids=["many heads", "long"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(spelling, shape):
    model, batch = attention(SPELLINGS[spelling], shape)
    on, off = on_and_off("RecognizeAttention", model, LOSS, batch, outputs=["y"])
    assert on.applied["RecognizeAttention"] == 1
    if shape[2] > 500 and "learned" not in SPELLINGS[spelling]:  # a bias that trains needs the scores' gradient
        scores = math.prod(shape[:3]) * shape[2] * 4
        assert max(each["bytes"] for each in on.to_json()["tensors"]) <= scores / 2
        assert on.arena_bytes < 0.7 * off.arena_bytes


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_what_fits_no_spelling_stays_as_plain_ops(name):
    model, batch = attention(LOOK_ALIKES[name], (2, 3, 9, 4))
    assert not on_and_off("RecognizeAttention", model, LOSS, batch, outputs=["y"])[0].applied["RecognizeAttention"]


@pytest.mark.parametrize(("spelling", "band"), [("causal", (-99, 0)), ("windowed", (-39, 0))])
def test_a_constant_band_becomes_an_attribute(spelling, band):
    model, batch = attention(SPELLINGS[spelling], (1, 1, 100, 4))
    nodes = (node for entry in bd.Runner(model).plan(batch)._schedule.entries for node in entry.nodes)
    assert [node.op.attributes["form"] for node in nodes if node.op.type == "Attention"] == [Form(band=band)]


@pytest.mark.parametrize("attributes", ["is_causal = 1", "softcap = 3.0"])
def test_the_standards_op_with_grouped_heads(attributes):
    text = f"(float[] x) => (float[] y) {{ q = Add(x, dq) k = Mul(memory, dk) y = Attention <{attributes}> (q, k, k) }}"
    model = bd.load(parse(text, 23, dq=normal(4), dk=normal(4, seed=1), memory=normal(2, 2, 400, 4)))
    on, off = on_and_off("RecognizeAttention", model, LOSS, {"x": normal(2, 4, 400, 4)})
    assert on.arena_bytes < 0.5 * off.arena_bytes
    assert on_and_off("GroupHeads", model, LOSS, {"x": normal(2, 4, 400, 4)})[0].applied["GroupHeads"] == 1


def test_masked_keys_are_not_read():
    """A NaN among the values shows whether a strip of queries has multiplied it, even by zero."""
    model, batch = attention(SPELLINGS["scaled before"], (2, 2, 480, 4))
    batch["minus_infinity"][0] = batch["minus_infinity"][1]
    trainer, spoiling = bd.Trainer(model, LOSS), model.parameters["dv"].copy()
    spoiling[:, -1] = np.nan
    trainer.parameters["dv"] = spoiling
    assert np.isnan(trainer.evaluate(batch)["y"]).any(axis=(0, 1, 3)).tolist() == [False] * 384 + [True] * 96


def test_requested_weights_are_kept():
    model, batch = attention(SPELLINGS["scaled after"], (7, 3, 37, 4))
    assert not bd.Runner(model, outputs=["y", "w"]).plan(batch).applied["RecognizeAttention"]


def test_the_arena_grows_in_proportion_to_the_sequence():
    trainer = bd.Trainer(small_bert(longest=5120), bd.CrossEntropy("logits"), threads=1)
    short, long = (trainer.plan(dict.fromkeys(("input_ids", "labels"), np.zeros((2, n), int))) for n in (512, 5120))
    assert long.arena_bytes < 11 * short.arena_bytes


def test_a_bias_for_each_head_and_a_mask_for_each_row_are_not_added_up_first():
    def arena(steps):
        text = "(float[16,4,256,8] q, float[16,1,1,256] mask, float[1,4,256,256] bias) => (float[16,4,256,8] y)"
        model = bd.load(
            parse(f"{text} {{ t = Transpose <perm = [0, 1, 3, 2]> (q) {PRODUCT} {steps} y = MatMul(w, q) }}")
        )
        return (
            bd.Runner(model).plan({name: np.zeros(each.shape, "f") for name, each in model.inputs.items()}).arena_bytes
        )

    assert arena("b = Add(s, bias) m = Add(b, mask) w = Softmax(m)") < 1.05 * arena("b = Add(s, bias) w = Softmax(b)")
