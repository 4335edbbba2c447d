"""A mixture of experts against a loop over its tokens in float64, with each kind of weight and of product."""

from dataclasses import replace

import numpy as np
import pytest

import benday as bd
from benday import nn
from benday.backends.cpu.backend import TARGET
from benday.models.pretrained.experts import ExpertSettings, SparseMoeBlock
from benday.nn import functional as F
from benday.runtime import machine
from support.helpers import assert_same, normal

SLOW = pytest.mark.slow
EXPERTS, WIDTH, INNER = 5, 64, 32
INPUTS = {"x": (np.float32, [1, "tokens", WIDTH])}
ROUTER, GATE_UP, DOWN = "gate.weight", "experts.gate_up_proj.weight", "experts.down_proj.weight"


def batch_of(tokens):
    """With `block`, every token goes to the first expert, and none to the fourth."""
    x = normal(1, tokens, WIDTH, seed=7)
    x[..., 0] = 1
    return {"x": x}


def block():
    module = SparseMoeBlock(ExpertSettings(EXPERTS, 2, WIDTH, INNER, F.silu))
    weights = {name: normal(*weight.shape, seed=len(name)) / 8 for name, weight in module.named_parameters()}
    weights[ROUTER][[0, 3], 0] = 4, -50
    module.load_state_dict(weights)
    return bd.trace(module, INPUTS)


def by_token(weights, x):
    router, gate_up, down = (weights[name].astype(np.float64) for name in (ROUTER, GATE_UP, DOWN))
    gate_up, down, results = gate_up.reshape(EXPERTS, 2, INNER, WIDTH), down.reshape(EXPERTS, WIDTH, INNER), []
    for token in x[0].astype(np.float64):
        chosen = np.argsort(-(logits := router @ token))[:2]
        shares = np.exp(logits[chosen]) / np.exp(logits[chosen]).sum()
        gate, up = (gate_up[chosen] @ token).swapaxes(0, 1)
        results.append(np.einsum("e,eoi,ei->o", shares, down[chosen], gate / (1 + np.exp(-gate)) * up))
    return np.array([results])


def trainer_for(model, **options):
    return bd.Trainer(model, lambda model, batch: (model(batch) ** 2).sum(), bd.SGD(lr=1e-3), **options)


def after_steps(model, batch, steps, **options):
    trainer = trainer_for(model, **options)
    for _ in range(steps):
        trainer.step(batch)
    return {name: array - model.arrays[name] for name, array in trainer.parameters.items()}


def assert_near(found, expected, tolerance):
    for name, array in expected.items():
        assert np.linalg.norm(found[name] - array) < tolerance * np.linalg.norm(array), name


@pytest.mark.parametrize(
    ("tokens", "has_kernel"), [(301, True), pytest.param(1, True, marks=SLOW), pytest.param(40, False, marks=SLOW)]
)
def test_value_and_gradients_with_an_empty_group_and_a_full_one(tokens, has_kernel, monkeypatch):
    monkeypatch.setattr(machine, "TARGET", replace(TARGET, has_grouped_products=has_kernel))
    model, batch = block(), batch_of(tokens)
    (result,) = bd.Runner(model).run(batch).values()
    np.testing.assert_allclose(result, by_token(model.arrays, batch["x"]), atol=1e-5)
    changes = after_steps(model, batch, 1, threads=1)
    for name, change in changes.items():
        direction = normal(*change.shape, seed=9, dtype=np.float64)
        moved = (model.arrays | {name: model.arrays[name] + step * direction} for step in (1e-6, -1e-6))
        ends = [np.sum(by_token(weights, batch["x"]) ** 2) for weights in moved]
        slack = 1e-3 * float(np.linalg.norm(change))
        assert np.sum(change * direction) == pytest.approx(-1e-3 * (ends[0] - ends[1]) / 2e-6, abs=slack), name
    assert not changes[DOWN][3 * WIDTH : 4 * WIDTH].any()
    assert_same(after_steps(model, batch, 1, threads=3), changes)


@SLOW
@pytest.mark.parametrize(("bits", "rank"), [(4, 1), (8, 16)])
def test_adapters_learn_over_quantized_experts_as_over_their_floats(bits, rank):
    quantized, batch = bd.quantize(block(), bits=bits), batch_of(77)
    assert ROUTER in quantized.arrays and GATE_UP not in quantized.arrays
    (result,) = bd.Runner(quantized).run(batch).values()
    np.testing.assert_allclose(result, by_token(quantized.dequantized().arrays, batch["x"]), atol=1e-5)
    found, expected = (after_steps(bd.lora(each, rank=rank), batch, 2) for each in (quantized, quantized.dequantized()))
    assert len(expected) == 4
    assert_near(found, expected, 1e-3)


@SLOW
@pytest.mark.parametrize("method", [machine.bfloat16_method(), "int16", "widening"])
@pytest.mark.parametrize("is_adapted", [False, True])
def test_each_way_to_multiply_in_bfloat16(method, is_adapted, monkeypatch):
    monkeypatch.setattr(machine, "bfloat16_method", lambda: method)
    model, batch = bd.lora(bd.quantize(block(), bits=8), rank=8) if is_adapted else block(), batch_of(130)
    found, expected = (after_steps(model, batch, 2, precision=each) for each in ("bfloat16", "float32"))
    assert_near(found, expected, 0.06)


class Stacked(nn.Module):
    def __init__(self):
        self.first, self.matrices = nn.Linear(WIDTH, WIDTH), nn.Parameter(normal(EXPERTS, WIDTH, WIDTH))
        self.last = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.last(self.first(x) @ self.matrices)


@pytest.mark.parametrize("change", [bd.lora, bd.quantize])
@pytest.mark.parametrize("is_saved", [False, True], ids=["modules", "onnx"])
def test_a_stack_of_matrices_that_is_passed_over_is_named(change, is_saved, tmp_path):
    model = bd.trace(Stacked(), INPUTS)
    if is_saved:
        model.save(tmp_path / "stacked.onnx")
        model = bd.load(tmp_path / "stacked.onnx")
    with pytest.warns(UserWarning, match="'matrices'"):
        change(model)
