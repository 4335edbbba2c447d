"""Modules that are written once for `torch.nn` and `benday.nn`. recorded/record_modules.py has PyTorch run them."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from support.checkpoints import random_for, values_for

RECORDED = Path(__file__).parent / "recorded" / "modules.npz"
#: The sizes of the free axes: those that train, and others at which only the ONNX export runs.
SIZES = {"batch": 3, "length": 6, "height": 12, "width": 10}
OTHER_SIZES = {"batch": 2, "length": 9, "height": 15, "width": 13}
CLASSES = 5


class Case(NamedTuple):
    module: type
    inputs: dict


def cases(nn, F):
    """`F` has the functions of `torch.nn.functional` and of `torch`."""

    class Perceptron(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(7, 16), nn.ReLU(), nn.BatchNorm1d(16), nn.Linear(16, 9), nn.Tanh())
            self.scale = nn.Parameter(F.ones(9))
            self.head = nn.Linear(9, CLASSES, bias=False)

        def forward(self, x):
            return self.head(self.layers(x) * self.scale)

    class ConvNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.SiLU(), nn.MaxPool2d(2))
            self.grouped = nn.Conv2d(4, 4, (3, 1), padding="same", groups=2, bias=False)
            self.norm = nn.GroupNorm(2, 4)
            self.strided = nn.Conv2d(4, 6, 2, stride=2, padding=1, dilation=2)
            self.pool = nn.AdaptiveAvgPool2d(1)
            self.head = nn.Linear(6, CLASSES)

        def forward(self, images):
            x = self.stem(images)
            x = F.avg_pool2d(x + F.gelu(self.norm(self.grouped(x))), 3, stride=1, padding=1)
            return self.head(self.pool(self.strided(x)).flatten(1))

    class Block(nn.Module):
        def __init__(self, width, heads, is_spelled_out):
            super().__init__()
            self.heads, self.is_spelled_out = heads, is_spelled_out
            self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.RMSNorm(width, eps=1e-6)
            self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU("tanh"), nn.Linear(2 * width, width))
            self.register_buffer("causal", F.ones(16, 16).tril(), persistent=False)

        def forward(self, x):
            batch, length, width = x.shape
            parts = self.qkv(self.ln_1(x)).split(width, dim=2)
            q, k, v = (part.view(batch, length, self.heads, -1).transpose(1, 2) for part in parts)
            if self.is_spelled_out:
                scores = q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))
                mixed = scores.masked_fill(self.causal[:length, :length] == 0, -math.inf).softmax(-1) @ v
            else:
                mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.proj(mixed.transpose(1, 2).contiguous().view(batch, length, width))
            return x + self.mlp(self.ln_2(x))

    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.positions = nn.Embedding(CLASSES, 8, padding_idx=0), nn.Embedding(16, 8)
            self.blocks = nn.ModuleList([Block(8, 2, is_spelled_out) for is_spelled_out in (False, True)])
            self.head = nn.Linear(8, CLASSES, bias=False)
            self.head.weight = self.tokens.weight

        def forward(self, ids):
            x = self.tokens(ids) + self.positions(F.arange(ids.shape[1], device=ids.device))
            for block in self.blocks:
                x = block(x)
            return self.head(x)

    class Shapes(nn.Module):
        def forward(self, x, ids):
            rows = F.arange(x.shape[0])
            return {
                "slices": x[1:, ::2, -3:] * x[:-1, :1, None, 0],
                "ellipsis": x[..., 1] + x[:, -1, :1],
                "lookup": x[rows, ids[:, 0]] + x[:, 2, [3, 0, -1, 1, 1]],
                "gather": x.gather(2, ids.unsqueeze(2)),
                "permute": x.permute(2, 0, 1).reshape(5, -1).T,
                "chunks": F.stack([part.sum(-1) for part in x.chunk(3, dim=2)], dim=1),
                "cat": F.cat([x, x.flip(1)[:, :2]], dim=1).unflatten(2, (1, 5)).squeeze(2),
                "repeat": x.repeat(1, 2, 1) + x.repeat_interleave(2, dim=1),
                "expand": x[:, :1].expand(-1, 4, -1).triu(1),
                "pad": F.pad(x, (1, 2, 0, 1), value=0.5) + F.pad(x, (2, 1, 1, 0), mode="reflect"),
                "one_hot": F.one_hot(ids, CLASSES) * x,
                "integers": ((ids - 3) // 2 + (ids - 3) % 3 + (ids > 1).long().cumsum(1)).float(),
                "by_size": x.sum(1) / x.shape[1] + x.shape[0],
                "detach": x * x.detach(),
            }

    class Mathematics(nn.Module):
        def forward(self, x):
            positive, (largest, position) = x.abs() + 0.5, x.max(dim=1)
            activations = ("relu6", "leaky_relu", "elu", "softplus", "logsigmoid", "mish", "hardsigmoid", "hardswish")
            return {name: getattr(F, name)(4 * x) for name in activations} | {
                "powers": positive**1.5 + 2**x + positive.rsqrt() + positive.log() + positive.log1p() + x.expm1(),
                "waves": x.sin() * x.cos() + x.erf() + x.sigmoid(),
                "clamp": x.clamp(-0.5, 0.7) + F.where(x > 0, x, 1 / positive) + x.maximum(x.flip(2) / 2),
                "moments": x.mean((0, 2)) + x.var((0, 2)) + x.std((0, 2), unbiased=False),
                "extremes": largest * position + x.amin(1) + x.argmin(1),
                "norms": x.norm(dim=-1) + x.logsumexp(-1) + F.cosine_similarity(x, x.flip(1) + 1, dim=-1),
                "softmax": x.log_softmax(1) + F.normalize(x, dim=2) + x.cumsum(1),
                "glu": F.glu(x[..., :4]),
            }

    class Signals(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(5, 4, 3, stride=2, padding=2)

        def forward(self, x, images):
            signal, heads = x.transpose(1, 2), x.unsqueeze(1) * F.arange(1, 5).reshape(4, 1, 1) / 4
            shared, keys = heads[:, :2], (x[:, None, None, :, 0] > -1) | (F.arange(x.shape[1]) == 0)
            return {
                "conv1d": F.max_pool1d(self.conv(signal), 2, padding=1),
                "pools": F.avg_pool1d(signal, 2, ceil_mode=True).sum(2) + F.adaptive_max_pool1d(signal, 1)[..., 0],
                "nearest": F.interpolate(images, scale_factor=2),
                "bilinear": F.interpolate(images, size=(7, 16), mode="bilinear"),
                "grouped": F.scaled_dot_product_attention(heads, shared, shared, attn_mask=keys, enable_gqa=True),
                "biased": F.scaled_dot_product_attention(x, x, x, attn_mask=x[..., :1] * x[:, None, :, 1], scale=0.3),
            }

    class Losses(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", F.arange(1, 6) / 3, persistent=False)

        def forward(self, x, ids):
            logits, weight, other = x.transpose(1, 2), self.weight, x.flip(1).detach()
            log_shares, shares = x.log_softmax(-1), other.softmax(-1)
            return {
                "cross_entropy": F.cross_entropy(logits, ids, weight, ignore_index=2, label_smoothing=0.1),
                "shifted": F.cross_entropy(x[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), reduction="none"),
                "soft": F.cross_entropy(logits, shares.transpose(1, 2), weight, label_smoothing=0.2),
                "nll": F.nll_loss(log_shares.transpose(1, 2), ids, weight, ignore_index=1),
                "mse": F.mse_loss(x, other) + F.l1_loss(x, other + 1, reduction="sum") + F.huber_loss(x, other),
                "bce": F.binary_cross_entropy_with_logits(x, shares, weight, pos_weight=weight.flip(0)),
                "kl": F.kl_div(log_shares, shares, reduction="batchmean"),
                "kl_of_logs": F.kl_div(log_shares, shares.log(), reduction="sum", log_target=True),
            }

    x, ids = (np.float32, ["batch", "length", CLASSES]), (np.int64, ["batch", "length"])
    images = np.float32, ["batch", 2, "height", "width"]
    return {
        "perceptron": Case(Perceptron, {"x": (np.float32, ["batch", 7])}),
        "convnet": Case(ConvNet, {"images": images}),
        "transformer": Case(Transformer, {"ids": ids}),
        "shapes": Case(Shapes, {"x": x, "ids": ids}),
        "mathematics": Case(Mathematics, {"x": x}),
        "signals": Case(Signals, {"x": x, "images": images}),
        "losses": Case(Losses, {"x": x, "ids": ids}),
    }


def weights_for(module):
    """By the first name of each, so that tied ones agree."""
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    return {name: values_for(name, tuple(tensors[name].shape)) for name in module.state_dict() if name in tensors}


def batch_for(case, sizes):
    batch = {}
    for name, (dtype, axes) in case.inputs.items():
        random, shape = random_for(name), [sizes.get(axis, axis) for axis in axes]
        batch[name] = (random.integers(CLASSES, size=shape) if dtype is np.int64 else random.normal(size=shape)).astype(
            dtype
        )
    return batch


def direction_for(name, shape):
    """The loss is the sum of all outputs, each with these weights."""
    return np.asarray(random_for(name).normal(size=tuple(shape)), np.float32)
