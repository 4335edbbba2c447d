"""A text for each text, from tiny encoder-decoders."""

import json
from pathlib import Path

import numpy as np
import pytest

import benday as bd
from support.helpers import command, result_of
from support.sample_files import lines, read_csv, write_csv
from support.text_models import WORDS, checkpoint, spelled

SLOW = pytest.mark.slow
ROWS = [["the film was dull", "poor"], ["fun", "very very great film"], ["café and naïve", "the ; film"]]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model(family="T5", **settings):
    """Its vocabulary is the tokenizer's, and its decoder starts at [MASK]."""
    usual = {"decoder_start_token_id": 4, "forced_eos_token_id": None}
    return checkpoint(f"{family}ForConditionalGeneration", **usual | settings)


def table(rows=ROWS, header=("source", "target")):
    return write_csv(Path("a.csv"), header, rows)


@pytest.mark.parametrize(
    ("header", "options"),
    [(("Source", "TARGET"), {}), (("text", "summary"), {}), (("de", "en"), {"text": "de", "label": "en"})],
)
def test_the_decoder_reads_the_target_one_token_late(header, options):
    job = bd.prepare(model(), table(ROWS[:2], header), task="seq2seq", validation="a.csv", **options)
    batch = next(job.batches(2, held_out=True))
    assert spelled(batch["input_ids"][1]) == "[CLS] fun [SEP] [PAD] [PAD] [PAD]"
    assert batch["attention_mask"].sum(1).tolist() == [6, 3]
    assert spelled(batch["decoder_input_ids"][1]) == "[MASK] [CLS] very very great film"
    assert spelled(batch["labels"][1]) == "[CLS] very very great film [SEP]"
    assert batch["labels"][0].tolist() == [2, WORDS.index("poor"), 3, -100, -100, -100]


def test_such_data_with_no_task_is_told_to_name_one():
    with pytest.raises(bd.InputError, match="give `task`"):
        bd.prepare(model(), table())


def test_targets_that_are_cut_or_cannot_be_spelled_are_counted():
    job = bd.prepare(model(), table([*ROWS, ["fun", "Spaß"]]), task="seq2seq", max_length=5, validation="a.csv")
    assert spelled(next(job.batches(4, held_out=True))["labels"][1]) == "[CLS] very very great [SEP]"
    assert any("1 of 4 targets" in each for each in job.notes)
    assert any("as on line 5 of 'a.csv', have characters that the tokenizer lacks" in each for each in job.notes)


@pytest.mark.parametrize(
    ("options", "direction"),
    [({}, 1), ({"text": "translation.en"}, -1), ({"label": "translation.de"}, -1), ({"text": "translation.de"}, 1)],
)
def test_nested_translations(options, direction):
    nested = [{"id": number, "translation": {"de": first, "en": second}} for number, (first, second) in enumerate(ROWS)]
    flat = table([row[::direction] for row in ROWS])
    jobs = (
        bd.prepare(model(), data, task="seq2seq", validation=data, **own)
        for data, own in ((nested, options), (flat, {}))
    )
    np.testing.assert_equal(*(list(job.batches(9, held_out=True)) for job in jobs))


def test_rows_of_many_lengths_fit_their_few_shapes():
    random = np.random.default_rng(0)
    rows = [["the " * random.integers(1, n), "fun " * random.integers(1, n)] for n in [4] * 900 + [60] * 100]
    batches = list(bd.prepare(model(), table(rows), task="seq2seq", validation=0).batches(8))
    assert 1 < len({(each["input_ids"].shape, each["labels"].shape) for each in batches}) < 6
    found = sum(np.array([each["attention_mask"].sum(), (each["labels"] >= 0).sum()]) for each in batches)
    assert found.tolist() == [sum(len(row[side].split()) + 2 for row in rows) for side in (0, 1)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"source": "the"}], "no column 'target'"),
        ([{"source": "the", "target": "fun"}, {"source": "the", "target": ""}], "[Ll]ine 2"),
        ([{"source": "the", "target": ["fun", "great"]}], "list"),
        ([{"translation": {"de": "the", "en": "fun", "fr": "was"}}], "languages translation.de, .* Choose two"),
        ([{"de": "the", "en": "fun"}], "text='de', label='en'"),
        ([{"instruction": "the", "input": "film", "output": "fun"}], "'instruction' beside 'input'"),
        ([{"source": "the", "target": "Spaß"}], "could never write them"),
    ],
)
def test_faults_in_the_data(rows, message):
    with pytest.raises(bd.InputError, match=message):
        bd.prepare(model(), lines(rows), task="seq2seq")


def test_rejected_rows_are_not_learned():
    rows = [{"prompt": "the", "completion": text, "label": text == "fun"} for text in ("poor", "fun")]
    job = bd.prepare(model(), lines(rows), task="seq2seq")
    assert [spelled(batch["labels"][0]) for batch in job.batches(1)] == ["[CLS] fun [SEP]"]


@SLOW
@pytest.mark.parametrize("in_own_file", [False, True])
def test_a_least_length_that_forbids_the_targets_is_dropped(in_own_file):
    settings = {"min_length": 56, "no_repeat_ngram_size": 3, "decoder_start_token_id": 4}
    folder = model("Bart", **settings)
    if in_own_file:
        Path(folder, "generation_config.json").write_text(json.dumps(settings))
    job = bd.prepare(folder, table(), task="seq2seq", validation=0)
    bd.finetune(job, "out", steps=1, format="transformers")
    written = json.loads(Path("out/generation_config.json").read_text())
    assert {key: written[key] for key in settings} == settings | {"min_length": 0}


def test_a_decoder_alone_is_sent_to_chat():
    with pytest.raises(bd.ModelError, match="task='chat'"):
        bd.prepare(checkpoint("LlamaForCausalLM"), table(), task="seq2seq")


@SLOW
@pytest.mark.parametrize(
    ("family", "format"), [("T5", "onnx"), ("T5", "peft"), ("Bart", "onnx"), ("Bart", "transformers")]
)
def test_targets_are_learned_scored_and_written(family, format):
    sources, targets = map(list, zip(*ROWS, strict=True))
    repeated = write_csv(Path("repeated.csv"), ["source", "target"], ROWS * 50)  # fewer epochs, so fewer validations
    job = bd.prepare(model(family), repeated, task="seq2seq", validation=table(), lora=8 if format == "peft" else None)
    result = bd.finetune(job, "out", steps=200, batch_size=15, lr=0.02, format=format)
    assert result["validation_before"]["exact_match"] == 0
    assert (result["validation"]["exact_match"], result["validation"]["chrf"], result["cautions"]) == (1, 100, [])
    assert result["validation"]["baseline"]["exact_match"] == pytest.approx(1 / 3)
    assert bd.evaluate("out", "a.csv") == result["validation"] | {
        "loss": pytest.approx(result["validation"]["loss"], abs=1e-4)
    }
    Path("new.txt").write_text("\n".join(sources))
    assert bd.generate("out", sources) == targets
    assert bd.predict("out", "new.txt")["prediction"] == bd.predict("out", "a.csv")["prediction"] == targets


@SLOW
def test_the_commands():
    result = result_of(
        "train", model(), table(), "--task", "seq2seq", "--validation", "a.csv", "-o", "out.onnx", cwd="."
    )
    assert {"loss", "exact_match", "chrf"} < set(result["validation"])
    assert "does no better than repeating the source" in result["cautions"][0]
    assert command("run", "out.onnx", "a.csv", "-o", "b.csv").returncode == 0
    assert list(read_csv(Path("b.csv"))[0]) == ["source", "target", "prediction"]
