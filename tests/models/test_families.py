"""The models with recurrent layers, experts or a bias by content, in combination with the options of training."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import benday as bd
from benday.base import joined
from benday.generation.generator import Generator
from benday.generation.sampling import Sampling
from benday.ir.types import BFLOAT16
from benday.runtime.machine import Machine
from support.checkpoints import batch_for, greedy_tokens, random_for, recorded, write_recorded
from support.decoders import GEMMA4_EXPERTS, write_decoder
from support.export_cases import assert_learns_as_in_python
from support.helpers import assert_close, assert_same, run_onnxruntime
from support.sample_files import lines
from support.switching import on_and_off

pytestmark = pytest.mark.slow
LOSS = bd.CrossEntropy("logits")
FAMILIES = [
    "Qwen3_5MoeForCausalLM",
    "Gemma4ForCausalLM experts",
    "Lfm2ForCausalLM",
    "DebertaV2ForMaskedLM",
    "Gemma4ForConditionalGeneration",
    "GraniteMoeForCausalLM",
    "Qwen3MoeForCausalLM balanced",
    "Gemma2ForCausalLM",
]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def labelled_batch(name, model):
    batch = batch_for(recorded()[name]["config"], model.inputs)
    return batch | {"labels": np.where(batch["attention_mask"], np.roll(batch["input_ids"], -1, 1), -100)}


def real_logits(results, batch):
    return results["logits"][batch["attention_mask"] != 0]


def inputs_of(batch):
    return {name: array for name, array in batch.items() if name != "labels"}


def trained(model, batch, **options):
    trainer = bd.Trainer(model, LOSS, bd.SGD(lr=0.02), **options)
    return trainer, [float(trainer.step(batch)["loss"]) for _ in range(3)]


@pytest.mark.sweep
@pytest.mark.parametrize("name", FAMILIES)
def test_adapters_over_a_quantized_base_compute_the_same_in_each_format(name):
    model = bd.lora(bd.quantize(bd.load(write_recorded("base", name)), block=16), rank=3)
    trainer, losses = trained(model, batch := labelled_batch(name, model))
    assert losses[-1] < losses[0] - 0.003
    expected = real_logits(trainer.evaluate(batch), batch)
    trainer.export("tuned.onnx")
    trainer.export("merged", format="transformers")
    trainer.export("adapter", format="peft")
    assert_close(real_logits(run_onnxruntime("tuned.onnx", inputs_of(batch)), batch), expected, 1e-4)
    for each in (bd.load("tuned.onnx"), bd.load("merged"), bd.quantize(bd.load("adapter"), block=16)):
        assert_close(real_logits(bd.Runner(each).run(inputs_of(batch)), batch), expected, 1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("name", FAMILIES)
def test_a_base_of_16_bits_trains_alike_in_bfloat16_and_in_the_least_memory(name, monkeypatch):
    monkeypatch.setattr(joined, "FEWEST_MAPPED_BYTES", 0)  # so that experts are joined as a large model's are
    path = Path(write_recorded("base", name), "model.safetensors")
    save_file({key: array.astype(BFLOAT16) for key, array in load_file(path).items()}, path)
    model = bd.lora(bd.load("base"), rank=3)
    usual, losses = trained(model, batch := labelled_batch(name, model))
    assert trained(model, batch, precision="bfloat16")[1] == pytest.approx(losses, rel=0.02)
    with pytest.raises(bd.MemoryLimitError) as refusal:
        trained(model, batch, memory_limit=1)
    small, _ = trained(model, batch, memory_limit=refusal.value.minimum_bytes)
    assert_same(small.parameters, usual.parameters, rtol=1e-4, atol=1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("name", FAMILIES[:4])
def test_its_onnx_file_trains_as_it_does(name):
    model = bd.load(write_recorded("base", name))
    model.save("base.onnx")
    batch = labelled_batch(name, model)
    assert trained(bd.load("base.onnx"), batch)[1] == pytest.approx(trained(model, batch)[1], rel=1e-3)


@pytest.mark.sweep
@pytest.mark.parametrize("name", FAMILIES[:4])
def test_its_step_trains_in_plain_c(name):
    model = bd.lora(bd.load(write_recorded("base", name)), rank=2)
    batch = labelled_batch(name, model)
    batch["attention_mask"][:] = 1  # so that all logits can be compared
    assert_learns_as_in_python(lambda: bd.Trainer(model, LOSS, bd.SGD(lr=0.02)), lambda _: batch, Path("c"), steps=3)


@pytest.mark.parametrize("is_adapted", [False, True])
def test_a_head_with_a_soft_cap_is_chunked(is_adapted):
    model = bd.load(write_decoder("m", "gemma2", vocab_size=40_000, num_hidden_layers=1, final_logit_softcapping=0.7))
    ids = random_for("ids").integers(0, 40_000, (4, 128))
    batch = {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": np.roll(ids, -1, 1)}
    on, off = on_and_off("ChunkOutputHead", bd.lora(model) if is_adapted else model, LOSS, batch)
    assert on.total_bytes < off.total_bytes / 2


@pytest.mark.parametrize("name", ["Qwen3_5ForCausalLM long", "Lfm2ForCausalLM long"])
def test_a_kept_recurrent_state_gives_the_answers_of_a_new_one(name):
    model = bd.load(write_recorded("m", name))
    start = random_for("prompt").integers(3, 23, 45).tolist()
    generator, prompt = Generator(model, {}, lambda: None, Machine(), keeps_cache=True), start
    for change in (
        lambda said: [*said, 5, 6],
        lambda said: said[:-6] + [7] * 9,
        lambda _: start[:9],
        lambda said: said,
    ):
        answer = [token for _, token in generator.tokens([prompt], 4, Sampling(), ends=())]
        assert [answer] * 2 == greedy_tokens(model, [prompt, prompt])
        prompt = change(prompt + answer)


@pytest.mark.parametrize(
    ("model_type", "settings", "options"),
    [("qwen3_5_moe_text", {}, {"lora": 8, "base_bits": 8}), ("gemma4_text", GEMMA4_EXPERTS, {})],
)
def test_a_chat_is_learned_and_answered_from_a_gguf_file(model_type, settings, options):
    answers = {"Ping?": "Pong.", "Tick?": "Tock!"}
    lines(({"prompt": prompt, "completion": answer} for prompt, answer in answers.items()), "chats.jsonl")
    base = write_decoder("m", model_type, eos_token_id=4, tie_word_embeddings=False, **settings)
    bd.finetune(bd.prepare(base, "chats.jsonl", task="chat", validation=0, **options), "tuned.gguf", steps=150, lr=0.01)
    assert bd.generate("tuned.gguf", list(answers)) == list(answers.values())


def test_a_multimodal_model_is_written_back_with_its_config_and_other_towers():
    name = "Qwen3_5ForConditionalGeneration"
    model = bd.lora(bd.quantize(bd.load(write_recorded("base", name)), block=16))
    trained(model, labelled_batch(name, model))[0].export("tuned", format="transformers")
    before, after = (load_file(f"{folder}/model.safetensors") for folder in ("base", "tuned"))
    towers = [key for key in before if ".visual." in key]
    assert towers and before.keys() == after.keys()
    assert all(before[key].tobytes() == after[key].tobytes() for key in towers)
    written = json.loads(Path("tuned/config.json").read_text())
    assert written["vision_config"] == recorded()[name]["config"]["vision_config"]
