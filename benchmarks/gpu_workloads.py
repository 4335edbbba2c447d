"""The GPU benchmark's models, in plain PyTorch with random weights, so that nothing is downloaded."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from workloads import torch_module


@dataclass(frozen=True)
class Shape:
    words: int
    width: int
    inner: int
    layers: int
    heads: int
    key_heads: int
    family: str  # bert, gpt2 or llama


class Adapted(nn.Module):
    """LoRA of rank 8."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.base = nn.Linear(inputs, outputs, bias=False)
        self.lora_a, self.lora_b = nn.Linear(inputs, 8, bias=False), nn.Linear(8, outputs, bias=False)

    def forward(self, x):
        return self.base(x) + self.lora_b(self.lora_a(x)) * 2


class RootMeanSquare(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5))


def turned(x, cosines, sines):
    first, second = x.chunk(2, -1)
    return x * cosines + torch.cat([-second, first], -1) * sines


class Layer(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.shape, self.is_llama, width = shape, shape.family == "llama", shape.width
        linear, norm = (Adapted, RootMeanSquare) if self.is_llama else (nn.Linear, nn.LayerNorm)
        narrower = width // shape.heads * shape.key_heads
        self.queries, self.keys, self.values, self.out = (linear(width, n) for n in (width, narrower, narrower, width))
        self.up, self.down, self.first, self.second = (
            linear(width, shape.inner),
            linear(shape.inner, width),
            norm(width),
            norm(width),
        )
        self.gate = linear(width, shape.inner) if self.is_llama else None

    def attend(self, x, angles):
        shape, (rows, length, _) = self.shape, x.shape
        parts = (
            each(x).view(rows, length, -1, shape.width // shape.heads)
            for each in (self.queries, self.keys, self.values)
        )
        queries, keys, values = (each.transpose(1, 2) for each in parts)
        if self.is_llama:
            queries, keys = (turned(each, *angles).to(values.dtype) for each in (queries, keys))
            grouped = (
                each[:, :, None].expand(-1, -1, shape.heads // shape.key_heads, -1, -1) for each in (keys, values)
            )
            keys, values = (each.reshape(queries.shape) for each in grouped)
        found = functional.scaled_dot_product_attention(queries, keys, values, is_causal=shape.family != "bert")
        return self.out(found.transpose(1, 2).reshape(x.shape))

    def feed(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x) if self.is_llama else functional.gelu(self.up(x)))

    def forward(self, x, angles):
        if self.shape.family == "bert":
            x = self.first(x + self.attend(x, angles))
            return self.second(x + self.feed(x))
        x = x + self.attend(self.first(x), angles)
        return x + self.feed(self.second(x))


class Transformer(nn.Module):
    def __init__(self, shape, length):
        super().__init__()
        self.family, self.words, depth = (
            shape.family,
            nn.Embedding(shape.words, shape.width),
            shape.width // shape.heads,
        )
        self.positions = None if shape.family == "llama" else nn.Parameter(torch.randn(length, shape.width) / 50)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.last = (RootMeanSquare if shape.family == "llama" else nn.LayerNorm)(shape.width)
        self.head = nn.Linear(shape.width, 2) if shape.family == "bert" else None
        angles = (torch.arange(length)[:, None] * 1e4 ** (-torch.arange(0, depth, 2) / depth)).repeat(1, 2)
        self.register_buffer("angles", torch.stack([angles.cos(), angles.sin()]))
        nn.init.normal_(self.words.weight, std=0.02)
        for name, weight in self.named_parameters():
            weight.requires_grad = shape.family != "llama" or "lora" in name

    def forward(self, ids):
        x = self.words(ids) if self.positions is None else self.words(ids) + self.positions
        for layer in self.layers:
            x = layer(x, (self.angles[0], self.angles[1]))
        return self.head(self.last(x)[:, 0]) if self.head else self.last(x) @ self.words.weight.T


@dataclass(frozen=True)
class Workload:
    title: str
    inputs: tuple[int, ...]
    classes: int
    goal: float  # over PyTorch's fastest mode
    steps_per_turn: int = 5
    shape: Shape | None = None

    def module(self, name):
        torch.manual_seed(0)
        return Transformer(self.shape, self.inputs[1]) if self.shape else torch_module(name)

    def batch(self, step, rows=None):
        random, size = np.random.default_rng(step), (rows or self.inputs[0], *self.inputs[1:])
        x = random.integers(self.shape.words, size=size) if self.shape else random.standard_normal(size, np.float32)
        by_token = self.shape and self.shape.family != "bert"
        return {"x": x, "labels": random.integers(self.classes, size=size if by_token else size[0])}


#: The most important come first, since the time may run out.
WORKLOADS = {
    "llama": Workload(
        "LoRA on SmolLM2-135M's shape, 8 x 512", (8, 512), 49152, 1.1, 5, Shape(49152, 576, 1536, 30, 9, 3, "llama")
    ),
    "gpt2": Workload(
        "distilgpt2's shape, 8 x 512", (8, 512), 50257, 1.1, 5, Shape(50257, 768, 3072, 6, 12, 12, "gpt2")
    ),
    "minilm": Workload("MiniLM's shape, 32 x 128", (32, 128), 2, 1.3, 10, Shape(30522, 384, 1536, 6, 12, 12, "bert")),
    "resnet": Workload("ResNet-18, 64 x 224 x 224", (64, 3, 224, 224), 1000, 0.8),
    "mlp": Workload("MLP 784-256-128-10, batch 32", (32, 784), 10, 2, steps_per_turn=200),
}
