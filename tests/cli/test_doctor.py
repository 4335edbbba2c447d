"""`benday doctor` on the CPU. tests/backends/test_cuda_first_run.py has its checks of a card."""

import json
from importlib import import_module

import numpy as np
import pytest
from typer.testing import CliRunner

from benday.api import self_check
from benday.cli import app
from support.helpers import command_in_new_process

doctor = import_module("benday.cli.doctor")  # in `benday.cli`, the command hides its module


@pytest.mark.slow
def test_a_sound_machine_passes():
    done = command_in_new_process("doctor")
    assert done.returncode == 0 and done.stdout.endswith("All checks have passed.\n"), done.stdout + done.stderr
    for words in ("Compiler", "Processor", "Memory", "GPU", "two processes exchange numbers"):
        assert words in done.stdout
    assert done.stdout.count(" right (") == 2


def findings_of(monkeypatch):
    monkeypatch.setattr(doctor, "all_cards", list)
    done = CliRunner().invoke(app, ["doctor", "--json"], catch_exceptions=False)
    report = json.loads(done.stdout)
    assert (done.exit_code, report["ok"]) == (1, False)
    return {finding["subject"]: finding for finding in report["findings"]}


def test_a_missing_compiler_fails_and_the_other_checks_go_on(monkeypatch):
    monkeypatch.setenv("CC", "absent")
    monkeypatch.setattr(doctor, "find_spec", lambda _: None)
    found = findings_of(monkeypatch)
    assert found["cpu"]["status"] == "failed" and "'absent' cannot be run" in found["cpu"]["text"]
    assert (found["Memory"]["status"], found["MPI"]["status"]) == ("ok", "absent")


@pytest.mark.slow
@pytest.mark.parametrize("spoil", [np.negative, np.flipud, lambda change: change * np.nan])
def test_one_wrong_update_fails(spoil, monkeypatch):
    name, train = "blocks.2.up.weight", self_check._train

    def spoiled(device, precision):
        losses, weights = train(device, precision)
        first = self_check.first_weight(name, weights[name].shape)
        return losses, weights | {name: first + spoil(weights[name] - first)}

    monkeypatch.setattr(self_check, "_train", spoiled)
    monkeypatch.setattr(doctor, "MPI_PROGRAM", "pass")
    found = findings_of(monkeypatch)
    for subject in ("cpu float32", "cpu bfloat16"):
        assert found[subject]["status"] == "failed" and name in found[subject]["text"]
    assert "did not join two processes" in found["MPI"]["text"]
