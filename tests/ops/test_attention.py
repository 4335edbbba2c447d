"""The attention op: its kernel and its decomposition against NumPy, and its gradient against finite differences."""

from dataclasses import replace

import numpy as np
import pytest

from benday.backends.cpu.backend import TARGET
from benday.ir.graph import Graph, evaluate
from benday.ir.nodes import Contraction, FusedKernel
from benday.ir.types import UINT64
from benday.ops.arrays.random import keep_mask
from benday.ops.layers.attention import Form
from benday.runtime import machine
from support.attention_forms import FORMS, arrays_for, results_of, trainer_for
from support.batching import check_together
from support.helpers import assert_same, normal

#: The batch, the heads of the queries and of the keys, the numbers of queries and keys, and the two widths.
SIZES = [(2, 4, 2, 5, 7, 3, 2), (1, 1, 1, 1, 1, 1, 1), (1, 2, 1, 290, 545, 33, 40), (3, 3, 3, 97, 256, 32, 8)]


def by_numpy(form, arrays):
    queries = arrays["queries"]
    keys, values = (arrays[role].repeat(queries.shape[1] // arrays[role].shape[1], 1) for role in ("keys", "values"))
    scores = queries @ keys.swapaxes(2, 3) * form.scale
    scores = np.tanh(scores / form.cap) * form.cap if form.cap else scores
    filled = arrays.get("fill", 0) + (scores if form.adds_fill else 0)
    scores = np.where(arrays.get("mask", True), scores + arrays.get("bias", 0) + arrays.get("offset", 0), filled)
    ahead = arrays.get("key_positions", np.arange(keys.shape[2]))
    ahead = ahead - arrays.get("query_positions", np.arange(queries.shape[2])[:, None])
    (least, most), own, first = form.band or (-999, 999), arrays.get("query_segments", 0), arrays.get("key_segments", 0)
    is_seen = (least <= ahead) & (ahead <= most) & (first <= own) & (own <= arrays.get("last_segments", first))
    powers = np.exp(scores) * is_seen
    weights = powers / np.maximum(powers.sum(3, keepdims=True), 1e-300) * arrays.get("keep", 1)
    if form.dropout:
        rows = arrays.get("dropout_rows", np.arange(weights[..., 0].size).reshape(*weights.shape[:3], 1))[..., 0]
        graph, shape = Graph(), (int(rows.max()) + 1, weights.shape[3])
        of_all = keep_mask(graph.constant(arrays["key"].item(), UINT64), graph.constant(form.dropout), shape)
        is_kept = evaluate([of_all], {})[0][rows]
        weights = weights * is_kept / (1 - form.dropout)
    return weights @ values


@pytest.mark.parametrize("name", FORMS)
def test_value_and_gradient(name):
    check_together(lambda sizes: check_value_and_gradient(name, sizes), {sizes: sizes for sizes in SIZES})


def check_value_and_gradient(name, sizes):
    form, roles = FORMS[name]
    arrays = arrays_for(sizes, roles)
    found = results_of(trainer_for(form, arrays, threads=1), arrays)
    np.testing.assert_allclose(found["y"], by_numpy(form, arrays), atol=1e-12)
    for role in found.keys() - {"y"}:
        direction = normal(*arrays[role].shape, dtype=np.float64)
        ends = [np.sum(by_numpy(form, arrays | {role: arrays[role] + step * direction}) ** 2) for step in (1e-6, -1e-6)]
        assert np.sum(found[role] * direction) == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-5, abs=1e-6), role
    assert_same(results_of(trainer_for(form, arrays, threads=5), arrays), found)
    for dtype, tolerance in ((np.float32, 1e-5), (np.float16, 1e-2)):
        narrow = arrays_for(sizes, roles, dtype)
        for role, array in results_of(trainer_for(form, narrow), narrow).items():
            np.testing.assert_allclose(array, found[role], atol=tolerance * np.abs(found[role]).max(initial=1))


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_a_target_with_no_kernel_for_it_gets_plain_ops(name, monkeypatch):
    form, roles = FORMS[name]
    arrays = arrays_for((1, 2, 1, 260, 9, 3, 2), roles)
    expected = results_of(trainer_for(form, arrays), arrays)
    monkeypatch.setattr(machine, "TARGET", replace(TARGET, fused_ops=(), product_types=()))
    trainer = trainer_for(form, arrays, outputs=["grad:keys"])
    nodes = {type(node) for entry in trainer.plan(arrays)._schedule.entries for node in entry.nodes}
    assert nodes.isdisjoint((FusedKernel, Contraction))
    assert_same(results_of(trainer, arrays), expected, atol=1e-10)


def test_segments_may_be_any_integers_in_any_order():
    form, roles = FORMS["in segments"]
    arrays, random = arrays_for(SIZES[0], roles, np.float32), np.random.default_rng(1)
    for role in roles:  # float32 cannot tell these apart
        arrays[role] = 2**30 + random.integers(3, size=arrays[role].shape, dtype=np.int32)
    np.testing.assert_allclose(trainer_for(form, arrays).evaluate(arrays)["y"], by_numpy(form, arrays), atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_memory_is_linear_with_a_band_a_padding_bias_and_segments(device):
    def arena_bytes(length):
        shapes = {"queries": (1, 4, length, 8), "keys": (1, 2, length, 8), "values": (1, 2, length, 8)}
        arrays = {role: np.zeros(shape, np.float32) for role, shape in (shapes | {"bias": (1, 1, 1, length)}).items()}
        arrays["query_segments"] = np.zeros((1, 1, length, 1), np.int32)
        arrays["key_segments"] = np.zeros((1, 1, 1, length), np.int32)
        outputs = [f"grad:{role}" for role in shapes]
        trainer = trainer_for(Form(band=(-length, 0)), arrays, device=device, threads=1, outputs=outputs)
        return trainer.plan(arrays).arena_bytes

    assert arena_bytes(32768) < 8.1 * arena_bytes(4096)


def test_a_decode_step_runs_as_plain_ops_that_copy_no_keys():
    form, roles = FORMS["filled"]
    arrays = arrays_for((2, 8, 2, 1, 300, 64, 64), roles, np.float32)
    trainer = trainer_for(form, arrays)
    np.testing.assert_allclose(trainer.evaluate(arrays)["y"], by_numpy(form, arrays), atol=1e-5)
    plan = trainer.plan(arrays)
    assert plan.applied["ExpandSmallAttention"] == 1 and not plan.applied["RecognizeAttention"]
    sizes = [tensor["bytes"] for tensor in plan.to_json()["tensors"] if tensor["name"] not in arrays]
    assert max(sizes) < arrays["keys"].nbytes / 4
