"""What a run shows while it works, and the speed and the time left that it reports."""

import io
import re
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console

import benday as bd
from benday.base import progress
from benday.loop import pace
from benday.loop.building import build_run
from benday.loop.callbacks.callback import Callback
from benday.loop.training import train
from benday.runtime.compiling.compiler import Compiler
from support.helpers import command, perceptron
from support.sample_files import measurements


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    perceptron().save("m.onnx")
    measurements(Path("data.csv"), lambda x: x[:, :3].argmax(1))
    return bd.prepare("m.onnx", "data.csv")


def test_finetune_says_what_the_command_says_if_asked(job, capsys):
    bd.finetune(job, "out.onnx", epochs=2)
    assert capsys.readouterr() == ("", "")
    bd.finetune(job, "out.onnx", epochs=2, progress=True)
    said = capsys.readouterr()
    by_command = command("train", "m.onnx", "data.csv", "-o", "out.onnx", "--epochs", 2).stderr
    assert said == ("", by_command.replace("--task", "`task`"))
    assert "Training on 135 rows" in said.err and "Epoch 2" in said.err


@pytest.mark.parametrize("width", [80, 200])
def test_the_bar_has_its_figures_on_one_line_of_a_terminal(job, monkeypatch, width):
    terminal = Console(file=io.StringIO(), force_terminal=True, color_system=None, width=width, _environ={})
    monkeypatch.setattr(progress, "notices", terminal)
    monkeypatch.setattr(progress, "SECONDS_BEFORE_SHOWING", 0)
    bd.finetune(job, "out.onnx", epochs=2, lr=0.02, schedule="constant")
    bars = re.findall(
        r"Training [━╸╺ ]+ \d+/10  loss [\d.]+  lr 2.0e-02  [\d,]+ rows/s  \d:\d\d left", terminal.file.getvalue()
    )
    assert bars and max(map(len, bars)) <= width


def test_the_time_left_counts_validations_and_leaves_out_compiles(job, monkeypatch):
    """On a clock on which a step takes 1 s, an evaluation 10 s and a compile 1,000 s."""
    now, estimates = [0.0], []

    def taking(seconds, function):
        def timed(*arguments, **named):
            now[0] += seconds
            return function(*arguments, **named)

        return timed

    class Clock:
        monotonic = perf_counter = staticmethod(lambda: now[0])

    class Recording(Callback):
        def on_step(self, run, step):
            estimates.append(now[0] + run.seconds_left(run.position))

    for module in (pace, progress):
        monkeypatch.setattr(module, "time", Clock)
    monkeypatch.setattr(bd.Trainer, "step", taking(1, bd.Trainer.step))
    monkeypatch.setattr(bd.Trainer, "evaluate", taking(10, bd.Trainer.evaluate))
    monkeypatch.setattr(Compiler, "executable", taking(1000, Compiler.executable))
    run = build_run(job, "out.onnx", {"steps": 13})
    train(run, [Recording()])
    np.testing.assert_allclose(estimates, now[0])
    assert run.pace.speed() == pytest.approx(27, rel=0.1)


def test_a_log_file_gets_a_plain_line_about_slow_work(monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_BEFORE_SHOWING", 0)
    monkeypatch.setattr(progress, "SECONDS_BEFORE_FIRST_LOG_LINE", 0)
    for is_shown in (False, True):
        with progress.showing(is_shown), progress.activity("Tokenizing", 4) as bar, progress.activity("Reading"):
            bar.advance()
    assert re.fullmatch(r"Tokenizing: \d+%.*\n", capsys.readouterr().err)
