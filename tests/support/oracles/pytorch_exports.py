"""Exports small models of many architectures with both of PyTorch's exporters, and trains each beside PyTorch."""

import argparse
import contextlib
import copy
import io
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from torch import nn

import benday as bd

FOLDER = Path(__file__).parents[3] / "build" / "oracles"

STEPS, ROWS = 4, 3
ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
TEXT = ENCODER | {"vocab_size": 61, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SEQUENCES = {"d_model": 32, "vocab_size": 61, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SEQUENCES |= {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
}
SPEECH = ENCODER | {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3), "apply_spec_augment": False}
SPEECH |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
#: The dynamo exporter fails on their fused attention.
EAGER = ("T5", "Swin", "Wav2Vec2Conformer")


def tokens(length=12):
    return torch.randint(3, 61, (ROWS, length))


def text():
    return {"input_ids": tokens(), "attention_mask": (torch.arange(12) < torch.tensor([[12], [7], [9]])).long()}


def image(side=32):
    return {"pixel_values": torch.randn(ROWS, 3, side, side)}


def translation():
    return text() | {"decoder_input_ids": tokens(7)}


def sound():
    return {"input_values": torch.randn(ROWS, 300)}


def from_transformers(name, **settings):
    kind = getattr(hf, name)
    config = kind.config_class(**settings)
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    config.use_cache, config._attn_implementation = False, "eager" if name.startswith(EAGER) else None
    return kind(config)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        first = nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect", bias=False)
        self.top = nn.Sequential(first, nn.InstanceNorm2d(8, affine=True), nn.PReLU(8))
        self.middle = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(8, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.Mish())
        self.bottom = nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(16, 16, 3, padding=2, dilation=2), nn.ELU())
        self.up = nn.ConvTranspose2d(32, 8, 3, 2, 1, output_padding=1)
        self.head = nn.Conv2d(16, 5, 1)

    def forward(self, pixel_values):
        middle = self.middle(top := self.top(pixel_values))
        wider = nn.functional.interpolate(self.bottom(middle), scale_factor=2, mode="bilinear")
        return self.head(torch.cat([self.up(torch.cat([wider, middle], 1)), top], 1)).movedim(1, -1)


class MobileNet(nn.Module):
    """Two blocks, since at full depth PyTorch's own float32 gradients of a fresh one are 3% off its float64 ones."""

    def __init__(self):
        super().__init__()

        def unit(inputs, outputs, size, stride=1, groups=1):
            layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
            return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU6())

        self.stem = nn.Sequential(unit(3, 8, 3, 2), unit(8, 8, 3, 2, groups=8), unit(8, 12, 1))
        self.wide = nn.Sequential(unit(12, 36, 1), unit(36, 36, 5, groups=36))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(36, 36, 1), nn.Hardsigmoid())
        self.narrow, self.head = nn.Conv2d(36, 12, 1), nn.Linear(12, 5)

    def forward(self, pixel_values):
        wide = self.wide(x := self.stem(pixel_values))
        return self.head((x + self.narrow(wide * self.gate(wide))).mean((2, 3)))


class SpatialTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.locate = nn.Sequential(nn.Conv2d(3, 4, 5, 3), nn.Hardswish(), nn.Flatten(), nn.Linear(400, 6))
        self.read, self.head = nn.GRU(24, 10, batch_first=True, bidirectional=True), nn.Linear(20, 5)

    def forward(self, pixel_values):
        grid = nn.functional.affine_grid(self.locate(pixel_values).view(-1, 2, 3), [len(pixel_values), 3, 6, 8], False)
        rows = nn.functional.grid_sample(pixel_values, grid, align_corners=False).transpose(1, 2).flatten(2)
        return self.head(self.read(rows)[0])


#: Name to (a class of ours or of transformers, its settings, a batch's inputs).
ARCHITECTURES = {
    "T5": (
        "T5ForConditionalGeneration",
        SEQUENCES | {"d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4},
        translation,
    ),
    "BART": ("BartForConditionalGeneration", SEQUENCES, translation),
    "DeBERTa": (
        "DebertaV2ForTokenClassification",
        TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
        text,
    ),
    "ModernBERT": (
        "ModernBertForMaskedLM",
        TEXT | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
        text,
    ),
    "RoBERTa": ("RobertaForSequenceClassification", TEXT, text),
    "Mistral": ("MistralForCausalLM", TEXT | {"num_key_value_heads": 2, "sliding_window": 4}, text),
    "GPT-NeoX": ("GPTNeoXForCausalLM", TEXT, text),
    "Swin": (
        "SwinForImageClassification",
        {"image_size": 32, "patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 4], "window_size": 4},
        image,
    ),
    "ConvNeXt": ("ConvNextForImageClassification", {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}, image),
    "MobileNet": (MobileNet, {}, image),
    "DINOv2": ("Dinov2ForImageClassification", ENCODER | {"image_size": 48, "patch_size": 8}, image),
    "SegFormer": (
        "SegformerForSemanticSegmentation",
        {"hidden_sizes": [8, 16, 20, 24], "depths": [1] * 4, "decoder_hidden_size": 16},
        lambda: image(64),
    ),
    "U-Net": (UNet, {}, image),
    "spatial transformer": (SpatialTransformer, {}, image),
    "Whisper": (
        "WhisperForConditionalGeneration",
        SEQUENCES | {"num_mel_bins": 10, "max_source_positions": 15, "decoder_start_token_id": 1},
        lambda: {
            "input_features": torch.randn(ROWS, 10, 30),
            "decoder_input_ids": tokens(7),
            "decoder_attention_mask": torch.ones(ROWS, 7).long(),
        },
    ),
    "wav2vec2": ("Wav2Vec2ForCTC", SPEECH, sound),
    "Conformer": ("Wav2Vec2ConformerForCTC", SPEECH | {"vocab_size": 9, "conv_depthwise_kernel_size": 5}, sound),
}
#: The flags of docs/guides/exporting-from-pytorch.md.
EXPORTERS = {
    "dynamo": {"optimize": False},
    "TorchScript": {"dynamo": False, "do_constant_folding": False, "training": torch.onnx.TrainingMode.TRAINING},
}


class Logits(nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        result = self.model(**dict(zip(self.names, inputs, strict=True)))
        return getattr(result, "logits", result)


def compare(name, exporter, reuse):
    """The largest relative error of a loss, and the error of the last logits as a share of what training changed."""
    kind, settings, make_inputs = ARCHITECTURES[name]
    torch.manual_seed(0)
    inputs = make_inputs()
    module = Logits(from_transformers(kind, **settings) if isinstance(kind, str) else kind(), list(inputs)).train()
    path = FOLDER / f"{name}-{exporter}.onnx"
    if not (reuse and path.exists()):
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            arguments = {"input_names": list(inputs), "output_names": ["logits"], **EXPORTERS[exporter]}
            torch.onnx.export(copy.deepcopy(module), tuple(inputs.values()), path, **arguments)
    first = module(*inputs.values()).detach()
    labels = torch.randint(first.shape[-1], first.shape[:-1])
    # Under a sliding window, padding has fully masked rows, on which the dynamo file and PyTorch differ.
    if "attention_mask" in inputs and labels.shape == inputs["attention_mask"].shape:
        labels[inputs["attention_mask"] == 0] = -100
    batch = {key: each.numpy() for key, each in (inputs | {"labels": labels}).items()}
    rule = {"lr": 1e-3, "eps": 1e-4}
    optimizer = torch.optim.AdamW(module.parameters(), **rule)
    # What the exporters do not record, and `benday inspect` cautions about: frozen tensors and the BatchNorm mode.
    model, fixed = (
        bd.load(path),
        [key for key, each in module.state_dict(keep_vars=True).items() if not each.requires_grad],
    )
    options = {
        "frozen": [key for key in fixed if key in model.parameters],
        "batch_norm": "train",
        "outputs": ["logits"],
    }
    trainer = bd.Trainer(model, bd.CrossEntropy("logits"), bd.AdamW(**rule), **options)
    errors = []
    for _ in range(STEPS):
        logits, ours = module(*inputs.values()), trainer.step(batch)
        loss = nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        errors.append(abs(ours["loss"] / loss.item() - 1))
    found, expected, before = (np.asarray(x)[batch["labels"] >= 0] for x in (ours["logits"], logits.detach(), first))
    return max(errors), np.linalg.norm(found - expected) / np.linalg.norm(expected - before)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES), help=", ".join(ARCHITECTURES))
    parser.add_argument("--reuse", action="store_true", help="keep the files of an earlier run")
    arguments, failures = parser.parse_args(), 0
    FOLDER.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    for name in arguments.names:
        for exporter in EXPORTERS:
            try:
                loss_error, logit_error = compare(name, exporter, arguments.reuse)
                holds, verdict = (
                    loss_error < 2e-4 and logit_error < 1e-3,
                    f"losses {loss_error:.0e}, logits {logit_error:.0e}",
                )
            except Exception as error:
                holds, verdict = False, f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
            failures += not holds
            print(f"{name:20} {exporter:12} {'holds' if holds else 'FAILS'}  {verdict}", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(main())
