"""`benday demo`"""

import math
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from benday.api.trainer import Trainer
from benday.base.files import check_writable
from benday.cli import options
from benday.cli.session import fit_in_terminal
from benday.data.collation.arrays import read_npz
from benday.data.collation.batching import Batching
from benday.data.collation.dataset import Dataset
from benday.distributed.ranks import Ranks
from benday.loop.run import Run
from benday.models.builder import Builder
from benday.models.model import Model
from benday.runtime.training.settings import TrainerSettings
from benday.tasks.jobs.splitting import split
from benday.tasks.validation.evaluator import Evaluator
from benday.training.losses.built_in import CrossEntropy
from benday.training.optimizers.standard import AdamW

EPOCHS = 10
PEAK_LEARNING_RATE = 4e-3


def digits() -> Dataset:
    arrays = read_npz(Path(str(files("benday.data") / "digits.npz")))
    return Dataset("the digits", {"images": arrays["images"][:, None] / np.float32(16), "labels": arrays["labels"]})


def small_network(seed: int) -> Model:
    """Build a network of two convolutions with batch normalization, a pool, dropout and a linear layer."""
    random, b = np.random.default_rng(seed), Builder()

    def weights(*shape: int) -> np.ndarray:
        return random.normal(0, math.prod(shape[1:]) ** -0.5, shape).astype(np.float32)

    x = b.input("images", np.float32, ["batch", 1, 8, 8])
    for name, inputs, outputs in (("first", 1, 16), ("second", 16, 32)):
        x = b.op.Conv(x, b.parameter(f"{name}.weight", weights(outputs, inputs, 3, 3)), pads=[1, 1, 1, 1])
        ones, zeros = np.ones(outputs, np.float32), np.zeros(outputs, np.float32)
        affine = b.parameter(f"{name}.scale", ones), b.parameter(f"{name}.shift", zeros)
        x = b.op.Relu(b.op.BatchNormalization(x, *affine, zeros, ones, training_mode=1)[0])
    x = b.op.Flatten(b.op.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]))
    head = b.parameter("head.weight", weights(10, 512)), b.parameter("head.bias", np.zeros(10, np.float32))
    return b.build(b.op.Gemm(b.op.Dropout(x, 0.2, True, name="dropped"), *head, transB=1, name="logits"))


def demo(
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the model.")] = Path("digits.onnx"),
    precision: options.Precision = options.PrecisionChoice.float32,
    device: options.Device = "cpu",
    threads: options.Threads = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Train a small convolutional network on bundled images of handwritten digits, offline."""
    check_writable(output)
    training, validation_set = split(digits(), 0.2, seed)
    batching, loss = Batching(32, is_fixed=False), CrossEntropy("logits")
    steps = EPOCHS * batching.count(training)
    optimizer = AdamW(lr=lambda step: PEAK_LEARNING_RATE * (1 - step / steps))
    arguments: dict[str, Any] = {"device": device, "threads": threads, "seed": seed, "precision": precision.value}
    model = small_network(seed)
    trainer = Trainer(model, loss, optimizer, **arguments)
    evaluator = Evaluator(trainer, loss, TrainerSettings(**arguments), batching, Ranks())
    changing_names = [*trainer.trainable, *model.statistics_names]
    fit_in_terminal(Run(evaluator, training, validation_set, steps, changing_names, output, seed=seed), as_json)
