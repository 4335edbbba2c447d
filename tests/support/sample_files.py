"""Small tables and images, written as users have them."""

import csv
import json
from pathlib import Path

import numpy as np
from PIL import Image

import benday as bd
from support.helpers import normal, parse


def write_csv(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def lines(rows, name="a.jsonl"):
    Path(name).write_text("".join(json.dumps(each) + "\n" for each in rows))
    return name


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def measurements(path, labels):
    x = normal(150, 5)
    return write_csv(
        path,
        ["", *"abcde", "label"],
        [[n, *row, label] for n, (row, label) in enumerate(zip(x, labels(x), strict=True))],
    ), x


def image_model(shape="n,3,h,w"):
    nodes = "c = Conv(x, w) r = Relu(c) p = GlobalAveragePool(r) f = Flatten(p) s = Gemm(f, head) y = Softmax(s)"
    return bd.load(
        parse(f"(float[{shape}] x) => (float[n,7] y) {{ {nodes} }}", w=normal(8, 3, 3, 3) / 5, head=normal(8, 7))
    )


def write_photos(folder):
    random = np.random.default_rng(0)
    for number in range(40):
        pixels = random.integers(0, 100, (10 + number % 3, 12, 3), np.uint8)
        pixels[..., number % 2] += 150
        path = folder / "photos" / ("red", "=green")[number % 2] / f"{number}.{('png', 'JPG', 'bmp')[number % 3]}"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    for clutter in (".DS_Store", "red/Thumbs.db", "red/notes.txt"):
        (folder / "photos" / clutter).write_text("")
    return folder / "photos"
