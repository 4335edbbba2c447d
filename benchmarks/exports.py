"""A step of a model that Benday builds from its checkpoint, in turns with one of PyTorch's ONNX export of it."""

import argparse
import json
import shutil
import statistics
import time
import warnings

import numpy as np
from huggingface_hub import hf_hub_download
from workloads import FOLDER

import benday as bd

#: The class, the batch's shape, and LoRA's rank.
MODELS = {
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("BertForSequenceClassification", (8, 128), 0),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": ("DistilBertForSequenceClassification", (8, 128), 0),
    "distilbert/distilgpt2": ("GPT2LMHeadModel", (4, 128), 0),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("LlamaForCausalLM", (2, 256), 8),
    "google-t5/t5-small": ("T5ForConditionalGeneration", (8, 64), 0),
    "google/vit-base-patch16-224": ("ViTForImageClassification", (2, 3, 224, 224), 0),
    "microsoft/resnet-50": ("ResNetForImageClassification", (4, 3, 224, 224), 0),
}


def checkpoint(name):
    """With no dropout, which an export in evaluation mode lacks."""
    (folder := FOLDER / name.replace("/", "--")).mkdir(parents=True, exist_ok=True)
    with open(hf_hub_download(name, "config.json")) as file:
        config = {key: 0.0 if "drop" in key and each else each for key, each in json.load(file).items()}
    (folder / "config.json").write_text(json.dumps(config | {"use_cache": False}))
    if not (folder / "model.safetensors").exists():
        shutil.copyfile(hf_hub_download(name, "model.safetensors"), folder / "model.safetensors")
    return folder


def export(name, folder, batch):
    import torch
    import transformers

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = getattr(transformers, MODELS[name][0]).from_pretrained(folder, dtype=torch.float32)

        def forward(self, *inputs):
            return self.model(**dict(zip(batch, inputs, strict=True))).logits

    has_statistics = "ResNet" in MODELS[name][0]
    torch.onnx.export(
        Logits(),
        tuple(map(torch.from_numpy, batch.values())),
        folder / "export.onnx",
        input_names=list(batch),
        output_names=["logits"],
        dynamic_axes={
            key: {0: "batch", 1: "length"} if each.ndim == 2 else {0: "batch"} for key, each in batch.items()
        },
        dynamo=False,
        training=torch.onnx.TrainingMode.TRAINING if has_statistics else torch.onnx.TrainingMode.EVAL,
        do_constant_folding=not has_statistics,
    )


def contenders(name):
    (_, shape, rank), folder, random = MODELS[name], checkpoint(name), np.random.default_rng(0)
    built = bd.load(folder)
    given = {"attention_mask": np.ones(shape, int), "token_type_ids": np.zeros(shape, int)}
    given["pixel_values"] = random.normal(size=shape).astype(np.float32)
    batch = {key: given.get(key, random.integers(1000, 30000, shape)) for key in built.inputs}
    if not (folder / "export.onnx").exists():
        export(name, folder, batch)
    *rows, classes = built.outputs["logits"].shape
    batch["labels"] = (
        random.integers(classes, size=shape[: len(rows)]) if classes > 1 else np.ones((shape[0], 1), np.float32)
    )
    models = (bd.lora(each, rank=rank) if rank else each for each in (built, bd.load(folder / "export.onnx")))
    return [
        bd.Trainer(each, (bd.CrossEntropy if classes > 1 else bd.MSE)("logits"), bd.AdamW(1e-5)) for each in models
    ], batch


def seconds(trainer, batch):
    start = time.perf_counter()
    trainer.step(batch)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""], help="parts of the names to measure; by default all")
    parser.add_argument("--turns", type=int, default=11)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Model | Batch | Step | The export's, as a ratio | Memory | The export's |\n|---|---|---|---|---|---|")
    for name in (each for each in MODELS if any(part in each for part in arguments.names)):
        trainers, batch = contenders(name)
        sizes = [f"{each.plan(batch).total_bytes / 2**20:,.1f} MiB" for each in trainers]
        turns = [[seconds(each, batch) for each in trainers] for _ in range(arguments.turns + 1)][1:]
        step, ratio = statistics.median(each[0] for each in turns), statistics.median(b / a for a, b in turns)
        shape = " x ".join(map(str, MODELS[name][1]))
        print(f"| {name} | {shape} | {step * 1e3:,.0f} ms | {ratio:.2f} | {' | '.join(sizes)} |", flush=True)


if __name__ == "__main__":
    main()
