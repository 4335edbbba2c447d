"""The hub's MiniLM file, untouched, with a head added. It is downloaded on first use."""

import numpy as np
import pytest

import benday as bd
from support.helpers import assert_same, normal, run_onnxruntime

pytestmark = pytest.mark.slow
MINILM = "hf://Xenova/all-MiniLM-L6-v2"
LOSS = bd.CrossEntropy("logits")


@pytest.fixture(scope="module")
def model():
    b = bd.Builder(bd.load(MINILM))
    first_token = b.op.Gather(b["last_hidden_state"], 0, axis=1)
    return b.build(b.op.MatMul(first_token, b.parameter("head", normal(384, 2) / 50), name="logits"))


@pytest.fixture
def batch():
    ids = np.random.default_rng(0).integers(1000, 30000, (8, 128))
    mask = (np.arange(128) < np.arange(30, 130, 13)[:, None]).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0, "labels": np.arange(8) % 2}


def test_it_fine_tunes_and_exports(model, batch, tmp_path):
    trainer = bd.Trainer(model, LOSS, bd.AdamW(lr=1e-4), frozen="encoder.layer.0")
    losses = [trainer.step(batch)["loss"] for _ in range(6)]
    assert losses[-1] < 0.6 * losses[0]
    trainer.export(tmp_path / "tuned.onnx")
    expected = run_onnxruntime(tmp_path / "tuned.onnx", batch)["logits"]
    np.testing.assert_allclose(trainer.evaluate(batch)["logits"], expected, atol=1e-4)


def test_its_arena_in_16_bits_and_under_a_limit(model, batch):
    free = bd.Trainer(model, LOSS, threads=2)
    plan = free.plan(batch)
    assert plan.arena_bytes <= 1.05 * plan.lower_bound_bytes
    for precision in ("float16", "bfloat16"):
        assert (
            bd.Trainer(model, LOSS, precision=precision, threads=2).plan(batch).arena_bytes <= 0.65 * plan.arena_bytes
        )
    limited = bd.Trainer(model, LOSS, memory_limit=plan.state_bytes + plan.arena_bytes // 2, threads=2)
    for trainer in (free, limited):
        trainer.step(batch)
    assert_same(limited.parameters, free.parameters)
