"""`benday export` merges and converts with no training."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import benday as bd
from benday.formats.safetensors import read_tensors
from benday.ir.types import BFLOAT16, FLOAT16
from benday.tasks.config.task_config import TaskConfig
from support import SUPPORT
from support.checkpoints import recorded, write_recorded
from support.decoders import edit_json, with_random_adapters, write_decoder
from support.helpers import command, labelled, perceptron, result_of
from support.sample_files import write_csv
from support.text_models import checkpoint, reviews

LOW_PRECISION = {"bfloat16": BFLOAT16, "float16": FLOAT16}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def weights_in(folder, name="model.safetensors"):
    return read_tensors(Path(folder, name))


def assert_same_folders(first, second):
    def contents(folder):
        return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}

    assert contents(first) == contents(second)


def test_an_adapter_is_merged_into_its_base():
    bd.export(with_random_adapters(bd.load(write_decoder("m"))), "adapter", format="peft")
    assert result_of("export", "adapter", "-o", "merged", cwd=".") == {
        "output": "merged",
        "format": "transformers",
        "dtype": "float32",
    }
    base, adapter = weights_in("m"), weights_in("adapter", "adapter_model.safetensors")
    down, up = (adapter[f"base_model.model.model.layers.1.mlp.up_proj.lora_{side}.weight"] for side in "AB")
    name = "model.layers.1.mlp.up_proj.weight"
    np.testing.assert_allclose(weights_in("merged")[name], base[name] + 1.5 * up @ down, atol=1e-6)
    assert Path("merged/tokenizer.json").read_bytes() == Path("m/tokenizer.json").read_bytes()


@pytest.mark.parametrize("dtype", LOW_PRECISION)
@pytest.mark.parametrize(("format", "file"), [("transformers", "model"), ("peft", "adapter_model")])
def test_a_folder_has_16_bits_if_asked(format, file, dtype):
    model = with_random_adapters(bd.load(write_decoder("m")))
    bd.export(model, "wide", format=format)
    bd.export(model, "narrow", format=format, dtype=dtype)
    narrow = weights_in("narrow", f"{file}.safetensors")
    for name, array in weights_in("wide", f"{file}.safetensors").items():
        assert narrow[name].dtype == LOW_PRECISION[dtype]
        np.testing.assert_array_equal(narrow[name], array.astype(LOW_PRECISION[dtype]))
    if format == "transformers":
        assert json.loads(Path("narrow/config.json").read_text())["dtype"] == dtype
    bd.load("narrow")


@pytest.mark.parametrize("dtype", LOW_PRECISION)
def test_an_onnx_file_stores_16_bits_and_still_computes_and_trains_in_float32(dtype):
    model, batch = perceptron(), labelled()
    bd.Trainer(model, bd.CrossEntropy("logits"), bd.SGD(lr=0.1)).export("narrow.onnx", dtype=dtype)
    onnx.checker.check_model("narrow.onnx", full_check=True)
    stored = onnx.load("narrow.onnx").graph.initializer
    assert {onnx.numpy_helper.to_array(tensor).dtype for tensor in stored} == {LOW_PRECISION[dtype]}

    rounded = {name: array.astype(LOW_PRECISION[dtype]).astype(np.float32) for name, array in model.arrays.items()}
    expected = bd.Trainer(model.with_arrays(rounded), bd.CrossEntropy("logits"), bd.SGD(lr=0.1))
    (logits,) = onnxruntime.InferenceSession("narrow.onnx").run(None, {"x": batch["x"]})
    np.testing.assert_allclose(logits, expected.evaluate(batch, ["logits"])["logits"], atol=1e-5)
    loaded = bd.Trainer(bd.load("narrow.onnx"), bd.CrossEntropy("logits"), bd.SGD(lr=0.1))
    for trainer in (expected, loaded):
        trainer.step(batch)
    for name, array in expected.parameters.items():
        np.testing.assert_allclose(loaded.parameters[name], array, atol=1e-6)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(name, marks=() if name in ("BertForMaskedLM", "Dinov2Model") else pytest.mark.slow)
        for name, case in recorded().items()
        if "text_config" not in case["config"]  # an ONNX file holds the text model alone
    ],
)
@pytest.mark.sweep
def test_an_onnx_file_converts_to_the_folder_that_its_model_would_have_written(case):
    bd.export(write_recorded("m", case), "direct")
    bd.export("m", "model.onnx")
    bd.export("model.onnx", "converted")
    assert_same_folders("direct", "converted")


@pytest.mark.parametrize("task", ["classify", "regress", "embed"])
def test_an_onnx_file_keeps_its_task_and_tokenizer_when_it_is_converted(task):
    labels = {"classify": lambda label: label, "regress": len, "embed": lambda label: f"very {label}"}[task]
    columns = ("anchor", "positive") if task == "embed" else ("text", "label")
    rows = [dict(zip(columns, (text, labels(label)), strict=True)) for text, label in reviews(8)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    model = bd.prepare(checkpoint("BertModel"), "rows.jsonl", task=task, validation=0).model
    bd.export(model, "direct")
    bd.export(model, "model.onnx")
    bd.export("model.onnx", "converted")
    assert_same_folders("direct", "converted")
    bd.export("direct", "of_folder.onnx")
    assert TaskConfig.of(bd.load("of_folder.onnx")) == TaskConfig.of(model)


def test_an_onnx_file_of_an_untuned_model_has_its_tokenizer_and_template():
    bd.export(write_decoder("m"), "model.onnx")
    Path("chats.jsonl").write_text(json.dumps({"prompt": "Ping?", "completion": "Pong."}))
    of_folder, of_file = (
        bd.prepare(source, "chats.jsonl", task="chat", validation=0) for source in ("m", "model.onnx")
    )
    np.testing.assert_array_equal(next(of_file.batches(1))["labels"], next(of_folder.batches(1))["labels"])


def test_an_onnx_file_in_16_bits_converts_too():
    bd.export(write_decoder("m"), "model.onnx", dtype="bfloat16")
    bd.export("model.onnx", "converted", dtype="bfloat16")
    bd.export("m", "direct", dtype="bfloat16")
    assert_same_folders("direct", "converted")


def test_an_onnx_file_of_the_first_release_converts():
    shutil.copy(SUPPORT / "releases/4b99e95/writer.onnx", ".")
    expected = json.loads((SUPPORT / "releases/4b99e95/results.json").read_text())["generate_with_an_onnx_file"]
    assert command("export", "writer.onnx", "-o", "writer").returncode == 0
    assert bd.generate("writer", ["the film was"], max_new_tokens=6) == expected


@pytest.mark.slow
def test_an_onnx_file_with_no_record_converts_by_the_config_beside_it():
    """The first release recorded the pretrained model only if that generates."""
    write_csv(Path("reviews.csv"), ["text", "label"], reviews(8))
    model = bd.prepare(checkpoint("BertModel"), "reviews.csv", task="classify", validation=0).model
    bd.export(model, "model.onnx")
    proto = onnx.load("model.onnx")
    onnx.helper.set_model_props(
        proto, {entry.key: entry.value for entry in proto.metadata_props if entry.key != "benday.pretrained"}
    )
    onnx.save(proto, "model.onnx")
    with pytest.raises(bd.ModelError, match=r"put that model's config\.json beside it"):
        bd.export("model.onnx", "converted")
    shutil.copy("m/config.json", ".")
    bd.export("model.onnx", "converted")
    bd.export(model, "direct")
    assert Path("converted/model.safetensors").read_bytes() == Path("direct/model.safetensors").read_bytes()
    assert json.loads(Path("converted/config.json").read_text())["id2label"] == {"0": "bad", "1": "good"}
    edit_json("config.json", hidden_act="relu")
    with pytest.raises(bd.ModelError, match="give other logits"):
        bd.export("model.onnx", "converted")


@pytest.mark.parametrize(
    ("output", "dtype"), [("tuned.gguf", "q4_0"), ("tuned", "bfloat16"), ("tuned.onnx", "float16")]
)
@pytest.mark.slow
def test_a_run_reports_the_validation_loss_of_what_it_wrote(output, dtype):
    write_csv(Path("texts.csv"), ["text"], [[text] for text, _ in reviews(4)])
    job = bd.prepare(write_decoder("m", template=None), "texts.csv", task="lm", validation="texts.csv")
    result = bd.finetune(job, output, dtype=dtype, steps=2, precision="float32")
    assert result["dtype"] == dtype
    assert result["written_loss"] == pytest.approx(bd.evaluate(output, "texts.csv")["loss"], abs=1e-5)
    assert 0 < abs(result["written_loss"] - result["validation"]["loss"]) < 0.2


def test_an_onnx_file_that_is_not_a_pretrained_model_is_refused():
    with pytest.raises(bd.ModelError, match="does not say which pretrained model"):
        bd.export(perceptron(), "folder", format="transformers")
    builder = bd.Builder(bd.load(write_decoder("m")))
    bd.export(builder.build(builder.op.Relu(builder["logits"], name="positive")), "edited.onnx")
    with pytest.raises(bd.ModelError, match="graph has changed"):
        bd.export("edited.onnx", "edited.gguf")


def test_a_file_name_in_the_metadata_cannot_lead_out_of_the_folder():
    bd.export(write_decoder("m"), "model.onnx")
    model = bd.load("model.onnx")
    model.set_metadata(
        "benday.pretrained", model.metadata["benday.pretrained"].replace('"tokenizer.json"', '"../out.json"')
    )
    with pytest.raises(bd.ModelError, match="metadata is damaged"):
        bd.export(model, "folder")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-o out.gguf --format onnx", "is no name for the format 'onnx'"),
        ("-o out.safetensors", "is no name for the format 'transformers'"),
        ("-o out --dtype q8_0", "Give one of float32, bfloat16, float16, or --format gguf"),
        ("-o out.gguf --dtype q2_k", "has no --dtype q2_k"),
        ("-o out --format peft", "this model has none"),
        ("-o out.gguf --format gguf-lora", "this model has none"),
    ],
)
def test_what_cannot_be_written_is_refused(line, message):
    done = command("export", write_decoder("m"), *line.split())
    assert done.returncode == 2
    assert message in done.stderr
    assert [path.name for path in Path().iterdir()] == ["m"]


@pytest.mark.parametrize(
    ("name", "format"), [("tuned", None), ("tuned", "peft"), ("tuned.onnx", None), ("tuned.gguf", None)]
)
def test_a_conversion_does_not_replace_its_input(name, format):
    bd.export(with_random_adapters(bd.load(write_decoder("m"))), name, format=format)
    done = command("export", name, "-o", f"./{name}", "--dtype", "bfloat16")
    assert (done.returncode, "this job needs" in done.stderr) == (2, True)


@pytest.mark.parametrize("output", ["out", "out.onnx", "out.gguf"])
def test_a_weight_beyond_float16_is_refused(output):
    model, name = bd.load(write_decoder("m")), "model.layers.0.mlp.up_proj.weight"
    with pytest.raises(bd.NonFiniteError, match=r"up_proj\.weight.*dtype='bfloat16'"):
        bd.export(model.with_arrays(model.arrays | {name: model.arrays[name] * 1e6}), output, dtype="float16")
    assert [path.name for path in Path().iterdir()] == ["m"]


def test_a_weight_that_is_not_finite_is_not_quantized():
    model, name = bd.load(write_decoder("m")), "model.layers.0.mlp.up_proj.weight"
    with pytest.raises(bd.NonFiniteError, match=r"up_proj\.weight' is not finite"):
        bd.export(model.with_arrays(model.arrays | {name: model.arrays[name] * np.nan}), "out.gguf", dtype="q4_k_m")


def test_a_graph_that_computes_in_another_type_takes_no_dtype():
    with pytest.raises(bd.ModelError, match="in float64"):
        bd.export(perceptron(np.float64), "out.onnx", dtype="float32")
