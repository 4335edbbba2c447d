"""`log_dir` has each step once, however the run was stopped. oracles/runs.py reads it with TensorBoard itself."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import benday as bd
from support.helpers import perceptron
from support.launching import mpiexec
from support.sample_files import measurements

pytestmark = pytest.mark.filterwarnings("ignore:Resuming")


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    measurements(Path("data.csv"), lambda x: x[:, :3].argmax(1))
    return bd.prepare(perceptron(), "data.csv")


def logged(folder):
    """Without the speed, which differs from run to run."""
    entries = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in entry.items() if key != "rows_per_second"} for entry in entries]


def scalars(folder, tag):
    """The points that TensorBoard shows. A session's start drops those from its step on."""
    points = []
    for path in sorted(Path(folder).glob("events.out.tfevents.*")):
        content = path.read_bytes()
        while content:
            (length,) = struct.unpack_from("<Q", content)
            event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
            if event.HasField("session_log"):
                points = [point for point in points if point[0] < event.step]
            points += [(event.step, value.simple_value) for value in event.summary.value if value.tag == tag]
    return points


def test_logs_have_what_callbacks_get(job):
    reports = []
    bd.finetune(job, "out.onnx", steps=7, log_dir="logs/first", callbacks=[reports.append])
    before, *entries = logged("logs/first")
    assert (before["step"], list(before)) == (0, ["step", "epoch", "validation"])
    for entry, report in zip(entries, reports, strict=True):
        assert [entry[key] for key in ("step", "loss", "lr")] == [report[key] for key in ("step", "loss", "lr")]
        assert entry.get("validation", {}).get("f1") == report.get("validation", {}).get("f1")
    assert scalars("logs/first", "train/loss") == [(report["step"], report["loss"]) for report in reports]
    assert [step for step, _ in scalars("logs/first", "validation/accuracy")] == [0, 5, 7]


def test_a_resume_drops_the_steps_that_its_checkpoint_lacks(job):
    bd.finetune(job, "whole.onnx", steps=12, log_dir="whole")
    options = {"steps": 12, "checkpoint": "state", "log_dir": "logs"}
    bd.finetune(job, "out.onnx", callbacks=[lambda report: report["step"] == 5], **options)
    with pytest.raises(ZeroDivisionError):
        bd.finetune(job, "out.onnx", callbacks=[lambda report: 1 / (8 - report["step"])], **options)
    with open("logs/metrics.jsonl", "a") as file:
        file.write('{"step": 9, "ep')  # as a kill would leave it
    for _ in range(2):  # the second has nothing left to do
        bd.finetune(job, "out.onnx", **options)
        assert logged("logs") == logged("whole")
        for tag in ("train/loss", "validation/loss"):
            assert scalars("logs", tag) == scalars("whole", tag)


def test_the_logs_of_another_run_are_set_aside(job):
    options = {"steps": 6, "checkpoint": "state", "log_dir": "logs"}
    bd.finetune(job, "out.onnx", callbacks=[lambda report: report["step"] == 3], **options)
    first = logged("logs")
    assert [entry["step"] for entry in first if "validation" in entry] == [0, 3]
    with pytest.warns(UserWarning, match="earlier-1"):
        bd.finetune(job, "other.onnx", steps=4, lr=0.5, log_dir="logs")
    assert logged("logs/earlier-1") == first
    with pytest.warns(UserWarning, match="earlier-2|Resuming"):
        bd.finetune(job, "out.onnx", **options)
    assert [entry["step"] for entry in logged("logs")] == [4, 5, 6]
    assert [step for step, _ in scalars("logs/earlier-2", "train/lr")] == [1, 2, 3, 4]


def test_a_folder_that_cannot_be_made_is_refused_and_one_that_goes_ends_no_run(job):
    with pytest.raises(bd.InputError, match="Cannot write logs"):
        bd.finetune(job, "out.onnx", steps=2, log_dir="data.csv")
    callbacks = [lambda report: shutil.rmtree("logs", ignore_errors=True)]
    assert bd.finetune(job, "out.onnx", steps=2, log_dir="logs", callbacks=callbacks)["steps"] == 2


ON_RANKS = """
import benday as bd
for stop in (3, None):
    job = bd.prepare("m.onnx", "data.csv")
    metrics = {"hits": lambda logits, labels: (logits.argmax(1) == labels).mean()}
    options = {"checkpoint": "state", "log_dir": "logs", "metrics": metrics, "replicas": "mpi", "progress": True}
    bd.finetune(job, "out.onnx", steps=7, callbacks=[lambda report: report["step"] == stop], **options)
"""


@pytest.mark.slow
def test_ranks_keep_one_log_and_show_their_progress_once(job):
    perceptron().save("m.onnx")
    bd.finetune(bd.prepare("m.onnx", "data.csv"), "alone.onnx", steps=7, log_dir="alone")
    done = mpiexec(2, "-c", ON_RANKS)
    assert (done.returncode, done.stderr.count("Resuming"), done.stderr.count("Epoch 2")) == (0, 1, 1), done.stderr
    np.testing.assert_allclose(scalars("logs", "train/loss"), scalars("alone", "train/loss"), rtol=1e-4)
    assert scalars("logs", "validation/hits") == scalars("logs", "validation/accuracy") != []
