"""The optimizer's state in a file, against the same in memory."""

import errno
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import benday as bd
from benday.backends.state_file import StateFile
from benday.cli.demo import small_network
from support.checkpoints import batch_for, direction_for, recorded, write_recorded
from support.helpers import (
    assert_same,
    command,
    deep_perceptron,
    labelled,
    normal,
    perceptron,
    tied_model,
    train,
    weighted_sum,
)
from support.internals import engine_of, stored

LOSS = bd.CrossEntropy("logits")
slow = pytest.mark.slow


def pair(model, optimizer, folder, **options):
    return [bd.Trainer(model, LOSS, optimizer(), offload=each, **options) for each in (None, folder)]


def images(seed):
    return {"images": normal(4, 1, 8, 8, seed=seed), "labels": np.arange(4)}


def ids(seed):
    return dict.fromkeys(("ids", "labels"), np.random.default_rng(seed).integers(0, 300, (4, 3)))


def rows(seed):
    return labelled(seed=seed)


def two_layers():
    return deep_perceptron(width=101, layers=1)


@pytest.mark.parametrize(
    ("model", "batch", "optimizer", "options"),
    [
        (two_layers, rows, bd.AdamW, {}),
        (two_layers, rows, bd.Lamb, {"clip_norm": 0.1, "loss_scale": "dynamic", "micro_batches": 2}),
        pytest.param(lambda: small_network(0), images, lambda: bd.Adam(amsgrad=True), {}, marks=slow),
        pytest.param(lambda: tied_model(300, 33), ids, bd.AdamW, {"precision": "bfloat16"}, marks=slow),
        pytest.param(lambda: bd.lora(two_layers(), rank=2), rows, lambda: bd.SGD(momentum=0.9), {}, marks=slow),
        *(pytest.param(two_layers, rows, each, {}, marks=slow) for each in (bd.Adamax, bd.Adagrad, bd.Adadelta)),
        pytest.param(two_layers, rows, lambda: bd.RMSprop(momentum=0.5, centered=True), {}, marks=slow),
    ],
)
def test_every_bit_is_the_same(model, batch, optimizer, options, tmp_path):
    plain, offloaded = pair(model(), optimizer, tmp_path / "new" / "folder", **options)
    for step in range(2):
        assert_same(offloaded.step(batch(step)), plain.step(batch(step)))
    assert_same(*(each.steps([batch(2), batch(3)]) for each in (offloaded, plain)))
    assert stored(offloaded) == stored(plain)
    plain.save(tmp_path / "plain"), offloaded.save(tmp_path / "offloaded")
    assert (tmp_path / "plain").read_bytes() == (tmp_path / "offloaded").read_bytes()


@slow
@pytest.mark.sweep
@pytest.mark.parametrize("name", {case["config"].get("model_type"): name for name, case in recorded().items()}.values())
def test_every_bit_is_the_same_in_each_architecture(name, tmp_path):
    case, model = recorded()[name], bd.load(write_recorded(tmp_path, name))
    batch = batch_for(case["config"], model.inputs)
    direction = direction_for(batch, case["output"].shape)
    loss = weighted_sum({next(iter(model.outputs)): direction})
    plain, offloaded = (bd.Trainer(model, loss, offload=each) for each in (None, tmp_path))
    for each in (plain, offloaded):
        each.step(batch), each.step(batch)
    assert stored(offloaded) == stored(plain)


@slow
def test_every_bit_is_the_same_on_a_card(card, tmp_path):
    plain, offloaded = pair(two_layers(), bd.AdamW, tmp_path, device="cuda")
    for each in (plain, offloaded):
        each.step(rows(0)), each.steps([rows(1), rows(2)])
    assert stored(offloaded) == stored(plain)


def test_a_checkpoint_goes_both_ways_and_the_optimizer_may_gain_state(tmp_path):
    plain, offloaded = pair(perceptron(), lambda: bd.Adam(lr=0.1), tmp_path)
    for step, (source, target) in enumerate([(plain, offloaded), (offloaded, plain)]):
        source.step(rows(step)), source.save(tmp_path / "state"), target.restore(tmp_path / "state")
        assert stored(target) == stored(source)
    for each in (plain, offloaded):
        each.optimizer.amsgrad = True
        each.step(rows(2))
    assert stored(offloaded) == stored(plain)


def test_a_bad_batch_changes_nothing(tmp_path):
    trainer = bd.Trainer(perceptron(), LOSS, offload=tmp_path)
    trainer.step(rows(0))
    before = stored(trainer)
    for bad in ({"labels": [9] * 6}, {"x": rows(0)["x"] * np.nan}):
        with pytest.raises((bd.InputError, bd.NonFiniteError)):
            trainer.step(rows(0) | bad)
    assert stored(trainer) == before


def test_the_plan_counts_only_a_window_and_the_limit_suggests_it(tmp_path):
    model, batch = deep_perceptron(width=512, layers=16), rows(0)
    weights = sum(each.nbytes for each in model.parameters.values())
    plain, offloaded = (each.plan(batch) for each in pair(model, bd.AdamW, tmp_path))
    assert plain.total_bytes > 3 * weights
    assert weights < offloaded.total_bytes < 1.4 * weights
    with pytest.raises(bd.MemoryLimitError, match="offload"):
        bd.Trainer(perceptron(), LOSS, memory_limit=100).plan(batch)


def test_jobs_share_a_folder_and_a_killed_one_leaves_nothing(tmp_path):
    plain, *sharing = (bd.Trainer(perceptron(), LOSS, offload=each) for each in (None, tmp_path, str(tmp_path)))
    for step in range(2):
        plain.step(rows(step)), sharing[0].step(rows(step)), sharing[1].step(rows(step + 5))
    assert stored(sharing[0]) == stored(plain) != stored(sharing[1])
    script = (
        "import os, benday as bd; from support.helpers import *\n"
        "trainer = bd.Trainer(perceptron(), bd.CrossEntropy('logits'), offload='killed'); trainer.step(labelled())\n"
        "os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=False).returncode == -9
    assert not list((tmp_path / "killed").iterdir())


def test_the_space_is_reserved_at_once(tmp_path, monkeypatch):
    store = engine_of(bd.Trainer(deep_perceptron(), LOSS, offload=tmp_path)).store
    assert os.fstat(store.file._file.fileno()).st_blocks * 512 >= store.layout.file_bytes > 2 << 20
    usage = shutil.disk_usage(tmp_path)._replace(free=1 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(bd.InputError, match=r"1\.0 MiB free"):
        bd.Trainer(deep_perceptron(), LOSS, offload=tmp_path)


@pytest.mark.parametrize("given", [True, "", 3, "a file", "a file/inside"])
def test_what_is_no_folder_is_refused(given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path), (tmp_path / "a file").touch()
    with pytest.raises(bd.InputError, match="folder"):
        bd.Trainer(perceptron(), LOSS, offload=given)


def test_an_optimizer_without_state_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="keeps no state"):
        trainer = bd.Trainer(perceptron(), LOSS, bd.SGD(), offload=tmp_path)
    trainer.step(rows(0))
    assert trainer.step_count == 1


class FailingFile:
    def __init__(self, file, method, after):
        self.file, self.method, self.after = file, method, after

    def __getattr__(self, name):
        self.after -= name == self.method
        if name == self.method and self.after < 0:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return getattr(self.file, name)


@pytest.mark.parametrize("method", ["readinto", "write"])
@pytest.mark.parametrize("after", [0, 5])
def test_half_an_update_is_never_used_or_written(method, after, tmp_path):
    plain, trainer = pair(perceptron(), bd.AdamW, tmp_path / "folder")
    trainer.step(rows(0)), trainer.save(tmp_path / "state")
    file = engine_of(trainer).store.file
    file._file = FailingFile(file._file, method, after)
    with pytest.raises(bd.Error, match="Input/output error"):
        trainer.step(rows(1))
    file._file = file._file.file
    for use in (
        lambda: trainer.step(rows(1)),
        lambda: trainer.evaluate(rows(1)),
        lambda: trainer.parameters["first.bias"],
        lambda: trainer.save(tmp_path / "state"),
        lambda: trainer.export(tmp_path / "model.onnx"),
        lambda: trainer.export_c(tmp_path / "c", rows(1)),
    ):
        with pytest.raises(bd.Error, match=r"failed half way.*Restore a checkpoint"):
            use()
    assert sorted(each.name for each in tmp_path.iterdir()) == ["folder", "state"]
    trainer.restore(tmp_path / "state"), trainer.step(rows(1))
    plain.step(rows(0)), plain.step(rows(1))
    assert stored(trainer) == stored(plain)


def test_a_write_that_fails_behind_the_cache_is_found_before_saving(tmp_path):
    trainer = bd.Trainer(perceptron(), LOSS, offload=tmp_path)
    trainer.step(rows(0))
    file = engine_of(trainer).store.file
    file._file = FailingFile(file._file, "fileno", 0)
    with pytest.raises(bd.Error, match="cannot be written"):
        trainer.save(tmp_path / "state")
    assert not list(tmp_path.iterdir())


def test_a_full_disk_allows_a_restore_and_refuses_more_state_for_as_long_as_it_lasts(tmp_path, monkeypatch):
    trainer = bd.Trainer(perceptron(), LOSS, bd.Adam(), offload=tmp_path)
    trainer.save(tmp_path / "state")
    usage = shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    trainer.restore(tmp_path / "state")
    trainer.optimizer.amsgrad = True
    for _ in range(2):
        with pytest.raises(bd.InputError, match="free"):
            trainer.step(rows(0))


@pytest.mark.parametrize(("writes", "outcome"), [(12, "No epoch had ended"), (28, "from step 2"), (20, "from step 2")])
def test_a_run_that_loses_its_disk_keeps_only_a_whole_epoch(writes, outcome, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path), perceptron().save("m.onnx"), np.savez("data.npz", **labelled(rows=12))
    make = StateFile.__init__

    def failing(self, *arguments):
        make(self, *arguments)
        self._file = FailingFile(self._file, "write", writes)

    monkeypatch.setattr(StateFile, "__init__", failing)
    with pytest.raises(bd.Error, match=f"cannot be written.*{outcome}"):
        train("m.onnx data.npz --batch-size 6 --epochs 3 --offload folder")
    if writes > 16:
        train("m.onnx data.npz --batch-size 6 --epochs 1")
        assert_same(bd.load("out.interrupted.onnx").parameters, bd.load("out.onnx").parameters)
    else:
        assert not list(tmp_path.glob("out*"))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_cannot_spoil_its_parent(tmp_path):
    trainer = bd.Trainer(perceptron(), LOSS, offload=tmp_path)
    trainer.step(rows(0))
    before = stored(trainer)
    if not (child := os.fork()):
        try:
            trainer.step(rows(1))
        finally:
            os._exit(7 * ("forked" in str(sys.exception())))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert stored(trainer) == before


@slow
def test_the_plan_command_times_transfers_and_knows_that_a_run_has_no_state(tmp_path):
    perceptron().save(tmp_path / "m.onnx")
    line = ["plan", "m.onnx", "--shape", "x=4x5", "--offload", "folder"]
    assert "Fetch" in command(*line, "--profile", "--json", cwd=tmp_path).stdout
    assert "--offload" in command(*line, "--inference", cwd=tmp_path).stderr
