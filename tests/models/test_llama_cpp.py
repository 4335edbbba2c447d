"""For a GGUF file that Benday wrote, llama.cpp has the same tokens, probabilities and answers as Benday."""

import json
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest

import benday as bd
from benday.data.chat.template import ChatTemplate
from benday.data.processors.tokenizer import Tokenizer
from benday.formats.gguf.pre_tokenizers import PRE_TOKENIZERS
from benday.models.architectures.qwen_moe import Qwen3_5Moe
from support.checkpoints import random_for
from support.decoders import GEMMA4_EXPERTS, SAMPLE, TURNS, edit_json, with_random_adapters, write_decoder
from support.gguf_files import TEMPLATE, write_gguf
from support.llama_cpp import quantize, serving

pytestmark = pytest.mark.slow
PROMPT, NEW_TOKENS = random_for("prompt").integers(5, 300, 24).tolist(), 8
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": SAMPLE},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": "And 67?"},
]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 64.0, "original_max_position_embeddings": 8}
#: By the model's type, what else its config says.
DECODERS = [
    ("llama", {"rope_scaling": LLAMA3 | SHORT, "attention_bias": True, "mlp_bias": True, "head_dim": 16}),
    ("mistral", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}, "tie_word_embeddings": True}),
    ("qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 8.0} | SHORT}),
    ("qwen3", {"tie_word_embeddings": True}),
    (
        "gemma3_text",
        {
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "rope_local_base_freq": 50.0,
            "final_logit_softcapping": 3.0,
        },
    ),
    ("gpt2", {"n_inner": 64}),
    ("granite", {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "tie_word_embeddings": True}),
    ("olmo2", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
    ("olmo3", {"rope_scaling": {"rope_type": "yarn", "factor": 8.0} | SHORT}),
    ("smollm3", {"rope_scaling": {"rope_type": "yarn", "factor": 8.0} | SHORT}),
    ("phi3", {"tie_word_embeddings": True}),
    ("ministral3", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7, "llama_4_scaling_beta": 0.5}}),
    ("gemma2", {"final_logit_softcapping": 3.0}),
    ("gemma4_text", {"final_logit_softcapping": 3.0}),
    ("gemma4_text", GEMMA4_EXPERTS),
    ("lfm2", {"conv_L_cache": 4}),
    ("qwen3_5_text", {"tie_word_embeddings": True}),
    ("qwen3_5_moe_text", {}),
    ("qwen3_moe", {}),
    ("granitemoe", {}),
]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tokenizer_of(folder):
    return Tokenizer(Path(folder, "tokenizer.json").read_text(encoding="utf-8"))


def assert_same_predictions(model, path, *options):
    """Compare the greedy tokens, and the probability of the likeliest token at each step."""
    letters = list(range(5, 99))  # llama-server holds back a token that is only a part of a character
    with serving(path, *options) as server:
        answer, log_probabilities = server.greedy(PROMPT, NEW_TOKENS, among=letters)
    ids = np.array([PROMPT + answer[:-1]])
    logits = bd.Runner(model).run({"input_ids": ids, "attention_mask": np.ones_like(ids)})["logits"][0, -NEW_TOKENS:]
    assert answer == [letters[place] for place in logits[:, letters].argmax(1)]
    assert log_probabilities == pytest.approx(logits.max(1) - np.log(np.exp(logits).sum(1)), abs=2e-3)


@pytest.mark.parametrize(("model_type", "settings"), DECODERS, ids=[name for name, _ in DECODERS])
def test_each_architecture_predicts_the_same_with_adapters_merged_or_apart(model_type, settings):
    model = with_random_adapters(bd.load(write_decoder("m", model_type, **settings)))
    bd.export(model, "merged.gguf", dtype="float32")
    assert_same_predictions(model, "merged.gguf")
    bd.export("m", "base.gguf", dtype="float32")
    bd.export(model, "adapter.gguf", format="gguf-lora")
    assert_same_predictions(model, "base.gguf", "--lora", "adapter.gguf")


@pytest.mark.parametrize("is_joined", [False, True])
def test_an_adapter_has_the_experts_in_the_form_of_its_base(is_joined, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(Qwen3_5Moe, "gguf", replace(Qwen3_5Moe.gguf, joins_experts=is_joined))
        bd.export(write_decoder("m", "qwen3_5_moe_text"), "base.gguf", dtype="float32")
    model = with_random_adapters(bd.load("base.gguf"))
    bd.export(model, "adapter.gguf", format="gguf-lora")
    assert_same_predictions(model, "base.gguf", "--lora", "adapter.gguf")


@pytest.mark.parametrize("tokenizer", [*PRE_TOKENIZERS, "legacy", "first", "never"])
def test_plain_text_has_the_same_tokens(tokenizer):
    bd.export(write_decoder("m", tokenizer=tokenizer, template=None), "m.gguf")
    own, text = tokenizer_of("m"), f"{SAMPLE} unmerged 🙂"
    with serving("m.gguf") as server:
        assert server.ids_of(text) == own.frame.before + own.ids_of([text])[0]
        assert server.post("/detokenize", tokens=own.ids_of([text])[0])["content"].lstrip() == text


@pytest.mark.parametrize(
    ("tokenizer", "start"),
    [
        ("llama-bpe", "{{ bos_token }}"),  # both the tokenizer and the template have a start token
        ("legacy", ""),  # only the tokenizer
        ("qwen2", "{{ bos_token }}"),  # only the template
        ("first", "{{ bos_token + unk_token }}"),  # llama.cpp has no such variable
    ],
)
def test_a_chat_has_the_same_tokens(tokenizer, start):
    bd.export(write_decoder("m", tokenizer=tokenizer, template=start + TURNS), "m.gguf")
    text = ChatTemplate(start + TURNS, {"bos_token": "<s>", "unk_token": "<unk>"}).render(CHAT, awaits_answer=True)
    with serving("m.gguf") as server:
        assert server.chat_ids(CHAT) == tokenizer_of("m").ids_of([text])[0]


@pytest.mark.parametrize("template", [TURNS, None], ids=["a new end of turn", "no template"])
def test_a_tuned_model_gives_its_answers_and_stops(template):
    answers = {"Ping?": "Pong.", "Tick?": "Tock!"}
    rows = [json.dumps({"prompt": prompt, "completion": answer}) + "\n" for prompt, answer in answers.items()]
    Path("chats.jsonl").write_text("".join(rows * 4))
    tokenizer = Path(write_decoder("m", template=template), "tokenizer.json")
    added = json.loads(tokenizer.read_text())["added_tokens"]
    edit_json(tokenizer, added_tokens=[token | {"special": token["content"] != "<close>"} for token in added])
    job = bd.prepare("m", "chats.jsonl", task="chat", validation=0)
    bd.finetune(job, "tuned.gguf", steps=80, lr=0.01)
    with serving("tuned.gguf") as server:
        for prompt, answer in answers.items():
            assert server.answer([{"role": "user", "content": prompt}]) == (answer, "stop")


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 9}),
        ("gpt2", {"n_embd": 256, "n_inner": 96}),
        ("gemma4_text", {"hidden_size": 256, "hidden_size_per_layer_input": 64}),
        ("qwen3_5_moe_text", {"hidden_size": 256, "moe_intermediate_size": 256, "num_experts": 3}),
        ("lfm2", {"hidden_size": 256, "num_hidden_layers": 4, "full_attn_idxs": [1, 2]}),
    ],
    ids=["llama", "gpt2", "gemma4", "qwen3_5_moe", "lfm2"],
)
def test_quantized_tensors_have_llama_quantizes_types_and_no_larger_errors(model_type, settings):
    def tensors_in(path):
        return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}

    def squared_error(tensor):
        return np.square(gguf.dequantize(tensor.data, tensor.tensor_type) - exact[tensor.name].data).sum()

    bd.export(write_decoder("m", model_type, **settings), "exact.gguf", dtype="float32")
    exact = tensors_in("exact.gguf")
    for dtype in ("q8_0", "q4_0", "q4_k_m"):
        bd.export("m", f"{dtype}.gguf", dtype=dtype)
        quantize("exact.gguf", f"their {dtype}.gguf", dtype)
        own, theirs = tensors_in(f"{dtype}.gguf"), tensors_in(f"their {dtype}.gguf")
        for name in exact:
            assert own[name].tensor_type == theirs[name].tensor_type, name
            assert squared_error(own[name]) <= 1.02 * squared_error(theirs[name]), name


@pytest.mark.parametrize("start", ["{{ bos_token }}", ""], ids=["the template's start token", "only the file's"])
def test_adapters_that_were_tuned_over_a_quantized_file_answer_over_it(start):
    write_gguf("base.gguf", metadata={"tokenizer.chat_template": start + TEMPLATE.removeprefix("{{ bos_token }}")})
    answers = {"ab": "bc", "ca": "ab"}
    rows = [json.dumps({"prompt": prompt, "completion": answer}) + "\n" for prompt, answer in answers.items()]
    Path("chats.jsonl").write_text("".join(rows))
    job = bd.prepare("base.gguf", "chats.jsonl", task="chat", lora=4, validation=0)
    bd.finetune(job, "adapter.gguf", format="gguf-lora", steps=60, lr=0.01)
    trained_rows = [next(iter(batch["input_ids"])).tolist() for batch in job.batches(1)]
    with serving("base.gguf", "--lora", "adapter.gguf") as server:
        for prompt, answer in answers.items():
            question = [{"role": "user", "content": prompt}]
            ids = server.chat_ids(question)
            assert ids in [row[: len(ids)] for row in trained_rows]
            assert server.answer(question) == (answer, "stop")
