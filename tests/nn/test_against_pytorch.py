"""Modules that were written once give PyTorch's numbers, in Benday and as ONNX files."""

import numpy as np
import onnx
import pytest

import benday as bd
from benday import nn
from support.helpers import assert_close, run_onnxruntime
from support.module_cases import OTHER_SIZES, RECORDED, SIZES, batch_for, cases, direction_for, weights_for

CASES = cases(nn, nn.functional)
TOLERANCE = 2e-5


def recorded(name, kind):
    with np.load(RECORDED) as file:
        return {key.split("/")[2]: file[key] for key in file if key.startswith(f"{name}/{kind}/")}


def module_and_model(name):
    module = CASES[name].module()
    module.load_state_dict(weights_for(module))
    return module, bd.trace(module, CASES[name].inputs)


def assert_all_close(found, expected):
    assert set(found) == set(expected)
    for name, array in expected.items():
        try:
            assert_close(np.asarray(found[name]), array, TOLERANCE)
        except AssertionError as error:
            raise AssertionError(name) from error


def weighted_outputs(model, batch):
    outputs = model(batch)
    outputs = outputs if isinstance(outputs, dict) else {"logits": outputs}
    return sum((x * direction_for(name, x.shape)).sum() for name, x in outputs.items())


def check_gradients(name, model):
    expected, batch = recorded(name, "gradient"), batch_for(CASES[name], SIZES)
    trainer = bd.Trainer(model, weighted_outputs, bd.SGD(lr=0), trainable=None if model.parameters else ())
    assert_all_close(trainer.gradients(batch, list(expected)), expected)
    return trainer, batch


@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradients(name):
    module, model = module_and_model(name)
    _, batch = check_gradients(name, model)
    assert_all_close(bd.Runner(model).run(batch), recorded(name, "output"))
    layout = [(key, array.shape, array.dtype) for key, array in recorded(name, "state").items()]
    assert [(key, array.shape, array.dtype) for key, array in module.state_dict().items()] == layout


@pytest.mark.parametrize("name", CASES)
def test_the_onnx_export_runs_at_other_shapes(name, tmp_path):
    module_and_model(name)[1].save(path := tmp_path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    for kind, sizes in (("output", SIZES), ("other", OTHER_SIZES)):
        assert_all_close(run_onnxruntime(path, batch_for(CASES[name], sizes)), recorded(name, kind))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "perceptron")) for name in CASES]
)
def test_a_saved_model_trains_as_its_module_does(name, tmp_path):
    module_and_model(name)[1].save(path := tmp_path / "model.onnx")
    check_gradients(name, bd.load(path))


def test_a_step_updates_running_statistics_as_pytorch_does():
    trainer, batch = check_gradients("perceptron", module_and_model("perceptron")[1])
    trainer.step(batch)
    expected = {name: array for name, array in recorded("perceptron", "state").items() if "running" in name}
    assert len(expected) == 2
    assert_all_close({name: trainer.parameters[name] for name in expected}, expected)


@pytest.mark.parametrize(
    ("module", "name", "deviation", "bound"),
    [
        (lambda: nn.Linear(400, 300), "weight", 0.05 / 3**0.5, 0.05),
        (lambda: nn.Linear(400, 30000), "bias", 0.05 / 3**0.5, 0.05),
        (lambda: nn.Conv2d(32, 200, 5, groups=2), "weight", 0.05 / 3**0.5, 0.05),
        (lambda: nn.Embedding(400, 300), "weight", 1, 6),
    ],
)
def test_initial_weights_have_pytorchs_distributions(module, name, deviation, bound):
    values = module().state_dict()[name]
    assert values.std() == pytest.approx(deviation, rel=0.02)
    assert abs(values.mean()) < 0.03 * deviation
    assert np.abs(values).max() <= bound
