"""Muon against PyTorch's formulas in float64."""

import numpy as np
import pytest

import benday as bd
from benday import nn
from support.decoders import write_decoder
from support.helpers import labelled


def orthogonalized(matrix):
    """The Newton-Schulz iteration applies one polynomial to each singular value, five times."""
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize("as_onnx", [False, True])
@pytest.mark.parametrize(("adjust_lr_fn", "nesterov"), [("original", True), ("match_rms_adamw", False)])
def test_hidden_matrices_are_orthogonalized_and_the_rest_follows_adamw(tmp_path, as_onnx, adjust_lr_fn, nesterov):
    layers = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 4), nn.Tanh(), nn.Linear(4, 3))
    model = bd.trace(layers, {"input": ("float32", ["n", 5])})
    if as_onnx:
        model.save(tmp_path / "m.onnx")
        model = bd.load(tmp_path / "m.onnx")
    batch = dict(zip(("input", "labels"), labelled(20).values(), strict=True))
    optimizer = bd.Muon(lr=0.01, adjust_lr_fn=adjust_lr_fn, nesterov=nesterov)
    trainer = bd.Trainer(model, bd.CrossEntropy(next(iter(model.outputs))), optimizer)
    weights = {name: model.arrays[name].astype(float) for name in trainer.trainable}
    first, second = (dict.fromkeys(weights, 0) for _ in range(2))
    for step in range(1, 5):
        for name, gradient in trainer.gradients(batch).items():
            if name in ("0.weight", "2.weight"):
                first[name] = 0.95 * first[name] + 0.05 * gradient.astype(float)
                direction = orthogonalized(0.95 * first[name] + 0.05 * gradient if nesterov else first[name])
                rows, columns = gradient.shape
                direction *= max(1, rows / columns) ** 0.5 if adjust_lr_fn == "original" else 0.2 * 12**0.5
            else:
                first[name], second[name] = 0.9 * first[name] + 0.1 * gradient, 0.999 * second[name] + gradient**2 / 1e3
                direction = first[name] / (1 - 0.9**step) / (np.sqrt(second[name] / (1 - 0.999**step)) + 1e-8)
            weights[name] = weights[name] * (1 - 0.01 * 0.1) - 0.01 * direction
        trainer.step(batch)
    for name, expected in weights.items():
        np.testing.assert_allclose(trainer.parameters[name], expected, atol=2e-5, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "lora"), [("llama", None), ("gpt2", 4), ("qwen3_moe", None), ("qwen3_moe", 2)])
def test_a_job_learns_and_resumes_with_it(tmp_path, monkeypatch, model_type, lora):
    monkeypatch.setattr("benday.loop.callbacks.checkpointing.SECONDS_BEFORE_FIRST_SAVE", 0)

    def run(output, **options):
        texts = [{"text": "the film was good"}, {"text": "it is a bad one"}]
        job = bd.prepare(tmp_path / "m", texts, task="lm", validation=texts, lora=lora)
        return bd.finetune(job, tmp_path / output, optimizer="muon", lr=0.01, steps=20, **options)

    def interrupt(step):
        if step["step"] == 5:
            raise KeyError

    write_decoder(tmp_path / "m", model_type)
    result = run("whole")
    assert result["validation"]["loss"] < result["validation_before"]["loss"] - 0.5
    with pytest.raises(KeyError):
        run("out", checkpoint=tmp_path / "run.safetensors", callbacks=[interrupt])
    assert run("out", checkpoint=tmp_path / "run.safetensors")["validation"] == result["validation"]
    with pytest.raises(bd.InputError, match="each matrix whole"):
        run("offloaded", offload=tmp_path)
