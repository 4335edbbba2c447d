"""The models whose exports are held against the Python trainer, each with a maker of batches."""

import numpy as np
from small_bert import small_bert

import benday as bd
from benday.cli.demo import small_network
from support.exported import Exported
from support.helpers import assert_same, labelled, normal, perceptron

LOSS = bd.CrossEntropy("logits")


def recurrent():
    b = bd.Builder()
    x = b.input("x", np.float32, [7, "batch", 5])
    weights = [b.parameter(name, normal(2, 64, size) / 3) for name, size in (("w", 5), ("r", 16))]
    last = b.op.LSTM(
        x, *weights, b.parameter("b", normal(2, 128) / 3), hidden_size=16, direction="bidirectional", outputs=2
    )[1]
    return b.build(
        b.op.MatMul(b.op.ReduceSum(last, [0], keepdims=0), b.parameter("head", normal(16, 3)), name="logits")
    )


def images(seed):
    return {"images": normal(6, 1, 8, 8, seed=seed), "labels": labelled(seed=seed)["labels"]}


def tokens(seed):
    ids = np.random.default_rng(seed).integers(0, 100, (3, 29))
    return {"input_ids": ids, "labels": ids}


CASES = {
    "perceptron": (lambda: perceptron(inputs=70, hidden=50, dropout=0.2), lambda seed: labelled(30, seed, inputs=70)),
    "convolutions": (lambda: small_network(0), images),
    "lstm": (recurrent, lambda seed: labelled(seed=seed) | {"x": normal(7, 6, 5, seed=seed)}),
    "bert with lora": (lambda: bd.lora(small_bert(), rank=4), tokens),
}


def assert_learns_as_in_python(make_trainer, batch_of, folder, target="host", steps=20, tolerance=1e-4, **building):
    """The export is made after a step, so that it has to carry the optimizer's state on."""
    trainer, batches = make_trainer(), [batch_of(step % 4) for step in range(steps)]
    trainer.step(batches[0])
    trainer.export_c(folder, batches[0], target=target)
    program = Exported(folder, **building)
    rates = [float(np.float32(trainer.optimizer.lr * (1 - step / 40))) for step in range(steps)]
    expected, first_rate = [], trainer.optimizer.lr
    for batch, rate in zip(batches, rates, strict=True):
        trainer.optimizer.lr = rate
        expected.append(trainer.step(batch)["loss"])
    np.testing.assert_allclose(program.losses(batches, rates), expected, rtol=tolerance)

    restored = make_trainer()
    assert restored.optimizer.lr == first_rate
    restored.restore(program.saved())
    assert restored.step_count == steps + 1
    inputs = {name: array for name, array in batches[1].items() if name != "labels"}
    evaluated, predicted = program.call([("evaluate", batches[1], 0), ("predict", inputs, 0)])
    found = predicted.outputs | {"loss": np.float32(evaluated.loss)}
    for each in (trainer, restored):
        results = each.evaluate(batches[1])
        assert_same(found, {name: results[name] for name in found}, rtol=30 * tolerance, atol=30 * tolerance)
    return program
