"""Adapters share their layers' kernels and each other's products, with the gradients of float64."""

import numpy as np
import pytest

import benday as bd
from benday import nn
from benday.ir.nodes import products_in
from benday.runtime import machine
from support.helpers import assert_same, normal

ROWS, WIDTH, OUTPUTS = 131, 400, 80  # two blocks of depth, and no whole tiles


class Gated(nn.Module):
    def __init__(self):
        self.gate, self.up = nn.Linear(WIDTH, OUTPUTS, bias=False), nn.Linear(WIDTH, OUTPUTS, bias=False)

    def forward(self, x):
        return self.gate(x) * self.up(x)


def adapted(rank, bits=None):
    model = bd.trace(Gated(), {"x": (np.float32, ["rows", WIDTH])})
    return bd.lora(bd.quantize(model, bits=bits, block=16) if bits else model, rank=rank, alpha=2 * rank)


def gradients_of(model, **options):
    """Return the trainer, and the gradients of the input and the adapters, which no longer start at zero."""
    trainer = bd.Trainer(model, bd.MSE("logits", None, reduction="sum"), **options)
    for seed, (name, array) in enumerate(trainer.parameters.items()):
        trainer.parameters[name] = normal(*array.shape, seed=seed) / 20
    return trainer, trainer.gradients({"x": normal(ROWS, WIDTH)}, ["x", *trainer.parameters])


def in_float64(model, adapters):
    x, found = normal(ROWS, WIDTH).astype(float), {"x": 0}
    factors = {name: [adapters[f"{name}.lora_{side}"].astype(float) for side in "AB"] for name in ("gate", "up")}
    merged = {name: model.arrays[f"{name}.weight"].T + 2 * down @ up for name, (down, up) in factors.items()}
    for name, other in (("gate", "up"), ("up", "gate")):
        by_output, (down, up) = 2 * (x @ merged[name]) * (x @ merged[other]) ** 2, factors[name]
        found |= {f"{name}.lora_A": 2 * x.T @ by_output @ up.T, f"{name}.lora_B": 2 * (x @ down).T @ by_output}
        found["x"] += by_output @ merged[name].T
    return found


def depths_in_kernels(trainer):
    plan = trainer.plan({"x": normal(ROWS, WIDTH)})
    return [[product.depth for product in products_in(entry.nodes)] for entry in plan._schedule.entries]


@pytest.mark.parametrize(
    ("rank", "method", "tolerance"),
    [
        (5, None, 1e-5),
        pytest.param(32, "int16", 2e-2, marks=pytest.mark.slow),
        pytest.param(5, "widening", 2e-2, marks=pytest.mark.slow),
    ],
)
def test_gradients_against_float64(rank, method, tolerance, monkeypatch):
    monkeypatch.setattr(machine, "bfloat16_method", lambda: method)
    model, options = adapted(rank), {"precision": "bfloat16" if method else "float32", "outputs": ["grad:x"]}
    trainer, found = gradients_of(model, threads=1, **options)
    for name, expected in in_float64(model, trainer.parameters).items():
        assert np.linalg.norm(found[name] - expected) < tolerance * np.linalg.norm(expected), name
    assert_same(gradients_of(model, threads=5, **options)[1], found)

    # Each layer's kernel makes its adapter's share, and the input's gradient takes both adapters' in one.
    depths = depths_in_kernels(trainer)
    assert depths.count([WIDTH, rank]) == 2 and [OUTPUTS, 2 * rank] in depths
    assert depths.count([WIDTH]) == 1 and [rank] not in depths


@pytest.mark.slow
def test_a_quantized_layers_kernel_makes_its_adapters_share_too():
    model = adapted(5, bits=4)
    (joined, found), (apart, expected) = (
        gradients_of(model, patterns=bd.Patterns(disable=names)) for names in ([], ["Fuse", "JoinAdapters"])
    )
    assert_same(found, expected, rtol=1e-4, atol=1e-4)
    assert (depths_in_kernels(joined).count([WIDTH, 5]), depths_in_kernels(apart).count([WIDTH, 5])) == (2, 0)
