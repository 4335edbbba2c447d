"""In int16, attention's values share their scales across tokens, so later ones change how earlier ones are rounded.

That must not be taken for a model that sees the tokens that it should predict.
"""

import pytest

import benday as bd
from benday.loop.building import build_run
from benday.runtime import machine
from benday.tasks.jobs import causality
from support.decoders import SAMPLE, write_decoder
from support.text_models import save_tokenizer, transformer


@pytest.fixture(autouse=True)
def _int16_in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "bfloat16_method", lambda: "int16")


def start(model, texts, **options):
    job = bd.prepare(model, texts, task="lm", validation=0, **options)
    return build_run(job, "out.onnx", {"precision": "bfloat16"})


def test_a_causal_model_trains(monkeypatch):
    write_decoder("decoder", hidden_size=128, num_attention_heads=2, num_key_value_heads=2, num_hidden_layers=4)
    bd.load("decoder").save("decoder/model.onnx")
    texts, changes, loss_changes = [SAMPLE[first:] * 16 for first in range(8)], [], causality._loss_changes
    monkeypatch.setattr(causality, "_loss_changes", lambda *given: changes.append(loss_changes(*given)) or changes[-1])
    assert start("decoder", texts, max_length=256).total_steps and not changes
    assert start("decoder/model.onnx", texts, max_length=256).total_steps and changes == [True]


def test_a_model_that_sees_ahead_is_still_refused():
    save_tokenizer("tokenizer.json")
    with pytest.raises(bd.ModelError, match="not causal"):
        start(transformer(), ["the film was great " * 4] * 2, tokenizer="tokenizer.json", max_length=16)
