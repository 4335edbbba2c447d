"""How the time to plan grows with the graph: a residual stack of 1,500 ONNX nodes against one of 15,000."""

import gc
import statistics
import time

import numpy as np

import benday as bd

NODES_PER_BLOCK = 5
TURNS = 3


def residual_stack(nodes):
    b = bd.Builder()
    x, square = b.input("x", np.float32, ["batch", 16]), np.eye(16, dtype=np.float32)
    for block in range(nodes // NODES_PER_BLOCK):
        hidden = b.op.Relu(x @ b.parameter(f"up{block}", square) + b.parameter(f"bias{block}", square[0]))
        x = x + hidden @ b.parameter(f"down{block}", square)
    return bd.Trainer(b.build(x), bd.MSE(x.name, None))


def seconds_to_plan(trainer):
    gc.collect()  # or the last plan's garbage is charged to this one
    start = time.perf_counter()
    trainer.plan({"x": np.zeros((8, 16), np.float32)})
    return time.perf_counter() - start


if __name__ == "__main__":
    trainers = [residual_stack(nodes) for nodes in (1_500, 15_000)]
    turns = [[seconds_to_plan(trainer) for trainer in trainers] for _ in range(TURNS)]
    small, large = (statistics.median(each) for each in zip(*turns, strict=True))
    print(f"1,500 nodes: {small:.1f} s; 15,000: {large:.1f} s; ratio {statistics.median(b / a for a, b in turns):.1f}")
