"""Compares the gradients of bfloat16 steps, Benday's and those of PyTorch's autocast, with PyTorch's in float64."""

import argparse
import tempfile

import numpy as np
import torch
import transformers
from workloads import SMALL_LLAMA

import benday as bd
from benday.base.system import bfloat16_method
from benday.runtime import machine

TEXT = """The harbour town wakes before the sun does. By five the first boats are back, and the auction hall smells of
salt and diesel. Buyers walk between the crates with their hands behind their backs, as if they had not yet decided to
want anything. A price is called, someone lifts a finger, and forty kilos of hake belong to a restaurant two hundred
miles inland. My grandfather worked here for thirty years, and he said that you could tell the coming week's weather
from how quickly people bid. When a storm was on its way, nobody waited. Later the gulls take over the quay, the cafes
put out their chairs, and the visitors who arrive at ten find a sleepy place where nothing seems ever to happen. They
photograph the nets, which are kept for that purpose, and ask where they can buy some really fresh fish."""


def text_batch(name, is_classifier):
    ids = np.array(transformers.AutoTokenizer.from_pretrained(name)(TEXT)["input_ids"])
    if is_classifier:
        ids = ids[:160].reshape(2, 80)
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": np.array([0, 1])}
    ids = ids[None, :161]
    return {"input_ids": ids[:, :-1], "attention_mask": np.ones_like(ids[:, 1:]), "labels": ids[:, 1:]}


def image_batch():
    """Smooth noise, whose spectrum is nearer a photograph's than that of independent pixels is."""
    noise = np.random.default_rng(0).normal(size=(8, 3, 128, 128)).cumsum(2).cumsum(3)
    pixels = (noise - noise.mean((2, 3), keepdims=True)) / noise.std((2, 3), keepdims=True)
    return {"pixel_values": pixels.astype(np.float32), "labels": np.arange(8)}


def plant_outliers(model, factor):
    """Make three channels of each norm's output larger, and the weights that read them smaller, in a Llama."""
    channels = [7, 300, 411]
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        for norm, readers in (
            (layer.input_layernorm, (attention.q_proj, attention.k_proj, attention.v_proj)),
            (layer.post_attention_layernorm, (mlp.gate_proj, mlp.up_proj)),
        ):
            norm.weight.data[channels] *= factor
            for linear in readers:
                linear.weight.data[:, channels] /= factor


def torch_gradients(model, batch, mode):
    dtype = torch.float64 if mode == "float64" else torch.float32
    model.to(dtype).zero_grad()
    inputs = {name: torch.from_numpy(array) for name, array in batch.items()}
    inputs = {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in inputs.items()}
    labels = inputs.pop("labels")
    with torch.autocast("cpu", torch.bfloat16, enabled=mode == "autocast"):
        loss = torch.nn.functional.cross_entropy(model(**inputs).logits.flatten(0, -2), labels.flatten())
    loss.backward()
    return {name: weight.grad.numpy() for name, weight in model.named_parameters() if weight.grad is not None}


def errors(found, exact):
    """Return the relative error of all gradients together, and the median of each weight's own."""
    squares = np.array([[np.sum((found[name] - exact[name]) ** 2), np.sum(exact[name] ** 2)] for name in exact])
    squares = squares[squares[:, 1] > 0]
    return np.sqrt(squares[:, 0].sum() / squares[:, 1].sum()), np.median(np.sqrt(squares[:, 0] / squares[:, 1]))


def compare(title, model, batch, methods):
    exact = torch_gradients(model, batch, "float64")
    results = {"autocast": errors(torch_gradients(model, batch, "autocast"), exact)}
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        for method in methods:
            machine.bfloat16_method = lambda method=method: method
            trainer = bd.Trainer(bd.load(folder), bd.CrossEntropy("logits"), precision="bfloat16")
            results[method] = errors(trainer.gradients(batch), exact)
    listed = [f"{name} {whole:.2%} ({median:.2%})" for name, (whole, median) in results.items()]
    print(title, *listed, sep="; ", flush=True)


def main():
    cases = ("llama", "outliers", "gpt2", "bert", "resnet")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=cases, help=", ".join(cases))
    chosen, methods = parser.parse_args().cases, list(dict.fromkeys(["int16", bfloat16_method()]))
    decoder = transformers.AutoModelForCausalLM.from_pretrained
    for factor in [1] * ("llama" in chosen) + [100, 10_000] * ("outliers" in chosen):
        model = decoder(SMALL_LLAMA, dtype="float32")
        plant_outliers(model, factor)
        compare(f"SmolLM2-135M, three channels times {factor}", model, text_batch(SMALL_LLAMA, False), methods)
    if "gpt2" in chosen:
        name = "distilbert/distilgpt2"
        compare(name, decoder(name, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0), text_batch(name, False), methods)
    if "bert" in chosen:
        name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
        no_dropout = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(name, **no_dropout)
        compare(name, model, text_batch(name, True), methods)
    if "resnet" in chosen:
        name = "microsoft/resnet-18"
        model = transformers.AutoModelForImageClassification.from_pretrained(name).train()
        compare(name, model, image_batch(), methods)


if __name__ == "__main__":
    main()
