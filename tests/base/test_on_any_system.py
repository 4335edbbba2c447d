"""What base/platforms.py promises, in terms that hold on Linux, macOS and Windows alike."""

import _thread
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest

import benday as bd
from benday.base import platforms, system
from benday.base.files import replacing
from benday.base.folders import replacing_folder
from benday.base.mapped import MappedFile
from support.helpers import assert_same, labelled, perceptron
from support.internals import profile_of, stored

LOSS = bd.CrossEntropy("logits")


def names_in(folder):
    return sorted(each.name for each in folder.iterdir())


def test_a_mapped_file_is_replaced_and_lives_on(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"old" * 5000)
    mapped = MappedFile.of(path)
    with replacing(path) as file:
        file.write(b"new")
    mapped.give_back_pages(), mapped.require_unchanged()
    assert (path.read_bytes(), mapped[-3:]) == (b"new", b"old")
    del mapped
    with replacing(path) as file:
        file.write(b"newer")
    assert names_in(tmp_path) == ["weights"]


def test_a_model_with_mapped_weights_is_written_over_itself(tmp_path, monkeypatch):
    monkeypatch.setattr("benday.formats.onnx.writing.INLINE_BYTES", 0)
    perceptron(inputs=300, hidden=300).save(path := tmp_path / "größe 模型.onnx")
    trainer, batch = bd.Trainer(bd.load(path), LOSS, frozen="first.weight"), labelled(inputs=300)
    for _ in range(2):
        trainer.step(batch)
        trainer.export(path)
    assert_same(bd.load(path).parameters, trainer.parameters)
    assert len([name for name in names_in(tmp_path) if name.endswith(".data")]) == 1
    assert onnx.load(path, load_external_data=False).graph.initializer[0].external_data


def test_a_write_removes_what_a_dead_one_left_and_spares_a_live_one(tmp_path):
    script = "import os\nfrom benday.base.files import replacing\nwith replacing('a'): os._exit(9)"
    with replacing(tmp_path / "live") as file:
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path)
        assert len(names_in(tmp_path)) == 2
        perceptron().save(tmp_path / "next")
        file.write(b"whole")
    assert (names_in(tmp_path), (tmp_path / "live").read_bytes()) == (["live", "next"], b"whole")


def test_a_folder_is_replaced(tmp_path):
    for name in ("first", "second"):
        with replacing_folder(tmp_path / "out", {}) as folder:
            (folder / name).write_text(name)
    assert (names_in(tmp_path), names_in(tmp_path / "out")) == (["out"], ["benday.json", "second"])


def test_threads_share_a_step_and_the_clock_times_it():
    batch = labelled(400, inputs=300)
    alone, shared = (bd.Trainer(perceptron(inputs=300, hidden=300), LOSS, threads=each) for each in (1, 3))
    for trainer in (alone, shared):
        assert 0 < profile_of(trainer, batch).sum() < 60
    assert stored(alone) == stored(shared)


def test_ctrl_c_ends_a_series_between_steps():
    batch, steps = labelled(200, inputs=30), 3000
    trainer, steady = (bd.Trainer(perceptron(inputs=30, hidden=3000), LOSS) for _ in range(2))

    def interrupt():
        while not trainer.step_count:
            threading.Event().wait(0.01)
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        else:
            _thread.interrupt_main()

    threading.Thread(target=interrupt, daemon=True).start()
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            trainer.steps({name: np.broadcast_to(each, (steps, *each.shape)) for name, each in batch.items()})
    finally:
        signal.signal(signal.SIGINT, usual)
    assert 0 < trainer.step_count < steps
    for _ in range(trainer.step_count):
        steady.step(batch)
    assert stored(trainer) == stored(steady)


def test_output_to_a_pipe_is_utf8(tmp_path):
    b = bd.Builder()
    b.build(b.op.Relu(b.input("größe 名", np.float32, [2]))).save(tmp_path / "m.onnx")
    settings = {name: each for name, each in os.environ.items() if name != "PYTHONIOENCODING"}
    line = [sys.executable, "-m", "benday", "inspect", tmp_path / "m.onnx"]
    assert "größe 名" in subprocess.check_output(line, env=settings).decode()


def test_a_path_in_a_command_stays_whole(tmp_path):
    assert platforms.words_of(f'"{tmp_path / "my tools" / "cc"}" -g') == [str(tmp_path / "my tools" / "cc"), "-g"]


def test_memory_and_cores_are_known():
    assert 0 < system.available_bytes() <= system.physical_bytes() and system.usable_cores() >= 1


def test_a_file_with_any_name_is_mapped(tmp_path):
    (path := tmp_path / "Gewichte für 模型").write_bytes(b"weights")
    assert MappedFile.of(path)[:] == b"weights"
    with pytest.raises(FileNotFoundError, match="absent"):
        platforms.open_to_map(tmp_path / "absent")
