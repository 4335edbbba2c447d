"""A base model that is tuned for chat learns the token that ends a turn, and stops there in every format."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import benday as bd
from benday.tasks.jobs import preparing
from support.checkpoints import write_recorded
from support.helpers import assert_same, normal
from support.resuming import save_as_version_1
from support.text_models import write_tokenizer

WORDS = ["<eos>", "<unk>", "user", "assistant", "yes", "no", *"abcdefghijklm", "<open>", "<close>", "<x>", "<y>"]
CLOSE = WORDS.index("<close>")
TEMPLATE = (
    "{% for m in messages %}<open> {{ m.role }} {{ m.content }} <close> {% endfor %}"
    "{% if add_generation_prompt %}<open> assistant {% endif %}"
)
FORMATS = ("onnx", "transformers", "peft")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("chats.jsonl").write_text("".join(json.dumps({"prompt": word, "completion": "yes"}) + "\n" for word in "abcd"))


def write_base(is_tied=True, has_untrained_rows=True, ends=0):
    """Return the name of the head's module. Its last four tokens have one row between them, unless they are trained."""
    write_recorded("m", "LlamaForCausalLM", eos_token_id=ends, pad_token_id=None, tie_word_embeddings=is_tied)
    weights, head = load_file("m/model.safetensors"), "model.embed_tokens" if is_tied else "lm_head"
    weights[f"{head}.weight"] = normal(len(WORDS), 16) / 2
    if has_untrained_rows:
        weights[f"{head}.weight"][-4:] = weights[f"{head}.weight"][-1]
    save_file(weights, "m/model.safetensors")
    write_tokenizer("m/tokenizer.json", WORDS, [word for word in WORDS if word[0] == "<"], "<unk>", "$A")
    Path("m/tokenizer_config.json").write_text(json.dumps({"eos_token": "<eos>", "chat_template": TEMPLATE}))
    return head


def chat_job(model="m", **options):
    return bd.prepare(model, "chats.jsonl", task="chat", validation=0, **{"lora": 4} | options)


@pytest.mark.parametrize(
    ("is_tied", "bits"),
    [(True, None), pytest.param(True, 4, marks=pytest.mark.slow), pytest.param(False, 8, marks=pytest.mark.slow)],
)
def test_a_base_model_learns_to_stop(is_tied, bits):
    write_base(is_tied)
    job = chat_job(base_bits=bits)
    bd.finetune(job, "as.peft", steps=100, lr=0.02, format="peft")
    for format in ("onnx", "transformers"):
        bd.Trainer(chat_job("as.peft", lora=None).model, job.loss).export(f"as.{format}", format=format)
    for format in FORMATS:
        assert bd.generate(f"as.{format}", ["b"], max_new_tokens=8) == ["yes"]
    for folder in ("as.transformers", "as.peft"):
        assert json.loads(Path(folder, "generation_config.json").read_text())["eos_token_id"] == [0, CLOSE]


@pytest.mark.parametrize("is_tied", [True, False])
def test_the_rows_are_written_as_peft_and_transformers_read_them(is_tied):
    head = write_base(is_tied)
    job, change = chat_job(), normal(1, 16, seed=3)
    trainer = bd.Trainer(job.model, job.loss)
    trainer.parameters = {f"{head}.token_rows": change}
    for format in FORMATS:
        trainer.export(f"as.{format}", format=format)
    expected = load_file("m/model.safetensors")[f"{head}.weight"]
    expected[CLOSE] += change[0]
    np.testing.assert_array_equal(load_file("as.transformers/model.safetensors")[f"{head}.weight"], expected)
    np.testing.assert_array_equal(bd.load("as.onnx").parameters[f"{head}.weight"], expected)
    assert json.loads(Path("as.peft/adapter_config.json").read_text())["trainable_token_indices"] == {head: [CLOSE]}
    rows = load_file("as.peft/adapter_model.safetensors")[
        f"base_model.model.{head}.token_adapter.trainable_tokens_delta"
    ]
    np.testing.assert_array_equal(rows, expected[[CLOSE]])
    np.testing.assert_allclose(chat_job("as.peft", lora=None).model.parameters[f"{head}.token_rows"], change, atol=1e-6)
    if is_tied:
        batch = next(job.batches(4))
        merged = bd.Trainer(bd.load("as.transformers"), job.loss)
        gradient = trainer.gradients(batch)[f"{head}.token_rows"]
        np.testing.assert_allclose(
            gradient, merged.gradients(batch, f"{head}.weight")[f"{head}.weight"][[CLOSE]], atol=1e-5
        )


@pytest.mark.parametrize(
    ("base", "options", "has_rows"),
    [
        ({"has_untrained_rows": False}, {}, True),
        ({"ends": [0, CLOSE]}, {}, True),
        ({"has_untrained_rows": False, "ends": [0, CLOSE]}, {}, False),
        ({}, {"lora": None}, True),
        ({"has_untrained_rows": False}, {"lora": None}, False),
        ({"has_untrained_rows": False}, {"lora": None, "base_bits": 8}, True),
    ],
)
def test_rows_train_only_where_the_head_lacks_the_token(base, options, has_rows):
    head = write_base(**base)
    assert (f"{head}.token_rows" in chat_job(**options).model.parameters) == has_rows


def test_a_step_holds_no_whole_logits():
    write_base()
    weights = load_file("m/model.safetensors")
    save_file(weights | {"model.embed_tokens.weight": normal(vocabulary := 30_000, 16)}, "m/model.safetensors")
    Path("m/config.json").write_text(
        json.dumps(json.loads(Path("m/config.json").read_text()) | {"vocab_size": vocabulary})
    )
    job, ids = chat_job(), np.ones((8, 256), np.int64)
    assert "model.embed_tokens.token_rows" in job.model.parameters
    plan = bd.Trainer(job.model, job.loss).plan({"input_ids": ids, "attention_mask": ids, "labels": ids})
    assert plan.arena_bytes < ids.size * vocabulary * 4 / 3


def test_a_run_of_version_1_without_the_rows_goes_on_with_them(monkeypatch):
    write_base()
    options = {"checkpoint": "state", "format": "peft", "epochs": 2}
    with monkeypatch.context() as earlier:
        earlier.setattr(preparing, "with_new_tokens_trainable", lambda onnx_graph, *_: (onnx_graph, []))
        bd.finetune(bd.prepare("m", "chats.jsonl", task="chat", validation="chats.jsonl", lora=4), "a", **options)
    trained = {name.removeprefix("weight/"): array for name, array in load_file("state").items() if "weight/" in name}
    job = bd.prepare("m", "chats.jsonl", task="chat", validation="chats.jsonl", lora=4)
    trainer = bd.Trainer(job.model, job.loss)
    with pytest.raises(bd.ModelError, match=r"lacks .*token_rows"):
        trainer.restore("state")
    save_as_version_1("state", job.model)
    trainer.restore("state")
    trained["model.embed_tokens.token_rows"] = np.zeros((1, 16), "f")
    assert_same(dict(sorted(trainer.parameters.items())), dict(sorted(trained.items())))
    assert bd.finetune(job, "a", **options | {"epochs": 3})["steps"] == 3
    assert load_file("state")["weight/model.embed_tokens.token_rows"].any()
