"""A frozen weight has one home, however it was frozen: the array that the model has."""

import numpy as np
import pytest

import benday as bd
from benday.backends.executable import Borrowed
from benday.cli.demo import small_network
from support.helpers import assert_same, labelled, normal, parse, perceptron
from support.internals import engine_of
from support.quantized_forms import dequantized, levels, scales

LOSS = bd.CrossEntropy("logits")
BATCH = labelled(inputs=300)
WAYS = {
    "frozen": lambda model: bd.Trainer(model, LOSS, frozen="first"),
    "trainable": lambda model: bd.Trainer(model, LOSS, trainable="second"),
    "lora": lambda model: bd.Trainer(bd.lora(model), LOSS),
    "micro-batches": lambda model: bd.Trainer(model, LOSS, frozen="first", micro_batches=2),
    "runner": bd.Runner,
}


@pytest.mark.parametrize("name", ["first.weight", "first.bias"])
@pytest.mark.parametrize("way", WAYS)
def test_it_is_read_where_the_model_has_it(way, name):
    model = perceptron(inputs=300, hidden=100)
    subject = WAYS[way](model)
    store, plan = engine_of(subject).store, subject.plan(BATCH)
    assert np.shares_memory(store.read(("weight", name)), model.parameters[name])
    assert Borrowed(name) in plan._executable.borrowed.values()
    assert store.state.size < model.parameters["first.weight"].nbytes <= plan.state_bytes


@pytest.mark.parametrize("make", [perceptron, lambda: small_network(0)])
def test_setting_it_moves_it_and_leaves_the_model_alone(make, tmp_path):
    model, batch = make(), labelled() | {"images": normal(6, 1, 8, 8)}
    frozen, free = bd.Trainer(model, LOSS, frozen="first"), bd.Trainer(model, LOSS)
    frozen.evaluate(batch)
    frozen.save(tmp_path / "before")
    free.parameters["first.weight"] = frozen.parameters["first.weight"] = given = model.parameters["first.weight"] * 3
    given[...] = 0
    assert_same(frozen.evaluate(batch), free.evaluate(batch))
    assert_same(model.parameters, make().parameters)
    frozen.restore(tmp_path / "before")
    assert_same(frozen.evaluate(batch), bd.Trainer(model, LOSS).evaluate(batch))


def test_restoring_equal_values_makes_no_second_home(tmp_path):
    model = perceptron()
    trainer = bd.Trainer(model, LOSS, frozen="first")
    trainer.save(tmp_path / "state")
    trainer.restore(tmp_path / "state")
    assert np.shares_memory(engine_of(trainer).store.read(("weight", "first.weight")), model.parameters["first.weight"])


def test_a_quantized_weight_is_borrowed_and_not_copied_into_the_image():
    nodes, constants = dequantized("", q=levels(np.int8, 300, 200), s=scales())
    model = bd.load(parse(f"(float[n,300] h) => (float[n,200] y) {{ {nodes} }}", **constants))
    image = bd.Runner(model).plan({"h": normal(2, 300)})._executable
    assert list(image.borrowed.values()) == [Borrowed("q")]
    assert len(image.to_bytes()) < 300 * 200 / 2
