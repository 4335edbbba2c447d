"""A card is checked once before it trains, and a job takes the 16-bit type that its card has."""

import json
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import benday as bd
from benday import nn
from benday.api import self_check
from benday.backends.cuda import nvrtc, recording
from benday.backends.cuda.driver import find_card
from benday.cli import app
from benday.loop import precision
from benday.runtime.machine import Machine
from support.cuda.checks import ARCHITECTURES, assert_compiles, calls_of, grids_of, loaded_images
from support.helpers import labelled, perceptron
from support.internals import stored
from support.sample_files import write_csv
from support.text_models import checkpoint, reviews

pytestmark = pytest.mark.usefixtures("card")


@pytest.fixture
def unchecked(tmp_path, monkeypatch):
    """The card as at its first use on a machine."""
    monkeypatch.setenv("BENDAY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("benday.api.trainer.require_right_results", self_check.require_right_results.__wrapped__)


def new_trainer():
    return bd.Trainer(perceptron(), bd.CrossEntropy("logits"), device="cuda")


@pytest.mark.slow
def test_the_doctor_checks_each_kind_of_launch_and_spares_the_first_run(unchecked, monkeypatch):
    for other_check in ("_cpu", "_mpi"):
        monkeypatch.setattr(import_module("benday.cli.doctor"), other_check, tuple)
    with loaded_images() as images:
        done = CliRunner().invoke(app, ["doctor", "--json"], catch_exceptions=False)
    statuses = {finding["subject"]: finding["status"] for finding in json.loads(done.stdout)["findings"]}
    assert done.exit_code == 0, done.stdout
    assert statuses["cuda:0 float32"] == statuses[f"cuda:0 {find_card(0, 0).low_precision}"] == "ok"
    for image in images:
        assert len(grids_of(image)) < len(calls_of(image)) and any(call.library_words for call in calls_of(image))
    assert_compiles(images[-1:], ARCHITECTURES[:1])

    monkeypatch.setattr(self_check, "check", None)
    assert new_trainer().step(labelled())["loss"] > 0


@pytest.mark.parametrize("error", [0.5, float("nan")])
def test_a_wrong_card_does_not_train_and_one_that_passed_is_not_checked_again(error, unchecked, monkeypatch):
    errors = [error, error, 0, 0]
    monkeypatch.setattr(self_check, "check", lambda _, precision: self_check.Outcome(precision, errors.pop(0), "w"))
    trainer = new_trainer()
    before = stored(trainer)
    for call in (lambda: trainer.step(labelled()), lambda: trainer.steps([labelled()])):
        with pytest.raises(bd.ToolchainError, match=r"will not train on .* WRONG"):
            call()
    assert stored(trainer) == before
    assert trainer.step(labelled())["loss"] == new_trainer().step(labelled())["loss"] and not errors


def test_the_checks_model_leaves_the_random_seed_alone():
    """Otherwise a program's first run on a card would differ from its later ones."""
    nn.manual_seed(0)
    expected = nn.Linear(2, 2).weight.values.tolist()
    nn.manual_seed(0)
    self_check.LanguageModel()
    assert nn.Linear(2, 2).weight.values.tolist() == expected


@pytest.mark.slow
def test_the_check_finds_a_fault_that_only_spoils_a_gradient(emulated, monkeypatch, fresh_executables):
    def spoiled(source, whole_text=nvrtc.whole_text):
        return whole_text(source).replace("held = combine(held, updates[i])", "held = updates[i]")

    monkeypatch.setattr(nvrtc, "whole_text", spoiled)
    monkeypatch.setattr(recording, "functions_of", nvrtc.Functions)
    outcome = self_check.check("cuda", "float32")
    assert not outcome.is_right and outcome.subject == "embedding.weight"


@pytest.mark.parametrize(
    ("name", "low_precision", "expected"),
    [
        ("LlamaForCausalLM", "bfloat16", "bfloat16"),
        ("LlamaForCausalLM", "float16", "float16"),
        ("Gemma3ForCausalLM", "float16", "float32"),
        ("Gemma3ForCausalLM", None, "bfloat16"),
    ],
)
def test_a_job_takes_its_precision_from_the_card(name, low_precision, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(precision, "FEWEST_WEIGHTS", 10)
    job = bd.prepare(checkpoint(name), write_csv(Path("a.csv"), ["text"], [row[:1] for row in reviews(24)]), task="lm")
    monkeypatch.setattr(Machine, "card", lambda *_: low_precision and SimpleNamespace(low_precision=low_precision))
    assert precision.usual_precision(job, "cuda", None) == expected
    assert precision.usual_precision(job, "cpu", None, earlier=expected) == expected


@pytest.mark.parametrize(("architecture", "expected"), [(75, "float16"), (80, "bfloat16"), (120, "bfloat16")])
def test_only_turing_lacks_bfloat16(architecture, expected, monkeypatch):
    monkeypatch.setattr(card := find_card(0, 0), "architecture", architecture)
    assert card.low_precision == expected
