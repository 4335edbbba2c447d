"""A job takes bfloat16 where that is faster, and a resumed one keeps what it had."""

from pathlib import Path

import pytest

import benday as bd
from benday.loop import precision
from benday.loop.building import build_run
from benday.loop.callbacks.checkpointing import defaults_of_run
from support.checkpoints import write_recorded
from support.helpers import perceptron, train
from support.sample_files import image_model, write_csv
from support.text_models import reviews, save_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:Cut off")


@pytest.fixture(autouse=True)
def _with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv(Path("a.csv"), ["review", "label"], reviews(24))
    write_csv(Path("b.csv"), ["review", "label"], [(text, n / 7) for n, (text, _) in enumerate(reviews(24))])
    write_recorded("m", "DistilBertForMaskedLM", pad_token_id=0)
    save_tokenizer("m/tokenizer.json")
    monkeypatch.setattr(precision, "FEWEST_WEIGHTS", 10)
    monkeypatch.setattr(precision, "bfloat16_method", lambda: "int16")


@pytest.mark.parametrize(
    ("data", "options", "changes", "expected"),
    [
        ("a.csv", {}, {}, "bfloat16"),
        ("a.csv", {"precision": "float32"}, {}, "None"),
        ("a.csv", {}, {"bfloat16_method": lambda: "widening"}, "None"),
        ("a.csv", {}, {"FEWEST_WEIGHTS": 10**6}, "None"),
        ("b.csv", {}, {}, "None"),
    ],
)
def test_the_choice_and_its_note(data, options, changes, expected, monkeypatch):
    for name, value in changes.items():
        monkeypatch.setattr(precision, name, value)
    job = bd.prepare("m", data, text="review", max_length=9, task="regress" if data == "b.csv" else None)
    assert build_run(job, "out.onnx", options | {"epochs": 1}).trainer.fingerprint()["precision"] == expected
    assert any("Trains in bfloat16" in note for note in job.notes) == (expected == "bfloat16")


def test_embeddings_and_images_take_it_too_and_numbers_do_not(photos):
    write_csv(Path("pairs.csv"), ["anchor", "positive"], [(text, f"very {text}") for text, _ in reviews(24)])
    write_csv(Path("numbers.csv"), [*"abcde", "label"], [(*range(n, n + 5), "xyz"[n % 3]) for n in range(24)])
    jobs = [
        bd.prepare("m", "pairs.csv", task="embed", max_length=9),
        bd.prepare(image_model(), photos, image_size=8),
        bd.prepare(perceptron(), "numbers.csv"),
    ]
    assert all(sum(weight.size for weight in job.model.arrays.values()) > precision.FEWEST_WEIGHTS for job in jobs)
    assert [precision.usual_precision(job, "cpu", None) for job in jobs] == ["bfloat16", "bfloat16", "float32"]


def test_the_flag_decides_even_if_it_names_the_usual_type():
    train("m a.csv --text review --max-length 9 --checkpoint state --steps 1 --precision float32")
    assert defaults_of_run(Path("state"))["precision"] == "float32"


@pytest.mark.slow
@pytest.mark.parametrize("has_dots", [True, False])
def test_a_run_resumes_on_another_kind_of_processor(has_dots, monkeypatch):
    for steps, has_them in ((1, has_dots), (2, not has_dots)):
        monkeypatch.setattr(precision, "bfloat16_method", lambda found=has_them: "x86 dots" if found else "widening")
        assert train(f"m a.csv --text review --max-length 9 --checkpoint state --steps {steps}")["steps"] == steps
        assert defaults_of_run(Path("state"))["precision"] == ("bfloat16" if has_dots else "float32")
