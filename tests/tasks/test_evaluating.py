"""`evaluate` with a task gives an untuned model the score that a run reports before its first step."""

from pathlib import Path

import pytest

import benday as bd
from support.checkpoints import write_recorded
from support.helpers import perceptron, result_of
from support.sample_files import lines, measurements, write_csv
from support.text_models import reviews, save_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pretrained(name):
    write_recorded("m", name, pad_token_id=0, eos_token_id=3)
    save_tokenizer("m/tokenizer.json")
    return "m"


def before_training(model, data, **options):
    result = bd.finetune(bd.prepare(model, data, validation=data, **options), "out.onnx", steps=1)
    return {name: pytest.approx(value, rel=1e-4) for name, value in numbers(result["validation_before"]).items()}


def numbers(metrics):
    return {name: value for name, value in metrics.items() if isinstance(value, float)}


def test_an_onnx_model_that_names_no_task():
    perceptron().save("m.onnx")
    data, _ = measurements(Path("data.csv"), lambda x: x[:, :3].argmax(1))
    with pytest.raises(bd.ModelError, match="Name it with `task`"):
        bd.evaluate("m.onnx", data)
    found = result_of("evaluate", "m.onnx", data, "--task", "classify", cwd=".")
    assert numbers(found) == before_training("m.onnx", data)


@pytest.mark.slow
def test_a_language_model_on_conversations():
    model = pretrained("LlamaForCausalLM")
    Path("m/chat_template.jinja").write_text("{% for m in messages %}{{ m.role }} {{ m.content }} [SEP] {% endfor %}")
    data = lines([{"prompt": text, "completion": "good film"} for text, _ in reviews(8)])
    with pytest.raises(bd.InputError, match="give task='chat'"):
        bd.evaluate(model, data)
    assert numbers(bd.evaluate(model, data, task="chat")) == before_training(model, data, task="chat")


@pytest.mark.slow
def test_an_encoder_on_pairs():
    model = pretrained("DistilBertForMaskedLM")
    data = lines([{"anchor": text, "positive": f"{text} film"} for text, _ in reviews(8)])
    assert numbers(bd.evaluate(model, data, task="embed")) == before_training(model, data, task="embed")


def test_a_head_that_would_be_random_is_refused():
    data = write_csv(Path("a.csv"), ["text", "label"], reviews(24))
    with pytest.raises(bd.ModelError, match="no trained head"):
        bd.evaluate(pretrained("DistilBertForMaskedLM"), data, task="classify")
