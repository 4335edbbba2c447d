"""Records what a release promises. Run it with that release installed: python record.py FOLDER

It writes a small file of each stored format, the release's own results from them, and its public interface.
"""

import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import benday as bd
from benday.cli.demo import small_network
from support.checkpoints import write_recorded
from support.exported import Exported
from support.helpers import command, labelled, perceptron, result_of
from support.releases.interface import describe_interface
from support.releases.uses import JOB_WITHOUT_DROPOUT, TEXT_JOB, USES, device_trainer, network_trainer, steps_on
from support.sample_files import image_model, measurements, write_csv, write_photos
from support.text_models import WORDS, reviews, save_tokenizer, transformer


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
    Path("tokenizer.json").unlink()


def write_output_folders():
    write_recorded("encoder", "DistilBertForMaskedLM", pad_token_id=0, dropout=0.1)
    save_tokenizer("encoder/tokenizer.json")
    job = bd.prepare("encoder", "reviews.csv", text="review", lora=2, max_length=9, validation=0)
    for folder, format in {"classifier": "transformers", "adapter": "peft"}.items():
        bd.finetune(job, folder, steps=3, batch_size=8, lr=0.01, format=format)
    job = bd.prepare("encoder", "reviews.csv", text="review", validation=0)
    job.model.save("marked.onnx")


def write_a_stopped_text_job(line):
    """It is stopped in its third epoch, so the best weights so far lie in a file beside the checkpoint."""
    random = np.random.default_rng(0)
    rows = [(text, random.choice(["bad", "good"])) for text, _ in reviews(100)]
    write_csv(Path("noisy_reviews.csv"), ["review", "label"], rows)
    step = bd.Trainer.step

    def step_until_stopped(trainer, batch):
        if stepping.call_count == 14:
            signal.raise_signal(signal.SIGTERM)
        return step(trainer, batch)

    with mock.patch.object(bd.Trainer, "step", autospec=True, side_effect=step_until_stopped) as stepping:
        assert command(*line.split()).returncode == 128 + signal.SIGTERM
    assert Path(f"{line.split()[-3]}.best").exists()


def write_a_stopped_job_without_dropout():
    write_recorded("steady_encoder", "DistilBertForMaskedLM", pad_token_id=0, dropout=0.0)
    save_tokenizer("steady_encoder/tokenizer.json")
    write_a_stopped_text_job(JOB_WITHOUT_DROPOUT)


def write_a_writer():
    settings = {"eos_token_id": 3, "suppress_tokens": [*range(5), *range(len(WORDS), 23)], "no_repeat_ngram_size": 1}
    with tempfile.TemporaryDirectory() as folder:
        write_recorded(folder, "LlamaForCausalLM", pad_token_id=0, eos_token_id=3)
        save_tokenizer(Path(folder, "tokenizer.json"))
        Path(folder, "generation_config.json").write_text(json.dumps(settings))
        job = bd.prepare(folder, "reviews.csv", task="lm", text="review", max_length=12, validation=0)
        bd.finetune(job, "writer.onnx", steps=2)


def write_a_devices_state():
    with tempfile.TemporaryDirectory() as folder:
        device_trainer().export_c(folder, labelled(), target="portable")
        program = Exported(Path(folder))
        program.losses([labelled(), labelled(seed=1)], [0.1, 0.1])
        shutil.copy(program.saved(), "device.state")


def record(folder):
    with tempfile.TemporaryDirectory() as scratch:  # an adapter's config holds the path of its base
        os.chdir(scratch)
        write_files()
        write_output_folders()
        write_a_stopped_text_job(TEXT_JOB)
        write_a_stopped_job_without_dropout()
        write_a_writer()
        write_a_devices_state()
        shutil.copytree(scratch, folder, ignore=shutil.ignore_patterns("*.svg"))
    results = {}
    for use in (describe_interface, *USES):
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(shutil.copytree(folder, scratch, dirs_exist_ok=True))
            results[use.__name__] = use()
    (folder / "interface.json").write_text(json.dumps(results.pop("describe_interface"), indent=1) + "\n")
    (folder / "results.json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
