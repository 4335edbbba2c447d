"""What `trace` takes, what it refuses, and what a traced model works with."""

import operator

import numpy as np
import pytest

import benday as bd
from benday import nn
from benday.nn import functional as F
from support.helpers import assert_same, labelled, normal, run_onnxruntime

ROWS = {"x": (np.float32, ["batch", 5])}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(5, 7), function

    def forward(self, x):
        return self.function(self, x)


def perceptron(classes=3, dropout=0.0, ending=nn.Identity):
    class Perceptron(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.dropout, self.second = nn.Linear(5, 32), nn.Dropout(dropout), nn.Linear(32, classes)
            self.ending = ending()

        def forward(self, x):
            return self.ending(self.second(self.dropout(self.first(x).tanh())))

    nn.manual_seed(0)
    return bd.trace(Perceptron(), ROWS)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, x: self.layer(self.layer(x)), r"linear cannot run in the module 'layer'.*\[batch, 7\].*\[7, 5\]"),
        (lambda self, x: x + self.layer(x), r"add cannot run.*float32\[batch, 5\] and float32\[batch, 7\]"),
        (lambda self, x: x.view(x.shape[0], 2, 3), r"reshape cannot run.*\[batch, 2, 3\].*float32\[batch, 5\]"),
        (lambda self, x: x.sum(2), r"dim=2 cannot run.*float32\[batch, 5\]"),
        (lambda self, x: x if x.sum() > 0 else -x, "has no values while forward is traced.*where"),
        (lambda self, x: x.relu_(), "has no 'relu_'.*assign the result of relu"),
        (lambda self, x: x.sigmod(), "has no 'sigmod'.*sigmoid"),
        (lambda self, x: F.stack([x[i] for i in range(len(x))]), "depends on a free axis"),
        (lambda self, x: nn.Linear(5, 2)(x), "cannot make or change a parameter.*__init__"),
        (
            lambda self, x: F.cross_entropy(x, x.long()),
            r"cross_entropy cannot run.*target must have the shape \[batch\]",
        ),
    ],
)
def test_a_mistake_is_reported_at_the_users_line_with_the_shapes(function, message):
    with pytest.raises(bd.ModelError, match=message) as raised:
        bd.trace(Function(function), ROWS)
    assert f"{__file__}, line {function.__code__.co_firstlineno} (`" in str(raised.value)


def added_in_place(x):
    x += 1
    return x


IN_PLACE = [
    added_in_place,
    lambda x: operator.isub(x, 1),
    lambda x: operator.imul(x, 2),
    lambda x: operator.itruediv(x, 2),
    lambda x: operator.ipow(x, 2),
    lambda x: operator.ifloordiv(x, 2),
    lambda x: operator.imod(x, 2),
    lambda x: added_in_place(x.T).T,
    lambda x: added_in_place(x[:, :1]),
    lambda x: added_in_place(x.unsqueeze(0).detach())[0],
    lambda x: F.hardtanh(x, inplace=True),
    *(kind(inplace=True) for kind in (nn.ReLU, nn.ReLU6, nn.SiLU, nn.Mish, nn.Hardsigmoid, nn.Hardswish)),
    *(kind(inplace=True) for kind in (nn.LeakyReLU, nn.ELU, nn.Dropout)),
]


@pytest.mark.parametrize("change", IN_PLACE)
def test_a_tensor_that_pytorch_overwrites_cannot_be_used_again(change):
    def returns_the_old_tensor(self, x):
        hidden = self.layer(x)
        change(hidden)
        return hidden

    for function in (returns_the_old_tensor, lambda self, x: x + change(x)):
        with pytest.raises(bd.ModelError, match=r"test_tracing.py, line \d+.*used again later"):
            bd.Trainer(bd.trace(Function(function), ROWS), bd.MSE("output")).plan({"x": normal(4, 5)})


@pytest.mark.parametrize("change", [operator.iand, operator.ior, operator.ixor])
def test_a_view_that_was_taken_before_an_in_place_change_cannot_be_used(change):
    def returns_an_old_view(self, x):
        mask = x > 0
        view = mask.flatten()
        change(mask, x < 1)
        return view

    with pytest.raises(bd.ModelError, match="a view of its memory is used again later"):
        bd.trace(Function(returns_an_old_view), ROWS)


def test_the_result_of_an_in_place_change_and_the_original_of_a_clone_can_be_used():
    module = Function(lambda self, x: {"y": x + F.relu(added_in_place(x.clone()), inplace=True)})
    repeated = Function(lambda self, x: {"y": added_in_place(x.repeat(1, 2))[:, 5:] + x})
    x = normal(4, 5)
    np.testing.assert_allclose(bd.Runner(bd.trace(module, ROWS)).run({"x": x})["y"], x + np.maximum(x + 1, 0), 1e-6)
    np.testing.assert_allclose(bd.Runner(bd.trace(repeated, ROWS)).run({"x": x})["y"], x + 1 + x, 1e-6)


def test_a_mistake_that_only_a_batch_shows_is_reported_there_too():
    module = Function(lambda self, x: x.reshape(4, -1, 5))
    with pytest.raises(bd.ModelError, match=rf"line {module.function.__code__.co_firstlineno} .*float32\[6, 5\]"):
        bd.Runner(bd.trace(module, ROWS)).plan(labelled())


@pytest.mark.parametrize(
    ("module", "inputs", "message"),
    [
        (object(), ROWS, "takes a benday.nn.Module"),
        (nn.Linear(5, 3), ROWS, r"cannot take the inputs \['x'\]"),
        (nn.Linear(5, 3), {"input": (np.float32, "batch")}, "Give a NumPy dtype and a shape"),
        (Function(lambda self, x: (x, x)), ROWS, "Return one tensor, or a dict"),
    ],
)
def test_what_cannot_be_traced_is_refused(module, inputs, message):
    with pytest.raises(bd.Error, match=message):
        bd.trace(module, inputs)


def test_a_layer_in_a_plain_list_is_refused_since_it_would_never_train():
    module = Function(lambda self, x: self.hidden[0](x))
    module.hidden = [nn.Linear(5, 3)]
    with pytest.raises(bd.ModelError, match=r"no part of the model.*nn.ModuleList"):
        bd.trace(module, ROWS)


def test_a_model_keeps_the_weights_that_its_module_had_when_it_was_traced():
    module = Function(lambda self, x: self.layer(x))
    model, before = bd.trace(module, ROWS), module.state_dict()
    module.load_state_dict({name: array + 1 for name, array in before.items()})
    assert_same(model.parameters, before)
    assert model.outputs == {"logits": (np.float32, ("batch", 7))}


def test_forward_may_branch_on_a_size_but_then_has_no_onnx_form(tmp_path):
    model = bd.trace(Function(lambda self, x: x * 2 if x.shape[0] > 4 else -x), ROWS)
    for rows, factor in ((6, 2), (3, -1)):
        np.testing.assert_array_equal(bd.Runner(model).run({"x": normal(rows, 5)})["logits"], normal(rows, 5) * factor)
    with pytest.raises(bd.ModelError, match="one ONNX graph must serve all sizes"):
        model.save(tmp_path / "model.onnx")


def test_dropout_is_for_training_alone():
    model, batch = perceptron(dropout=0.5), labelled()
    trainer = bd.Trainer(model, bd.CrossEntropy("logits"), bd.SGD(lr=0))
    assert len({float(trainer.step(batch)["loss"]) for _ in range(3)}) == 3
    np.testing.assert_allclose(trainer.evaluate(batch)["logits"], bd.Runner(perceptron()).run(batch)["logits"], 1e-5)


def test_adapters_on_a_quantized_module_train_resume_and_are_exported(tmp_path):
    model, batch = bd.lora(bd.quantize(perceptron(), block=16), rank=2), labelled()
    assert list(model.parameters) == [f"{layer}.lora_{side}" for layer in ("first", "second") for side in "AB"]
    trainer, resumed = (bd.Trainer(model, bd.CrossEntropy("logits"), bd.SGD(lr=0.1)) for _ in range(2))
    losses = [trainer.step(batch)["loss"] for _ in range(3)]
    assert losses[2] < losses[1] < losses[0]
    trainer.save(tmp_path / "state.safetensors")
    resumed.restore(tmp_path / "state.safetensors")
    assert resumed.step(batch)["loss"] == trainer.step(batch)["loss"]
    trainer.export(tmp_path / "tuned.onnx")
    expected = trainer.evaluate(batch)["logits"]
    np.testing.assert_allclose(run_onnxruntime(tmp_path / "tuned.onnx", batch)["logits"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "note"),
    [({}, None), ({"classes": 4}, "Replaced the head of 4"), ({"ending": lambda: nn.Softmax(1)}, None)],
)
def test_a_task_keeps_or_replaces_a_modules_head(settings, note, tmp_path):
    x = normal(90, 5)
    np.savez(tmp_path / "rows.npz", x=x, labels=x[:, :3].argmax(1))
    job = bd.prepare(perceptron(**settings), tmp_path / "rows.npz", task="classify", validation=0.2)
    assert [line[:22] for line in job.notes if "head" in line] == ([note] if note else [])
    result = bd.finetune(job, tmp_path / "tuned.onnx", epochs=20, batch_size=6, lr=0.03)
    assert result["validation"]["accuracy"] > 0.8
    (scores,) = run_onnxruntime(tmp_path / "tuned.onnx", {"x": x}).values()
    assert np.mean(scores.argmax(1) == x[:, :3].argmax(1)) > 0.85
