"""Writes a small BERT encoder with dropout, to try plugins and reports on: python examples/small_bert.py bert.onnx"""

import sys

import numpy as np

import benday as bd


def small_bert(words=100, width=32, heads=4, layers=2, longest=128):
    b, random = bd.Builder(), np.random.default_rng(0)

    def weight(name, *shape):
        return b.parameter(name, random.normal(0, 0.1, shape).astype(np.float32))

    def linear(name, x, inputs=width, outputs=width):
        return x @ weight(f"{name}.weight", inputs, outputs) + weight(f"{name}.bias", outputs)

    def add_and_normalize(name, branch, skip):
        total = b.op.Add(b.op.Dropout(branch, 0.1, True, name=f"{name}.dropped"), skip, name=f"{name}.residual")
        return b.op.LayerNormalization(total, weight(f"{name}.scale", width) + 1, name=f"{name}.normalized")

    def split_heads(x, *perm):
        return b.op.Transpose(b.op.Reshape(x, [0, 0, heads, -1]), perm=perm)

    ids = b.input("input_ids", np.int64, ["batch", "length"])
    positions = b.op.Slice(weight("positions", longest, width), [0], b.op.Shape(ids, start=1))
    x = b.op.Gather(weight("words", words, width), ids) + positions
    for name in (f"layer{number}" for number in range(layers)):
        query, key, value = (linear(f"{name}.{each}", x) for each in ("query", "key", "value"))
        scores = split_heads(query, 0, 2, 1, 3) @ split_heads(key, 0, 2, 3, 1) / (width / heads) ** 0.5
        mixed = b.op.Transpose(b.op.Softmax(scores) @ split_heads(value, 0, 2, 1, 3), perm=[0, 2, 1, 3])
        x = add_and_normalize(f"{name}.attention", linear(f"{name}.output", b.op.Reshape(mixed, [0, 0, -1])), x)
        hidden = b.op.Gelu(linear(f"{name}.up", x, outputs=4 * width))
        x = add_and_normalize(f"{name}.feed", linear(f"{name}.down", hidden, inputs=4 * width), x)
    return b.build(b.op.MatMul(x, b.op.Transpose(b["words"]), name="logits"))


if __name__ == "__main__":
    small_bert().save(sys.argv[1])
