"""Exported models train to the numbers that PyTorch gave (recorded/record.py)."""

import numpy as np
import pytest

import benday as bd
from support import SUPPORT
from support.helpers import run_onnxruntime

FOLDER = SUPPORT / "recorded"
MODELS = ["decoder_dynamo", "decoder_torchscript", "residual", "recurrent"]
OPTIMIZERS = {
    "SGD": {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01},
    "Adam": {"lr": 0.003, "eps": 1e-5, "weight_decay": 0.01},
    "AdamW": {"lr": 0.003, "eps": 1e-5},
}


def train(name, optimizer, repair=True, **options):
    record = np.load(FOLDER / f"{name}.npz")
    model, chosen = bd.load(FOLDER / f"{name}.onnx", repair=repair), getattr(bd, optimizer)(**OPTIMIZERS[optimizer])
    trainer = bd.Trainer(model, bd.CrossEntropy("logits"), chosen, outputs=["logits"], **options)
    results = [trainer.step({"x": record[f"x{step % 2}"], "labels": record[f"labels{step % 2}"]}) for step in range(6)]
    return trainer, record, [float(each["loss"]) for each in results], results[-1]["logits"]


@pytest.mark.parametrize(
    "optimizer", ["AdamW", *(pytest.param(name, marks=pytest.mark.slow) for name in ("SGD", "Adam"))]
)
@pytest.mark.parametrize("name", MODELS)
def test_training_follows_pytorch(name, optimizer, tmp_path):
    trainer, record, losses, logits = train(name, optimizer)
    np.testing.assert_allclose(losses, record[f"{optimizer}.losses"], rtol=2e-5)
    np.testing.assert_allclose(logits, record[f"{optimizer}.logits"], rtol=1e-3, atol=1e-4)

    trainer.export(tmp_path / "tuned.onnx")
    batch = {"x": record["x0"]}
    exported = run_onnxruntime(tmp_path / "tuned.onnx", batch)["logits"]
    np.testing.assert_allclose(exported, trainer.evaluate(batch)["logits"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["decoder_dynamo", "decoder_torchscript"])
def test_without_repair_the_numbers_are_not_pytorchs(name):
    _, record, losses, _ = train(name, "SGD", repair=False)
    assert abs(losses[-1] / record["SGD.losses"][-1] - 1) > 1e-3


@pytest.mark.parametrize("name", ["decoder_dynamo", "decoder_torchscript"])
def test_globs_reach_renamed_weights(name):
    record = np.load(FOLDER / f"{name}.npz")
    model = bd.load(FOLDER / f"{name}.onnx")
    trainer = bd.Trainer(model, bd.CrossEntropy("logits"), trainable=["blocks.1.*"], frozen=["*.bias", "*norm*"])
    trainer.step({"x": record["x0"], "labels": record["labels0"]})
    changed = [key for key, before in model.parameters.items() if not np.array_equal(before, trainer.parameters[key])]
    assert sorted(model.parameters[key].shape for key in changed) == [(16, 16), (16, 32), (16, 48), (32, 16)]
