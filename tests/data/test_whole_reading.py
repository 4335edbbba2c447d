"""What a file holds is used rightly, or refused with the cause. It is never half read."""

import json
import struct
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import benday as bd
from benday.data.tokens import TextSettings
from support.helpers import command, normal, perceptron
from support.sample_files import image_model, write_csv
from support.text_models import WORDS, save_tokenizer, transformer

IDS = np.random.default_rng(0).integers(5, 15, (8, 6))


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tokenizer("tokenizer.json")


def lines(rows):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "rows.jsonl"


def with_labels(labels, **options):
    return bd.prepare(perceptron(inputs=1), lines({"a": 1, "label": each} for each in labels), **options)


def with_texts(row, task="classify", **options):
    path = lines(row | {"label": number % 2} for number in range(8))
    return bd.prepare(transformer(causal=task == "lm"), path, task=task, tokenizer="tokenizer.json", **options)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([n / 4 for n in range(9)] + ["NA"], "line 10 .* 'NA', which is not a number"),
        ([n / 4 for n in range(9)] + ["12 kg"], "line 10 .* not a number"),
        ([0, 1, float("nan")], "line 3 .* missing"),
        ([0, 1, "?"], "line 3 .* missing"),
        (["good", "bad", "#N/A"], "line 3 .* missing"),
        ([0, 1, 2, -1], "line 4 .* '-1', .* missing"),
        ([0, 1] * 9 + [-1], "line 19 .* missing"),
        ([0, 1, -100], "line 3 .* missing"),
        ([[0], [0, 1]], "line 1 .* several"),
        (["['a', 'b']", "[]"], "line 1 .* several"),
        (["[0 1]", "[1 0]"], "line 1 .* several"),
        (["news", "sport", "news, sport"], "line 3 .* several"),
    ],
)
def test_what_is_no_class_is_refused(labels, cause):
    with pytest.raises(bd.InputError, match=cause):
        with_labels(labels)


@pytest.mark.parametrize(
    "labels", [[-1, 1], [-1, 0, 1], [-2, -1, 0], ["EU", "NA", "None"], ["[bad]", "[good]"], ["arts, crafts", "sport"]]
)
def test_their_look_alikes_are_classes(labels):
    assert with_labels(labels * 3).labels == list(map(str, labels))


def test_another_column_settles_the_decimal_mark():
    Path("a.csv").write_text("a;label\n0,5;12.500\n1;3.000\n")
    job = bd.prepare(perceptron(inputs=1), "a.csv", task="regress")
    assert sorted(next(job.batches(2))["labels"].ravel()) == [3000, 12500]


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ({"text": "the", "text_pair": "film"}, {}, "'text_pair' beside 'text'"),
        ({"Sentence1": "the", "Sentence2": "film"}, {"text": "sentence1"}, "'Sentence2' beside"),
        ({"premise": "the", "hypothesis": "film"}, {"text": "hypothesis"}, "'premise' beside"),
        ({"prompt": "the", "completion": "film"}, {"text": "prompt", "task": "lm"}, "'completion' beside"),
        ({"text": "the", "reply": "film"}, {"label": "reply", "task": "lm"}, "no use for --label"),
        ({"text": [{"role": "user", "content": "the"}]}, {"task": "lm"}, "such as a chat"),
        ({"text": "[{'role': 'user', 'content': 'the'}]"}, {"task": "lm"}, "such as a chat"),
        ({"text": ["the", "film"]}, {}, "a list"),
    ],
)
def test_part_of_an_example_is_refused(row, options, cause):
    with pytest.raises(bd.InputError, match=cause):
        with_texts(row, **options)


def test_what_is_left_unread_gets_a_note():
    notes = " ".join(with_texts({"text": "the", "id": 1, "title": "the film was great"}, image_size=8).notes)
    assert ("not ['title']" in notes, "no use for --image-size." in notes) == (True, True)
    np.savez("a.npz", x=normal(4, 5), labels=np.arange(4) % 3, weights=np.ones(4))
    assert "['weights']" in bd.prepare(perceptron(), "a.npz").notes[0]


def test_an_option_that_chooses_data_is_given_once():
    done = command("train", "m.onnx", "a.csv", "-o", "out.onnx", "--text", "title", "--text=body")
    assert (done.returncode, "['body', 'title']" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("task", "labels", "cause"),
    [
        ("classify", IDS % 2, "on each token"),
        ("regress", IDS % 2, "for each token"),
        ("lm", np.roll(IDS, -1, 1), "shifted already"),
        ("lm", IDS % 2, "neither the ids"),
        ("lm", IDS[:, 0], "one for each token"),
        ("masked-lm", IDS, "nothing is hidden"),
    ],
)
def test_labels_of_another_task_are_refused(task, labels, cause):
    np.savez("a.npz", input_ids=IDS, labels=labels)
    with pytest.raises(bd.InputError, match=cause):
        bd.prepare(transformer(causal=task == "lm"), "a.npz", task=task)


def pictures(by_class, suffix="png", folder="set"):
    for name, pixels in by_class.items():
        Path(folder, name).mkdir(parents=True)
        Image.fromarray(pixels).save(f"{folder}/{name}/0.{suffix}")
    return folder


def test_folders_that_differ_in_case_are_two_classes():
    folder = pictures({name: np.full((8, 8), ord(name), np.uint8) for name in "aAb"})
    job = bd.prepare(
        image_model(), folder, image_size=8, validation=pictures({"a": np.ones((8, 8), np.uint8)}, folder="v")
    )
    assert job.labels == ["A", "a", "b"]
    assert next(job.batches(1, held_out=True))["labels"] == [1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda: Path("set/a/again").symlink_to(".."), "again.* loop"),
        (lambda: Path("set/a/again").symlink_to("../.."), "again.* loop"),
        (lambda: Path("set/c").mkdir(), "set/c.* no images"),
        (lambda: Path("set/c").symlink_to("gone"), "set/c.* no images"),
    ],
)
def test_a_loop_or_an_empty_class_is_refused(change, cause):
    pictures({name: np.zeros((8, 8), np.uint8) for name in "ab"})
    change()
    with pytest.raises(bd.InputError, match=cause):
        bd.prepare(image_model(), "set")


@pytest.mark.parametrize(
    ("dtype", "suffix", "white"),
    [
        ("f4", "tif", 1),
        ("f4", "tif", 255),
        ("u2", "png", 255),
        ("u2", "png", 4095),
        ("u2", "tif", 65535),
        ("i4", "tif", 255000),
    ],
)
def test_deep_images_give_what_their_8_bit_twins_give(dtype, suffix, white):
    levels = {"a": np.arange(64).reshape(8, 8), "b": 255 - np.arange(64).reshape(8, 8)}
    plain = pictures({name: each.astype(np.uint8) for name, each in levels.items()}, folder="plain")
    deep = pictures({name: (each * white / 255).astype(dtype) for name, each in levels.items()}, suffix)
    twin, job = (bd.prepare(image_model(), each, image_size=8) for each in (plain, deep))
    np.testing.assert_allclose(next(job.batches(2))["x"], next(twin.batches(2))["x"], atol=2e-3)
    dim = [bd.predict(each.model, path)["score_a"] for each, path in ((twin, "plain/a"), (job, "set/a"))]
    np.testing.assert_allclose(*dim, atol=1e-3)  # the model keeps the range that it was tuned with


def test_dim_16_bit_colour_is_refused():
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    parts = (b"IHDR", struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)), (b"IDAT", zlib.compress(b"\0" + b"\0\x99" * 3))
    pictures({name: np.zeros((8, 8), np.uint8) for name in "ab"})
    Path("set/a/1.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*each) for each in (*parts, (b"IEND", b""))))
    with pytest.raises(bd.InputError, match="too dim"):
        bd.prepare(image_model(), "set")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json"])
def test_a_table_takes_less_than_ten_times_its_size(name):
    rows = [[*map(float, row.round(2)), number % 3] for number, row in enumerate(normal(12000, 5, dtype=float))]
    records = [dict(zip([*"abcde", "label"], row, strict=True)) for row in rows]
    write_csv(Path("a.csv"), records[0], rows), Path(lines(records)).rename("a.jsonl")
    Path("a.json").write_text(json.dumps(records))
    bd.prepare(perceptron(), write_csv(Path("first.csv"), records[0], rows[:9]))  # imports, and tables of patterns
    tracemalloc.start()
    job = bd.prepare(perceptron(), name, validation=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * Path(name).stat().st_size
    np.testing.assert_allclose(job._setup.training.arrays["x"], np.array(rows)[:, :5], rtol=1e-6)


@pytest.mark.parametrize("keep_end", [False, True])
def test_a_long_text_gives_the_tokens_that_it_would_give_whole(keep_end, monkeypatch):
    text = " ".join(np.random.default_rng(0).choice(WORDS[5:], 3000))
    settings = TextSettings(Path("tokenizer.json").read_text(), 12)
    (found,), cut = settings.rows([text], keep_end)
    monkeypatch.setattr("benday.data.tokens.CHARACTERS_PER_TOKEN", len(text))
    assert (found.tolist(), cut) == (settings.rows([text], keep_end)[0][0].tolist(), 1)
