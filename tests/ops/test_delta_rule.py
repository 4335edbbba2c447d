"""The gated delta rule: its kernel and its decomposition against a loop over the tokens in float64."""

from dataclasses import replace

import numpy as np
import pytest

import benday as bd
from benday import nn
from benday.backends.cpu.backend import TARGET
from benday.ir.nodes import FusedKernel
from benday.nn.sequences.layout import DeltaRuleInputs, SequenceLayout
from benday.runtime import machine
from support.helpers import assert_same, normal

SLOW = pytest.mark.slow


def arrays_for(length, key_size=5, value_size=19):
    """Two heads of keys for four of values. The first head forgets nothing, and the second is cleared now and then."""
    keys, log_decays = normal(2, length, 2, key_size, seed=1), -np.exp(normal(2, length, 4, seed=3) - 2)
    keys[1, :, 0] = keys[1, 0, 0]  # one key throughout makes the chunk's triangular system as hard as it gets
    log_decays[:, :, 0], log_decays[:, 31::33, 1] = 0, -np.inf
    return {
        "queries": normal(2, length, 2, key_size),
        "keys": keys / np.linalg.norm(keys, axis=3, keepdims=True),
        "values": normal(2, length, 4, value_size, seed=2),
        "log_decays": log_decays,
        "betas": 1 / (1 + np.exp(-2 * normal(2, length, 4, seed=4))),
    }


def by_token(arrays):
    queries, keys, values, log_decays, betas = (array.astype(np.float64) for array in arrays.values())
    queries, keys = queries.repeat(2, 2), keys.repeat(2, 2)
    state, results = np.zeros((2, 4, keys.shape[3], values.shape[3])), []
    for token in range(values.shape[1]):
        state = state * np.exp(log_decays[:, token, :, None, None])
        update = (values[:, token] - np.einsum("bhk,bhkv->bhv", keys[:, token], state)) * betas[:, token, :, None]
        state = state + keys[:, token, :, :, None] * update[:, :, None]
        results.append(np.einsum("bhk,bhkv->bhv", queries[:, token], state))
    return np.stack(results, 1)


class DeltaRule(nn.Module):
    """Its inputs are added to parameters of zeros, so that one step of SGD shows their gradients."""

    def __init__(self, arrays):
        for name, array in arrays.items():
            self.register_parameter(f"to_{name}", nn.Parameter(np.zeros_like(array)))

    def forward(self, queries, keys, values, log_decays, betas):
        given = queries, keys, values, log_decays, betas
        inputs = DeltaRuleInputs(*(x + zeros for x, zeros in zip(given, self.parameters(), strict=True)))
        return SequenceLayout(values.shape[1]).gated_delta_rule(inputs)


def trainer_for(arrays, **options):
    model = bd.trace(DeltaRule(arrays), {name: (array.dtype, array.shape) for name, array in arrays.items()})
    return bd.Trainer(model, lambda model, batch: (model(batch) ** 2).sum(), bd.SGD(lr=1), **options)


def results_of(trainer, arrays):
    (result,) = (value for name, value in trainer.evaluate(arrays).items() if name != "loss")
    trainer.step(arrays)
    return {"result": result} | {name.removeprefix("to_"): -change for name, change in trainer.parameters.items()}


def assert_is_as_by_token(found, arrays, tolerance):
    expected = by_token(arrays)
    np.testing.assert_allclose(found["result"], expected, atol=tolerance * np.abs(expected).max())
    for name, array in arrays.items():
        direction = normal(*array.shape, seed=5, dtype=np.float64)
        ends = [np.sum(by_token(arrays | {name: array + step * direction}) ** 2) for step in (1e-6, -1e-6)]
        slack = 4 * tolerance * float(np.linalg.norm(found[name])) + 1e-6
        assert np.sum(found[name] * direction) == pytest.approx((ends[0] - ends[1]) / 2e-6, abs=slack), name


@pytest.mark.parametrize("length", [130, *(pytest.param(each, marks=SLOW) for each in (1, 63, 64, 65))])
def test_the_kernel_has_the_value_and_gradients_of_the_loop_on_any_threads(length):
    arrays = arrays_for(length)
    found = results_of(trainer_for(arrays, threads=1), arrays)
    assert_is_as_by_token(found, arrays, 1e-5)
    assert_same(results_of(trainer_for(arrays, threads=3), arrays), found)


@SLOW
def test_heads_of_the_usual_size_in_bfloat16():
    arrays = arrays_for(70, 128, 128)
    assert_is_as_by_token(results_of(trainer_for(arrays, precision="bfloat16"), arrays), arrays, 2e-2)


@SLOW
@pytest.mark.parametrize("length", [5, 130])
def test_a_target_with_no_kernel_for_it_gets_plain_ops(length, monkeypatch):
    monkeypatch.setattr(machine, "TARGET", replace(TARGET, fused_ops=()))
    trainer = trainer_for(arrays := arrays_for(length))
    nodes = (node for entry in trainer.plan(arrays)._schedule.entries for node in entry.nodes)
    assert not any(isinstance(node, FusedKernel) for node in nodes)
    assert_is_as_by_token(results_of(trainer, arrays), arrays, 1e-5)
