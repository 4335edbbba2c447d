"""LoRA's dropout acts on an adapter's input, in training alone, and is kept wherever the adapter goes."""

import json
from pathlib import Path

import numpy as np
import pytest

import benday as bd
from benday import nn
from support.checkpoints import write_recorded
from support.helpers import normal, parse, result_of, run_onnxruntime
from support.sample_files import write_csv
from support.text_models import reviews, save_tokenizer

WIDTH, DROPOUT = 8, 0.25
BATCH = {"x": np.ones((500, WIDTH), np.float32), "labels": np.zeros((500, WIDTH), np.float32)}
WEIGHT = normal(WIDTH, WIDTH)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH, bias=False)
        self.load_state_dict({"linear.weight": WEIGHT.T})

    def forward(self, x):
        return self.linear(x)


def graph(opset):
    return bd.load(parse("(float[n,8] x) => (float[n,8] logits) { logits = MatMul(x, w) }", opset, w=WEIGHT))


MODELS = {
    "module": lambda: bd.trace(Layer(), {"x": (np.float32, ["n", WIDTH])}),
    "graph": lambda: graph(21),
    "old graph": lambda: graph(11),
}


def trainer_of(model):
    """The adapter's factors are identities, so it adds its input after the dropout."""
    trainer = bd.Trainer(model, bd.MSE("logits"), bd.SGD(lr=0), outputs=["logits"])
    trainer.parameters = dict.fromkeys(trainer.trainable, np.eye(WIDTH, dtype=np.float32))
    return trainer


@pytest.mark.parametrize("kind", MODELS)
def test_only_the_adapter_drops_and_only_in_training(kind, tmp_path):
    adapted = bd.lora(MODELS[kind](), rank=WIDTH, alpha=WIDTH, dropout=DROPOUT)
    adapted.save(tmp_path / "adapted.onnx")
    base = BATCH["x"] @ WEIGHT
    for model in (adapted, bd.load(tmp_path / "adapted.onnx")):
        trainer = trainer_of(model)
        kept = (trainer.step(BATCH)["logits"] - base) * (1 - DROPOUT)
        np.testing.assert_allclose(kept, kept > 0.5, atol=1e-5)
        assert kept.mean() == pytest.approx(1 - DROPOUT, abs=0.03)
        np.testing.assert_allclose(trainer.evaluate(BATCH)["logits"], base + 1, atol=1e-5)
        trainer.export(tmp_path / "merged.onnx")
        merged = run_onnxruntime(str(tmp_path / "merged.onnx"), {"x": BATCH["x"]})
        np.testing.assert_allclose(merged["logits"], base + 1, atol=1e-5)


@pytest.mark.parametrize("kind", ["module", "graph"])
def test_a_checkpoint_fits_only_its_own_dropout(kind, tmp_path):
    model = MODELS[kind]()
    trainer_of(bd.lora(model, dropout=DROPOUT)).save(tmp_path / "state")
    trainer_of(bd.lora(model, dropout=DROPOUT)).restore(tmp_path / "state")
    with pytest.raises(bd.ModelError, match="alpha or dropout"):
        trainer_of(bd.lora(model)).restore(tmp_path / "state")


@pytest.mark.slow
def test_alpha_and_dropout_go_into_pefts_config_and_come_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_recorded("m", "DistilBertForMaskedLM", pad_token_id=0)
    save_tokenizer("m/tokenizer.json")
    write_csv(Path("a.csv"), ["text", "label"], reviews(24))
    for model, output, flags in (("m", "first", "--lora 2 --lora-alpha 3 --lora-dropout 0.1"), ("first", "second", "")):
        result_of("train", model, "a.csv", "--steps", 2, "--format", "peft", "-o", output, *flags.split(), cwd=".")
        config = json.loads(Path(output, "adapter_config.json").read_text())
        assert (config["r"], config["lora_alpha"], config["lora_dropout"]) == (2, 3, 0.1)


def test_bad_settings_are_refused(tmp_path):
    np.savez(tmp_path / "data.npz", **BATCH)
    with pytest.raises(bd.InputError, match="from 0 up to 1"):
        bd.lora(graph(21), dropout=1)
    for options in ({"lora_alpha": 4}, {"lora_dropout": 0.1}):
        with pytest.raises(bd.InputError, match="not its rank"):
            bd.prepare(graph(21), tmp_path / "data.npz", **options)
