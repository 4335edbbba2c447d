"""What a model gives for a text does not depend on the other texts, and is written compactly."""

import json
from pathlib import Path

import numpy as np
import pytest

import benday as bd
from support.helpers import command, normal
from support.sample_files import lines
from support.text_models import WORDS, checkpoint, save_tokenizer, transformer

TEXTS = ["fun", "the film was very very dull"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model_of_last_place():
    """It needs padding on the left, since it does not look for its last token."""
    b = bd.Builder()
    ids, _ = (b.input(name, np.int64, ["batch", "length"]) for name in ("input_ids", "attention_mask"))
    rows = b.op.Gather(b.parameter("words", normal(len(WORDS), 2)), ids)
    return b.build(b.op.Gather(rows, -1, axis=1, name="logits"))


@pytest.mark.parametrize("kind", ["checkpoint", "first place", "last place"])
def test_a_tokenizer_that_pads_on_the_left_changes_no_scores(kind):
    if kind == "checkpoint":
        model = folder = Path(checkpoint("GPT2ForSequenceClassification"))
    else:
        model, folder = "model.onnx", Path()
        (transformer(head=2) if kind == "first place" else model_of_last_place()).save(model)
        save_tokenizer("tokenizer.json")
    (folder / "tokenizer_config.json").write_text(json.dumps({"padding_side": "left"}))
    alone, beside = (bd.predict(model, lines({"text": text} for text in texts)) for texts in (TEXTS[:1], TEXTS))
    for column in (name for name in alone if name.startswith("score_")):
        assert beside[column][0] == pytest.approx(alone[column][0], abs=1e-5)
    assert len(alone) > 3


def test_an_encoder_writes_the_vectors_of_tokens_only_on_request():
    save_tokenizer("tokenizer.json")
    transformer().save("encoder.onnx")
    Path("texts.txt").write_text("\n".join(TEXTS))
    assert command("run", "encoder.onnx", "texts.txt", "-o", "texts.npz").returncode == 0
    command("run", "encoder.onnx", "texts.txt", "-o", "tokens.npz", "--outputs", "last_hidden_state")
    with np.load("texts.npz") as texts, np.load("tokens.npz") as tokens:
        assert list(texts) == ["embeddings"]
        mean = tokens["last_hidden_state"][1].mean(0)
        np.testing.assert_allclose(texts["embeddings"][1], mean / np.linalg.norm(mean), atol=1e-5)
