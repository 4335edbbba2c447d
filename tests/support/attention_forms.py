"""Each form of the attention op, as a model."""

from dataclasses import replace

import numpy as np

import benday as bd
from benday.ops.layers.attention import Form

FORMS = {
    "plain": (Form(0.3), ()),
    "capped and biased": (Form(0.5, cap=2), ("bias",)),
    "filled": (Form(0.3), ("bias", "offset", "mask", "fill")),
    "with a fill that is added": (Form(0.3, adds_fill=True), ("bias", "mask", "fill")),
    "causal": (Form(0.3, band=(-999, 2)), ()),
    "windowed, with empty rows": (Form(0.3, band=(-40, -2), zero_for_nan=True), ("bias",)),
    "in segments": (Form(0.3, zero_for_nan=True), ("query_segments", "key_segments")),
    "with shared prefixes and a window": (
        Form(0.3, band=(-150, 0), zero_for_nan=True),
        ("offset", "query_segments", "key_segments", "last_segments", "query_positions", "key_positions"),
    ),
    "picked from more queries": (Form(0.3, band=(-999, 0), dropout=0.25), ("query_positions", "key", "dropout_rows")),
    "with dropout": (Form(0.3, dropout=0.25), ("keep", "key")),
}


def prefix_tree(tokens):
    """Return each token's first and last row and its position, where four rows share a prefix and each pair another."""
    nodes = np.array([(0, 3, 0), (0, 1, 1), (0, 0, 2), (1, 1, 2), (2, 3, 1), (2, 2, 2), (3, 3, 2)], np.int32)
    length = -(-tokens // len(nodes))
    first, last, level = nodes.repeat(length, 0)[:tokens].T
    return first, last, level * length + np.arange(tokens, dtype=np.int32) % length


def arrays_for(sizes, roles, dtype=np.float64):
    (batch, heads, shared, queries, keys, depth, width), random = sizes, np.random.default_rng(0)
    floats = {
        "queries": (batch, heads, queries, depth),
        "keys": (batch, shared, keys, depth),
        "values": (batch, shared, keys, width),
        "bias": (1, heads, queries, keys),
        "offset": (batch, 1, 1, keys),
        "fill": (batch, 1, 1, keys),
    }
    arrays = {role: random.normal(size=shape).astype(dtype) for role, shape in floats.items()} | {
        "mask": random.random((batch, 1, queries, keys)) < 0.7,
        "keep": random.random((batch, heads, queries, 1)) < 0.7,
        "query_segments": np.sort(random.integers(3, size=(batch, 1, queries, 1), dtype=np.int32), 2),
        "key_segments": np.sort(random.integers(3, size=(batch, 1, 1, keys), dtype=np.int32), 3),
        "key": np.full((1, 1, 1, 1), 2**40 + 7, np.uint64),
    }
    picked = np.sort(random.integers(keys, size=(batch, 1, queries, 1), dtype=np.int32), 2)
    arrays["query_positions"] = picked
    arrays["dropout_rows"] = np.arange(batch * heads, dtype=np.int32).reshape(batch, heads, 1, 1) * keys + picked
    if "last_segments" in roles:
        first, last, positions = prefix_tree(keys)
        arrays |= {"query_segments": first[picked], "query_positions": positions[picked]}
        for role, array in (("key_segments", first), ("last_segments", last), ("key_positions", positions)):
            arrays[role] = array.reshape(1, 1, 1, keys)
    return {role: arrays[role] for role in ("queries", "keys", "values", *roles)}


def trainer_for(form, arrays, **options):
    """No file spells every form, so a pattern puts the op in place of a stand-in that reads all the operands."""

    class Attending(bd.Pattern):
        def matches(self, op):
            return op.type == "Tanh" and op.name == "y" and op.inputs[0].producer.type == "Expand"

        def apply(self, op, rewriter):
            reached = {each.name: each for each in bd.traverse(op.inputs[0], direction="backward")}
            described = replace(form, operands=tuple(arrays)[3:])
            rewriter.replace(op, rewriter.op.Attention(*(reached[role] for role in arrays), form=described))

    b, dtype = bd.Builder(), arrays["queries"].dtype
    sums = [b.op.ReduceSum(b.op.Cast(b.input(role, each.dtype, each.shape), to=dtype)) for role, each in arrays.items()]
    shape = (*arrays["queries"].shape[:3], arrays["values"].shape[3])
    model = b.build(b.op.Tanh(b.op.Expand(b.op.Sum(*sums), shape), name="y"))
    return bd.Trainer(model, bd.MSE("y", None, reduction="sum"), patterns=bd.Patterns(enable=[Attending()]), **options)


def results_of(trainer, arrays):
    floats = [role for role, each in arrays.items() if each.dtype.kind == "f"]
    return {"y": trainer.evaluate(arrays)["y"]} | trainer.gradients(arrays, floats)
