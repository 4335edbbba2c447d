"""Random graphs with random priorities and requested outputs agree with everything on and everything off.

Small ones meet every kind of aliasing. Large ones meet the tiles, blocks and tasks, and must give the same bits on any
number of threads. BENDAY_RANDOM_GRAPHS sets how many small ones are tried, and BENDAY_RANDOM_SEED which.
"""

import os

import pytest

import benday as bd
from support.batching import check_together
from support.helpers import assert_same
from support.random_graphs import LARGE, SMALL, assert_agrees, build, stepped

SHARDS = 4
GRAPHS = int(os.environ.get("BENDAY_RANDOM_GRAPHS", 120))
SEED = int(os.environ.get("BENDAY_RANDOM_SEED", 0))
THREADS = (1, 2, 5, 16)


def check_optimizations(seed):
    graph, model, outputs = build(seed, SMALL)
    choices = [bd.Patterns("none"), bd.Patterns("all")]
    if seed[-1] % 3 == 0:
        choices.append(bd.Patterns("all", disable=["Fuse"]))
    found = [stepped(graph, model, outputs, patterns=patterns, threads=1) for patterns in choices]
    for results in found:
        assert_agrees(results, graph, found[0])


@pytest.mark.parametrize("shard", [0, *(pytest.param(shard, marks=pytest.mark.slow) for shard in range(1, SHARDS))])
def test_optimizations_change_no_value_and_no_gradient(shard):
    seeds = [(SEED, shard, number) for number in range(GRAPHS // SHARDS)]
    check_together(check_optimizations, {seed: seed for seed in seeds})


def check_blocks_and_threads(number):
    graph, model, outputs = build([SEED, number], LARGE)
    plain = stepped(graph, model, outputs, patterns=bd.Patterns("none"), threads=THREADS[number % len(THREADS)])
    found = [stepped(graph, model, outputs, threads=threads) for threads in THREADS]
    assert_agrees(plain, graph, plain)
    assert_agrees(found[0], graph, plain)
    for each in found[1:]:
        assert_same(each, found[0])


def groups_of_large_graphs():
    """Return a quick group of ten graphs, and slow groups with the rest."""
    first, *others = (range(start, min(start + 10, GRAPHS)) for start in range(0, GRAPHS, 10))
    return [first, *(pytest.param(numbers, marks=pytest.mark.slow) for numbers in others)]


@pytest.mark.sweep
@pytest.mark.parametrize("numbers", groups_of_large_graphs(), ids=lambda numbers: f"from {numbers[0]}")
def test_blocks_and_threads_change_no_value_and_no_gradient(numbers):
    check_together(check_blocks_and_threads, {number: number for number in numbers})
