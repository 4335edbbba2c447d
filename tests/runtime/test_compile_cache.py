"""A cached image is used when nothing that decides it has changed, and never otherwise."""

import os

import numpy as np
import pytest

import benday as bd
from benday.runtime.compiling import compile_cache, compiler
from support.helpers import assert_same, labelled, normal, parse

LOSS = bd.CrossEntropy("logits")


@pytest.fixture
def compiles(monkeypatch):
    """A list that grows with each one."""
    made, compile_within = [], compiler.compile_within
    monkeypatch.setattr(compiler, "compile_within", lambda *given: made.append(0) or compile_within(*given))
    salt = os.urandom(8).hex()
    monkeypatch.setattr(compile_cache, "source_digest", lambda: salt)
    return made


def model(factor=2.0, offsets=(1, 2, 3), op="Tanh", seed=0):
    """Its factor is in a node, and its offsets in an initializer that does not train."""
    nodes = f"f = Constant <value_float = {factor}> () c = Cast <to = 1> (offsets) p = MatMul(x, w) a = {op}(p)"
    text = f"(float[n,5] x) => (float[n,3] logits) {{ {nodes} m = Mul(a, f) logits = Add(m, c) }}"
    return bd.load(parse(text, w=normal(5, 3, seed=seed), offsets=offsets))


def stepped(subject=None, loss=LOSS, optimizer=None, batch=None, **options):
    trainer = bd.Trainer(subject or model(), loss, optimizer or bd.SGD(lr=0.1), **{"threads": 1} | options)
    return trainer.step(batch or labelled()) | dict(trainer.parameters)


def with_priority():
    (subject := model()).prefer_inplace("a", {"TanhInplace": 0})
    return subject


CHANGES = {
    "a node's constant": lambda: stepped(model(factor=3.0)),
    "an initializer": lambda: stepped(model(offsets=(3, 2, 1))),
    "an op": lambda: stepped(model(op="Sigmoid")),
    "a priority": lambda: stepped(with_priority()),
    "the batch": lambda: stepped(batch=labelled(rows=7)),
    "the loss": lambda: stepped(loss=bd.CrossEntropy("logits", label_smoothing=0.1)),
    "class weights": lambda: [stepped(loss=bd.CrossEntropy("logits", weight=[1, 2, n])) for n in (3, 4)][1],
    "the optimizer": lambda: stepped(optimizer=bd.Adagrad(lr=0.1)),
    "a switch": lambda: stepped(optimizer=bd.SGD(lr=0.1, maximize=True)),
    "a slot": lambda: stepped(optimizer=bd.SGD(lr=0.1, momentum=0.5)),
    "frozen": lambda: stepped(frozen="w"),
    "outputs": lambda: stepped(outputs=["a"]),
    "patterns": lambda: stepped(patterns=bd.Patterns(disable=["Fuse"])),
    "threads": lambda: stepped(threads=2),
    "micro_batches": lambda: stepped(micro_batches=2),
    "clip_norm": lambda: [stepped(clip_norm=limit) for limit in (0.1, 0.01)][1],
    "precision": lambda: stepped(precision="bfloat16"),
    "memory_limit": lambda: stepped(memory_limit="1GiB"),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_whatever_decides_an_image_is_in_its_key(change, compiles, monkeypatch):
    stepped()
    compiles.clear()
    first, count = CHANGES[change](), len(compiles)
    assert_same(CHANGES[change](), first)
    assert len(compiles) == count > 0
    monkeypatch.setattr(compiler, "key_of", lambda _: None)
    assert_same(CHANGES[change](), first)


def test_weights_rates_and_seeds_are_not(compiles, monkeypatch):
    stepped()
    found = stepped(model(seed=1), optimizer=bd.SGD(lr=lambda _: 0.5), seed=3)
    assert len(compiles) == 1
    monkeypatch.setattr(compiler, "key_of", lambda _: None)
    assert_same(stepped(model(seed=1), optimizer=bd.SGD(lr=0.5)), found)


def test_another_version_of_benday_compiles_again(compiles, monkeypatch):
    stepped()
    monkeypatch.setattr(compile_cache, "source_digest", lambda: os.urandom(8).hex())
    stepped()
    assert len(compiles) == 2


def test_a_users_code_is_never_cached(compiles):
    class Swapping(bd.Pattern):
        def __init__(self, replacement):
            self.replacement = replacement

        def matches(self, op):
            return op.type == "Tanh"

        def apply(self, op, rewriter):
            rewriter.replace(op, getattr(rewriter.op, self.replacement)(*op.inputs))

    class OwnLoss(bd.CrossEntropy):
        pass

    for op in ("Sigmoid", "Relu"):
        assert_same(stepped(patterns=bd.Patterns(enable=[Swapping(op)])), stepped(model(op=op)))
    compiles.clear()
    stepped(loss=OwnLoss("logits")), stepped(loss=OwnLoss("logits"))
    assert len(compiles) == 2


def test_a_cached_image_keeps_its_errors_its_constants_and_the_values_that_decide_its_shapes(compiles):
    nodes = "g = Gather(table, i) c = Cast <to = 1> (g) y = Reshape(c, shape)"
    proto = parse(f"(int64[n] i, int64[2] shape) => (float[] y) {{ {nodes} }}", table=np.arange(20_000))
    proto.graph.node[0].name = "{a}"
    for _ in range(2):
        compiles.clear()
        runner = bd.Runner(bd.load(proto))
        assert runner.run({"i": [5, 19_999], "shape": [1, 2]})["y"].tolist() == [[5, 19_999]]
        assert runner.run({"i": [5, 19_999], "shape": [2, 1]})["y"].tolist() == [[5], [19_999]]
        with pytest.raises(bd.InputError, match=r"node '\{a\}' has the value 20000 at \[1\]"):
            runner.run({"i": [5, 20_000], "shape": [2, 1]})
    assert len(compiles) == 1  # the import that finds which values are needed


def test_source_that_has_changed_since_the_import_gives_no_key(monkeypatch):
    assert compile_cache.source_digest.__wrapped__()
    monkeypatch.setattr(compile_cache, "IMPORTED_AT", 0)
    assert compile_cache.source_digest.__wrapped__() is None


@pytest.mark.usefixtures("compiles")
def test_a_plan_is_not_kept_under_settings_that_came_after_it():
    trainer = bd.Trainer(model(), loss := bd.CrossEntropy("logits"), bd.SGD(lr=0.1), threads=1)
    trainer.plan(labelled())
    loss.label_smoothing = 0.5
    trainer.step(labelled())
    assert stepped(loss=bd.CrossEntropy("logits", label_smoothing=0.5))["loss"] != stepped()["loss"]
