"""The same rows give the same batches, in whichever form they come."""

import datetime
import gzip
import io
import json
import os
import shlex
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import benday as bd
from support.helpers import command, normal, perceptron
from support.sample_files import image_model, write_csv
from support.text_models import reviews, save_tokenizer, transformer

RECORDS = [{"text": text, "label": label} for text, label in reviews(24)]
OTHERS = [{"text": text, "label": label} for text, label in reviews(6, seed=1)]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tokenizer("tokenizer.json")


def prepared(data, **options):
    return bd.prepare(transformer(), data, **{"task": "classify", "tokenizer": "tokenizer.json"} | options)


def contents(job):
    """The job's classes, and its batches for training and for validation."""
    batches = (job.batches(8, held_out=side) for side in (False, True))
    return job.labels, [[{key: array.tolist() for key, array in batch.items()} for batch in side] for side in batches]


def write(name, records):
    """Save records in the format that the name says, with the library that a user would take."""
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    frame = pd.DataFrame(records)
    writers = {
        ".csv": lambda: frame.to_csv(path, index=False),
        ".gz": lambda: path.write_bytes(gzip.compress(frame.to_json(orient="records", lines=True).encode())),
        ".jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        ".parquet": lambda: frame.to_parquet(path, row_group_size=5),
        ".feather": lambda: frame.to_feather(path),
        ".xlsx": lambda: frame.to_excel(path),
    }
    writers[path.suffix]()
    return name


def with_features(table, **features):
    return table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})


def save_to_disk(folder, table):
    """Lay a folder out as `datasets` does, with a stale cache file beside the data."""
    Path(folder).mkdir(parents=True)
    for name in ("data-00000-of-00001.arrow", "cache-0f3a.arrow"):
        with pa.ipc.new_stream(f"{folder}/{name}", table.schema) as stream:
            stream.write_table(table)
    Path(folder, "state.json").write_text(json.dumps({"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}))
    Path(folder, "dataset_info.json").write_text("{}")
    return folder


def in_parts(pattern):
    return [write(pattern.format(number + 1), RECORDS[2 * number : 2 * number + 2]) for number in range(12)]


def as_pandas_json(orient):
    pd.DataFrame(RECORDS).to_json("a.json", orient=orient, indent=2)
    return "a.json"


def in_other_orders():
    return [
        write("a.csv", RECORDS[:9]),
        write("b.csv", [{"Label": row["label"], "text": row["text"]} for row in RECORDS[9:]]),
    ]


def untidy_workbook():
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet, hidden = book.create_sheet("Reviews"), book.create_sheet("Old")
    hidden.sheet_state = "hidden"
    hidden.append(["text", "label"]), hidden.append(["old", "good"])
    sheet.append(["Our reviews", datetime.date(2026, 1, 2)]), sheet.append([]), sheet.append([None, " Text", "LABEL"])
    for row in RECORDS:
        sheet.append([None, row["text"] + " ", row["label"]]), sheet.append([])
    book.save("a.xlsx")
    return "a.xlsx"


def numbered_classes():
    table = pa.table({"text": [row["text"] for row in RECORDS], "label": [row["label"] == "good" for row in RECORDS]})
    table = table.cast(pa.schema([("text", pa.large_string()), ("label", pa.int64())]))
    return with_features(table, label={"_type": "ClassLabel", "names": ["bad", "good"]})


FORMS = {
    **{name: lambda name=name: write(name, RECORDS) for name in ["a.jsonl.gz", "a.parquet", "a.feather", "a.xlsx"]},
    **{orient: lambda orient=orient: as_pandas_json(orient) for orient in ("columns", "index", "split", "table")},
    "untidy workbook": untidy_workbook,
    "several files": lambda: in_parts("part{}.jsonl"),
    "columns in another order": in_other_orders,
    "pattern": lambda: in_parts("all/part{}.csv") and "all/*.csv",
    "folder": lambda: in_parts("all/part{}.parquet") and Path("all"),
    "folder with one split": lambda: in_parts("all/data/train-{:05}-of-00012.parquet") and "all",
    "saved by datasets": lambda: save_to_disk("saved", numbered_classes()),
    "list of dicts": lambda: RECORDS,
    "generator": lambda: (row for row in RECORDS),
    "dict of columns": lambda: {
        "text": [row["text"] for row in RECORDS],
        "label": np.array([row["label"] for row in RECORDS]),
    },
    "DataFrame": lambda: pd.DataFrame(RECORDS, index=range(99, 75, -1)).astype({"label": "category"}),
    "Arrow table": numbered_classes,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_batches(form):
    assert contents(prepared(FORMS[form]())) == contents(prepared(write("plain.csv", RECORDS)))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="It needs a pipe with a name.")
def test_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, Path(write("plain.csv", RECORDS)).read_bytes()), os.close(writing)
    assert contents(prepared(f"/dev/fd/{reading}")) == contents(prepared(RECORDS))
    os.close(reading)


def folder_of(**splits):
    for name, records in splits.items():
        write(f"set/{name}", records)
    return "set"


def saved_dict():
    for name, records in (("train", RECORDS), ("validation", OTHERS), ("unsupervised", OTHERS[:2])):
        save_to_disk(f"set/{name}", pa.Table.from_pylist(records))
    Path("set/dataset_dict.json").write_text('{"splits": ["train", "validation", "unsupervised"]}')
    return "set"


def with_card(card):
    folder_of(**{"x/first.csv": RECORDS, "x/second.csv": OTHERS, "y/first.csv": OTHERS[:4]})
    Path("set/README.md").write_text(f"---\nconfigs:\n{card}---\nText")
    return "set"


SUBSETS = """- config_name: other
  data_files: y/*
- config_name: main
  data_files:
  - {split: train, path: x/first*}
  - {split: validation, path: [x/second.csv]}
"""
SPLITS = {
    "files": lambda: folder_of(
        **{"train.csv": RECORDS, "dev.csv": OTHERS, "test.csv": OTHERS[:2], "notes.csv": OTHERS}
    ),
    "folders": lambda: folder_of(**{"Train/a.jsonl": RECORDS[:5], "Train/b.jsonl": RECORDS[5:], "val/a.jsonl": OTHERS}),
    "prefixed": lambda: folder_of(**{"imdb_train.parquet": RECORDS, "imdb_valid.parquet": OTHERS}),
    "saved by datasets": saved_dict,
    "default subset": lambda: with_card(SUBSETS + "  default: true\n"),
    "named subset": lambda: with_card(SUBSETS) + "/main",
    "dict": lambda: {"train": pd.DataFrame(RECORDS), "validation": OTHERS},
}


@pytest.mark.parametrize("form", SPLITS)
def test_the_splits_train_and_validate(form):
    data = SPLITS[form]()
    assert contents(prepared(data)) == contents(prepared(RECORDS, validation=OTHERS))
    assert contents(prepared(data, validation=0)) == contents(prepared(RECORDS, validation=0))
    assert contents(prepared(RECORDS, validation=data)) == contents(prepared(RECORDS, validation=OTHERS))


def test_a_test_split_never_chooses_the_weights_but_is_what_is_scored():
    job = prepared(folder := folder_of(**{"train.csv": RECORDS, "test.csv": OTHERS}))
    assert contents(job) == contents(prepared(RECORDS))
    assert "Left out: test" in " ".join(job.notes)
    assert contents(prepared("set/test", validation=0)) == contents(prepared(OTHERS, validation=0))
    with pytest.warns(UserWarning, match="The split test is read"):
        assert bd.predict(job.model, folder)["text"] == [row["text"] for row in OTHERS]
        assert bd.evaluate(job.model, folder) == bd.evaluate(job.model, pd.DataFrame(OTHERS))


def test_a_folder_of_documents_has_no_splits():
    names = ["a/dog training.txt", "a/notes.md", "b/blood test.txt", "b/c.txt", "z.txt"]
    for name in (*names, "LICENSE", "scan.pdf"):
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_text("the film was " + "fun " * len(name))
    forms = "set", "set/**/*.[tm][xd]*", [f"set/{name}" for name in names]
    jobs = [
        bd.prepare(transformer(causal=True), data, task="lm", tokenizer="tokenizer.json", validation=0)
        for data in forms
    ]
    assert contents(jobs[0]) == contents(jobs[1]) == contents(jobs[2])
    assert sorted(next(jobs[0].batches(9))["attention_mask"].sum(1)) == sorted(len(name) + 5 for name in names)
    assert "Left out 1 other files of 'set', such as 'scan.pdf'." in jobs[0].notes


def test_a_list_of_files_is_never_learned_as_their_names():
    names = ["docs/a.md", "docs/b/README.md", "docs/c.log"]
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("the film was fun")

    def tokens(data):
        job = bd.prepare(transformer(causal=True), data, task="lm", tokenizer="tokenizer.json", validation=0)
        return contents(job)

    assert tokens(names[:2]) == tokens(["the film was fun"] * 2)
    assert tokens([Path(names[2])]) == tokens([Path("docs/b/README.md")]) == tokens(["the film was fun"])
    for data in (Path().glob("docs/*.md"), set(names), names[2:], ["docs"], ["docs/*.log"], pd.Series(names)):
        with pytest.raises(bd.InputError, match="names a file or folder"):
            tokens(data)
    assert tokens({"text": names[2:]}) != tokens(["the film was fun"])
    job = bd.prepare(transformer(causal=True), "docs", task="lm", tokenizer="tokenizer.json")
    assert "Left out 2 other files of 'docs', such as 'b/README.md'." in job.notes


def test_a_second_file_after_validation_is_not_trained_on():
    done = command("train", "m.onnx", write("a.csv", RECORDS), "--validation", write("b.csv", OTHERS), "c.csv")
    assert done.returncode == 2 and "'c.csv' would be training data" in done.stderr


def two_sheets():
    with pd.ExcelWriter("a.xlsx") as book:
        for name in ("2025", "2026"):
            pd.DataFrame(RECORDS).to_excel(book, sheet_name=name)
    return "a.xlsx"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: folder_of(**{"a/train.csv": RECORDS, "b/train.csv": OTHERS}), "several .* set/a/train"),
        (lambda: folder_of(**{"train_sft.csv": RECORDS, "train_gen.csv": OTHERS}), "train_gen, train_sft, and several"),
        (lambda: folder_of(**{"dev.csv": RECORDS, "test.csv": OTHERS}), "none that is named train"),
        (lambda: folder_of(**{"train.csv": RECORDS, "train.parquet": RECORDS}), "several formats"),
        (lambda: folder_of(**{"en/a.csv": RECORDS, "fr/a.csv": OTHERS}), "folders en, fr. Choose one, as in set/en"),
        (lambda: folder_of(**{"train-00000-of-00002.csv": RECORDS}), "1 of the 2 files"),
        (lambda: folder_of(**{"train.csv": RECORDS, "test.csv": OTHERS}) + "/*.csv", "different splits"),
        (lambda: folder_of(**{"train/a.csv": RECORDS, "dev/a.csv": OTHERS}) + "/*/*", "different splits"),
        (lambda: with_card(SUBSETS), "subsets other, main"),
        (lambda: [write("a.csv", RECORDS), "a.csv"], "named twice"),
        (lambda: [write("a.csv", RECORDS), "b.csv"], "'b.csv' cannot be read"),
        (lambda: [write("a.csv", RECORDS), write("b.csv", [OTHERS[0] | {"id": 1}])], "'b.csv' has the columns"),
        (lambda: [write("a.csv", RECORDS), write("b.csv", [*OTHERS, {"text": "fun"}])], "line 8 of 'b.csv'.* empty"),
        (lambda: write("a.parquet", [*OTHERS, {"text": "fun"}]), "row 7 of 'a.parquet'.* empty"),
        (lambda: pd.DataFrame([*OTHERS, {"label": "bad"}]), "row 7 of the DataFrame.* 'text' is empty"),
        (lambda: [{"text": b"fun", "label": label} for label in "ab"], "binary data"),
        (lambda: [{"text": "fun", "label": object()}], "holds a object"),
        (lambda: RECORDS[0], "is a str. Give a list of values"),
        (lambda: [RECORDS[0] | {"counts": {np.int64(1): 2}}], "cannot be read: keys"),
        (lambda: {"train": ["a.csv"]}, "'train' names files"),
        (lambda: {"train": Path("a.csv")}, "'train' names files"),
        (lambda: {"train": None}, "'train' is a NoneType"),
        (list, "no rows"),
        (lambda: 3, "Give a path, a list of dicts"),
        (lambda: "owner/name", "hf://datasets/owner/name"),
        (two_sheets, "several sheets"),
    ],
)
def test_unclear_or_faulty_data_is_refused(make, message):
    with pytest.raises(bd.InputError, match=message):
        prepared(make())


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_the_error_for_other_column_names_shows_a_command_that_works(name):
    transformer().save("m.onnx")
    write(name, [{"id": number, "Review": row["text"], "the mood": row["label"]} for number, row in enumerate(RECORDS)])
    *_, shown = command("train", "m.onnx", name, "--steps", "1").stderr.splitlines()
    assert shlex.split(shown)[-4:] == ["--text", "Review", "--label", "the mood"]
    assert contents(prepared(name, text="Review", label="the mood")) == contents(prepared(RECORDS))


def test_a_missing_extra_says_what_to_install(monkeypatch):
    path = write("a.parquet", RECORDS)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(bd.InputError, match=r"benday\[data\]"):
        prepared(path)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_a_dotted_name_reaches_into_objects_and_lists(name):
    nested = [{"review": {"body": {"en": row["text"]}, "stars": 1}, "votes": [row["label"], "x"]} for row in RECORDS]
    nested = [{key: json.dumps(value) for key, value in row.items()} for row in nested] if "csv" in name else nested
    job = prepared(write(name, nested), text="review.body.en", label="votes.0")
    assert contents(job) == contents(prepared(RECORDS))
    assert "review.stars" in " ".join(job.notes)
    assert bd.predict(job.model, name)["prediction"] == bd.predict(job.model, RECORDS)["prediction"]
    with pytest.raises(bd.InputError, match=r"no column 'review.body.fr'.*review.body.en"):
        prepared(name, text="review.body.fr", label="votes.0")


def test_declared_classes_keep_their_order_and_are_numbers_to_regress():
    table = with_features(numbered_classes(), label={"_type": "ClassLabel", "names": ["zero", "one"]})
    pq.write_table(table, "a.parquet")
    assert contents(prepared("a.parquet")) == (["zero", "one"], contents(prepared(RECORDS))[1])
    plain = table.replace_schema_metadata()
    assert contents(prepared("a.parquet", task="regress")) == contents(prepared(plain, task="regress"))
    assert contents(prepared(plain, validation="a.parquet")) == contents(prepared(plain, validation=plain))


@pytest.mark.parametrize("task", ["classify", "regress"])
def test_minus_one_beside_declared_classes_is_no_label(task):
    table = pa.table({"text": ["fun"] * 4, "label": [0, 1, -1, -1]})
    with pytest.raises(bd.InputError, match=r"row 3 .* marks no label"):
        prepared(with_features(table, label={"_type": "ClassLabel", "names": ["bad", "good"]}), task=task)


def test_features_that_are_not_understood_declare_no_classes():
    table = numbered_classes().replace_schema_metadata({"huggingface": '{"info": {"features": null}}'})
    assert prepared(table).labels == ["0", "1"]


def test_declared_tags_get_their_names():
    feature = {"_type": "Sequence", "feature": {"_type": "ClassLabel", "names": ["O", "B-X"]}}
    table = with_features(pa.table({"tokens": [["the", "film"]] * 4, "ner_tags": [[0, 1]] * 4}), ner_tags=feature)
    named = [{"tokens": ["the", "film"], "tags": np.array(["O", "B-X"])}] * 4
    assert contents(prepared(table, task="tag")) == contents(prepared(named, task="tag"))
    Path("one.json").write_text('{"tokens": ["the", "film"], "tags": ["O", "B-X"]}')
    assert contents(prepared("one.json", task="tag")) == contents(prepared(named[:1], task="tag"))


def test_predict_takes_a_list_of_texts_and_run_takes_several_files():
    model, texts = prepared(RECORDS).model, [row["text"] for row in OTHERS]
    expected = bd.predict(model, write("a.csv", [{"text": text} for text in texts]))
    assert bd.predict(model, texts) == bd.predict(model, pd.Series(texts)) == expected
    model.save("m.onnx")
    parts = write("a.parquet", OTHERS[:2]), write("b.parquet", OTHERS[2:])
    assert command("run", "m.onnx", *parts, "-o", "out.csv").returncode == 0
    assert pd.read_csv("out.csv")["prediction"].tolist() == expected["prediction"]
    assert "would replace a file" in command("run", "m.onnx", "*.csv", "-o", "a.csv").stderr


def test_numbers_keep_their_values_beside_texts_with_a_decimal_comma():
    rows = [{"a": 1.234, "label": 0}, {"a": "2,5", "label": 1}]
    for data in (rows, write("a.xlsx", rows)):
        job = bd.prepare(perceptron(inputs=1), data, validation=data)
        np.testing.assert_allclose(next(job.batches(2, held_out=True))["x"].ravel(), [1.234, 2.5])


def test_a_float32_is_spelled_as_it_was_typed():
    frame = pd.DataFrame({"text": np.float32([0.1, 2.7])})
    for data in (frame, write("a.parquet", frame), {"text": frame["text"].to_numpy()}):
        assert bd.predict(prepared(RECORDS).model, data)["text"] == ["0.1", "2.7"]


def test_a_dict_of_arrays_is_read_as_a_npz_file_is():
    np.savez("a.npz", **(arrays := {"x": normal(9, 5), "labels": np.arange(9) % 3}))
    assert contents(bd.prepare(perceptron(), arrays)) == contents(bd.prepare(perceptron(), "a.npz"))


def test_images_inside_tables_and_in_folders_of_splits():
    pixels = np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype=np.uint8)
    rows, stored, listed = [], [], []
    for number, label in enumerate("aabb"):
        image, file = Image.fromarray(pixels[number]), io.BytesIO()
        image.save(file, "PNG")
        for folder in (f"set/train/{label}", f"set/val/{label}", "flat"):
            Path(folder).mkdir(parents=True, exist_ok=True)
            image.save(f"{folder}/{number}.png")
        rows.append({"image": image, "label": label})
        stored.append({"image": {"bytes": file.getvalue(), "path": None}, "label": label})
        listed.append([f"{number}.png", label])
    write_csv(Path("flat/metadata.csv"), ["file_name", "label"], listed)
    expected = contents(bd.prepare(image_model(), "set/train", validation="set/val", image_size=8))
    assert contents(bd.prepare(image_model(), "set", image_size=8)) == expected
    for data in (rows, write("a.parquet", stored), "flat"):
        assert contents(bd.prepare(image_model(), data, validation=data, image_size=8)) == expected


def test_each_table_names_the_images_of_its_own_folder():
    rows, listed = [], []
    for part in ("first", "second"):
        Path("set", part).mkdir(parents=True)
        for label in "ab":
            rows.append({"image": Image.new("RGB", (8, 8), (60 * len(rows), 0, 0)), "label": label})
            rows[-1]["image"].save(f"set/{part}/{label}.png")
            listed.append([f"{part}/{label}.png", label])
        write_csv(Path(f"{part}.csv"), ["file_name", "label"], [[f"set/{name}", label] for name, label in listed[-2:]])
        write_csv(Path("set", part, "list.csv"), ["file_name", "label"], [["a.png", "a"], ["b.png", "b"]])

    def job_of(data):
        return bd.prepare(image_model(), data, validation=0, image_size=8)

    write_csv(Path("set/metadata.csv"), ["file_name", "label"], listed)
    for data in ("set/*/list.csv", ["first.csv", "set/second/list.csv"], "set"):
        assert contents(job_of(data)) == contents(job_of(rows))
    # Folders that are the classes keep their names, whatever the table calls those.
    write_csv(Path("set/metadata.csv"), ["file_name", "label"], [[name, len(name)] for name, _ in listed])
    assert job_of("set").labels == ["first", "second"]


@pytest.mark.parametrize(
    ("task", "column", "error"),
    [("multi-label", "label", "#N/A"), ("classify", "label", "#DIV/0!"), ("classify", "text", "#REF!")],
)
def test_a_workbooks_error_is_refused_only_where_it_is_read(task, column, error):
    beside = write("b.xlsx", [row | {"note": error} for row in RECORDS])
    assert contents(prepared(beside, task=task)) == contents(prepared(RECORDS, task=task))
    with pytest.raises(bd.InputError, match=f"row 26 of 'a.xlsx', the column '{column}' .*{error}"):
        prepared(write("a.xlsx", [*RECORDS, RECORDS[0] | {column: error}]), task=task)


@pytest.mark.parametrize("address", ["lr=1/set", "lr=1/set/*/*"])
def test_the_folders_of_hive_partitions_are_columns(address):
    rows = sorted((row | {"label": f"so {row['label']}/ok"} for row in RECORDS), key=lambda row: row["label"])
    pq.write_to_dataset(pa.Table.from_pylist(rows), "lr=1/set", partition_cols=["label"])
    job = prepared(address)
    assert contents(job) == contents(prepared(rows)) and "'lr'" not in " ".join(job.notes)
    write("lr=1/set/label=__HIVE_DEFAULT_PARTITION__/part.parquet", [{"text": "fun"}])
    with pytest.raises(bd.InputError, match="'label' is empty"):
        prepared(address)


def test_csv_files_may_be_partitioned_too():
    rows = sorted(RECORDS, key=lambda row: row["label"])
    for label in ("bad", "good"):
        write(f"set/label={label}/part.csv", [{"text": row["text"]} for row in rows if row["label"] == label])
    assert contents(prepared("set")) == contents(prepared(rows))


def test_declared_classes_keep_their_order_in_sets():
    feature = {"_type": "Sequence", "feature": {"_type": "ClassLabel", "names": ["sport", "art", "news"]}}
    table = with_features(pa.table({"text": ["fun", "film"], "labels": [[0], [1, 2]]}), labels=feature)
    job = prepared(table, task="multi-label", validation=table)
    assert job.labels == ["sport", "art", "news"]
    assert next(job.batches(2, held_out=True))["labels"].tolist() == [[1, 0, 0], [0, 1, 1]]


def test_a_language_model_learns_no_row_of_weight_zero():
    def for_lm(rows):
        return bd.prepare(transformer(causal=True), rows, task="lm", tokenizer="tokenizer.json")

    rows = [row | {"weight": number % 2, "label": number % 3 == 0} for number, row in enumerate(RECORDS)]
    job = for_lm(rows)
    assert contents(job) == contents(for_lm([{"text": row["text"]} for row in RECORDS[1::2]]))
    assert "12 of the 24 rows" in " ".join(job.notes)
    with pytest.raises(bd.InputError, match=r"'weight' is 0\.5.*write 1 or 0"):
        for_lm([*rows, {"text": "fun", "weight": 0.5}])
