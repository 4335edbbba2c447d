"""Tokens and pixels follow the model's own files."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import benday as bd
from support import SUPPORT
from support.helpers import normal, parse
from support.sample_files import image_model, write_csv
from support.text_models import write_tokenizer

WORDS = [
    "!",
    "<s>",
    "<pad>",
    "</s>",
    "<unk>",
    "[PAD]",
    "[MASK]",
    "<|endoftext|>",
    "a",
    "b",
    "<mask>",
    "<stop>",
    "<gap>",
]
RECORDING = runpy.run_path(SUPPORT / "recorded" / "record_pixels.py")
RECORDED = np.load(SUPPORT / "recorded" / "pixels.npz")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def first_batch(task, texts=("a b a", "b"), template="$A", **files):
    write_tokenizer("tokenizer.json", WORDS, [*WORDS[1:5], *WORDS[-3:]], "<unk>", template)
    for name, content in files.items():
        Path(f"{name}.json").write_text(json.dumps(content))
    inputs = ", ".join(
        f"int64[n,t] {each}" for each in ("input_ids", "attention_mask", "position_ids", "token_type_ids")
    )
    model = parse(f"({inputs}) => (float[n,t,4] hidden) {{ hidden = Gather(table, input_ids) }}", table=normal(13, 4))
    bd.load(model).save("m.onnx")
    write_csv(Path("a.csv"), ["text", "label"], zip(texts, "xy", strict=True))
    job = bd.prepare("m.onnx", "a.csv", task=task, validation=0, max_length=5 if len(texts[0]) < 99 else 500)
    job.model.save(Path("elsewhere.onnx"))
    for name in files:  # the model keeps what they said
        Path(f"{name}.json").unlink()
    batch = next(bd.prepare("elsewhere.onnx", "a.csv", validation=0).batches(2))
    order = np.argsort(-batch["attention_mask"].sum(1))
    return {name: array[order] for name, array in batch.items()}


def spelled(ids):
    return " ".join(WORDS[each] for each in ids)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, "b </s> <pad> <pad>"),
        ({"tokenizer_config": {"eos_token": "<stop>", "pad_token": {"content": "<gap>"}}}, "b <stop> <gap> <gap>"),
        ({"special_tokens_map": {"eos_token": "<stop>"}}, "b <stop> <pad> <pad>"),
        ({"config": {"eos_token_id": [11, 3], "pad_token_id": -1}}, "b <stop> <pad> <pad>"),
        ({"config": {"pad_token_id": 11}, "tokenizer_config": {"pad_token": "<gap>"}}, "b </s> <stop> <stop>"),
    ],
)
def test_the_end_and_the_padding(files, expected):
    assert spelled(first_batch("lm", **files)["input_ids"][1]) == expected


@pytest.mark.parametrize(("config", "expected"), [({}, "<mask>"), ({"mask_token": "<gap>"}, "<gap>")])
def test_the_mask(config, expected):
    batch = first_batch("masked-lm", ("a b " * 200, "b"), tokenizer_config=config)
    assert WORDS[np.bincount(batch["input_ids"][batch["labels"] != -100]).argmax()] == expected


def test_the_sides_and_the_types():
    sides = {"padding_side": "left", "truncation_side": "left"}
    batch = first_batch("classify", ("b b a b a", "b"), "$A:1 </s>:1 <s>:2", tokenizer_config=sides)
    assert list(map(spelled, batch["input_ids"])) == ["a b a </s> <s>", "<pad> <pad> b </s> <s>"]
    assert batch["attention_mask"][1].tolist() == [0, 0, 1, 1, 1]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 3, 4], [0, 0, 0, 1, 2]]
    assert batch["token_type_ids"][0].tolist() == [1, 1, 1, 1, 2]


def pixels_under(settings, name="preprocessor_config.json"):
    Path(name).write_text(json.dumps(settings))
    image_model().save("m.onnx")
    for label in "ab":
        Path("set", label).mkdir(parents=True)
        RECORDING["picture"]().save(f"set/{label}/0.png")
    return next(bd.prepare("m.onnx", "set").batches(1))["x"][0]


@pytest.mark.parametrize("case", RECORDING["CASES"])
def test_pixels_are_those_of_transformers(case):
    found = pixels_under(RECORDING["CASES"][case])
    assert list(found.shape) == RECORDED[f"{case} shape"].tolist()
    np.testing.assert_allclose(RECORDING["sampled"](found), RECORDED[case], atol=1e-5)


@pytest.mark.parametrize("case", RECORDING["TIMM_CASES"])
def test_pixels_are_those_of_timm(case):
    found = pixels_under({"pretrained_cfg": RECORDING["TIMM_CASES"][case]}, "config.json")
    assert list(found.shape) == RECORDED[f"{case} shape"].tolist()
    np.testing.assert_allclose(RECORDING["sampled"](found), RECORDED[case], atol=1e-5)


def test_a_whole_processors_file_is_read():
    found = pixels_under({"image_processor": RECORDING["CASES"]["Siglip"]}, "processor_config.json")
    np.testing.assert_allclose(RECORDING["sampled"](found), RECORDED["Siglip"], atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"image_processor_type": "DonutImageProcessor"}, "DonutImageProcessor"),
        ({"image_processor_type": "ViTImageProcessor", "do_pad": True}, "do_pad"),
        ({"image_processor_type": "CLIPImageProcessor", "do_center_crop": False}, "shortest_edge"),
        ({"image_processor_type": "LevitImageProcessor", "do_center_crop": False}, "shortest_edge"),
        ({"image_processor_type": "PoolFormerImageProcessor", "do_center_crop": False}, "shortest_edge"),
        ({"image_processor_type": "SiglipImageProcessor", "size": 64}, "shortest_edge"),
        ({"size": {"shortest_edge": 8, "longest_edge": 9}}, "longest_edge"),
        ({"do_resize": False}, "do_resize"),
    ],
)
def test_image_settings_that_are_not_understood_are_named(settings, name):
    with pytest.raises(bd.InputError, match=name):
        pixels_under(settings)


def test_timms_older_configs_have_their_image_settings_at_the_top(photos):
    image_model("n,3,h,w").save("m.onnx")
    Path("config.json").write_text(json.dumps({"architecture": "resnet18", "input_size": [3, 12, 12]}))
    assert {each.shape[2:] for each in next(bd.prepare("m.onnx", photos).batches(2)).values()} == {(12, 12), ()}
