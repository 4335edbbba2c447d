"""Every pair of a job's options trains as the plain job does, and writes the model that it reports on.

BENDAY_RANDOM_SEED chooses another set of cases.
"""

import json
import os
from pathlib import Path

import pytest

import benday as bd
from support import SUPPORT
from support.combinations import (
    ARCHITECTURES_OF,
    OPTIONS,
    PLAIN,
    WITH_IMAGES,
    is_refused,
    pairwise_cases,
    train,
    write_files,
)
from support.launching import mpiexec

CASES = pairwise_cases(int(os.environ.get("BENDAY_RANDOM_SEED", 0)))
QUICK_CASES = [case for case in CASES if case["ranks"] == 1 and case["base_bits"] and not case["memory_limit"]][:2]
SHARDINGS = ({"shard_weights": True}, {}, {"shard_optimizer": True})
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.02}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def name_of(case):
    chosen = (f"{name}={value}" for name, value in list(case.items())[2:] if value != PLAIN[name])
    return " ".join([case["task"], case["architecture"], *chosen])


def trained(case, output, sharding):
    if case["ranks"] == 1:
        return train(case, output)
    given = json.dumps({"case": case, "output": output, "options": sharding})
    done = mpiexec(case["ranks"], SUPPORT / "combinations.py", given)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(Path("result.json").read_text())


def losses_in(result):
    """Return the training loss of each step, and then the validation loss after each."""
    steps = [entry for entry in result["history"] if entry["step"]]
    return [entry["loss"] for entry in steps] + [entry["validation"]["loss"] for entry in steps]


@pytest.mark.sweep
@pytest.mark.parametrize(
    "case", [case if case in QUICK_CASES else pytest.param(case, marks=pytest.mark.slow) for case in CASES], ids=name_of
)
def test_a_combination_equals_the_plain_job(case):
    write_files(case)
    output, tolerance = "tuned.onnx" if case["format"] == "onnx" else "tuned", TOLERANCES[case["precision"]]
    result = trained(case, output, SHARDINGS[CASES.index(case) % len(SHARDINGS)])
    # In validation, the negatives of embed are a rank's own rows, so that loss depends on the number of ranks.
    is_by_rank = case["task"] == "embed" and case["ranks"] > 1
    figure = "mrr" if is_by_rank else "loss"
    written = bd.evaluate(output, "validation.jsonl", threads=1)
    assert written[figure] == pytest.approx(result["validation"][figure], rel=tolerance)

    # The plain job has the same model, and no rewrite or fusion. It decodes a quantized matrix whole.
    plain = PLAIN | {name: case[name] for name in ("task", "architecture", "lora", "base_bits")}
    plain["format"] = "transformers"
    if is_by_rank:
        expected = losses_in(trained(plain | {"ranks": case["ranks"]}, "plain", {}))
    else:
        expected = losses_in(train(plain, "plain", patterns=bd.Patterns("none")))
    found = losses_in(result)
    assert found == pytest.approx(expected, rel=tolerance)
    # Three steps change the loss little, so the change is compared too.
    assert expected[2] < expected[0]
    change, rounding = expected[2] - expected[0], tolerance / 4 * expected[0]
    assert found[2] - found[0] == pytest.approx(change, rel=10 * tolerance, abs=rounding)


REFUSED = [
    ({"format": "peft"}, "adapter"),
    *(
        ({"task": task, "architecture": architecture}, "task|causal|later tokens|model of sound")
        for task, able in ARCHITECTURES_OF.items()
        for architecture in OPTIONS["architecture"]
        if architecture not in (*able, *WITH_IMAGES)
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(("changes", "message"), REFUSED, ids=[name_of(PLAIN | changes) for changes, _ in REFUSED])
def test_the_combinations_that_are_left_out_are_refused(changes, message):
    case = PLAIN | changes
    assert is_refused(case)
    write_files(case)
    with pytest.raises(bd.Error, match=message):
        train(case, "tuned")
    assert not list(Path().glob("tuned*"))
