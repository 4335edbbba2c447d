"""One source serves many layers and many shapes."""

import numpy as np
import pytest
from small_bert import small_bert

import benday as bd
from benday.backends.codegen.c_source import function_body
from benday.backends.codegen.placing import Placed
from benday.backends.cpu import building


def sources_at(trainer, rows, length):
    ids = np.zeros((rows, length), np.int64)
    return set(trainer.plan({"input_ids": ids, "labels": ids})._executable.sources)


@pytest.mark.slow
def test_a_new_length_rarely_needs_a_new_kernel():
    trainer = bd.Trainer(small_bert(width=256, layers=1), bd.CrossEntropy("logits"), threads=2)
    known, lengths, needy = (
        sources_at(trainer, 8, 128),
        np.random.default_rng(0).permutation(np.arange(20, 128))[:24],
        0,
    )
    for length in lengths:
        needy += not (own := sources_at(trainer, 8, length)) <= known
        known |= own
    assert needy <= len(lengths) // 4


@pytest.mark.slow
def test_each_distinct_kernel_is_built_once_and_sharing_changes_none(monkeypatch):
    built, ids = [], np.zeros((4, 32), np.int64)
    monkeypatch.setattr(building, "function_body", lambda procedure: built.append(0) or function_body(procedure))

    def image(layers):
        built.clear()
        return (
            bd.Trainer(small_bert(layers=layers), bd.CrossEntropy("logits"))
            .plan({"input_ids": ids, "labels": ids})
            ._executable
        )

    few, shared = image(6), image(12)
    assert len(shared.sources) == len(few.sources) and len(built) < len(shared.tasks) / 8
    monkeypatch.setattr(Placed, "description", lambda *_: object())
    assert image(12).to_bytes() == shared.to_bytes()


def test_sharing_changes_no_cuda_kernel(monkeypatch):
    trainer = bd.Trainer(small_bert(layers=3, width=128), bd.CrossEntropy("logits"), device="cuda", precision="float16")
    batch = dict.fromkeys(("input_ids", "labels"), np.zeros((16, 100), np.int64))
    shared = trainer.plan(batch)._executable.to_bytes()
    monkeypatch.setattr(Placed, "description", lambda _: object())
    assert trainer.plan(batch)._executable.to_bytes() == shared
