"""Sets the matmul core beside NumPy's OpenBLAS, in turns, on the shapes that the workloads multiply."""

import statistics
import time

import numpy as np

import benday as bd

SETTLE_SECONDS = 0.15  # the last contender's threads spin for a while after its turn
TURNS = 5
#: Rows, depth and columns of a forward product. Its two gradients are timed too.
SHAPES = {
    "MLP": [(32, 784, 256)],
    "MiniLM": [(1024, 384, 384), (1024, 384, 1536)],
    "distilgpt2": [(512, 768, 2304), (512, 3072, 768), (512, 768, 16384)],
    "ResNet-18": [(6272, 576, 128), (392, 4608, 512)],
}


def numpy_seconds(left, right):
    result, seconds = np.empty((len(left), right.shape[1]), np.float32), []
    for _ in range(5):
        start = time.perf_counter()
        np.matmul(left, right, out=result)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def large_matmul_rate():
    """Floating-point operations a second."""
    square = np.ones((2048, 2048), np.float32)
    return 2 * 2048**3 / numpy_seconds(square, square.copy())


def compare(left, right):
    """Benday's rate, and its median ratio to NumPy's. An operand may be a transposed view."""
    b, operands = bd.Builder(), []
    for name, array in (("left", left), ("right", right)):
        is_plain = array.flags.c_contiguous
        stored = b.parameter(name, array if is_plain else array.T)
        operands.append(stored if is_plain else b.op.Transpose(stored))
    runner, turns = bd.Runner(b.build(operands[0] @ operands[1])), []
    for _ in range(TURNS):
        time.sleep(SETTLE_SECONDS)
        ours = runner._engine.profile(runner._entry_point, {}).sum()
        time.sleep(SETTLE_SECONDS)
        turns.append((2 * left.size * right.shape[1] / ours, numpy_seconds(left, right) / ours))
    return [statistics.median(each) for each in zip(*turns, strict=True)]


def main():
    random = np.random.default_rng(0)
    print("GFLOP/s, and speed over OpenBLAS: forward, input's gradient, weight's gradient")
    for name, shapes in SHAPES.items():
        for rows, depth, columns in shapes:
            x, w, g = (random.random(each, np.float32) for each in ((rows, depth), (depth, columns), (rows, columns)))
            found = (compare(*pair) for pair in ((x, w), (g, w.T), (x.T, g)))
            listed = "   ".join(f"{rate / 1e9:4.0f} {ratio:.2f}x" for rate, ratio in found)
            print(f"  {name:11} {rows:5} x {depth:4} x {columns:5}   {listed}", flush=True)


if __name__ == "__main__":
    main()
