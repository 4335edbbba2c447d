"""An output folder has a run.toml that repeats its run, and a model card that the user may edit."""

import tomllib
import warnings
from pathlib import Path

import pytest

import benday as bd
from support.checkpoints import write_recorded
from support.helpers import assert_same, command, result_of
from support.sample_files import write_csv
from support.text_models import reviews, save_tokenizer

DATA = "ä 'b.csv"
OPTIONS = {"steps": 3, "batch_size": 8, "lr": 0.01}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv(Path(DATA), ["review", "label"], reviews(24))
    write_recorded("m", "DistilBertForMaskedLM", pad_token_id=0, eos_token_id=3)
    save_tokenizer("m/tokenizer.json")


def test_run_toml_repeats_a_run_of_the_command_or_of_python():
    flags = "--text review --steps 3 --batch-size 8 --lr 0.01 --warmup 1 --seed 2 --checkpoint state --log-dir logs"
    result = result_of("train", "m", DATA, *flags.split(), "-o", "first", cwd=".")
    bd.finetune(bd.prepare("m", DATA, text=["review"], seed=2), "python", warmup=1, **OPTIONS)
    recorded = tomllib.loads(Path("first/run.toml").read_text("utf-8"))
    assert recorded == tomllib.loads(Path("python/run.toml").read_text("utf-8"))
    result_of("train", "--config", "first/run.toml", "-o", "again", cwd=".")
    for folder in ("python", "again"):
        assert_same(bd.load(folder).parameters, bd.load("first").parameters)

    card = Path("first/README.md").read_text("utf-8")
    assert card.startswith('---\nlibrary_name: "transformers"\npipeline_tag: "text-classification"\n')
    assert f"| loss |  | {result['validation']['loss']:.4f} |" in card and str(Path.cwd()) not in card


@pytest.mark.slow
def test_run_toml_is_refused_where_it_cannot_repeat_a_python_object():
    job = bd.prepare(bd.load("m"), DATA, text="review")
    bd.finetune(job, "first", optimizer=bd.AdamW(betas=(0.5, 0.5)), **OPTIONS)
    line = ["train", "--config", "first/run.toml", "-o", "again"]
    assert "its model as a Python object" in command(*line, "--optimizer", "adamw").stderr
    assert "its optimizer as a Python object" in command(*line, "m").stderr
    assert command(*line, "m", "--optimizer", "adamw").returncode == 0
    bd.finetune(bd.prepare("m", config="first/run.toml"), "python", optimizer=bd.AdamW(betas=(0.5, 0.5)))
    assert_same(bd.load("python").parameters, bd.load("first").parameters)
    job = bd.prepare("m", DATA, text="review")
    job.model = bd.lora(job.model, rank=2)
    bd.finetune(job, "first", **OPTIONS)
    assert "its model as a Python object" in command(*line).stderr


@pytest.mark.slow
def test_run_toml_names_several_files_and_never_holds_rows():
    write_csv(Path("b.csv"), ["review", "label"], reviews(24, seed=1))
    result_of("train", "m", DATA, "b.csv", "--text", "review", "--steps", 1, "-o", "first", cwd=".")
    bd.finetune(bd.prepare(config="first/run.toml"), "again")
    assert_same(bd.load("again").parameters, bd.load("first").parameters)
    bd.finetune(bd.prepare("m", [text for text, _ in reviews(24)], task="masked-lm"), "rows", steps=1)
    assert tomllib.loads(Path("rows/run.toml").read_text())["data"] == "<given in Python: list>"


def test_an_edited_card_blocks_nothing_and_is_kept():
    job, card = bd.prepare("m", DATA, text="review"), Path("out/README.md")
    for _ in range(2):
        with warnings.catch_warnings(action="error"):
            bd.finetune(job, "out", **OPTIONS)
    generated = card.read_bytes()
    for place in ("out.edited.README.md", "out.edited2.README.md"):
        card.write_text(f"My words for {place}")
        Path("out/run.toml").unlink()
        bd.load("out")
        with pytest.warns(UserWarning, match=place):
            bd.finetune(job, "out", **OPTIONS)
        assert (Path(place).read_text(), card.read_bytes()) == (f"My words for {place}", generated)
    Path("out/notes.md").touch()
    with pytest.raises(bd.InputError, match="which Benday did not write"):
        bd.finetune(job, "out", **OPTIONS)


def test_logs_inside_the_output_folder_are_refused():
    with pytest.raises(bd.InputError, match="would replace"):
        bd.finetune(bd.prepare("m", DATA, text="review"), "out", log_dir="out/logs", **OPTIONS)
