"""A trainer with every kind of state, for tests that resume it in another process, and files of an older format."""

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import benday as bd
from benday.cli.demo import small_network
from support.helpers import normal


def demanding_trainer(threads=2, seed=5):
    optimizer = bd.AdamW(lr=lambda step: 0.002 * min(step + 1, 5))
    return bd.Trainer(
        small_network(0), bd.CrossEntropy("logits"), optimizer, precision="float16", threads=threads, seed=seed
    )


def advance(trainer, steps):
    for step in steps:
        images = normal(96, 1, 8, 8, seed=step) * (1e9 if step == 1 else 1)  # that one overflows
        trainer.step({"images": images, "labels": np.arange(96) % 10})
    return trainer


def save_as_version_1(path, model, **changes):
    """Rewrite a checkpoint of that model. A pretrained model's gets digests of nodes that it does not have."""
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    del metadata["model"]
    if model.pretrained:
        digests = {"graph": "of other nodes", "attributes": "of other nodes"}
    else:
        digests = {"graph": model.onnx_graph.wiring_digest, "attributes": model.onnx_graph.attributes_digest}
    save_file(load_file(path), path, metadata | {"version": "1"} | digests | changes)
