"""Exports the small models in this folder and records what PyTorch makes of training them.

Run it with the `benchmark` extra installed: python tests/recorded/record.py
"""

import copy
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn
from torch.nn import functional

FOLDER = Path(__file__).parent
WORDS, WIDTH, STEPS = 23, 16, 6
OPTIMIZERS = {
    "SGD": {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01},
    "Adam": {"lr": 0.003, "eps": 1e-5, "weight_decay": 0.01},
    "AdamW": {"lr": 0.003, "eps": 1e-5},
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        rows, length, _ = x.shape
        q, k, v = self.qkv(self.first_norm(x)).view(rows, length, 3, 2, WIDTH // 2).permute(2, 0, 3, 1, 4)
        future = torch.arange(length)[None, :] > torch.arange(length)[:, None]
        scores = (q @ k.transpose(-1, -2) / (WIDTH // 2) ** 0.5).masked_fill(future, float("-inf"))
        x = x + self.out((scores.softmax(-1) @ v).transpose(1, 2).reshape(rows, length, WIDTH))
        return x + self.down(functional.gelu(self.up(self.second_norm(x))))


class Decoder(nn.Module):
    """Its head is tied to its embedding, and its fresh norms are all equal: both exporters damage it."""

    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(WORDS, WIDTH), nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.3)

    def forward(self, x):
        return self.head(self.blocks(self.embed(x)))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        )
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, 1, 1, bias=False), nn.BatchNorm2d(8))
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        x = self.stem(x)
        return self.head(functional.adaptive_avg_pool2d((x + self.body(x)).relu(), 1).flatten(1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, 6), nn.Linear(10, 4)
        self.rnn = nn.LSTM(6, 5, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.head(self.rnn(self.embed(x))[0].mean(1))


def export(model, example, path, dynamo):
    axes = {0: "batch", 1: "length"} if example.ndim == 2 else {0: "batch"}
    names = {"input_names": ["x"], "output_names": ["logits"]}
    if dynamo:
        torch.onnx.export(model.eval(), (example,), path, **names, dynamic_shapes=[axes], external_data=False)
    else:
        trains = isinstance(model, Residual)
        mode = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False} if trains else {}
        torch.onnx.export(model, (example,), path, **names, dynamic_axes={"x": axes}, dynamo=False, **mode)
    proto = onnx.load(path)
    for node in proto.graph.node:  # stack traces hold the paths of whoever ran this
        kept = [entry for entry in node.metadata_props if not entry.key.endswith("stack_trace")]
        del node.metadata_props[:]
        node.metadata_props.extend(kept)
    onnx.save(proto, path)


def record(name, kind, shapes, dynamo=False):
    torch.manual_seed(0)
    model = kind()
    inputs = [torch.randn(shape) if kind is Residual else torch.randint(WORDS, shape) for shape in shapes]
    with torch.no_grad():
        scores = [copy.deepcopy(model)(x) for x in inputs]
    labels = [torch.randint(each.shape[-1], each.shape[:-1]) for each in scores]
    labels[0].view(-1)[1] = -100
    export(copy.deepcopy(model), inputs[0], FOLDER / f"{name}.onnx", dynamo)
    arrays = {f"{key}{i}": pair[i].numpy() for key, pair in (("x", inputs), ("labels", labels)) for i in (0, 1)}
    for optimizer_name, settings in OPTIMIZERS.items():
        trained = copy.deepcopy(model).train()
        optimizer, losses = getattr(torch.optim, optimizer_name)(trained.parameters(), **settings), []
        for step in range(STEPS):
            logits = trained(inputs[step % 2])
            loss = functional.cross_entropy(logits.flatten(0, -2), labels[step % 2].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        arrays |= {f"{optimizer_name}.losses": np.array(losses), f"{optimizer_name}.logits": logits.detach().numpy()}
    np.savez_compressed(FOLDER / f"{name}.npz", **arrays)


if __name__ == "__main__":
    record("decoder_dynamo", Decoder, [(3, 7), (2, 5)], dynamo=True)
    record("decoder_torchscript", Decoder, [(3, 7), (2, 5)])
    record("residual", Residual, [(5, 3, 13, 13), (4, 3, 13, 13)])
    record("recurrent", Recurrent, [(3, 7), (4, 5)])
