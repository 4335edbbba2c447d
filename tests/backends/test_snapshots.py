"""The kernels of a few models. A change that should only move code leaves them as they are.

After a change that is meant to alter them, run this test with BENDAY_UPDATE_SNAPSHOTS=1, and read the difference.
"""

import hashlib
import os

import numpy as np
import pytest
from small_bert import small_bert

import benday as bd
from benday.backends.cpu.backend import CpuBackend
from benday.cli.demo import small_network
from support import SUPPORT
from support.helpers import labelled, normal, perceptron

SNAPSHOTS = SUPPORT / "snapshots"
IDS = np.zeros((8, 96), np.int64)
STEPS = {
    "perceptron": (lambda: perceptron(inputs=784, hidden=256), labelled(32, inputs=784), {}),
    "convolutions": (lambda: small_network(0), {"images": normal(64, 1, 8, 8), "labels": IDS[0, :64]}, {}),
    "transformer": (lambda: small_bert(heads=8), {"input_ids": IDS, "labels": IDS}, {}),
    "transformer_in_parts": (
        lambda: small_bert(layers=1),
        {"input_ids": IDS, "labels": IDS},
        {"micro_batches": 2, "precision": "float16", "clip_norm": 1},
    ),
}


def describe(plan):
    """A line for each kernel, in order: a digest of its source, its tasks, and the ops that it came from."""
    yield f"arena {plan.arena_bytes}, state {plan.state_bytes}"
    entries = list(plan._schedule.launched())
    for entry, launch in zip(entries, CpuBackend(threads=2).launches(entries), strict=True):
        ops = dict.fromkeys(node.op.source.type for node in entry.nodes)
        yield f"{hashlib.sha256(launch.source.encode()).hexdigest()[:8]} {launch.tasks:3} {' '.join(ops)}"


@pytest.mark.parametrize("name", STEPS)
def test_the_kernels_are_as_recorded(name):
    make, batch, options = STEPS[name]
    lines = list(describe(bd.Trainer(make(), bd.CrossEntropy("logits"), threads=2, **options).plan(batch)))
    if os.environ.get("BENDAY_UPDATE_SNAPSHOTS"):
        (SNAPSHOTS / f"{name}.txt").write_text("\n".join(lines) + "\n")
    assert lines == (SNAPSHOTS / f"{name}.txt").read_text().splitlines()
