"""How a task prepared its texts goes out with the result, in every format."""

import json
from pathlib import Path

import numpy as np
import pytest

import benday as bd
from benday.data.processors.tokenizer import Tokenizer
from support.sample_files import write_csv
from support.text_models import WORDS, checkpoint, reviews, save_tokenizer, transformer

FOLDERS = ("transformers", "peft")
TURNS = "{% for m in messages %}[CLS] {{ m.content }} ; {% endfor %}[SEP]"
pytestmark = pytest.mark.filterwarnings("ignore:Cut off")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv(Path("labels.csv"), ["text", "label"], [(text, 1 + (label == "good")) for text, label in reviews(8)])
    write_csv(Path("pairs.csv"), ["anchor", "positive"], [("film", "great fun and very dull and poor")])
    Path("chats.jsonl").write_text(json.dumps({"prompt": "film", "completion": "great"}))


def read_json(*path):
    return json.loads(Path(*path).read_text())


def write_json(path, content):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(json.dumps(content))


def export(job):
    """Write it untrained in each format, and return the places."""
    trainer = bd.Trainer(job.model, job.loss)
    for format in ("onnx", *FOLDERS):
        trainer.export(format, format=format)
    return "onnx", *FOLDERS


def texts_of(job):
    batch = next(job.batches(8))
    rows = zip(batch["input_ids"], batch["attention_mask"], strict=True)
    return sorted(" ".join(WORDS[token] for token in ids[mask != 0]) for ids, mask in rows)


@pytest.mark.parametrize(("task", "data"), [("regress", "labels.csv"), ("embed", "pairs.csv"), ("chat", "chats.jsonl")])
def test_a_tuned_model_goes_on_with_its_task_and_its_length(task, data):
    job = bd.prepare(checkpoint("LlamaForCausalLM"), data, task=task, lora=2, max_length=6, validation=0)
    for place in export(job):
        again = bd.prepare(place, data, validation=0)
        assert (type(again.loss), again.labels, texts_of(again)) == (type(job.loss), [], texts_of(job))


@pytest.mark.parametrize(("task", "data", "side"), [("embed", "pairs.csv", "right"), ("chat", "chats.jsonl", "left")])
def test_only_a_model_that_generates_is_written_with_left_padding(task, data, side):
    checkpoint("LlamaForCausalLM")
    write_json("m/tokenizer_config.json", {"padding_side": "left"})
    export(bd.prepare("m", data, task=task, lora=2, validation=0))
    for folder in FOLDERS:
        assert read_json(folder, "tokenizer_config.json")["padding_side"] == side


def test_an_embedder_is_written_with_its_length_and_a_pad_token_and_may_be_tuned_on_longer_texts():
    checkpoint("LlamaForCausalLM", pad_token_id=WORDS.index("the"))
    write_json("m/tokenizer_config.json", {"model_max_length": 30})
    export(bd.prepare("m", "pairs.csv", task="embed", lora=2, max_length=6, validation=0))
    for folder in FOLDERS:
        assert read_json(folder, "sentence_bert_config.json")["max_seq_length"] == 6
        settings = read_json(folder, "tokenizer_config.json")
        assert (settings["model_max_length"], settings["pad_token"]) == (6, "[SEP]")
        assert texts_of(bd.prepare(folder, "pairs.csv", max_length=30, validation=0))[1].endswith("poor [SEP]")
        with pytest.raises(bd.InputError, match="at most 30"):
            bd.prepare(folder, "pairs.csv", max_length=31)
    job = bd.prepare("transformers", "chats.jsonl", task="chat", validation=0)
    bd.Trainer(job.model, job.loss).export("writer", format="transformers")
    assert read_json("writer/tokenizer_config.json")["model_max_length"] == 30


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["[CLS] the film [SEP]", "[CLS] the great fun and very dull [SEP]"]),
        (
            {"modality_config": {"text": {}, "message": {"format": "flat"}}},
            ["[CLS] the ; [CLS] film ; [SEP]", "[CLS] the ; [CLS] great fun ; [SEP]"],
        ),
    ],
)
def test_an_embedder_keeps_its_prompt_and_its_template(settings, expected):
    checkpoint("BertModel")
    write_json("m/modules.json", [{"type": "sentence_transformers.models.Pooling", "path": "pooling"}])
    write_json("m/config_sentence_transformers.json", {"prompts": {"query": "the "}, "default_prompt_name": "query"})
    write_json("m/sentence_bert_config.json", settings | {"max_seq_length": 8})
    Path("m/chat_template.jinja").write_text(TURNS)
    job = bd.prepare("m", "pairs.csv", task="embed", lora=2, validation=0)
    assert texts_of(job) == expected
    for place in export(job):
        assert texts_of(bd.prepare(place, "pairs.csv", validation=0)) == expected


def test_an_onnx_file_follows_the_sentence_settings_beside_it():
    transformer().save("model.onnx")
    save_tokenizer("tokenizer.json")
    Path("texts.txt").write_text("the film")
    write_json("modules.json", [{"type": "sentence_transformers.models.Pooling", "path": "pooling"}])
    write_json("pooling/config.json", {"pooling_mode": "cls"})
    write_json("config_sentence_transformers.json", {"truncate_dim": 5})
    ids = np.array([[WORDS.index(word) for word in ("[CLS]", "the", "film", "[SEP]")]])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    hidden = bd.Runner(transformer()).run(inputs)["last_hidden_state"]
    np.testing.assert_allclose(bd.predict("model.onnx", "texts.txt")["embeddings"], hidden[:, 0, :5], atol=1e-5)


@pytest.mark.parametrize("file", ["tokenizer_config.json", "chat_template.json"])
def test_the_template_of_another_tokenizer_replaces_the_models_own(file):
    Path(checkpoint("LlamaForCausalLM"), "chat_template.jinja").write_text("{{ messages[0].content }} dull")
    template = "{% for m in messages %}[CLS] {{ m.content }} [SEP] {% endfor %}{{ '[CLS] ' if add_generation_prompt }}"
    write_json(f"other/{file}", {"chat_template": template})
    save_tokenizer("other/tokenizer.json")
    job = bd.prepare("m", "chats.jsonl", task="chat", tokenizer="other", lora=2, validation=0)
    for place in export(job):
        assert texts_of(bd.prepare(place, "chats.jsonl", validation=0)) == ["[CLS] film [SEP] [CLS] great [SEP]"]
    for folder in FOLDERS:  # where transformers looks for it
        own_file = Path(folder, "chat_template.jinja")
        found = (
            own_file.read_text() if own_file.exists() else read_json(folder, "tokenizer_config.json")["chat_template"]
        )
        assert found == template
        assert Path(folder, "tokenizer.json").exists()


@pytest.mark.parametrize("splits_first", [False, True])
def test_a_tagger_is_written_with_a_tokenizer_that_puts_a_space_before_each_word(splits_first):
    checkpoint("RobertaModel")
    splitter = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": not splits_first}
    if splits_first:
        split = {"type": "Split", "pattern": {"Regex": r" ?\w+|[^\w ]"}, "behavior": "Isolated", "invert": False}
        splitter = {"type": "Sequence", "pretokenizers": [split, splitter]}
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1, "-": 2, "Ġ": 3, "Ġa": 4}, "merges": ["Ġ a"]}
    write_json("m/tokenizer.json", {"version": "1.0", "added_tokens": [], "pre_tokenizer": splitter, "model": model})
    Path("tags.jsonl").write_text(json.dumps({"tokens": ["a-b", "b"], "tags": ["O", "B-X"]}))
    job = bd.prepare("m", "tags.jsonl", task="tag", lora=2, validation=0)
    for place in export(job):
        assert next(bd.prepare(place, "tags.jsonl", validation=0).batches(1))["input_ids"].tolist() == [[4, 2, 1, 3, 1]]
    for folder in FOLDERS:
        written = Tokenizer(Path(folder, "tokenizer.json").read_text())
        assert written.ids_of(["a-b", "b"]) == [[4, 2, 1], [3, 1]]
        assert read_json(folder, "tokenizer_config.json")["add_prefix_space"]


@pytest.mark.parametrize("content", ['{"a":' + "[" * 5000 + "]" * 5000 + "}", "[]"], ids=["deep", "list"])
def test_damaged_settings_of_the_tokenizer_are_refused(content):
    Path(checkpoint("BertModel"), "special_tokens_map.json").write_text(content)
    with pytest.raises(bd.Error, match="special_tokens_map"):
        bd.prepare("m", "labels.csv")
