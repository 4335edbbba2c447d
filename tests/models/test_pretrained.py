"""The files of checkpoints and adapters, on their way in and out."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import benday as bd
from support.checkpoints import batch_for, recorded, write_large, write_recorded
from support.helpers import assert_same, normal, perceptron

LOSS = bd.CrossEntropy("logits")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rewrite(folder, change, file="model.safetensors"):
    save_file(change(load_file(Path(folder, file))), Path(folder, file))


def edit(path, **settings):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | settings))


def labelled_batch(model):
    batch = batch_for({"pad_token_id": 1}, model.inputs)
    return batch | {"labels": batch["input_ids"] if len(model.outputs["logits"].shape) == 3 else np.array([0, 1, 1])}


def logits_of(model):
    return bd.Runner(model).run(labelled_batch(model))["logits"]


def tuned(model, **options):
    trainer = bd.Trainer(model, LOSS, bd.SGD(lr=0.5), **options)
    for _ in range(2):
        trainer.step(labelled_batch(model))
    return trainer


def test_old_names_spare_buffers_and_pretraining_heads():
    expected = bd.load(write_recorded("new", "BertForMaskedLM"))

    def old(arrays):
        arrays["cls.predictions.decoder.weight"] = arrays.pop("bert.embeddings.word_embeddings.weight")
        arrays |= {"bert.embeddings.position_ids": np.arange(20), "cls.seq_relationship.weight": normal(2, 16)}
        names = (name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta") for name in arrays)
        return {f"module.{name.removeprefix('bert.')}": each for name, each in zip(names, arrays.values(), strict=True)}

    rewrite(write_recorded("old", "BertForMaskedLM", architectures=["BertForPreTraining"]), old)
    assert_same((found := bd.load("old/model.safetensors")).parameters, expected.parameters)
    assert not found.load_warnings


def test_tensors_that_the_config_has_no_use_for_get_a_caution():
    (caution,) = bd.load(write_recorded("m", "LlamaModel", attention_bias=False)).load_warnings
    assert "8 of the stored tensors" in caution


def test_a_head_with_values_of_its_own_is_not_tied():
    rewrite(write_recorded("m", "LlamaForCausalLM"), lambda arrays: arrays | {"lm_head.weight": normal(23, 16)})
    bd.Trainer(bd.load("m"), LOSS).export("out", format="transformers")
    assert json.loads(Path("out/config.json").read_text())["tie_word_embeddings"] is False
    np.testing.assert_array_equal(bd.load("out").parameters["lm_head.weight"], normal(23, 16))


def test_shards():
    whole = bd.load(write_recorded("m", "GPT2LMHeadModel")).parameters
    Path("m/model.safetensors").unlink()
    places = {name: f"part-{number % 3}.safetensors" for number, name in enumerate(whole)}
    for shard in set(places.values()):
        save_file({name: whole[name] for name in whole if places[name] == shard}, f"m/{shard}")
    Path(index := "m/model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for source in ("m", index):
        assert_same(bd.load(source).parameters, whole)
    Path("m/part-1.safetensors").unlink()
    with pytest.raises(bd.ModelError, match=r"no file 'part-1\.safetensors'"):
        bd.load("m")
    edit(index, weight_map={"a": "../other.safetensors"})
    with pytest.raises(bd.ModelError, match="outside its folder"):
        bd.load("m")


def header_with_shape(shape):
    header = json.dumps({"x": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}).encode()
    return len(header).to_bytes(8, "little") + header


@pytest.mark.parametrize(
    ("name", "key"), [("LlamaModel", "head_dim"), ("T5EncoderModel", "relative_attention_max_distance")]
)
def test_an_absurd_size_in_the_config_is_refused_before_memory_is_taken_for_it(name, key):
    with pytest.raises(bd.ModelError, match=key):
        bd.load(write_recorded("m", name, **{key: 10**15}))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.rename(path.with_name("pytorch_model.bin")), "pickle"),
        (lambda path: path.unlink(), "has no model.safetensors"),
        (lambda path: path.with_name("config.json").unlink(), "no config.json"),
        (lambda path: path.with_name("config.json").write_text("{"), "not JSON"),
        (lambda path: path.with_name("benday.json").write_text('{"version": 2}'), "newer"),
        (
            lambda path: path.with_name("benday.json").write_text('{"version": 1, "feeding": {"max_length": -3}}'),
            "damaged",
        ),
        (lambda path: path.with_name("config.json").write_text('{"a":' * 100 + "1" + "}" * 100), "levels deep"),
        (lambda path: os.truncate(path.with_name("config.json"), 1 << 30), "far more than"),
        (lambda path: path.write_bytes(header_with_shape([0] * 70)), "impossible shape"),
        (lambda path: rewrite("m", lambda all: {k: v.astype(np.int8) for k, v in all.items()}), "unquantized"),
    ],
)
def test_damaged_files(corrupt, message):
    corrupt(Path(write_recorded("m", "BertModel"), "model.safetensors"))
    with pytest.raises(bd.ModelError, match=message):
        bd.load("m")


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, pytest.param(np.float16, marks=pytest.mark.slow)])
def test_16_bits_train_as_float32_and_stay_narrow_where_frozen(dtype):
    for folder, stored in (("narrow", dtype), ("wide", np.float32)):
        write_recorded(folder, "LlamaForCausalLM")
        rewrite(folder, lambda arrays, stored=stored: {k: v.astype(dtype).astype(stored) for k, v in arrays.items()})
    narrow, wide = (tuned(bd.load(each), frozen="model.layers.0") for each in ("narrow", "wide"))
    narrow.export("out", format="transformers")
    assert_same(bd.load("out").parameters, wide.parameters, rtol=1e-5, atol=1e-6)

    model = bd.load("narrow")
    store = bd.Trainer(bd.lora(model), LOSS)._step.engine.store
    assert all(np.shares_memory(store.read(("weight", name)), each) for name, each in model.parameters.items())
    model.save("saved.onnx")
    assert_same(bd.load("saved.onnx").parameters, bd.load("wide").parameters)


@pytest.mark.slow
@pytest.mark.parametrize(
    "line", ["inspect m", "plan m --shape input_ids=1x512", "plan m --shape input_ids=1x512 --lora 8"]
)
def test_seven_billion_parameters_are_planned_without_reading_them(line):
    write_large("m")
    measuring = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    measuring += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    lines = subprocess.check_output(
        [sys.executable, "-c", measuring, sys.executable, "-m", "benday", *line.split()], text=True
    )
    assert ("7,241,732,096 values" if "inspect" in line else "13.7 GiB" if "lora" in line else "80.9 GiB") in lines
    assert int(lines.split()[-1]) < 2**20


def test_a_folder_replaces_only_what_benday_wrote():
    trainer = bd.Trainer(bd.load(write_recorded("m", "BertForMaskedLM")), LOSS)
    Path("out").mkdir()
    trainer.export("out", format="transformers")
    bd.Trainer(bd.lora(bd.load("m")), LOSS).export("out", format="peft")
    assert sorted(each.name for each in Path("out").iterdir()) == [
        "adapter_config.json",
        "adapter_model.safetensors",
        "benday.json",
    ]
    for name in ("notes.txt", "adapter_config.json"):
        Path("out", name).write_text("mine")
        with pytest.raises(bd.InputError, match=f"holds '{name}'"):
            trainer.export("out", format="transformers")
        assert Path("out", name).read_text() == "mine"
        Path("out", name).unlink()
    for place in ("m", "m/config.json", "."):
        with pytest.raises(bd.InputError, match="Cannot write the folder"):
            trainer.export(place, format="transformers")
    assert sorted(each.name for each in Path().iterdir()) == ["m", "out"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems may take two renames")
def test_a_folder_is_never_absent_while_it_is_replaced(monkeypatch):
    trainer = bd.Trainer(bd.load(write_recorded("m", "BertForMaskedLM")), LOSS)
    trainer.export("out", format="transformers")
    trainer.parameters = {name: array + 1 for name, array in trainer.parameters.items()}
    monkeypatch.setattr(Path, "rename", lambda *_: pytest.fail("the old folder was moved aside"))
    trainer.export("out", format="transformers")
    assert_same(bd.load("out").parameters, trainer.parameters)
    assert sorted(path.name for path in Path().iterdir()) == ["m", "out"]


@pytest.mark.parametrize(("format", "weights"), [("transformers", "model"), ("peft", "adapter_model")])
def test_an_unfinished_copy_of_a_folder_is_refused_and_its_settings_may_be_edited(format, weights):
    Path(write_recorded("m", "LlamaForCausalLM"), "chat_template.jinja").write_text("{{ messages }}")
    bd.Trainer(bd.lora(bd.load("m")), LOSS).export("out", format=format)
    for name in (f"{weights}.safetensors", "chat_template.jinja"):
        content = Path("out", name).read_bytes()
        Path("out", name).write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
        with pytest.raises(bd.ModelError, match=f"'{name}' of 'out' has changed"):
            bd.load("out")
        Path("out", name).unlink()
        with pytest.raises(bd.ModelError):
            bd.load("out")
        Path("out", name).write_bytes(content)
    Path("out/chat_template.jinja").write_text("{{ messages[0] }}")
    assert bd.load("out").parameters


@pytest.mark.parametrize(
    ("working", "base", "adapter", "name"),
    [
        ("home/ann/work", "home/ann/work/models/m", "home/ann/work/out", "./models/m"),
        ("scratch", "home/ann/work/m", "home/ann/work/out", "../m"),
        (".", "home/ann/work/m", "scratch/out", "./m"),
        ("scratch", "data/models/m", "scratch/out", "./m"),
    ],
)
def test_an_adapter_finds_its_base_without_naming_the_users_folders(
    working, base, adapter, name, tmp_path, monkeypatch
):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home/ann"))
    for folder in (working, base, Path(adapter).parent):
        Path(folder).mkdir(parents=True, exist_ok=True)
    write_recorded(base, "BertModel", _name_or_path="/home/ann/downloads")
    monkeypatch.chdir(working)
    bd.Trainer(bd.lora(bd.load(tmp_path / base)), bd.MSE("pooler_output")).export(tmp_path / adapter, format="peft")
    assert json.loads((tmp_path / adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == name
    assert not any(b"ann" in path.read_bytes() for path in (tmp_path / adapter).glob("*.json"))

    shutil.copytree(tmp_path, moved := tmp_path.with_name(f"{tmp_path.name}-moved"))
    monkeypatch.chdir(moved)
    assert bd.load(adapter).parameters


@pytest.mark.parametrize(("name", "format"), [("a.gguf", "onnx"), ("a.GGUF", "transformers"), ("a.onnx", "peft")])
def test_a_name_that_contradicts_the_format_is_refused(name, format):
    with pytest.raises(bd.InputError, match="no name for the format"):
        bd.Trainer(bd.lora(bd.load(write_recorded("m", "LlamaForCausalLM"))), LOSS).export(name, format=format)
    with pytest.raises(bd.InputError, match="no name for the format"):
        perceptron().save("a.pt")


def test_a_failed_write_leaves_the_old_folder_and_an_adapter_never_replaces_its_base(monkeypatch):
    bd.Trainer(bd.load(write_recorded("m", "BertForMaskedLM")), LOSS).export("out", format="transformers")
    before, trainer = Path("out/benday.json").read_text(), bd.Trainer(bd.lora(bd.load("out")), LOSS)
    with pytest.raises(bd.InputError, match="which this job needs"):
        trainer.export("out", format="peft")

    trainer.export("adapter", format="peft")
    with pytest.raises(bd.InputError, match="which this job needs"):
        bd.Trainer(bd.load("adapter"), LOSS).export("out", format="transformers")
    with pytest.raises(bd.InputError, match="no name for the format 'transformers'"):
        trainer.export("out/model.safetensors")

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(bd.InputError, match="No space"):
        trainer.export("out", format="transformers")
    assert Path("out/benday.json").read_text() == before
    assert sorted(each.name for each in Path().iterdir()) == ["adapter", "m", "out"]
    monkeypatch.setattr("os.fsync", id)
    trainer.parameters = {name: each + 1 for name, each in trainer.parameters.items()}
    trainer.export("out", format="transformers")
    with pytest.raises(bd.ModelError, match="written anew"):
        bd.load("adapter")


def test_a_format_that_cannot_hold_the_model_is_refused():
    model = bd.load(write_recorded("m", "LlamaForCausalLM"))
    for given, options, format, message in [
        (perceptron(), {}, "transformers", "not from ONNX, Builder or trace"),
        (bd.Builder(model).build(), {}, "transformers", "not from ONNX, Builder or trace"),
        (model, {}, "peft", "has none"),
        (model, {}, "Peft", "Did you mean 'peft'"),
        (bd.lora(model, targets="lm_head"), {}, "transformers", "tied to the embedding"),
        (bd.lora(model), {"trainable": "model.embed_tokens.weight"}, "peft", "embed_tokens"),
    ]:
        with pytest.raises(bd.Error, match=message):
            bd.Trainer(given, LOSS, **options).export("out", format=format)
    assert not Path("out").exists()


def write_adapter(tensors, **settings):
    Path("adapter").mkdir(exist_ok=True)
    usual = {"peft_type": "LORA", "base_model_name_or_path": "../m", "r": 2, "lora_alpha": 6, "use_dora": False}
    Path("adapter/adapter_config.json").write_text(json.dumps(usual | settings))
    save_file({f"base_model.model.{name}": each for name, each in tensors.items()}, "adapter/adapter_model.safetensors")
    return "adapter"


def factors(module, inputs=16, outputs=16, rank=2):
    return {f"{module}.lora_A.weight": normal(rank, inputs), f"{module}.lora_B.weight": normal(outputs, rank)}


def test_an_adapter_as_peft_writes_it_has_its_scales_and_its_head():
    base = bd.load(write_recorded("m", "GPT2Model")).parameters
    tensors = factors("transformer.h.0.attn.c_attn", outputs=48) | factors("transformer.h.1.attn.c_proj", rank=4)
    settings = {"task_type": "SEQ_CLS", "use_rslora": True, "alpha_pattern": {"c_proj": 3}, "lora_dropout": 0.1}
    model = bd.load(write_adapter(tensors | {"score.weight": normal(5, 16)}, **settings))
    assert len(model.parameters) == 5
    bd.Trainer(model, LOSS).export("merged", format="transformers")
    merged = bd.load("merged").parameters
    np.testing.assert_array_equal(merged["score.weight"], normal(5, 16))
    for name, change in (
        ("h.0.attn.c_attn", 6 / 2**0.5 * normal(48, 2) @ normal(2, 16)),
        ("h.1.attn.c_proj", 1.5 * normal(16, 4) @ normal(4, 16)),
    ):
        np.testing.assert_allclose(merged[f"transformer.{name}.weight"], base[f"{name}.weight"] + change.T, atol=1e-5)


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({}, {"use_dora": True}, "lacks .*lora_magnitude_vector"),
        ({"h.0.attn.c_proj.lora_magnitude_vector": normal(16)}, {}, "lacks use_dora"),
        ({}, {"use_qalora": True}, "use_qalora"),
        ({}, {"peft_type": "IA3"}, "IA3"),
        ({}, {"alpha_pattern": {"(": 1}}, "malformed"),
        ({}, {"init_lora_weights": "pissa"}, "pissa"),
        ({}, {"task_type": "QUESTION_ANS"}, "QUESTION_ANS"),
        ({}, {"task_type": "SEQ_CLS"}, "'score.weight' is missing"),
        ({}, {"base_model_name_or_path": "/nowhere/m"}, "neither a folder nor a repository"),
        ({"wte.lora_embedding_A": normal(2, 23)}, {}, "lora_embedding_A"),
        ({"h.1.attn.c_proj.lora_A.weight": normal(2, 16)}, {}, "lacks 'h.1.attn.c_proj.lora_B.weight'"),
        (factors("h.7.attn.c_proj"), {}, "h.7.attn.c_proj"),
        (factors("h.1.attn.c_proj", inputs=9), {}, "16 inputs"),
        ({"transformer.wte.weight": normal(23, 16)}, {"task_type": "CAUSAL_LM"}, "tied"),
    ],
)
def test_an_adapter_that_is_not_understood_is_refused(tensors, settings, message):
    write_recorded("m", "GPT2Model")
    with pytest.raises(bd.ModelError, match=message):
        bd.load(write_adapter(factors("h.0.attn.c_proj") | tensors, **settings))


def test_an_adapter_with_added_tokens_has_its_longer_embedding():
    write_recorded("m", "GPT2LMHeadModel")
    longer = dict.fromkeys(("transformer.wte.weight", "lm_head.weight"), normal(25, 16))
    model = bd.load(write_adapter(factors("transformer.h.0.attn.c_proj") | longer, task_type="CAUSAL_LM"))
    bd.Trainer(model, LOSS).export("out", format="transformers")
    assert json.loads(Path("out/config.json").read_text())["vocab_size"] == 25
    np.testing.assert_array_equal(load_file("out/model.safetensors")["transformer.wte.weight"], normal(25, 16))


def test_an_adapter_comes_back_with_the_quantized_base_that_it_was_tuned_on():
    base = bd.quantize(bd.load(write_recorded("m", "LlamaForCausalLM")), bits=8, block=16)
    trainer = bd.Trainer(bd.lora(base), LOSS)
    trainer.export("adapter", format="peft")
    trainer.export("expected", format="transformers")
    bd.Trainer(bd.quantize(bd.load("adapter"), bits=8, block=16), LOSS).export("found", format="transformers")
    bd.Trainer(bd.load("adapter"), LOSS).export("found", format="transformers")
    assert_same(load_file("found/model.safetensors"), load_file("expected/model.safetensors"), rtol=0, atol=0)
    with pytest.raises(bd.ModelError, match="for a base of 8 bits"):
        bd.quantize(bd.load("adapter"))


def test_adapters_on_adapters_and_a_head_come_back():
    first = tuned(
        bd.lora(bd.load(write_recorded("m", "RobertaForSequenceClassification")), rank=2, targets=["query", "out_proj"])
    )
    first.export("first", format="peft")
    settings = json.loads(Path("first/adapter_config.json").read_text())
    assert (settings["task_type"], settings["modules_to_save"], settings["lora_alpha"]) == (
        "SEQ_CLS",
        ["classifier"],
        16,
    )
    second = bd.Trainer(bd.lora(bd.load("first"), rank=3, alpha=1, targets=["query", "value"]), LOSS)
    second.parameters = {name: normal(*each.shape) for name, each in second.parameters.items()}
    second.export("second", format="peft")
    expected = second.evaluate(labelled_batch(bd.load("m")))["logits"]
    np.testing.assert_allclose(logits_of(bd.load("second")), expected, atol=1e-5)


def write_modules(folder, *modules):
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (name, settings) in enumerate(modules, 1):
        listed.append({"path": (place := f"{number}_{name}"), "type": f"sentence_transformers.models.{name}"})
        Path(folder, place).mkdir()
        Path(folder, place, "config.json").write_text(json.dumps(settings))
    Path(folder, "modules.json").write_text(json.dumps(listed))


def test_sentence_transformers_modules_are_read_and_written():
    write_recorded("m", "MPNetModel", architectures=["MPNetForMaskedLM"])
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    dense = {
        "in_features": 96,
        "out_features": 5,
        "bias": False,
        "activation_function": "torch.nn.modules.activation.Tanh",
    }
    write_modules("m", ("Pooling", {"pooling_mode": modes}), ("Dense", dense), ("Normalize", {}))
    save_file({"linear.weight": normal(5, 96) / 20}, "m/2_Dense/model.safetensors")
    bd.Trainer(bd.load("m"), bd.MSE("sentence_embedding")).export("out", format="transformers")
    case = recorded()["MPNetModel"]
    batch = batch_for(case["config"], ["input_ids", "attention_mask"])
    for found, hidden, mask in zip(
        bd.Runner(bd.load("out")).run(batch)["sentence_embedding"], case["output"], batch["attention_mask"], strict=True
    ):
        x = hidden[mask != 0]
        pooled = [x[0], x.max(0), x.mean(0), x.sum(0) / len(x) ** 0.5, np.average(x, 0, np.arange(len(x)) + 1), x[-1]]
        expected = np.tanh(normal(5, 96) / 20 @ np.concatenate(pooled))
        np.testing.assert_allclose(found, expected / np.linalg.norm(expected), atol=1e-5)


def test_an_adapter_has_its_own_modules_with_their_weights_and_its_own_width():
    write_recorded("m", "BertModel")
    write_adapter(factors("encoder.layer.0.attention.self.query"), task_type="FEATURE_EXTRACTION")
    write_modules("adapter", ("Pooling", {"pooling_mode": "cls"}), ("Dense", {"in_features": 16, "out_features": 5}))
    dense = {"linear.bias": normal(5), "linear.weight": normal(5, 16)}
    save_file(dense, "adapter/2_Dense/model.safetensors")
    Path("adapter/config_sentence_transformers.json").write_text('{"truncate_dim": 3}')
    trainer = bd.Trainer(
        bd.lora(bd.load("adapter"), rank=2, alpha=2, targets="2_Dense/linear"), bd.MSE("sentence_embedding")
    )
    trainer.parameters = {"2_Dense/linear.lora_A": normal(16, 2), "2_Dense/linear.lora_B": normal(2, 5)}
    trainer.export("out", format="peft")
    dense["linear.weight"] = normal(5, 16) + (normal(16, 2) @ normal(2, 5)).T
    assert_same(load_file("out/2_Dense/model.safetensors"), dense, rtol=1e-5, atol=1e-6)
    assert "Dense" not in Path("out/adapter_config.json").read_text()
    model = bd.load("out")
    found = bd.Runner(model).run(batch_for({}, model.inputs))
    expected = np.tanh(found["last_hidden_state"][:, 0] @ dense["linear.weight"].T + dense["linear.bias"])
    np.testing.assert_allclose(found["sentence_embedding"], expected[:, :3], atol=1e-5)


def test_the_older_switches_of_pooling_and_an_unknown_module():
    write_modules(
        write_recorded("m", "BertModel"), ("Pooling", {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True})
    )
    assert bd.load("m").outputs["sentence_embedding"].shape == ("batch", 32)
    write_modules(write_recorded("other", "BertModel"), ("LSTM", {}))
    with pytest.raises(bd.ModelError, match="LSTM"):
        bd.load("other")
