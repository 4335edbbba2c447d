"""Records what a release promises. Run it with that release installed: python record.py FOLDER

It writes a small file of each stored format, the release's own results from them, and its public interface.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import benday as bd
from benday.cli.demo import small_network
from support.helpers import labelled, perceptron, result_of
from support.releases.interface import describe_interface
from support.releases.uses import USES, network_trainer, steps_on
from support.sample_files import image_model, measurements, write_csv, write_photos
from support.text_models import reviews, save_tokenizer, transformer


def write_files():
    random = np.random.default_rng(0)
    small_network(0).save("network.onnx")
    trainer = network_trainer()
    steps_on(trainer, range(3))
    trainer.save("network.state")

    perceptron(hidden=16, classes=1).save("regressor.onnx")
    measurements(Path("noise.csv"), lambda x: random.normal(size=len(x)))
    arguments = ["--epochs", 30, "--validation", 0.5, "--checkpoint", "regressor.state"]
    result = result_of("train", "regressor.onnx", "noise.csv", *arguments, "-o", "table.onnx", cwd=".")
    assert result["best_step"] < result["steps"], "a resumed run must need the best epoch's file"

    save_tokenizer("tokenizer.json")
    write_csv(Path("reviews.csv"), ["review", "label"], reviews(12))
    job = bd.prepare(transformer(), "reviews.csv", text="review", tokenizer="tokenizer.json")
    bd.finetune(job, "text.onnx", steps=5)
    with tempfile.TemporaryDirectory() as folder:
        photos = write_photos(Path(folder))
        bd.finetune(bd.prepare(image_model(), photos, image_size=8), "image.onnx", steps=5)
        shutil.copy(photos / "red/0.png", "photo.png")

    adapted = bd.lora(perceptron(), rank=2, targets="first")
    adapted.save("adapted.onnx")
    trainer = bd.Trainer(adapted, bd.CrossEntropy("logits"), bd.Adam(lr=0.1))
    trainer.step(labelled())
    trainer.save("adapted.state")

    b = bd.Builder()
    x = b.input("x", np.float32, [8, 8])
    model = b.build(b.op.Exp(x, name="e") @ b.op.Relu(x, name="r"))
    model.prefer_inplace("e", {"ExpInplace": 100})
    model.prefer_inplace("r", {"ReluInplace": 0})
    model.save("priorities.onnx")
    for path in (Path("tokenizer.json"), *Path().glob("*.svg")):
        path.unlink()


def record(folder):
    os.chdir(folder)
    write_files()
    results = {}
    for use in (describe_interface, *USES):
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(shutil.copytree(folder, scratch, dirs_exist_ok=True))
            results[use.__name__] = use()
    (folder / "interface.json").write_text(json.dumps(results.pop("describe_interface"), indent=1) + "\n")
    (folder / "results.json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
