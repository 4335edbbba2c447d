"""DoRA computes its formula on every kind of base, and each format gives what the trainer did.

`tests/tasks/test_methods.py` holds its gradients to PEFT's.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import benday as bd
from benday import nn
from benday.tasks.jobs.text_generator import TextGenerator
from support.checkpoints import write_recorded
from support.decoders import write_decoder
from support.helpers import normal, parse, result_of, run_onnxruntime
from support.sample_files import write_csv
from support.text_models import reviews, save_tokenizer

X = normal(6, 32)
IDS = np.arange(3, 19).reshape(2, 8)
TOKENS = {"input_ids": IDS, "attention_mask": np.ones_like(IDS)}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 5)
        self.load_state_dict({"linear.weight": normal(5, 32) * (np.arange(5) > 0)[:, None], "linear.bias": normal(5)})

    def forward(self, x):
        return self.linear(x)


def layer():
    return bd.trace(Layer(), {"x": (np.float32, ["n", 32])})


def moved(trainer):
    """Give the adapters values far from their initial ones."""
    random = np.random.default_rng(0)
    trainer.parameters = {
        name: (trainer.parameters[name] * 1.2 + random.normal(0, 0.05, trainer.parameters[name].shape)).astype("f4")
        for name in trainer.trainable
    }
    return trainer


def logits_of(model, batch):
    return bd.Runner(model).run({name: batch[name] for name in model.inputs})["logits"]


def test_the_formula_holds_even_for_an_output_whose_weights_are_zero():
    batch = {"x": X, "labels": normal(6, 5)}
    trainer = bd.Trainer(bd.lora(layer(), rank=2, alpha=6, dora=True), bd.MSE("logits"), outputs=["logits"])
    np.testing.assert_allclose(trainer.evaluate(batch)["logits"], logits_of(layer(), batch), atol=1e-5)
    trainer.step(batch)
    weights = {name.removeprefix("linear."): array.astype(float) for name, array in moved(trainer).parameters.items()}
    adapted = layer().parameters["linear.weight"].T + 3 * weights["lora_A"] @ weights["lora_B"]
    expected = X @ (adapted / np.linalg.norm(adapted, axis=0) * weights["lora_magnitude_vector"]) + normal(5)
    np.testing.assert_allclose(trainer.evaluate(batch)["logits"], expected, atol=1e-4)


def test_dropout_reaches_the_part_of_the_base_that_dora_adds():
    """With doubled magnitudes and no change of direction, DoRA adds the base's product with the dropped input."""
    x = np.tile(np.eye(32, dtype=np.float32)[0], (800, 1))
    trainer = bd.Trainer(bd.lora(layer(), dora=True, dropout=0.25), bd.MSE("logits"), bd.SGD(lr=0), outputs=["logits"])
    trainer.parameters = {name: 2 * trainer.parameters[name] for name in ["linear.lora_magnitude_vector"]}
    added = trainer.step({"x": x, "labels": normal(800, 5)})["logits"] - logits_of(layer(), {"x": x})
    kept = added[:, 1] * 0.75 / layer().parameters["linear.weight"][1, 0]
    np.testing.assert_allclose(kept, kept > 0.5, atol=1e-4)
    assert kept.mean() == pytest.approx(0.75, abs=0.05)


def test_switched_off_it_is_the_base():
    def distance(model, batch):
        return (model(batch, adapters=False) - batch["labels"]).abs().mean() + 0 * model(batch).sum()

    trainer = moved(bd.Trainer(bd.lora(layer(), dora=True), distance))
    assert trainer.evaluate({"x": X, "labels": logits_of(layer(), {"x": X})})["loss"] < 1e-6


def gguf_base():
    bd.export(write_decoder("floats"), "base.gguf", dtype="q8_0")
    return bd.load("base.gguf")


BASES = {
    "llama": lambda: bd.load(write_decoder("m")),
    "gpt2": lambda: bd.load(write_recorded("m", "GPT2LMHeadModel")),
    "4 bits": lambda: bd.quantize(bd.load(write_decoder("m"))),
    "gpt2 in 8 bits": lambda: bd.quantize(bd.load(write_recorded("m", "GPT2LMHeadModel")), bits=8),
    "gguf": gguf_base,
}


@pytest.mark.parametrize("base", [pytest.param(name, marks=[pytest.mark.slow] * (name != "gpt2")) for name in BASES])
def test_every_way_out_gives_the_trainers_logits(base):
    base, batch = BASES[base](), {**TOKENS, "labels": IDS}
    trainer = bd.Trainer(bd.lora(base, rank=2, dora=True), bd.CrossEntropy("logits"), outputs=["logits"])
    start = trainer.evaluate(batch)["logits"]
    np.testing.assert_allclose(start, logits_of(base, batch), atol=1e-4)
    moved(trainer).step(batch)
    expected = trainer.evaluate(batch)["logits"]
    assert np.abs(expected - start).max() > 0.05
    for path, format in {"merged": "transformers", "adapter": "peft", "merged.onnx": "onnx"}.items():
        trainer.export(path, format=format, dtype="float32")
        np.testing.assert_allclose(logits_of(bd.load(path), batch), expected, atol=1e-4, err_msg=format)
    adapter = bd.load("adapter")
    adapter.save("unmerged.onnx")
    for path in ("merged.onnx", "unmerged.onnx"):
        np.testing.assert_allclose(run_onnxruntime(path, TOKENS)["logits"], expected, atol=1e-4, err_msg=path)
    assert not any("magnitude" in name for name in bd.load("merged.onnx").parameters)

    def after_a_step(model):
        trainer = bd.Trainer(model, bd.CrossEntropy("logits"), bd.SGD(lr=0.1), outputs=["logits"])
        trainer.step(batch)
        return trainer.evaluate(batch)["logits"]

    if "GPT2" not in adapter.pretrained.config["architectures"][0]:  # whose dropout is drawn by node
        np.testing.assert_allclose(after_a_step(bd.load("unmerged.onnx")), after_a_step(adapter), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("base", ["llama", "4 bits"])
def test_an_adapter_generates_what_the_merged_model_does(base):
    trainer = moved(bd.Trainer(bd.lora(BASES[base](), dora=True), bd.CrossEntropy("logits")))
    trainer.export("adapter", format="peft")
    trainer.export("merged", dtype="float32")
    texts = [bd.generate(path, "a good film", max_new_tokens=6, exact=True) for path in ("adapter", "merged")]
    assert texts[0] == texts[1]


@pytest.mark.slow
def test_sampling_follows_the_weights_in_training():
    model = bd.lora(bd.load(write_decoder("m")), dora=True)
    trainer = bd.Trainer(model, bd.CrossEntropy("logits"), outputs=["logits"])
    generator = TextGenerator.of_trainer(
        trainer, bd.prepare("m", [{"text": "a film"}] * 4, task="lm")._setup.task.task_config.text
    )
    assert generator.follow(moved(trainer))
    runner = generator.generator.runner
    runner.reserve([IDS[0]], 1)
    expected = trainer.evaluate({**TOKENS, "labels": IDS})["logits"][0, -1]
    np.testing.assert_allclose(runner.prefill(0, IDS[0].tolist(), None), expected, atol=1e-4)


@pytest.mark.slow
def test_the_command_writes_pefts_dora_and_trains_it_further():
    write_recorded("m", "DistilBertForMaskedLM", pad_token_id=0)
    save_tokenizer("m/tokenizer.json")
    write_csv(Path("a.csv"), ["text", "label"], reviews(24))
    flags = "--lora 2 --dora --base-bits 8 --precision bfloat16 --optimizer muon"
    for model, output, own in (("m", "first", flags), ("first", "second", "")):
        result_of("train", model, "a.csv", "--steps", 2, "--format", "peft", "-o", output, *own.split(), cwd=".")
        assert json.loads(Path(output, "adapter_config.json").read_text())["use_dora"]
    first, second = (bd.load(path).parameters for path in ("first", "second"))
    magnitudes = [name for name in first if "magnitude" in name]
    assert magnitudes
    assert not any(np.array_equal(first[name], second[name]) for name in magnitudes)


def test_what_dora_cannot_do_is_refused():
    graph = bd.load(parse("(float[n,8] x) => (float[n,8] logits) { logits = MatMul(x, w) }", w=normal(8, 8)))
    decoder, experts = bd.load(write_decoder("m")), bd.load(write_decoder("experts", "qwen3_moe"))
    np.savez("data.npz", x=X, labels=normal(6, 5))
    for attempt, message in [
        (lambda: bd.lora(graph, dora=True), "is an ONNX graph"),
        (lambda: bd.lora(bd.lora(layer()), dora=True), "does not mix"),
        (lambda: bd.lora(bd.lora(layer(), dora=True)), "does not mix"),
        (lambda: bd.lora(experts, dora=True), "not for experts"),
        (lambda: bd.prepare(layer(), "data.npz", dora=True), "not its rank"),
        (lambda: bd.export(bd.lora(decoder, dora=True), "a.gguf", format="gguf-lora"), "magnitudes"),
    ]:
        with pytest.raises(bd.Error, match=message):
            attempt()
    assert bd.lora(experts, dora=True, targets="*attn*").magnitude_names
    bd.Trainer(bd.lora(layer()), bd.MSE("logits")).save("state")
    with pytest.raises(bd.ModelError, match="magnitude"):
        bd.Trainer(bd.lora(layer(), dora=True), bd.MSE("logits")).restore("state")
