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
from benday.data.collation.ragged import RaggedRows
from benday.data.processors.text import TextSettings
from benday.ir.arrays import digest_of_arrays
from benday.tasks.jobs.predicting import Prediction
from support.helpers import normal, parse, perceptron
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
        (["a", "b", "('a', 'b')"], "line 3 .* several"),
        ([0, 1, 2, "0,2"], "line 4 .* several"),
        ([0, 1, 2, "0 2"], "line 4 .* several"),
        (["good", "bad", "#VALUE!"], "line 3 .* missing"),
        (["good", "bad", "<NA>"], "line 3 .* missing"),
        ([0, 1, "NAN"], "line 3 .* missing"),
        ([1, 2, -999], "line 3 .* missing"),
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


@pytest.mark.parametrize("form", ["{:.18e}", "{:f}", "{}\u200b"])
def test_whole_numbers_are_classes_however_they_are_written(form):
    assert with_labels([0, 1, 12, *map(form.format, (0, 1, 12))]).labels == ["0", "1", "12"]


@pytest.mark.parametrize("labels", [["1", "3", "5", "3,5"], ["1", "3", "1,3", "1,7"]])
def test_a_decimal_comma_makes_no_list(labels):
    assert (with_labels(labels).labels, with_labels(labels, task="classify").labels) == ([], labels)


@pytest.mark.parametrize(
    ("labels", "note"),
    [
        ("aaAb", "{'A': 'a'}"),
        (["good", "bad", "NA"], "['NA'] are read as"),
        ([0, 1] * 15 + ["label"], "['label'] have"),
    ],
)
def test_a_doubtful_label_gets_a_note(labels, note):
    assert note in " ".join(with_labels(labels, class_weights=False).notes)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("name,a,label\n" + "x,2,0.5\n" * 5 + "Total,10,2.5\n", "line 7 .* total"),
        ("a,label\n1,0\n2,1\nlabel,a\n1,0\n", "Line 4 .* another order"),
        ('{"a": 1, "a": 2, "label": 0}', "Line 1 .* distinct keys"),
    ],
)
def test_a_row_that_is_no_example_is_refused(content, cause):
    Path("a.txt").write_text(content)
    with pytest.raises(bd.InputError, match=cause):
        bd.prepare(perceptron(inputs=1), "a.txt")


def test_a_row_of_numbers_is_never_taken_for_a_header():
    Path("a.csv").write_text("0,1\n0,1\n1,0\n")
    assert len(next(bd.prepare(perceptron(inputs=1), "a.csv", label="1").batches(9))["x"]) == 2
    Path("a.csv").write_text("first,5\nsecond,6\n")
    with pytest.raises(bd.InputError, match="Add a header row"):
        bd.predict(perceptron(inputs=1), "a.csv")


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", 'text\nfun\n""\n\ntext\n', ["fun", "", "text"]),
        ("a.jsonl", '{"text": "fun"}\n{"text": null}\n', ["fun", ""]),
        ("a.txt", "id\tText\n1\tfun\n", ["fun"]),
        ("a.txt", '{"text": "fun"}\n', ["fun"]),
        ("a.txt", "fun, text, film\ntext\n", ["fun, text, film", "text"]),
    ],
)
def test_each_example_gets_a_prediction(name, content, texts):
    Path(name).write_text(content)
    shown = Prediction(with_texts({"text": "the"}).model, name, None)._shown
    assert list(shown.get("text") or shown["Text"]) == texts


def test_predict_warns_of_what_it_left_out_and_loses_no_column():
    Path("a.csv").write_text("a,b,c,d,e,input_prediction,prediction\n1,2,3,4,5,old,new\n")
    with pytest.warns(UserWarning, match="Left out the columns"):
        assert list(bd.predict(perceptron(), "a.csv").values())[5:7] == [["old"], ["new"]]


@pytest.mark.parametrize(
    ("held_out", "task", "cause"),
    [
        ({"x": normal(4, 5)}, None, "no array 'labels'"),
        ({"x": normal(4, 6), "labels": normal(4, 3)}, None, "'x' has rows of size 6"),
        ({"x": normal(4, 5), "labels": normal(4)}, "regress", "'labels' has rows of size 1"),
        ({"x": normal(4, 5), "labels": 1}, "regress", "a single number"),
    ],
)
def test_held_out_arrays_are_like_those_of_training(held_out, task, cause):
    np.savez("a.npz", x=normal(4, 5), labels=normal(4, 3)), np.savez("b.npz", **held_out)
    with pytest.raises(bd.InputError, match=cause):
        bd.prepare(perceptron(classes=1 if task else 3), "a.npz", validation="b.npz", task=task)


def test_padding_with_no_mask_gets_a_note():
    np.savez("a.npz", input_ids=[[2, 5, 0, 0], [2, 5, 6, 3]], labels=[0, 1])
    assert "no 'attention_mask'" in bd.prepare(transformer(), "a.npz", task="classify").notes[0]


def test_rows_that_fill_a_fixed_batch_are_not_scored():
    model = bd.load(parse("(float[4,2] x) => (float[4,1] y) { y = MatMul(x, w) }", w=normal(2, 1)))
    np.savez("a.npz", x=normal(7, 2), labels=np.arange(7.0))
    result = bd.finetune(bd.prepare(model, "a.npz", task="regress", validation="a.npz"), "out.onnx", steps=1)
    errors = bd.predict("out.onnx", "a.npz")["prediction"] - np.arange(7)
    assert result["validation"]["loss"] == pytest.approx(np.mean(errors**2), rel=1e-5)


def test_another_column_settles_the_decimal_mark():
    Path("a.csv").write_text("a;label\n0,5;12.500\n1;3.000\n")
    job = bd.prepare(perceptron(inputs=1), "a.csv", task="regress")
    assert sorted(next(job.batches(2))["labels"].ravel()) == [3000, 12500]


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ({"text": "the", "text_pair": "film"}, {"task": "lm"}, "'text_pair' beside 'text'"),
        ({"Sentence1": "the", "Sentence2": "film"}, {"text": "sentence1"}, "'Sentence2' beside"),
        ({"premise": "the", "hypothesis": "film"}, {"text": "hypothesis"}, "'premise' beside"),
        ({"prompt": "the", "completion": "film"}, {"text": "prompt", "task": "lm"}, "'completion' beside"),
        ({"text": "the", "reply": "film"}, {"label": "reply", "task": "lm"}, "no use for `label`"),
        ({"text": [{"role": "user", "content": "the"}]}, {"task": "lm"}, "such as a chat"),
        ({"text": "[{'role': 'user', 'content': 'the'}]"}, {"task": "lm"}, "such as a chat"),
        ({"text": ["the", "film"]}, {}, "a list"),
        ({"text": "the", "text.1": "film"}, {}, "'text.1' beside"),
        ({"text": float("nan")}, {}, "a missing text"),
    ],
)
def test_part_of_an_example_is_refused(row, options, cause):
    with pytest.raises(bd.InputError, match=cause):
        with_texts(row, **options)


def test_what_is_left_unread_gets_a_note():
    notes = " ".join(with_texts({"text": "the", "id": 1, "title": "film"}, image_size=8).notes)
    assert ("not ['title']" in notes, "no use for image_size." in notes) == (True, True)
    np.savez("a.npz", x=normal(4, 5), labels=np.arange(4) % 3, weights=np.ones(4))
    assert "['weights']" in bd.prepare(perceptron(), "a.npz").notes[0]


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
        (lambda: Path("set/c").mkdir(), "set/c.* no examples"),
        (lambda: Path("set/c").symlink_to("gone"), "set/c.* no examples"),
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
        ("f4", "tif", 1.02),
        ("f4", "tif", 0.001),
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


def test_splits_are_not_classes():
    pictures({name: np.zeros((8, 8), np.uint8) for name in ("Training/a", "Training/b", "Testing/a", "unsorted")})
    job = bd.prepare(image_model(), "set", image_size=8)
    assert (job.labels, "Left out: Testing, unsorted" in " ".join(job.notes)) == (["a", "b"], True)
    with pytest.raises(bd.InputError, match="splits, not classes"):
        bd.prepare(image_model(), pictures(dict.fromkeys(("train", "test"), np.zeros((8, 8), np.uint8)), folder="flat"))


def test_thumbnails_are_left_out_and_further_pages_noted():
    pictures({name: np.zeros((8, 8), np.uint8) for name in ("car", "train", "train/@eaDir")})
    Image.new("L", (8, 8)).save("set/car/1.tif", save_all=True, append_images=[Image.new("L", (8, 8), 9)])
    notes = " ".join(bd.prepare(image_model(), "set", image_size=8).notes)
    assert ("car (2), train (1)" in notes, "first frame or page" in notes) == (True, True)


def test_white_on_nothing_is_refused():
    pictures({"a": np.dstack([np.full((8, 8), 255), 255 * np.eye(8)]).astype(np.uint8)})
    with pytest.raises(bd.InputError, match="needs a background"):
        bd.predict(image_model(), "set/a/0.png")


def test_later_images_are_read_on_the_scale_of_the_first():
    def pixels(model, folder):
        return next(bd.prepare(model, "plain", validation=folder).batches(2, held_out=True))["x"]

    levels = {"a": np.eye(8) * 255, "b": np.eye(8) * 51}
    for folder, dtype, scale in (("plain", "u1", 1), ("dim", "u2", 4095 / 255), ("full", "u2", 257)):
        pictures({name: (each * scale).round().astype(dtype) for name, each in levels.items()}, folder=folder)
    plain, dim, full = (bd.prepare(image_model(), each, image_size=8).model for each in ("plain", "dim", "full"))
    np.testing.assert_allclose(pixels(plain, "dim"), pixels(plain, "plain"), atol=2e-3)
    assert "65535 as white" in Prediction(full, "dim", None).notes[0]
    with pytest.raises(bd.InputError, match=r"4095 as white\. Save them on the scale"):
        Prediction(dim, "full", None)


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
    rows = [[*map(float, row.round(2)), number % 3] for number, row in enumerate(normal(6000, 5, dtype=float))]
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "task"), [("a,{odd}", None), ("fun,{share:.2f}", None), ("fun,{odd}", "lm")], ids=["class", "amount", "lm"]
)
def test_so_do_rows_of_a_few_bytes(row, task):
    peaks = []
    for count in (20, 20, 30_000):  # the first pays for imports, and the second shows what any file takes
        Path("a.csv").write_text("\n".join(["text,label", *(row.format(odd=n % 2, share=n / 7) for n in range(count))]))
        model = transformer(causal=task == "lm")
        tracemalloc.start()
        bd.prepare(model, "a.csv", task=task, tokenizer="tokenizer.json")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 10 * Path("a.csv").stat().st_size


def test_packed_rows_come_back_as_they_were():
    rows = [np.arange(n % 4, dtype="i4") * 40_000 for n in range(255)]
    packed = RaggedRows.of(rows)
    assert digest_of_arrays(packed) == digest_of_arrays(rows)
    assert packed[np.arange(250, 255)][np.array([4, 1])].lengths.tolist() == [2, 3]
    assert packed[254].tolist() == [0, 40_000]


@pytest.mark.parametrize("keep_end", [False, True])
def test_a_long_text_gives_the_tokens_that_it_would_give_whole(keep_end, monkeypatch):
    text = " ".join(np.random.default_rng(0).choice(WORDS[5:], 3000))
    settings = TextSettings(Path("tokenizer.json").read_text(), 12)
    (found,), cut = settings.rows([text], keep_end)
    monkeypatch.setattr("benday.data.processors.text.CHARACTERS_PER_TOKEN", len(text))
    assert (found.tolist(), cut) == (settings.rows([text], keep_end)[0][0].tolist(), 1)
