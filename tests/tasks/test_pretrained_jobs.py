"""Whole jobs on checkpoints: the head that each gets, and what comes back from each format."""

import json
from pathlib import Path

import numpy as np
import pytest

import benday as bd
from benday.loop.building import build_run
from benday.loop.training import train
from benday.tasks.jobs.predicting import Prediction
from benday.tasks.jobs.preparing import setup_of
from benday.tasks.validation.scoring import validate
from support.checkpoints import write_recorded
from support.helpers import command, result_of
from support.internals import engine_of
from support.sample_files import read_csv, write_csv
from support.text_models import WORDS, reviews, save_tokenizer

SLOW = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:Cut off", "ignore:Left out")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv(Path("a.csv"), ["review", "label"], reviews(24))


def text_model(name, **settings):
    write_recorded("m", name, **{"pad_token_id": 0, "eos_token_id": 3} | settings)
    save_tokenizer("m/tokenizer.json")
    return "m"


def settings_in(path):
    return json.loads(Path(path).read_text())


def assert_formats_agree(job, data, formats=("transformers",), **reading):
    """The same run, written in each, predicts the same."""
    found = []
    for format in ("onnx", *formats):
        bd.finetune(job, f"as.{format}", steps=3, batch_size=8, lr=0.01, format=format)
        found.append(bd.predict(f"as.{format}", data, **reading))
    for other in found[1:]:
        assert list(other) == list(found[0])
        for name, column in other.items():
            is_text = isinstance(column[0], str)
            assert column == (found[0][name] if is_text else pytest.approx(found[0][name], rel=1e-3, abs=1e-4))
    return found[0]


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("DistilBertForMaskedLM", "DistilBertForSequenceClassification"),
        pytest.param("BertForTokenClassification", "BertForSequenceClassification", marks=SLOW),
        pytest.param("T5ForConditionalGeneration", "T5ForSequenceClassification", marks=SLOW),
        pytest.param("LlamaModel", "LlamaForSequenceClassification", marks=SLOW),
    ],
)
def test_classify_with_adapters(name, wanted):
    job = bd.prepare(text_model(name), "a.csv", text="review", lora=2, max_length=9, validation=0)
    assert "score_good" in assert_formats_agree(job, "a.csv", ("transformers", "peft"))
    config = settings_in("as.transformers/config.json")
    assert (config["architectures"], config["id2label"]) == ([wanted], {"0": "bad", "1": "good"})
    assert Path("as.transformers/tokenizer.json").read_bytes() == Path("m/tokenizer.json").read_bytes()
    assert Path("as.peft.loss.svg").exists()
    again = bd.prepare("as.peft", "a.csv")
    assert again.labels == ["bad", "good"]
    assert not any("newly initialized" in each for each in again.notes)
    assert set(again.model.parameters) == set(job.model.parameters)


@SLOW
@pytest.mark.parametrize("name", ["BertModel", "GPT2LMHeadModel"])
def test_a_regression_head_takes_its_scale_with_it(name):
    write_csv(
        Path("a.csv"), ["text", "label"], ((text, 5000.5 + 300 * (label == "good")) for text, label in reviews(24))
    )
    found = assert_formats_agree(bd.prepare(text_model(name), "a.csv", task="regress", validation=0), "a.csv")
    if name == "BertModel":  # a decoder's head has no bias
        assert np.mean(found["prediction"]) == pytest.approx(5150, abs=150)
    assert settings_in("as.transformers/config.json")["problem_type"] == "regression"


def test_a_fitting_head_is_kept_in_its_own_order_and_any_other_starts_anew():
    names = {"0": "good", "1": "bad"}
    published = bd.load(text_model("DistilBertForSequenceClassification", id2label=names)).parameters
    job = bd.prepare("m", "a.csv", text="review")
    assert job.labels == ["good", "bad"]
    write_csv(Path("b.csv"), ["text", "label"], ((text, label.upper()[0]) for text, label in reviews(24)))
    assert "good for B, bad for G" in " ".join(bd.prepare("m", "b.csv").notes)
    np.testing.assert_array_equal(job.model.parameters["classifier.weight"], published["classifier.weight"])
    write_csv(Path("b.csv"), ["text", "label"], ((text, "abc"[n % 3]) for n, (text, _) in enumerate(reviews(24))))
    wider, other = (bd.prepare("m", "b.csv", seed=seed).model.parameters for seed in (0, 1))
    np.testing.assert_array_equal(wider["pre_classifier.weight"], published["pre_classifier.weight"])
    assert wider["classifier.weight"].shape == (3, 16)
    assert np.all(wider["classifier.weight"] != other["classifier.weight"])


@pytest.mark.parametrize(
    ("number", "own", "padding"), [(None, {}, 3), (-1, {}, 3), (5, {}, 3), (5, {"pad_token": "[MASK]"}, 4)]
)
def test_a_decoder_that_classifies_agrees_with_its_tokenizer_on_padding(number, own, padding):
    text_model("GPT2LMHeadModel", pad_token_id=number)
    unpadded = json.dumps(settings_in("m/tokenizer.json") | {"padding": None}).replace("[PAD]", "[NONE]")
    Path("m/tokenizer.json").write_text(unpadded)
    Path("m/tokenizer_config.json").write_text(json.dumps(own))
    job = bd.prepare("m", "a.csv", text="review")
    bd.Trainer(job.model, job.loss).export("out", format="transformers")
    batch = next(job.batches(8))
    assert {settings_in("out/config.json")["pad_token_id"], *batch["input_ids"][batch["attention_mask"] == 0]} == {
        padding
    }
    assert settings_in("out/tokenizer_config.json") == {"pad_token": WORDS[padding]}


def write_sentence_model(**files):
    text_model("BertModel")
    Path("m/modules.json").write_text(json.dumps([{"type": "sentence_transformers.models.Pooling", "path": "p"}]))
    for name, content in files.items():
        Path(f"m/{name}.json").write_text(json.dumps(content))


@pytest.mark.parametrize("is_given", [True, False])
def test_a_tokenizer_that_is_not_the_classes_own_is_written_as_it_was_used(is_given):
    write_sentence_model(sentence_bert_config={"do_lower_case": not is_given})
    save_tokenizer("other.json")
    job = bd.prepare("m", "a.csv", text="review", tokenizer="other.json" if is_given else None)
    bd.Trainer(job.model, job.loss).export("out", format="transformers")
    own = settings_in("out/tokenizer_config.json")
    assert (own["tokenizer_class"], own["pad_token"]) == ("PreTrainedTokenizerFast", "[PAD]")
    assert ("Lowercase" in Path("out/tokenizer.json").read_text()) != is_given


def test_a_default_prompt_comes_before_each_text():
    write_sentence_model(config_sentence_transformers={"prompts": {"query": "the "}, "default_prompt_name": "query"})
    Path("a.txt").write_text("film")
    assert Prediction(bd.load("m"), "a.txt", None).dataset.batch(np.arange(1))["input_ids"].tolist() == [[2, 11, 12, 3]]


def test_predictions_tell_of_unused_tensors_and_follow_the_configs_problem_type():
    text_model("DistilBertForSequenceClassification", n_layers=1, problem_type="multi_label_classification")
    prediction = Prediction(bd.load("m"), "a.csv", None, text="review")
    assert ("no use for 16" in prediction.notes[-1], prediction.task.name) == (True, "multi-label")


def test_rows_are_no_longer_than_the_positions():
    with pytest.raises(bd.InputError, match="at most 19 tokens"):
        bd.prepare(text_model("RobertaModel"), "a.csv", text="review", max_length=20)


@SLOW
@pytest.mark.parametrize(("name", "task"), [("Qwen2ForCausalLM", "lm"), ("ModernBertForMaskedLM", "masked-lm")])
def test_language_models(name, task):
    Path("notes.txt").write_text("the film was very great and fun\n" * 20)
    Path("new.txt").write_text("the film [MASK] very")
    text_model(name)
    Path("m/additional_chat_templates").mkdir()
    for name in (templates := ("chat_template.jinja", "additional_chat_templates/tools.jinja")):
        Path("m", name).write_text("{{ messages }}")
    assert_formats_agree(
        bd.prepare("m", "notes.txt", task=task, max_length=12, lora=2), "new.txt", ("transformers", "peft")
    )
    assert {Path("as.transformers", name).read_text() for name in templates} == {"{{ messages }}"}
    assert not any("lm_head" in each for each in settings_in("as.peft/adapter_config.json")["target_modules"])


def test_a_task_that_the_architecture_has_no_head_for():
    Path("notes.txt").write_text("the film was very great and fun\n" * 20)
    with pytest.raises(bd.ModelError, match="no head for the task, but only DistilBertModel"):
        bd.prepare(text_model("DistilBertModel"), "notes.txt", task="lm")


@SLOW
@pytest.mark.parametrize("name", ["ViTModel", "TimmWrapperForImageClassification resnet18"])
def test_images_at_another_size(name, photos):
    write_recorded("m", name)
    assert_formats_agree(bd.prepare("m", photos, image_size=48), photos)
    config = settings_in("as.transformers/config.json")
    if name == "ViTModel":
        assert (
            config["image_size"] == settings_in("as.transformers/preprocessor_config.json")["crop_size"]["height"] == 48
        )
    else:
        assert (config["num_classes"], config["pretrained_cfg"]["input_size"]) == (
            len(config["label_names"]),
            [3, 48, 48],
        )


@SLOW
def test_the_commands():
    text_model("BertForMaskedLM")
    line = ["train", "m", "a.csv", "--text", "review", "--steps", 2, "--format"]
    refused = command(*line, "peft")
    assert (refused.returncode, "--lora" in refused.stderr, "Epoch" in refused.stderr) == (2, True, False)
    assert result_of(*line, "transformers", cwd=".")["output"] == "tuned"
    assert "exists already" in command(*line, "transformers").stderr
    result_of("run", "tuned", "a.csv", "-o", "found.csv", cwd=".")
    assert {row["prediction"] for row in read_csv(Path("found.csv"))} <= {"bad", "good"}


def test_a_folder_that_cannot_be_written_at_the_end_lands_beside(monkeypatch):
    job, step = (
        bd.prepare(text_model("DistilBertForMaskedLM"), "a.csv", text="review", lora=2, max_length=9, validation=0),
        bd.Trainer.step,
    )

    def meddling(self, batch):
        Path("out").mkdir(exist_ok=True)
        Path("out/mine").touch()
        return step(self, batch)

    monkeypatch.setattr(bd.Trainer, "step", meddling)
    with pytest.raises(bd.InputError, match=r"holds 'mine'.* are in out\.interrupted"):
        bd.finetune(job, "out", steps=3, batch_size=8, format="peft")
    assert bd.load("out.interrupted").parameters


def first_ids(text, **files):
    write_recorded("m", files.pop("model"))
    for name, content in files.items():
        Path("m", name.replace("_txt", ".txt").replace("_json", ".json")).write_text(
            content if isinstance(content, str) else json.dumps(content)
        )
    write_csv(Path("a.csv"), ["text", "label"], [[text, "a"], [text, "b"]])
    return next(bd.prepare("m", "a.csv", validation=0).batches(1))["input_ids"][0].tolist()


@pytest.mark.parametrize(("lower", "ids"), [(True, [2, 11, 12, 19, 4, 20, 3]), (False, [2, 1, 12, 19, 4, 20, 3])])
def test_a_tokenizer_from_a_word_list(lower, ids):
    files = {"vocab_txt": "\r\n".join([*WORDS, "##s", ""]), "added_tokens_json": {"<new>": 20}}
    assert (
        first_ids("The films[MASK]<new>", model="BertModel", tokenizer_config_json={"do_lower_case": lower}, **files)
        == ids
    )


def test_a_tokenizer_from_a_vocabulary_and_merges():
    words = {word: n for n, word in enumerate(["<s>", "<pad>", "</s>", "<unk>", "a", "b", "Ġ", "ab", "Ġab", "<mask>"])}
    files = {"vocab_json": words, "merges_txt": "#version: 0.2\na b\nĠ ab\n"}
    assert first_ids("ab ab b <mask>", model="RobertaModel", **files) == [0, 7, 8, 6, 5, 9, 2]
    with pytest.raises(bd.InputError, match="BertJapaneseTokenizer"):
        first_ids("a", model="BertModel", tokenizer_config_json={"tokenizer_class": "BertJapaneseTokenizer"})


@SLOW
@pytest.mark.parametrize("is_given", [False, True])
def test_a_quantized_base_takes_a_new_head(is_given):
    base = bd.load(text_model("BertModel"))
    model, bits = (bd.quantize(base), None) if is_given else (base, 4)
    job = bd.prepare(model, "a.csv", text="review", lora=2, base_bits=bits, max_length=9, validation=0)
    assert "classifier.weight" in job.model.parameters
    assert "score_good" in assert_formats_agree(job, "a.csv")
    assert b"MatMulNBits" in Path("as.onnx").read_bytes()


@SLOW
@pytest.mark.parametrize(
    ("name", "task"),
    [("DistilBertForMaskedLM", "classify"), ("LlamaForCausalLM", "lm"), ("DistilBertForMaskedLM", "masked-lm")],
)
def test_rows_of_many_lengths_train_in_one_shape_and_score_as_padded(name, task):
    rows = [(" ".join((text.split() * 9)[: 1 + number % 9]), label) for number, (text, label) in enumerate(reviews(61))]
    write_csv(Path("b.csv"), ["review", "label"], rows)
    job = bd.prepare(text_model(name), "b.csv", task=task, text="review", max_length=12, validation="b.csv")
    packed = build_run(job, "out.onnx", {"epochs": 1, "batch_size": 8, "lr": 0.0})
    assert packed.training.packed_lengths and not setup_of(job).validation.packed_lengths
    train(packed, callbacks=[])
    steps = [
        each.executable for each in engine_of(packed.trainer)._loaded.values() if each.executable.flushes_denormals
    ]
    assert len(steps) == 1
    expected = validate(packed.evaluator, setup_of(job).validation, packed.task)[0]
    assert packed.history.latest["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert packed.history.latest["accuracy"] == expected["accuracy"]
