"""Loading a GGUF file, and tuning over its blocks. The reference is the same model in float32 safetensors."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest

import benday as bd
from benday.base.mapped import files_behind
from benday.data.chat.template import ChatTemplate
from benday.data.processors.tokenizer import Tokenizer
from benday.models.architectures.qwen3_5 import Qwen3_5
from support.decoders import write_decoder
from support.gguf_files import (
    BLOCK_TYPES,
    TOKENS,
    VOCABULARY,
    WIDTH,
    lora_on_gguf,
    random_matrix,
    token_batch,
    write_gguf,
    write_twins,
)
from support.helpers import assert_close, command, normal, run_onnxruntime
from support.sample_files import lines

LOSS = bd.CrossEntropy("logits")
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def inputs_of(batch):
    return {name: array for name, array in batch.items() if name != "labels"}


def logits_of(source):
    return bd.Runner(bd.load(source)).run(inputs_of(token_batch()))["logits"]


def lora_trainer(source, **options):
    return bd.Trainer(bd.lora(bd.load(source), rank=4), LOSS, bd.SGD(lr=0.1), **options)


def assert_learns_as_floats_do(types, batch, tolerance=2e-5, **options):
    """Return the trainer of the quantized model."""
    quantized, floats = (lora_trainer(source, **options) for source in write_twins(".", types))
    for _ in range(2):  # the first step leaves every lora_A as it is
        assert_close(quantized.step(batch)["loss"], floats.step(batch)["loss"], tolerance)
    for name, expected in floats.parameters.items():
        assert_close(quantized.parameters[name], expected, tolerance)
    return quantized


@pytest.mark.parametrize("types", [BLOCK_TYPES[:2], pytest.param(BLOCK_TYPES, marks=slow)], ids=["two", "all"])
def test_adapters_learn_over_blocks_as_over_floats(types):
    plan = assert_learns_as_floats_do(types, token_batch()).plan(token_batch())
    assert plan.applied["GatherBlocks"] == 1
    assert plan.arena_bytes < lora_trainer("floats").plan(token_batch()).arena_bytes + 4 * WIDTH * WIDTH * 2


@slow
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"precision": "bfloat16"}, 2e-2),
        ({"micro_batches": 2}, 2e-5),
        ({"patterns": bd.Patterns("none")}, 2e-5),
    ],
    ids=["bfloat16", "micro-batches", "no patterns"],
)
@pytest.mark.sweep
def test_the_options_of_a_trainer_hold_over_blocks(options, tolerance):
    assert_learns_as_floats_do(BLOCK_TYPES[:2], token_batch(), tolerance, **options)


@slow
def test_the_chunked_head_and_recomputation_read_blocks():
    batch = token_batch(rows=64, length=64)
    batch["labels"][:, 8:] = -100
    unlimited = bd.Trainer(lora_on_gguf(), LOSS).plan(batch)
    limit = unlimited.state_bytes + unlimited.arena_bytes * 95 // 100
    plan = assert_learns_as_floats_do(BLOCK_TYPES[:2], batch, memory_limit=limit).plan(batch)
    assert plan.applied["ChunkOutputHead"] and plan.arena_bytes < unlimited.arena_bytes


class TiedLayers(bd.nn.Module):
    def __init__(self, weight):
        self.weight = weight

    def forward(self, ids, x):
        return {
            "rows": bd.nn.functional.embedding(ids, self.weight),
            "product": bd.nn.functional.linear(x, self.weight),
        }


def assert_decodes_exactly(type_name, device="cpu"):
    values = write_gguf("model.gguf", [type_name])["model.embed_tokens.weight"]
    layers = TiedLayers(bd.load("model.gguf").to_module().lm_head.weight)
    model = bd.trace(layers, {"ids": (np.int64, [VOCABULARY]), "x": (np.float32, [WIDTH, WIDTH])})
    batch = {"ids": np.arange(VOCABULARY)[::-1], "x": np.eye(WIDTH, dtype=np.float32)}
    results = bd.Runner(model, device=device).run(batch)
    np.testing.assert_array_equal(results["rows"], values[::-1])
    np.testing.assert_array_equal(results["product"], values.T)


@slow
@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_products_and_lookups_decode_exactly(type_name):
    assert_decodes_exactly(type_name)


@slow
@pytest.mark.sweep
@pytest.mark.parametrize("type_name", ["Q4_K", "Q8_0", "Q5_0", "Q6_K", "IQ4_XS"])
def test_a_gpu_decodes_exactly(type_name, card):
    assert_decodes_exactly(type_name, "cuda")


def test_blocks_stay_in_the_file_and_decode_to_transformers_weights():
    weights = write_gguf("model.gguf", BLOCK_TYPES)
    model = bd.load("model.gguf")
    assert len(model.encodings) == 15
    assert all(files_behind([model.arrays[name]]) for name in model.encodings)
    decoded = model.to_module().state_dict()
    for name, expected in weights.items():
        np.testing.assert_array_equal(decoded[name], expected)


def test_a_file_of_floats_trains_whole_and_a_quantized_one_needs_adapters():
    weights = write_gguf("half.gguf", ["F16"])
    parameters = bd.load("half.gguf").parameters
    assert parameters.keys() == weights.keys()
    for name, expected in weights.items():
        np.testing.assert_array_equal(parameters[name], expected)
    write_gguf("model.gguf")
    with pytest.raises(bd.InputError, match=r"only its norms would train.*--lora"):
        bd.Trainer(bd.load("model.gguf"), LOSS)


def test_the_tuned_model_is_written_in_each_format_and_resumes():
    write_gguf("model.gguf")
    trainer, batch = lora_trainer("model.gguf"), token_batch()
    trainer.step(batch)
    trainer.save("state")
    trainer.step(batch)
    resumed = lora_trainer("model.gguf")
    resumed.restore("state")
    resumed.step(batch)
    for name, expected in trainer.parameters.items():
        np.testing.assert_array_equal(resumed.parameters[name], expected)

    trainer.export("tuned.onnx")
    trainer.export("merged", format="transformers")
    trainer.export("adapter", format="peft")
    expected = logits_of("adapter")
    assert bd.load("adapter").encodings
    assert not np.allclose(logits_of("model.gguf"), expected, atol=1e-3)
    assert_close(logits_of("merged"), expected, 1e-5)
    assert_close(run_onnxruntime("tuned.onnx", inputs_of(batch))["logits"], expected, 1e-5)


@slow
def test_the_command_tunes_a_quantized_file_with_its_own_template():
    write_gguf("model.gguf")
    turns = ([("user", "ab" * count), ("assistant", "bc")] for count in range(1, 9))
    lines([{"messages": [{"role": role, "content": text} for role, text in turn]} for turn in turns], "chat.jsonl")
    options = ["--task", "chat", "--validation", "chat.jsonl", "--steps", 20, "--lr", 0.01, "--dtype", "q8_0"]
    done = command("train", "model.gguf", "chat.jsonl", *options, "-o", "tuned.gguf")
    assert done.returncode == 0, done.stderr
    assert "LoRA adapters of rank 8" in done.stderr
    assert [answer.strip() for answer in bd.generate("tuned.gguf", "abab")] == ["bc"]
    base, tuned = (bd.load(name).pretrained.files for name in ("model.gguf", "tuned.gguf"))
    for name in ("tokenizer.json", "chat_template.jinja"):
        assert tuned[name] == base[name]


def test_an_adapter_follows_its_base_and_notices_another():
    Path("first").mkdir()
    write_gguf("first/model.gguf")
    lora_trainer("first/model.gguf").export("first/adapter", format="peft")
    shutil.move("first", "second")
    assert bd.load("second/adapter").adapter_scales
    Path("second/model.gguf").unlink()
    with pytest.raises(bd.ModelError, match=r"model.gguf', which is not there"):
        bd.load("second/adapter")
    write_gguf("second/model.gguf", ["Q4_0"])
    with pytest.raises(bd.ModelError, match="written anew"):
        bd.load("second/adapter")


def tokenizer_of(metadata=()):
    write_gguf("model.gguf", metadata=metadata)
    return Tokenizer(bd.load("model.gguf").pretrained.files["tokenizer.json"].decode())


def test_sentencepiece_joins_pieces_by_score_and_falls_back_to_bytes():
    tokenizer = tokenizer_of({"tokenizer.ggml.metaspace.prepend_scheme": "first"})  # which llama.cpp passes over
    assert (tokenizer.size, tokenizer.frame.before, tokenizer.frame.after) == (len(TOKENS), [TOKENS.index("<s>")], [])
    (ids,) = tokenizer.ids_of(["abc abé<|im_end|>a"])
    assert [TOKENS[token] for token in ids] == ["▁a", "bc", "▁ab", "<0xC3>", "<0xA9>", "<|im_end|>", "▁a"]
    assert tokenizer.text_of(ids[:5]) == "abc abé"
    stops = bd.load("model.gguf").pretrained.settings_in("generation_config.json")["eos_token_id"]
    assert [TOKENS[stop] for stop in stops] == ["</s>", "<|im_end|>"]


@pytest.mark.parametrize(("adds_start", "start"), [(None, "<s>"), (False, "")])
def test_a_chat_has_the_start_token_that_llama_cpp_adds(adds_start, start):
    template = "  {% for message in messages %}{{ message.content }}{% endfor %}"
    write_gguf("model.gguf", metadata={"tokenizer.chat_template": template, "tokenizer.ggml.add_bos_token": adds_start})
    template = ChatTemplate.among(bd.load("model.gguf").pretrained.files, {"bos_token": "<s>"})
    assert template.render([{"role": "user", "content": "ab"}]) == f"{start}ab"


BYTE_LEVEL = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.tokens": ["<s>", "1", "2", "12", "121", "Ġ", "<think>"],
    "tokenizer.ggml.token_type": [3, 1, 1, 1, 1, 1, 4],
    "tokenizer.ggml.merges": ["1 2"],
    "tokenizer.ggml.bos_token_id": 0,
}


@pytest.mark.parametrize(
    ("name", "tokens"),
    [("gpt-2", "12 12 <think>"), ("smollm", "1 2 1 2 <think>"), ("llama-bpe", "<s> 121 2 <think>")],
)
def test_byte_level_bpe_follows_the_name_of_its_pre_tokenizer(name, tokens):
    tokenizer = tokenizer_of(BYTE_LEVEL | {"tokenizer.ggml.pre": name})
    ids = [*tokenizer.frame.before, *tokenizer.ids_of(["1212<think>"])[0]]
    assert list(map(tokenizer.spelled, ids)) == tokens.split()


REFUSED = {
    "the architecture 'mamba'": {"architecture": "mamba"},
    "the tokenizer 't5'": {"metadata": {"tokenizer.ggml.model": "t5"}},
    "the pre-tokenizer 'new'": {"metadata": BYTE_LEVEL | {"tokenizer.ggml.pre": "new"}},
    "no pre-tokenizer": {"metadata": BYTE_LEVEL},
    "remove_extra_whitespaces = True": {"metadata": {"tokenizer.ggml.remove_extra_whitespaces": True}},
    "Phi-3's tokenizer": {"metadata": {"general.name": "Phi3"}},
    "expert_count = 8": {"metadata": {"llama.expert_count": 8}},
    "attention.causal = False": {"metadata": {"llama.attention.causal": False}},
    "key_length = 0": {"metadata": {"llama.attention.key_length": 0}},
    "belongs to a split model": {"metadata": {"split.tensors.count": "many"}},
    "max_length is 'x'": {"metadata": {"benday.processor_config": '{"max_length": "x"}'}},
    "pooling_type = 3": {"metadata": {"llama.pooling_type": 3}},
    "an adapter for llama.cpp": {"metadata": {"general.type": "adapter"}},
    "incomplete or malformed": {"metadata": {"tokenizer.ggml.scores": None}},
    "missing or malformed": {"metadata": {"llama.embedding_length": None}},
    "blk.0.ffn_gate_inp.weight": {"tensors": {"blk.0.ffn_gate_inp.weight": (normal(4), "F32")}},
    "self_attn.q_proj.bias": {"tensors": {"blk.0.attn_q.bias": (normal(WIDTH), "F32")}},
    "the type IQ2_XXS": {"tensors": {"output.weight": (np.zeros((VOCABULARY, 66), np.uint8), "IQ2_XXS")}},
    "has the shape": {"tensors": {"output.weight": (random_matrix("Q8_0", 5, 0)[0], "Q8_0")}},
    "big-endian": {"types": ["F16"], "endianess": gguf.GGUFEndian.BIG},
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_be_computed_otherwise_than_in_llama_cpp_is_refused(message):
    write_gguf("model.gguf", **REFUSED[message])
    with pytest.raises(bd.ModelError, match=message):
        bd.load("model.gguf")


def test_layers_that_only_draft_tokens_are_left_out(monkeypatch):
    bd.export(write_decoder("m", "qwen3_5_text", num_hidden_layers=3), "whole.gguf", dtype="float32")
    settings = Qwen3_5.gguf_settings
    monkeypatch.setattr(Qwen3_5, "gguf_settings", lambda self: settings(self) | {"nextn_predict_layers": 1})
    bd.export("m", "drafting.gguf", dtype="float32")
    wanted = [name for name in bd.load("whole.gguf").arrays if "layers.2." not in name]
    assert list(bd.load("drafting.gguf").arrays) == wanted


def test_the_tokenizer_of_gemma_4_goes_by_its_merges_and_always_starts_a_text():
    own = {"model": "gemma4", "merges": ["a b", "b c"], "add_bos_token": False}
    write_gguf("m.gguf", metadata={f"tokenizer.ggml.{key}": value for key, value in own.items()})
    tokenizer = Tokenizer(bd.load("m.gguf").pretrained.files["tokenizer.json"].decode())
    assert [TOKENS[token] for token in tokenizer.frame.before + tokenizer.ids_of(["abc b"])[0]] == [
        "<s>",
        "ab",
        "c",
        "▁",
        "b",
    ]


def test_a_damaged_file_is_refused():
    write_gguf("model.gguf")
    whole = Path("model.gguf").read_bytes()
    lfs_pointer = b"version https://git-lfs.github.com/spec/v1\n"
    for content in (b"", lfs_pointer, whole[:20], whole[:2000], whole[:-100], whole[:24] + b"\xff" * 8 + whole[32:]):
        Path("damaged.gguf").write_bytes(content)
        with pytest.raises(bd.ModelError, match="truncated or is not a GGUF file"):
            bd.load("damaged.gguf")
    axes = whole.index(b"token_embd.weight") + len("token_embd.weight")  # its two sizes, type and offset follow
    for place, byte, message in ((axes, 200, "200 axes"), (axes + 20, 2, "not start"), (axes + 24, 32, "not start")):
        Path("damaged.gguf").write_bytes(whole[:place] + bytes([byte]) + whole[place + 1 :])
        with pytest.raises(bd.ModelError, match=message):
            bd.load("damaged.gguf")
    with pytest.raises(bd.ModelError, match="There is no file"):
        bd.load("absent.gguf")


def test_a_model_is_found_in_parts_in_a_folder_and_under_any_name():
    Path("models").mkdir()
    weights = write_gguf("models/split.gguf", split_max_tensors=6)
    Path("models/mmproj-f16.gguf").touch()
    for source in ("models", "models/split-00002-of-00002.gguf"):
        assert bd.load(source).arrays.keys() == weights.keys()
    write_gguf("models/whole-Q8_0.gguf")
    with pytest.raises(bd.ModelError, match=r"split-00001-of-00002.gguf, whole-Q8_0.gguf.*as in models/whole-Q8_0"):
        bd.load("models")
    assert bd.load(shutil.copy("models/whole-Q8_0.gguf", "sha256-0123")).encodings  # as Ollama keeps it
    Path("models/split-00002-of-00002.gguf").unlink()
    with pytest.raises(bd.ModelError, match=r"no file .*split-00002-of-00002"):
        bd.load("models/split-00001-of-00002.gguf")
    with pytest.raises(bd.ModelError, match="belongs to a split model"):
        bd.load(shutil.copy("models/split-00001-of-00002.gguf", "renamed.gguf"))


def test_inspect_lists_the_quantized_weights():
    write_gguf("model.gguf")
    embedding = json.loads(command("inspect", "model.gguf", "--json").stdout)["initializers"][
        "model.embed_tokens.weight"
    ]
    assert (embedding["shape"], embedding["reason"]) == ([VOCABULARY, WIDTH], "quantized as Q8_0")
