"""Losses that users write as functions of the model and the batch."""

import numpy as np
import pytest

import benday as bd
from benday import nn
from benday.nn import functional as F
from support.checkpoints import write_recorded
from support.helpers import assert_same, labelled, normal, numeric_gradient, perceptron, tied_model

BUILT_IN = bd.CrossEntropy("logits")


def summed(model, batch):
    logits, labels = model(batch), batch["labels"]
    total = F.cross_entropy(logits, labels, reduction="sum")
    return total, (labels != -100).sum(), {"hits": (logits.argmax(1) == labels).sum()}


def trainer_for(loss, model=None, **options):
    return bd.Trainer(model or perceptron(), loss, bd.SGD(lr=0.1), **options)


@pytest.mark.parametrize("micro_batches", [1, 4])
def test_a_total_and_a_count_train_as_the_built_in_loss_and_metrics_share_the_count(micro_batches):
    batch = labelled() | {"names": list("abcdef")}
    batch["labels"][[0, 1, 4]] = -100
    own, built_in = trainer_for(summed, micro_batches=micro_batches), trainer_for(BUILT_IN)
    expected = built_in.evaluate(batch)
    hits = np.sum(expected["logits"].argmax(1) == batch["labels"])
    assert own.step(batch) == pytest.approx({"loss": float(built_in.step(batch)["loss"]), "count": 3, "hits": hits / 3})
    assert_same(own.parameters, built_in.parameters, atol=1e-6)
    assert list(own.evaluate({"x": batch["x"]})) == ["logits"]


def test_two_passes_with_a_detached_reference_have_the_gradient_of_float64_differences():
    def preference(model, batch):
        margin = model({"x": batch["chosen"]})[:, 0] - model({"x": batch["rejected"]})[:, 0]
        penalty = model.parameters["second.lora_A"].square().sum()
        reference = model({"x": batch["chosen"]}, adapters=False)[:, 0]
        return -F.logsigmoid(margin - reference).mean() + penalty / 10

    base, batch = perceptron(np.float64), {"chosen": normal(6, 5), "rejected": normal(6, 5, seed=1)}
    trainer = trainer_for(preference, bd.lora(base, rank=2, alpha=2), micro_batches=2)
    trainer.parameters["second.lora_B"] = normal(2, 3)
    weights = base.parameters

    def by_numpy(down):
        def score(x, change):
            hidden = np.tanh(x @ weights["first.weight"] + weights["first.bias"])
            return (hidden @ (weights["second.weight"].T + change) + weights["second.bias"])[:, 0]

        change = down @ normal(2, 3)
        margin = score(batch["chosen"], change) - score(batch["rejected"], change) - score(batch["chosen"], 0)
        return np.logaddexp(0, -margin).mean() + np.square(down).sum() / 10

    down = trainer.parameters["second.lora_A"]
    assert trainer.evaluate(batch) == pytest.approx({"loss": by_numpy(down)})
    np.testing.assert_allclose(trainer.gradients(batch)["second.lora_A"], numeric_gradient(by_numpy, down), atol=1e-7)


def test_each_pass_has_its_own_dropout_unless_it_is_not_training():
    def distances(model, batch):
        first, second = model(batch), model(batch)
        plain = [model(batch, training=False) for _ in range(2)]
        return F.mse_loss(first, second), 1, {"plain": F.mse_loss(*plain)}

    trainer = trainer_for(distances, perceptron(dropout=0.5))
    results = trainer.step(labelled())
    assert (results["loss"] > 0.01, results["plain"], trainer.evaluate(labelled())["loss"]) == (True, 0, 0)


def test_outputs_and_gradients_by_name_are_those_of_the_pass_on_the_batch_itself():
    def penalized(model, batch):
        model({"x": -batch["x"]})
        total, count = BUILT_IN(model, batch)
        return total / count

    own, built_in = (trainer_for(loss, outputs=["hidden", "grad:hidden"]) for loss in (penalized, BUILT_IN))
    assert_same(own.step(labelled()), built_in.step(labelled()), atol=1e-6)


@pytest.mark.parametrize(
    "losses",
    [
        lambda logits, ids: F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), reduction="none"),
        lambda logits, ids: F.cross_entropy(logits[:, :-1].transpose(1, 2), ids[:, 1:], reduction="none"),
    ],
)
def test_log_probabilities_of_tokens_never_need_the_whole_logits(losses):
    def likelihood(model, batch):
        return F.logsigmoid(-losses(model(batch), batch["ids"]).reshape(2, -1).sum(1)).mean()

    plan = trainer_for(likelihood, tied_model(30_000, 16)).plan({"ids": np.zeros((2, 2048), int)})
    assert plan.arena_bytes < 2 * 2048 * 30_000 * 4 / 4


def coupled(model, batch):
    return (model(batch) @ model(batch).T).mean()


coupled.couples_rows = True
SCALE = nn.Parameter(np.ones(()))


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (coupled, {"micro_batches": 2}, "compares the rows of a batch.*memory_limit"),
        (lambda model, batch: model(batch), {}, r"<Tensor float32\[6, 3\]> as its loss, which must be one number"),
        (lambda model, batch: 1.0, {}, r"returned 1.0. Return a mean over rows, or \(total, count\)"),
        (lambda model, batch: batch["lables"], {}, r"test_objectives.py, line \d+ .*'lables'.*'labels'"),
        (lambda model, batch: model(batch, outputs="hiden"), {}, "no tensor 'hiden'.*'hidden'"),
        (lambda model, batch: model(batch, adapters=False), {}, "no adapters to switch off"),
        (lambda model, batch: model({"x": batch["labels"]}), {}, r"'x' is int64\[6\], but the model takes"),
        (lambda model, batch: model({}), {}, "without its input 'x'"),
        (lambda model, batch: F.mse_loss(model(batch), batch["labels"]), {}, r"test_objectives.py.*shape \[6, 3\]"),
        (lambda model, batch: model(batch).sum() * SCALE, {}, "no part of the model, so it would never train"),
        (lambda model, batch: (model(batch).sum(), 1, {"loss": 1}), {}, "a metric 'loss'"),
        (lambda model, batch, weights: 0, {}, "a function of the model and the batch"),
    ],
)
def test_mistakes_are_named(loss, options, message):
    with pytest.raises(bd.Error, match=message):
        trainer_for(loss, **options).plan(labelled())


def test_a_job_trains_by_a_users_loss_and_reports_the_tasks_metrics(tmp_path):
    def weighted(model, batch):
        losses = F.cross_entropy(model(batch), batch["labels"], reduction="none")
        return (losses * batch["weight"]).sum(), batch["weight"].sum(), {"twice": 2 * batch["weight"].sum()}

    for name, rows in (("train", 48), ("valid", 15)):
        x = normal(rows, 5)
        np.savez(tmp_path / f"{name}.npz", x=x, labels=x[:, :3].argmax(1), weight=np.arange(rows) % 4.0)
    for task in ("classify", None):
        job = bd.prepare(
            perceptron(), tmp_path / "train.npz", task=task, validation=tmp_path / "valid.npz", loss=weighted
        )
        found = bd.finetune(job, tmp_path / "tuned.onnx", epochs=3, batch_size=6, lr=0.03)["validation"]
        logits, labels = bd.Runner(bd.load(tmp_path / "tuned.onnx")).run({"x": x})["logits"], x[:, :3].argmax(1)
        losses = np.logaddexp.reduce(logits, 1) - logits[np.arange(15), labels]
        assert found["loss"] == pytest.approx(np.average(losses, weights=np.arange(15) % 4), rel=1e-5)
        assert found["twice"] == pytest.approx(2)
        assert found.get("accuracy") == (task and pytest.approx(np.mean(logits.argmax(1) == labels)))


def test_a_pretrained_model_without_its_adapters_is_the_base(tmp_path):
    def change(model, batch):
        return model(batch).mean(), 1, {"base": model(batch, adapters=False).mean()}

    base = bd.load(write_recorded(tmp_path, "LlamaForCausalLM"))
    batch = {"input_ids": np.arange(12).reshape(2, 6), "attention_mask": np.ones((2, 6), int)}
    trainer = trainer_for(change, bd.lora(base))
    first, second = trainer.step(batch), trainer.step(batch)
    assert first["base"] == second["base"] == pytest.approx(first["loss"], rel=1e-5)
    assert second["loss"] < first["loss"] - 1e-3
