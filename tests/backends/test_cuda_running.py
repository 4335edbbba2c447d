"""A card as a device: graphs, faults, series, memory, checkpoints, replicas, jobs, and the errors without one."""

import ctypes.util
import gc
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import benday as bd
from benday.backends.cuda import nvrtc, unrolling
from benday.backends.cuda.device import RESERVED_BYTES
from benday.backends.cuda.recording import Recording
from benday.cli import app
from support import SUPPORT
from support.cuda import double
from support.helpers import assert_same, labelled, normal, perceptron
from support.internals import profile_of, stored
from support.sample_files import write_csv
from support.text_models import checkpoint, reviews

pytestmark = pytest.mark.usefixtures("card")
SLOW, LOSS = pytest.mark.slow, bd.CrossEntropy("logits")


def trainer_on(device="cuda", optimizer=None, **options):
    return bd.Trainer(perceptron(dropout=0.25), LOSS, optimizer or bd.AdamW(lr=0.05), device=device, **options)


def test_a_short_run_learns_as_on_the_cpu():
    losses = [[each.step(labelled())["loss"] for _ in range(40)] for each in map(trainer_on, ("cpu", "cuda", "cuda:0"))]
    np.testing.assert_allclose(losses[1], losses[0], rtol=1e-3)
    assert losses[1] == losses[2] and losses[1][-1] < losses[1][0] / 4


def test_a_step_is_one_graph_that_is_captured_once(emulated):
    runner, batch = bd.Runner(perceptron(), device="cuda"), {"x": normal(6, 5)}
    first, trainer = runner.run(batch), trainer_on()
    trainer.step(labelled())
    before = emulated.captures, emulated.graph_launches
    trainer.step(labelled(seed=1))
    waits = emulated.waits
    runner.run({"x": normal(6, 5, seed=1)})
    assert (emulated.captures, emulated.graph_launches, emulated.waits) == (before[0], before[1] + 2, waits + 1)
    assert_same(first, bd.Runner(perceptron()).run(batch), atol=1e-6)


def test_a_graph_follows_a_larger_arena_and_a_new_frozen_weight():
    found = []
    for trainer in (trainer_on(each, frozen=["first.*"]) for each in ("cpu", "cuda")):
        trainer.step(labelled())
        trainer.step(labelled(rows=600))
        trainer.step(labelled())
        trainer.parameters["first.weight"] = normal(5, 7, seed=3)
        found.append(trainer.step(labelled()) | dict(trainer.parameters))
    assert_same(*found, atol=1e-4)


@pytest.mark.parametrize(
    ("rows", "change", "error"),
    [
        (6, {"labels": {2: 7, 4: -3}}, bd.InputError),
        (9000, {"labels": {8191: 5, 8192: 4, 8999: 3}}, bd.InputError),
        (6, {"x": {1: np.nan}}, bd.NonFiniteError),
    ],
)
def test_a_bad_batch_gives_the_same_error_and_changes_nothing(rows, change, error):
    batch, messages = labelled(rows), []
    for name, places in change.items():
        batch[name][list(places)] = np.array([*places.values()]).reshape(-1, *[1] * (batch[name].ndim - 1))
    for trainer in map(trainer_on, ("cpu", "cuda")):
        trainer.step(labelled())
        before = stored(trainer)
        with pytest.raises(error) as caught:
            trainer.step(batch)
        messages.append(str(caught.value))
        assert stored(trainer) == before
        assert np.isfinite(trainer.step(labelled())["loss"])
    assert messages[0] == messages[1]


@pytest.mark.parametrize("keep", ["final", "sum", 1, 2])
def test_a_series_equals_its_steps_and_a_skipped_one_uses_no_rate(keep, card):
    batches = [labelled(seed=seed) for seed in range(5)]
    batches[2]["x"][0] = np.inf
    alone, series, on_cpu = (
        trainer_on(each, bd.AdamW(lr=lambda step: 0.1 / (step + 1)), loss_scale="dynamic")
        for each in ("cuda", "cuda", "cpu")
    )
    for batch in batches:
        alone.step(batch)
    before = card and card.overlapped_copies
    assert_same(series.steps(batches, keep=keep), on_cpu.steps(batches, keep=keep), atol=1e-5)
    assert stored(series) == stored(alone) and series.skipped_steps == 1
    assert not card or card.overlapped_copies >= before + 4


def test_a_series_stops_at_a_bad_batch():
    trainer = trainer_on()
    with pytest.raises(bd.InputError, match="In batch 2 of 4"):
        trainer.steps([labelled(), labelled(), labelled() | {"labels": np.full(6, 9)}, labelled()])
    assert trainer.step_count == 2


def test_inputs_that_interleave_in_the_arena_arrive_whole():
    b = bd.Builder()
    joined = b.op.Concat(*(b.input(name, np.float32, [3, 2]) for name in "xy"), axis=1, name="joined")
    batch = {"x": normal(3, 2), "y": normal(3, 2, seed=1)}
    found = bd.Runner(b.build(joined), device="cuda").run(batch)["joined"]
    np.testing.assert_array_equal(found, np.hstack([*batch.values()]))


@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_checkpoint_moves_between_devices(devices, tmp_path):
    first, second = map(trainer_on, devices)
    for each in (first, second, first):
        each.step(labelled())
    first.save(tmp_path / "state")
    second.restore(tmp_path / "state")
    assert stored(second) == stored(first)
    assert_same(second.step(labelled()), first.step(labelled()), atol=1e-5)


@SLOW
def test_trainers_in_several_threads():
    def run(_):
        trainer = trainer_on()
        return [trainer.step(labelled(rows))["loss"] for rows in (6, 60, 6)]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, range(6))) == [run(0)] * 6


def test_memory_goes_back_even_if_it_is_dropped_during_a_capture(emulated, monkeypatch):
    gc.collect()
    before, doomed, enqueue = emulated.used_bytes, [trainer_on()], Recording.enqueue
    doomed[0].step(labelled())
    with monkeypatch.context() as patch:
        patch.setattr(Recording, "enqueue", lambda *given: (doomed.clear(), gc.collect(), enqueue(*given)))
        trainer_on().step(labelled())
    gc.collect()
    assert emulated.used_bytes == before


def test_a_plan_must_fit_the_cards_free_memory(emulated):
    trainer = trainer_on()
    emulated.memory_bytes = emulated.used_bytes + RESERVED_BYTES + 200_000
    with pytest.raises(bd.MemoryLimitError, match=r"the card has room for.*micro_batches"):
        trainer.step(labelled(rows=20_000))
    with pytest.raises(bd.MemoryLimitError, match="of the card's memory could not be had"):
        bd.Trainer(perceptron(hidden=4_000_000), LOSS, device="cuda")
    assert np.isfinite(trainer.step(labelled())["loss"])


def test_a_loop_that_is_too_long_for_a_graph_is_refused(monkeypatch):
    monkeypatch.setattr(unrolling, "MOST_LAUNCHES", 30)
    with pytest.raises(bd.ModelError, match="too many for one CUDA graph"):
        trainer_on(micro_batches=6).step(labelled())


def test_a_warm_start_plans_and_compiles_nothing(monkeypatch):
    nvrtc.functions_of.cache_clear()  # another test may have loaded these kernels, with another cache
    expected = trainer_on().step(labelled())
    nvrtc.functions_of.cache_clear()
    monkeypatch.setattr(nvrtc, "compile_text", None)
    monkeypatch.setattr("benday.runtime.compiling.compiler.compile_within", None)
    assert_same(trainer_on().step(labelled()), expected)


def test_a_profile_times_every_kernel():
    trainer = trainer_on()
    assert profile_of(trainer, labelled()).min() > 0
    assert trainer.step_count == 5


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "CUDA", 0, None])
def test_another_name_is_refused(device):
    with pytest.raises(bd.InputError, match="Give 'cpu', 'cuda'"):
        trainer_on(device)


WITHOUT = """
import sys, warnings, benday as bd
from support.cuda import double
from support.helpers import labelled, perceptron
{}
trainer = bd.Trainer(perceptron(), bd.CrossEntropy("logits"), device=sys.argv[1])
assert trainer.plan(labelled()).arena_bytes and trainer.parameters["first.bias"].any()
try:
    trainer.step(labelled())
    bd.Runner(perceptron(), device="cuda").run({{"x": labelled()["x"]}})
except bd.ToolchainError as error:
    print(error)
"""


def said(preparation, device="cuda"):
    done = subprocess.run([sys.executable, "-c", WITHOUT.format(preparation), device], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize(
    ("preparation", "device", "words"),
    [
        ("sys.modules['cuda.bindings'] = None", "cuda", "pip install 'benday[cuda]'"),
        ("", "cuda", "driver is not installed"),
        pytest.param("double.install().cards = 0", "cuda", "sees no card", marks=SLOW),
        pytest.param("double.install().version = 12040", "cuda", "is for CUDA 12.4", marks=SLOW),
        pytest.param("double.install().architecture = 61", "cuda", "compute capability 6.1", marks=SLOW),
        pytest.param("double.install()", "cuda:1", "There is no card 1", marks=SLOW),
    ],
)
def test_a_plan_needs_no_card_and_a_step_says_what_is_missing(preparation, device, words, emulated):
    if not preparation and ctypes.util.find_library("cuda"):
        pytest.skip("This machine has a driver.")
    assert words in said(preparation, device).stdout


def test_the_first_use_says_once_what_has_been_tested():
    done = said("double.install(); warnings.simplefilter('always')")
    assert not done.stdout and done.stderr.count("has not yet run on a real card") == 1


DESCRIBING = """
from unittest import mock
from benday.backends.cuda import cublas
from benday.backends.cuda.library import Layout
call = cublas._call
cublas._handle = lambda card: None
cublas._call = lambda name, *given, **named: print(name) if "Heuristic" in name else call(name, *given, **named)
card = mock.Mock(free_with=lambda owner, free: None, library_refusals=0)
for code in cublas.TYPE_CODES.values():
    cublas.Matmul(card, [Layout(code, 1, 8, 8, 8, 3, 64)] * 3, [16] * 4)
"""


@SLOW
def test_the_real_cublas_takes_our_descriptors():
    """It checks the number and the size of each attribute, and needs no card for that."""
    done = subprocess.run([sys.executable, "-c", DESCRIBING], capture_output=True, text=True)
    assert done.stdout.count("Heuristic") == 4, done.stderr


def test_a_job_needs_no_c_compiler(tmp_path, monkeypatch):
    """Its head is tried on some rows first, to see whether it can reach the labels."""
    monkeypatch.setenv("CC", "absent")
    data = write_csv(tmp_path / "a.csv", [*"abcde", "label"], normal(16, 6).tolist())
    job = bd.prepare(perceptron(classes=1), data, task="regress", validation=0, device="cuda")
    assert bd.finetune(job, tmp_path / "out.onnx", steps=2)["steps"] == 2


def test_a_card_that_is_newer_than_nvrtc_gets_ptx():
    architecture = nvrtc.architecture_for(990)
    code, _ = double.compile_with_nvrtc(nvrtc.whole_text(unrolling.OPENING_SOURCES[0]), architecture)
    assert architecture.startswith("compute_") and b".entry benday_kernel" in code and code.endswith(b"\0")
    assert nvrtc.architecture_for(86) == "sm_86"


def test_an_older_nvrtc_is_not_given_a_flag_that_it_lacks(monkeypatch):
    """Importing PyTorch on Colab loads version 12."""
    flags, call = [], nvrtc._call

    def noting(name, *arguments):
        flags.extend(arguments[2] if name == "nvrtcCompileProgram" else [])
        return call(name, *arguments)

    monkeypatch.setattr(nvrtc, "_call", noting)
    monkeypatch.setattr(nvrtc, "version", lambda: (12, 8))
    with pytest.raises(bd.Error, match=r"(?s)NVRTC 12.8 refused.*undeclared_type"):
        double.compile_with_nvrtc("undeclared_type x;", "sm_75")
    assert flags and b"--no-cache" not in flags


@SLOW
@pytest.mark.parametrize("scenario", ["equal_one_process", "a_bad_batch_raises_everywhere"])
def test_replicas_take_a_card_each(scenario, card, tmp_path):
    script = [sys.executable, SUPPORT / "cuda/launcher.py", SUPPORT / "replica_scenarios.py", tmp_path, scenario]
    if not (launcher := Path(sys.executable).with_name("mpiexec")).exists() and not card:
        pytest.skip("This machine has no MPI.")
    line = [launcher, "-n", "2", *script]
    done = subprocess.run(line, env=os.environ | {"MPIEXEC_TIMEOUT": "280"}, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("done")) == (0, 2), done.stderr[-3000:]
    assert not card or ("card 0" in done.stdout and "card 1" in done.stdout)


def on_both(line, card):
    """What the command prints on the CPU and on the card."""
    found = []
    for device in ("cpu", "cuda"):
        before = card and card.graph_launches
        done = CliRunner().invoke(app, [*line.split(), "--device", device], catch_exceptions=False)
        assert done.exit_code == 0 and (not card or (card.graph_launches > before) == (device == "cuda"))
        found.append(done.stdout)
    return found


@SLOW
def test_a_job_and_generation_from_the_command_line(card, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, data = checkpoint("T5ForConditionalGeneration", decoder_start_token_id=4), "a.csv"
    write_csv(Path(data), ["source", "target"], [[text[:20], "very great"] for text, _ in reviews(4)])
    training = f"train {model} {data} --task seq2seq --lora 2 --steps 2 --validation {data} --format peft -o out --json"
    for line, key in ((training, "validation"), (f"evaluate out {data} --json", None)):
        on_cpu, on_card = (json.loads(each).get(key, json.loads(each)) for each in on_both(line, card))
        assert (on_card["loss"], on_card["chrf"]) == pytest.approx((on_cpu["loss"], on_cpu["chrf"]), rel=1e-3)
    assert len(set(on_both("generate out film --max-new-tokens 5", card))) == 1
    monkeypatch.setattr("benday.tasks.jobs.predicting.USUAL_NEW_TOKENS", 4)
    assert len(set(on_both(f"run out {data} -o predictions.csv", card))) == 1
    assert bd.predict("out", data, device="cuda") == bd.predict("out", data)


def test_headers_that_lie_in_two_folders_are_found(tmp_path, monkeypatch):
    """As on a machine whose own Python has only some of NVIDIA's wheels."""
    (header := tmp_path / "more/nvidia/cu13/include/crt/mma.h").parent.mkdir(parents=True)
    header.touch()
    monkeypatch.syspath_prepend(tmp_path / "more")
    monkeypatch.setattr(nvrtc.from_nvidia("pathfinder"), "find_nvidia_header_directory", lambda _: str(tmp_path))
    assert nvrtc.include_folders.__wrapped__() == [str(tmp_path), str(header.parents[1])]
