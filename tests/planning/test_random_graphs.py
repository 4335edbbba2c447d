"""Random graphs with random priorities and requested outputs agree with everything on and everything off.

Small ones meet every kind of aliasing. Large ones meet the tiles, blocks and tasks, and must give the same bits on any
number of threads. BENDAY_RANDOM_GRAPHS sets how many small ones are tried, and BENDAY_RANDOM_SEED which.
"""

import os

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import benday as bd
from support.helpers import assert_same
from support.random_graphs import LARGE, SMALL, assert_agrees, build, stepped

SHARDS = 2
GRAPHS = int(os.environ.get("BENDAY_RANDOM_GRAPHS", 120))
SEED = int(os.environ.get("BENDAY_RANDOM_SEED", 0))
THREADS = (1, 2, 5, 16)


@pytest.mark.parametrize("shard", range(SHARDS))
def test_optimizations_change_no_value_and_no_gradient(shard):
    @seed(SEED * SHARDS + shard)
    @settings(max_examples=GRAPHS // SHARDS, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.integers(0, 2**60))
    def check(drawn):
        graph, model, outputs = build([SEED, shard, drawn], SMALL)
        choices = [bd.Patterns("none"), bd.Patterns("all"), *[bd.Patterns("all", disable=["Fuse"])] * (drawn % 3 == 0)]
        found = [stepped(graph, model, outputs, patterns=patterns, threads=1) for patterns in choices]
        for each in found:
            assert_agrees(each, graph, found[0])

    check()


@pytest.mark.parametrize(
    "number", [pytest.param(each, marks=[pytest.mark.slow] * (each >= GRAPHS // 6)) for each in range(GRAPHS)]
)
@pytest.mark.sweep
def test_blocks_and_threads_change_no_value_and_no_gradient(number):
    graph, model, outputs = build([SEED, number], LARGE)
    plain = stepped(graph, model, outputs, patterns=bd.Patterns("none"), threads=THREADS[number % len(THREADS)])
    found = [stepped(graph, model, outputs, threads=threads) for threads in THREADS]
    assert_agrees(plain, graph, plain)
    assert_agrees(found[0], graph, plain)
    for each in found[1:]:
        assert_same(each, found[0])
