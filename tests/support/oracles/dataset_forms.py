"""Checks that the objects and folders of the real `datasets` library give the batches that their rows do.

Run it with `datasets` installed: PYTHONPATH=tests python tests/support/oracles/dataset_forms.py
"""

import contextlib
import json
import tempfile
from pathlib import Path

import datasets
import numpy as np
from PIL import Image

import benday as bd
from benday.data.finding.finder import find_source
from benday.data.tables.formats import ReadOptions
from support.sample_files import image_model
from support.text_models import reviews, save_tokenizer, transformer


def batches(data, model=transformer, **options):
    options = options or {"task": "classify", "tokenizer": "tokenizer.json"}
    job = bd.prepare(model(), data, **options)
    sides = (job.batches(8, held_out=side) for side in (False, True))
    return job.labels, [[{key: array.tolist() for key, array in batch.items()} for batch in side] for side in sides]


def check_texts():
    rows = [{"text": text, "label": label} for text, label in reviews(40)]
    dataset = datasets.Dataset.from_list(rows).class_encode_column("label")
    dataset.save_to_disk("saved", num_shards=3)
    dataset.to_parquet("rows.parquet")
    reordered = datasets.Dataset.from_list([*rows[::-1], rows[0]]).select(range(39, -1, -1))
    shouting = dataset.map(lambda row: {"text": row["text"].upper()})
    transformed = shouting.with_transform(lambda batch: batch | {"text": [text.lower() for text in batch["text"]]})
    forms = [dataset, dataset.with_format("numpy"), dataset.to_iterable_dataset(), reordered, transformed]
    for form in (*forms, "saved", "rows.parquet"):
        assert batches(form) == batches(rows), form

    splits = datasets.DatasetDict(train=dataset.select(range(30)), validation=dataset.select(range(30, 40)))
    splits.save_to_disk("splits")
    for form in (splits, "splits"):
        assert batches(form) == batches({"train": rows[:30], "validation": rows[30:]}), form


def check_nested_values():
    calls = [[{"name": "add", "arguments": {"a": 1, "b": [2.5]}}], [{"name": "greet", "arguments": {"a": "you"}}]]
    features = datasets.Features(
        {"calls": datasets.List({"name": datasets.Value("string"), "arguments": datasets.Json()})}
    )
    dataset = datasets.Dataset.from_dict({"calls": calls}, features)
    dataset.to_parquet("calls.parquet")
    for form in (dataset, "calls.parquet"):
        table = find_source(form, "train", False, []).table(ReadOptions([], None, [], False))
        assert list(map(json.loads, table.columns[0])) == calls, form


def check_images():
    pixels = np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype=np.uint8)
    for number, label in enumerate("aabb"):
        Path("photos", label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[number]).save(f"photos/{label}/{number}.png")
    dataset = datasets.load_dataset("imagefolder", data_dir="photos", cache_dir="cache")
    dataset.save_to_disk("saved photos")
    for form in (dataset, dataset["train"].to_iterable_dataset(), "saved photos"):
        assert batches(form, image_model, image_size=8) == batches("photos", image_model, image_size=8), form


if __name__ == "__main__":
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        save_tokenizer("tokenizer.json")
        for check in (check_texts, check_nested_values, check_images):
            check()
            print(check.__name__, "passed")
