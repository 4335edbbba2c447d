"""A run's schedule gives transformers' learning rates, and is part of what a resume compares."""

import numpy as np
import pytest

import benday as bd
from support.helpers import assert_same, labelled, perceptron
from support.sample_files import measurements

#: What transformers' get_scheduler gives for eight steps and a peak of one. oracles/runs.py compares many more.
OF_TRANSFORMERS = {
    ("linear", 2): [0, 0.5, 1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6],
    ("linear", 0): [1, 0.875, 0.75, 0.625, 0.5, 0.375, 0.25, 0.125],
    ("cosine", 0.2): [0, 0.5, 1, 0.9330127, 0.75, 0.5, 0.25, 0.0669873],
    ("constant", 4): [0, 0.25, 0.5, 0.75, 1, 1, 1, 1],
    ("constant", None): [1] * 8,
}


@pytest.fixture(params=["data.npz", "data.csv"], ids=["no task", "task"])
def job(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", **labelled(64))
    measurements(tmp_path / "data.csv", lambda x: x[:, :3].argmax(1))
    return bd.prepare(perceptron(), request.param, validation=0)


def learning_rates(job, **options):
    reports = []
    bd.finetune(job, "out.onnx", callbacks=[reports.append], **options)
    return [report["lr"] for report in reports]


@pytest.mark.parametrize(("schedule", "warmup"), OF_TRANSFORMERS)
def test_learning_rates_are_those_of_transformers(job, schedule, warmup):
    shares = OF_TRANSFORMERS[schedule, warmup]
    found = learning_rates(job, steps=8, lr=0.01, schedule=schedule, warmup=warmup)
    assert found == pytest.approx(0.01 * np.array(shares))
    bd.finetune(job, "by hand.onnx", steps=8, optimizer=bd.AdamW(lr=lambda step: 0.01 * shares[step]))
    assert_same(bd.load("out.onnx").parameters, bd.load("by hand.onnx").parameters, atol=1e-6)


def test_the_default_warmup_wastes_no_step(job):
    assert learning_rates(job, steps=20, lr=0.01, schedule="cosine")[:3] == pytest.approx([0.005, 0.01, 0.01])


def test_the_learning_rate_of_a_group_follows_the_schedule(job):
    def train(output, rate, group_rate, **options):
        optimizer = bd.SGD(lr=rate, groups={"second.*": {"lr": group_rate}})
        bd.finetune(job, output, steps=4, optimizer=optimizer, **options)
        return bd.load(output).parameters

    by_hand = train("a.onnx", lambda step: 0.1 * (1 - step / 4), lambda step: 0.5 * (1 - step / 4))
    assert_same(train("b.onnx", 0.1, 0.5, schedule="linear", warmup=0), by_hand, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": "cos"}, "Choose 'linear', 'cosine' or 'constant'"),
        ({"warmup": 1.5}, "whole number of steps, or a share"),
        ({"warmup": -1}, "whole number of steps, or a share"),
        ({"warmup": 0.1, "steps": 1}, "would learn nothing"),
        ({"warmup": 2, "optimizer": bd.AdamW(lr=lambda step: 0.1)}, "a whole schedule"),
    ],
)
def test_a_schedule_that_makes_no_sense_is_refused(job, options, message):
    with pytest.raises(bd.InputError, match=message):
        bd.finetune(job, "out.onnx", **options)


@pytest.mark.filterwarnings("ignore:Resuming")
def test_a_run_resumes_only_with_its_own_schedule(job):
    options = {"steps": 8, "schedule": "cosine", "warmup": 2}
    bd.finetune(job, "whole.onnx", **options)
    bd.finetune(job, "out.onnx", checkpoint="state", callbacks=[lambda report: report["step"] == 3], **options)
    for change in ({"schedule": "linear"}, {"warmup": 3}):
        with pytest.raises(bd.InputError, match="another schedule or warmup"):
            bd.finetune(job, "out.onnx", checkpoint="state", **options | change)
    bd.finetune(job, "out.onnx", checkpoint="state", **options)
    assert_same(bd.load("out.onnx").parameters, bd.load("whole.onnx").parameters)
