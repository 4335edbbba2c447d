"""A job that does not fit the available memory recomputes activations, and is refused only if that is not enough."""

import subprocess
import sys

import numpy as np
import pytest

import benday as bd
from benday.runtime import engine
from support.helpers import assert_same, deep_perceptron, labelled


@pytest.mark.slow
def test_a_step_recomputes_to_fit_and_gives_the_same_weights(monkeypatch):
    batch = labelled(rows=512)
    plain, squeezed, starved = (
        bd.Trainer(deep_perceptron(width=32, layers=12), bd.CrossEntropy("logits")) for _ in range(3)
    )
    plain.step(batch)
    plan = plain.plan(batch)
    monkeypatch.setattr(engine, "available_for", lambda *_: plan.state_bytes + int(0.8 * plan.arena_bytes))
    squeezed.step(batch)
    assert squeezed._step.engine.arena.size <= 0.8 * plan.arena_bytes
    assert_same(squeezed.parameters, plain.parameters, atol=1e-6)

    monkeypatch.setattr(engine, "available_for", lambda *_: plan.state_bytes + 1000)
    with pytest.raises(bd.MemoryLimitError, match="free that much memory"):
        starved.step(batch)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce these limits")
@pytest.mark.parametrize("option", ["-v", "-d"])
def test_a_job_beyond_a_ulimit_is_refused_with_its_size(option, tmp_path):
    b = bd.Builder()
    wide = b.op.Tanh(b.input("x", np.float32, ["batch", 5]) @ b.parameter("first", np.ones((5, 2**16), np.float32)))
    b.build(b.op.MatMul(wide, b.parameter("second", np.ones((2**16, 3), np.float32)), name="logits")).save(
        tmp_path / "m.onnx"
    )
    np.savez(tmp_path / "data.npz", **labelled(2**14))
    line = f'ulimit {option} 3000000; exec "$0" -m benday train m.onnx data.npz --batch-size {2**14} --threads 1'
    limited = f"export OPENBLAS_NUM_THREADS=1 MALLOC_ARENA_MAX=1; {line}"
    done = subprocess.run(["sh", "-c", limited, sys.executable], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "This plan needs" in done.stderr, done.stderr
