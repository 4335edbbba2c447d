"""Exporters' masks of queries by keys, as a band and vectors against the matrices themselves."""

import numpy as np
import pytest

import benday as bd
from support.helpers import normal, parse
from support.switching import on_and_off

LOSS = bd.MSE("y", None)
#: `key` and `query` are positions, and `real` is the padding mask as [batch, 1, 1, key].
PRELUDE = """
    q = Mul(x, dq)  k = Add(x, dk)  t = Transpose <perm = [0, 1, 3, 2]> (k)  s = MatMul(q, t)
    size = Shape(mask)  length = Gather(size, one)  key = Range(start, length, one)  query = Unsqueeze(key, last)
    flags = Cast <to = 9> (mask)  real = Unsqueeze(flags, middle)  whole = Shape(s)  square = Shape <start = 2> (s)
    past = LessOrEqual(key, query)
"""
BOTH = "both = And(past, real) seen = Expand(both, whole)"
MASKS = {
    "as for SDPA": f"{BOTH} b = Where(seen, zero, never) m = Add(s, b) p = Softmax(m) n = IsNaN(p) "
    "w = Where(n, zero, p)",
    "eager": f"{BOTH} b = Where(seen, zero, floor) m = Add(s, b) w = Softmax(m)",
    "windowed after the padding": f"{BOTH} edge = Sub(query, span) near = Greater(key, edge) all = And(seen, near) "
    "b = Where(all, zero, floor) m = Add(s, b) w = Softmax(m)",
    "a triangle plus the padding": "filled = Expand(mild, square) future = Trilu(filled, one) "
    "padding = Where(real, zero, mild) b = Add(future, padding) m = Add(s, b) w = Softmax(m)",
    "selected, as in GPT-2": "c = Where(past, s, mild) padding = Where(real, zero, floor) m = Add(c, padding) "
    "w = Softmax(m)",
    "multiplied, as in BERT": f"{BOTH} ones = Cast <to = 1> (seen) hidden = Sub(unit, ones) b = Mul(hidden, mild) "
    "m = Add(s, b) w = Softmax(m)",
    "padding alone, expanded": "seen = Expand(real, whole) b = Where(seen, zero, floor) m = Add(s, b) w = Softmax(m)",
    "with the heads in the batch": f"{BOTH} b = Where(seen, zero, floor) flat = Concat <axis = 0> (last, square) "
    "rows = Reshape(b, flat) f = Reshape(s, flat) m = Add(f, rows) p = Softmax(m) w = Reshape(p, whole)",
}
#: They vary along a diagonal, or from each diagonal to the next. So only the causal part can go.
IRREGULAR = {
    "blocks": "row = Div(query, span) column = Div(key, span) same = Equal(row, column) all = And(same, past)",
    "a mirrored triangle": "sum = Add(key, query) near = Less(sum, length) edge = Equal(key, query) "
    "some = Or(near, edge) all = And(some, past)",
    "another slope": "twice = Add(key, key) near = GreaterOrEqual(twice, query) all = And(near, past)",
    "stripes": "ahead = Sub(query, key) rest = Mod(ahead, span) even = Equal(rest, start) all = And(even, past)",
}


def model_with(steps):
    text = f"(float[n,2,l,4] x, int64[n,l] mask) => (float[n,2,l,4] y) {{ {PRELUDE} {steps} y = MatMul(w, k) }}"
    floats = {"zero": 0, "unit": 1, "mild": -6, "floor": np.finfo("f").min, "never": -np.inf}
    constants = {"start": 0, "one": 1, "span": 40, "last": [-1], "middle": [1, 2]}
    constants |= {name: np.float32(value) for name, value in floats.items()}
    return bd.load(parse(text, dq=normal(2, 1, 4), dk=normal(2, 1, 4, seed=1), **constants))


def batch_of(length):
    """The first row is padded on the left, so its first queries see nothing but padding."""
    mask = np.ones((2, length), np.int64)
    mask[0, :3], mask[1, -50:] = 0, 0
    return {"x": normal(2, 2, length, 4), "mask": mask}


@pytest.mark.parametrize(
    "name", [name if name == "eager" else pytest.param(name, marks=pytest.mark.slow) for name in MASKS]
)
def test_results_stay_the_same(name):
    on, _ = on_and_off("CompressMasks", model_with(MASKS[name]), LOSS, batch_of(1030), outputs=["y"])
    assert on.applied["CompressMasks"] == 1


@pytest.mark.parametrize("name", MASKS)
def test_memory_is_linear(name):
    trainer = bd.Trainer(model_with(MASKS[name]), LOSS, threads=1)
    short, long = (trainer.plan(batch_of(length)).arena_bytes for length in (4096, 32768))
    assert long < 8.2 * short


@pytest.mark.slow
@pytest.mark.parametrize("name", IRREGULAR)
def test_what_is_no_band_is_kept(name):
    model = model_with(f"{IRREGULAR[name]} m = Where(all, s, never) w = Softmax(m)")
    on_and_off("CompressMasks", model, LOSS, batch_of(150), outputs=["y"])


@pytest.mark.slow
def test_micro_batches_and_16_bits():
    model, batch = model_with(MASKS["eager"]), batch_of(1030)
    on_and_off("CompressMasks", model, LOSS, batch, micro_batches=2, precision="bfloat16")


@pytest.mark.parametrize("window", [-1, 40])
def test_grouped_query_attention_is_linear(window):
    node = f"com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1, local_window_size = {window}>"
    text = f"""(float[n,l,32] x, int32[n] last, int32 total) => (float[n,l,16] y) {{
        h = Mul(x, w)  y, keys, values = {node} (h, "", "", "", "", last, total) }}"""
    trainer = bd.Trainer(bd.load(parse(text, w=normal(32))), LOSS, threads=1)

    def arena_bytes(length):
        return trainer.plan({"x": normal(1, length, 32), "last": [length - 9], "total": length}).arena_bytes

    assert arena_bytes(32768) < 8.2 * arena_bytes(4096)
