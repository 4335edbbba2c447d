"""Sweeps the learning rate and the number of epochs of each task on real data, beside the task's defaults.

Each run trains on all its rows, and is scored on others. Results are added to a JSON Lines file as they come, and a
run that the file already has is not repeated.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Callable, Mapping
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import job_data
import numpy as np
import sweep_data
from jobs import MINI, write
from method_recipes import CHAT, NEW_TOKENS, TEACHER, exclamations

import benday as bd
from benday.runtime import machine

#: int16 is how a processor without bfloat16 instructions multiplies under that precision.
PRECISIONS = {"float32": "float32", "bfloat16": "bfloat16", "int16": "bfloat16"}


class Sweep(NamedTuple):
    model: str | None  # None is a new perceptron
    data: Callable
    metric: str
    options: dict
    settings: list  # pairs of a learning rate and a number of epochs
    of_training: Mapping = {}  # more arguments of `finetune`


def grid(learning_rates, *epochs):
    return [(learning_rate, count) for count in epochs for learning_rate in learning_rates]


SMALL_IMAGES = {"task": "classify", "image_size": 64}
REWARDED = {"task": "grpo", "reward": exclamations, "max_new_tokens": NEW_TOKENS}
SWEEPS = {
    "timm-resnet": Sweep(
        "timm/resnet18.a1_in1k", sweep_data.fashion, "accuracy", SMALL_IMAGES, [(3e-3, 4), *grid([1e-3, 3e-3], 10)]
    ),
    "resnet": Sweep("microsoft/resnet-18", sweep_data.fashion, "accuracy", SMALL_IMAGES, grid([3e-4, 1e-3, 3e-3], 10)),
    "frozen-resnet": Sweep(
        "microsoft/resnet-18",
        sweep_data.fashion,
        "accuracy",
        SMALL_IMAGES,
        grid([1e-4, 3e-4, 1e-3], 4),
        {"batch_norm": "frozen"},
    ),
    "dinov2": Sweep(
        "facebook/dinov2-small",
        sweep_data.fashion,
        "accuracy",
        {"task": "classify", "image_size": 56},
        [*grid([1e-5, 3e-5, 1e-4], 4), (2e-5, 10)],
    ),
    "classify": Sweep(
        MINI, sweep_data.reviews, "accuracy", {"task": "classify"}, [*grid([3e-5, 1e-4, 3e-4], 3), (1e-4, 8)]
    ),
    "regress": Sweep(
        MINI, sweep_data.ratings, "pearson", {"task": "regress"}, [*grid([3e-5, 1e-4, 3e-4], 3), (1e-4, 8)]
    ),
    "multi-label": Sweep(MINI, sweep_data.topics, "f1", {"task": "multi-label"}, grid([1e-4, 3e-4], 4, 10)),
    "tag": Sweep(MINI, job_data.tags, "f1", {"task": "tag"}, [*grid([3e-5, 1e-4, 3e-4], 10), (1e-4, 25)]),
    "embed": Sweep(
        MINI,
        job_data.embeddings,
        "recall_at_1",
        {"task": "embed", "max_length": 48},
        [*grid([2e-5, 5e-5, 2e-4], 4), *grid([5e-5, 2e-4], 10), (5e-5, 25)],
    ),
    "table": Sweep(None, sweep_data.fashion_table, "accuracy", {"task": "classify"}, grid([1e-3, 3e-3, 1e-2], 20, 63)),
    "lm": Sweep(
        "distilbert/distilgpt2", sweep_data.texts, "accuracy", {"task": "lm"}, [*grid([2e-5, 5e-5, 2e-4], 2), (5e-5, 5)]
    ),
    "masked-lm": Sweep(
        "distilbert/distilbert-base-uncased",
        sweep_data.texts,
        "accuracy",
        {"task": "masked-lm"},
        [*grid([2e-5, 5e-5, 2e-4], 2), *grid([5e-5], 5, 10)],
    ),
    "chat": Sweep(
        CHAT,
        sweep_data.chat,
        "accuracy",
        {"task": "chat", "lora": 8},
        [*grid([3e-4, 1e-3], 3), (1e-3, 6)],
    ),
    "seq2seq": Sweep(
        "google-t5/t5-small", sweep_data.spellings, "chrf", {"task": "seq2seq"}, [*grid([3e-4, 1e-3], 10), (1e-3, 20)]
    ),
    "dpo": Sweep(CHAT, sweep_data.preferences, "accuracy", {"task": "dpo"}, grid([1e-6, 5e-6, 2e-5], 1)),
    "dpo-lora": Sweep(
        CHAT, sweep_data.preferences, "accuracy", {"task": "dpo", "lora": 8}, grid([1e-4, 3e-4, 1e-3], 1)
    ),
    "kto": Sweep(CHAT, sweep_data.judgements, "margin", {"task": "kto"}, grid([5e-6, 2e-5], 1)),
    "kto-lora": Sweep(CHAT, sweep_data.judgements, "margin", {"task": "kto", "lora": 8}, grid([1e-4, 3e-4, 1e-3], 1)),
    "grpo": Sweep(CHAT, sweep_data.prompts, "reward", REWARDED, grid([5e-6, 2e-5], 1)),
    "grpo-lora": Sweep(CHAT, sweep_data.prompts, "reward", REWARDED | {"lora": 8}, grid([1e-4, 3e-4, 1e-3], 1)),
    "distillation": Sweep(
        MINI,
        sweep_data.unlabelled_sentences,
        "accuracy",
        {"task": "classify", "teacher": f"hf://{TEACHER}"},
        [(1e-4, 1), *grid([3e-5, 1e-4, 3e-4], 3)],
    ),
    "muon": Sweep(
        MINI, sweep_data.reviews, "accuracy", {"task": "classify"}, grid([3e-5, 1e-4, 3e-4], 3), {"optimizer": "muon"}
    ),
}


def perceptron():
    generator, builder = np.random.default_rng(0), bd.Builder()

    def linear(name, x, inputs, outputs):
        weight = generator.normal(0, inputs**-0.5, (inputs, outputs)).astype(np.float32)
        bias = np.zeros(outputs, np.float32)
        return x @ builder.parameter(f"{name}.weight", weight) + builder.parameter(f"{name}.bias", bias)

    hidden = builder.op.Relu(linear("hidden", builder.input("x", np.float32, ["batch", 784]), 784, 128))
    return builder.build(builder.op.Identity(linear("output", hidden, 128, 10), name="logits"))


def train_and_score(sweep, learning_rate, epochs, arguments):
    """Trains on train.jsonl in the current folder, and scores test.jsonl."""
    model = bd.load(f"hf://{sweep.model}") if sweep.model else perceptron()
    needs_trainer = sweep.options["task"] in ("dpo", "kto", "grpo")  # the tuned model is one for chat
    job = bd.prepare(
        model, "train.jsonl", validation="test.jsonl" if needs_trainer else 0, seed=arguments.seed, **sweep.options
    )
    output, format = ("tuned", "transformers") if sweep.model else ("tuned.onnx", "onnx")
    options = {
        "threads": arguments.threads,
        "precision": PRECISIONS[arguments.precision],
        **sweep.of_training,
    }
    result = bd.finetune(job, output, lr=learning_rate, epochs=epochs, format=format, **options)
    metrics = result["validation"] if needs_trainer else bd.evaluate(output, "test.jsonl", threads=arguments.threads)
    return {"steps": result["steps"], "score": metrics[sweep.metric], "loss": metrics["loss"]}


def run_sweep(name, settings, arguments):
    sweep, seed, report = SWEEPS[name], arguments.seed, arguments.report.absolute()
    earlier = [json.loads(line) for line in report.read_text().splitlines()]
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for stem, rows in zip(("train", "test"), sweep.data(random.Random(seed)), strict=True):
            write(f"{stem}.jsonl", rows)
        for learning_rate, epochs in settings:
            run = {"sweep": name, "seed": seed, "lr": learning_rate, "epochs": epochs, "precision": arguments.precision}
            record = next((record for record in earlier if run.items() <= record.items()), None)
            if record is None:
                record = run | train_and_score(sweep, learning_rate, epochs, arguments)
                with report.open("a") as file:
                    print(json.dumps(record), file=file)
            print(
                f"{name:12} lr {learning_rate or 'default':<8} {record['steps']:5} steps  "
                f"{sweep.metric} {record['score']:.3f}  loss {record['loss']:.3f}",
                flush=True,
            )


def setting(text):
    if text == "default":
        return None, None
    learning_rate, epochs = text.split(",")
    return float(learning_rate), int(epochs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="*", default=SWEEPS, help=", ".join(SWEEPS))
    parser.add_argument("--seed", type=int, default=0, help="draws the rows, and seeds the runs")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--report", type=Path, default=Path("build/defaults.jsonl"))
    parser.add_argument("--only", nargs="+", type=setting, metavar="LR,EPOCHS|default", help="run only these")
    parser.add_argument("--precision", choices=PRECISIONS, default="float32")
    arguments = parser.parse_args()
    if arguments.precision == "int16":
        machine.bfloat16_method = lambda: "int16"
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    arguments.report.touch()
    for name in arguments.sweeps:
        settings = arguments.only or [*SWEEPS[name].settings, (None, None)]
        run_sweep(name, settings, arguments)


if __name__ == "__main__":
    main()
