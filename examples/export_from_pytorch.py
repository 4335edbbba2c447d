"""Exports a causal language model or an image classifier of the hub, so that it trains as it does in PyTorch."""

import argparse
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download


class Logits(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True))).logits


def export(name, path):
    config = transformers.AutoConfig.from_pretrained(name)
    if hasattr(config, "vocab_size"):
        config.use_cache, file_beside = False, "tokenizer.json"
        model = transformers.AutoModelForCausalLM.from_pretrained(name, config=config, dtype=torch.float32)
        inputs = {key: torch.ones(2, 8, dtype=torch.int64) for key in ("input_ids", "attention_mask")}
        axes = {key: {0: "batch", 1: "length"} for key in (*inputs, "logits")}
    else:
        file_beside = "preprocessor_config.json"
        model = transformers.AutoModelForImageClassification.from_pretrained(name, dtype=torch.float32)
        inputs = {"pixel_values": torch.randn(2, 3, *[getattr(config, "image_size", 224)] * 2)}
        axes = {key: {0: "batch"} for key in (*inputs, "logits")}
    torch.onnx.export(
        Logits(model, list(inputs)),
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        output_names=["logits"],
        dynamic_axes=axes,
        dynamo=False,
        do_constant_folding=False,
        # Tracing in training mode would run BatchNorm on the made-up input, and spoil its statistics.
        training=torch.onnx.TrainingMode.TRAINING if "input_ids" in inputs else torch.onnx.TrainingMode.EVAL,
    )
    hf_hub_download(name, file_beside, local_dir=path.parent)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="such as distilbert/distilgpt2 or microsoft/resnet-50")
    parser.add_argument("path", type=Path, help="the ONNX file to write")
    export(**vars(parser.parse_args()))
