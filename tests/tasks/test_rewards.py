"""GRPO: sampling from the live weights, and users' reward functions."""

import json
from pathlib import Path

import numpy as np
import pytest

import benday as bd
from benday.generation.generator import Generator
from benday.runtime.engine import Engine
from benday.tasks.kinds.grpo import advantages_of
from support import method_cases as cases
from support.helpers import result_of
from support.launching import mpiexec

SLOW = pytest.mark.slow
VOWELS = "def vowels(completions):\n    return [sum(map(text.count, 'aeiou')) for text in completions]\n"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cases.write_files("grpo")
    Path("rewards.py").write_text(VOWELS)


def run(output="out", reward="rewards.py:vowels", of_job=(), **options):
    own = {"validation": 0, "samples": 4, "max_new_tokens": 6} | dict(of_job)
    job = bd.prepare("m", "rows.jsonl", task="grpo", reward=reward, **own)
    return bd.finetune(job, output, **{"steps": 5, "lr": 0.01} | options)


def test_equal_rewards_have_no_advantage():
    found = advantages_of(np.array([[0.1, 0.1, 0.1], [0, 1, 2]]))
    np.testing.assert_allclose(found, [[0, 0, 0], [-1, 0, 1]], rtol=1e-3)


@SLOW
@pytest.mark.parametrize("flags", [[], ["--lora", 8], ["--lora", 8, "--base-bits", 8, "--precision", "bfloat16"]])
def test_one_command_raises_the_reward_of_fresh_samples(flags):
    own = ["--reward", "rewards.py:vowels", "--samples", 16, "--max-new-tokens", 6, "--steps", 60, "--lr", 0.01]
    own += ["--task", "grpo", "--validation", "rows.jsonl", "--log-dir", "logs"]
    result = result_of("train", "m", "rows.jsonl", "-o", "out", *own, *flags, cwd=".")
    steps = [step for step in map(json.loads, Path("logs/metrics.jsonl").read_text().splitlines()) if "sample" in step]
    first, last = (np.mean([step["reward"] for step in part]) for part in (steps[:5], steps[-5:]))
    assert last > first + 1
    assert result["validation"]["reward"] > result["validation_before"]["reward"]
    assert steps[-1]["sample"]["reward"] == sum(map(steps[-1]["sample"]["answer"].count, "aeiou"))


@SLOW
@pytest.mark.parametrize("of_job", [{}, {"lora": 4}])
def test_one_generator_follows_the_weights_and_one_step_serves_all_lengths(monkeypatch, of_job):
    made, steps, start, load = [], set(), Generator.__init__, Engine.load

    def loading(self, entry_point, *others, **named):
        loaded = load(self, entry_point, *others, **named)
        if entry_point.purpose == "step":
            steps.add(id(loaded.executable))
        return loaded

    monkeypatch.setattr(Generator, "__init__", lambda *given: made.append(start(*given)))
    monkeypatch.setattr(Engine, "load", loading)
    run("followed", of_job=of_job, steps=8)
    assert len(made) == len(steps) == 1
    monkeypatch.setattr("benday.tasks.jobs.text_generator.TextGenerator.follow", lambda *_: False)
    run("anew", of_job=of_job, steps=8)
    assert Path("followed/model.safetensors").read_bytes() == Path("anew/model.safetensors").read_bytes()


@SLOW
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda length: 1 / (length - 3), r"raised ZeroDivisionError for line 2 of"),
        (lambda length: float("nan") if length == 3 else 0, r"returned nan for line 2 of"),
        (None, "returned 1 numbers for the 16 completions"),
    ],
)
def test_a_faulty_reward_names_its_row_and_the_run_resumes_exactly(fault, message):
    is_broken, done = False, []

    def reward(completions, wanted):
        if is_broken and len(done) >= 2:
            return list(map(fault, wanted)) if fault else [0]
        return cases.near_wanted_length(completions, wanted)

    run("whole", reward, batch_size=4)
    is_broken = True
    with pytest.raises(bd.InputError, match=message):
        run("out", reward, batch_size=4, checkpoint="run.safetensors", callbacks=[done.append])
    is_broken = False
    run("out", reward, batch_size=4, checkpoint="run.safetensors", callbacks=[done.append])
    assert [step["step"] for step in done] == [1, 2, 3, 4, 5]
    assert Path("out/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()


@SLOW
def test_a_reward_that_fails_in_validation_loses_nothing():
    is_broken, done = False, []

    def reward(completions, wanted):
        assert not (is_broken and done and len(completions) == cases.ROWS)  # a step has more
        return cases.near_wanted_length(completions, wanted)

    options = {"of_job": {"validation": "rows.jsonl"}, "checkpoint": "run.safetensors", "callbacks": [done.append]}
    whole = run("whole", reward, of_job=options["of_job"])
    is_broken = True
    with pytest.raises(bd.InputError, match="raised AssertionError"):
        run("out", reward, **options)
    is_broken = False
    assert run("out", reward, **options)["history"] == whole["history"]
    assert [step["step"] for step in done] == [1, 3, 4, 5]
    assert Path("out/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()


@SLOW
def test_a_reward_that_fails_on_one_rank_stops_them_all_and_the_run_resumes():
    source = "from pathlib import Path\ncalls = []\ndef own(completions, wanted):\n    calls.append(0)\n"
    source += "    assert not (Path('broken').exists() and len(calls) > 2 and 3 in wanted)\n"
    Path("rewards.py").write_text(source + "    return list(map(len, completions))\n")
    line = "-m benday train m rows.jsonl --task grpo --reward rewards.py:own --samples 4 --max-new-tokens 6 --steps 4"
    line += " --batch-size 4 --validation 0 --lr 0.01 --replicas mpi --threads 1 -o"
    assert mpiexec(2, *line.split(), "whole").returncode == 0
    Path("broken").touch()
    failed = mpiexec(2, *line.split(), "out", "--checkpoint", "state")
    assert failed.returncode and "line 2 of" in failed.stderr and Path("state").exists(), failed.stderr
    Path("broken").unlink()
    assert mpiexec(2, *line.split(), "out", "--checkpoint", "state").returncode == 0
    assert Path("out/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": None}, "needs a function"),
        ({"reward": "rewards.py:vowel"}, "has no function 'vowel'.*vowels"),
        ({"reward": "absent.py:vowels"}, "cannot be loaded"),
        ({"reward": lambda completions, solution: []}, "solution"),
        ({"of_job": {"samples": 1}}, "samples"),
        ({"of_job": {"max_new_tokens": 2000}}, "no room"),
    ],
)
def test_mistakes_show_before_training(options, message):
    with pytest.raises(bd.InputError, match=message):
        run(**options)
