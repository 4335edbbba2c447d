import gc
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import benday as bd
from benday.backends.cache import BuildCache, current_cache
from benday.backends.cpu.loader import RUNTIME_FLAGS, RUNTIME_SOURCE, current_loader
from support.helpers import command, labelled, parse, perceptron, result_of

SCRIPT = """
import numpy as np, benday as bd
b = bd.Builder()
print(bd.Runner(b.build(b.op.Mul(b.input("x", np.float32, [2]), 3, name="y"))).run({"x": [1, 2]})["y"])
"""


def run_together(count, folder):
    environment = os.environ | {"BENDAY_CACHE_DIR": str(folder)}
    line = [sys.executable, "-c", SCRIPT]
    processes = [subprocess.Popen(line, env=environment, stdout=subprocess.PIPE, text=True) for _ in range(count)]
    assert [process.communicate(timeout=300)[0] for process in processes] == ["[3. 6.]\n"] * count


def contents(folder, *suffixes):
    return {path: path.stat().st_mtime_ns for path in folder.iterdir() if path.suffix in suffixes}


@pytest.mark.slow
def test_processes_share_a_cache_and_mend_damaged_entries(tmp_path):
    run_together(3, tmp_path)
    built = contents(tmp_path, ".so", ".kernel", ".image")
    run_together(1, tmp_path)
    assert contents(tmp_path, ".so", ".kernel", ".image") == built
    first, *others = contents(tmp_path, ".so")
    first.write_bytes(first.read_bytes()[:5000])
    for path in others:
        path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"\0"))
    run_together(2, tmp_path)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache but for the runtime, which takes a second to build."""
    bd.Runner(scaled_by(7)).run({"x": [1]})
    toolchain = current_loader().toolchain
    record = f"{toolchain.key(RUNTIME_SOURCE, RUNTIME_FLAGS)}.kernel"
    for name in (record, toolchain.cache.read(record).decode()):
        shutil.copy(toolchain.cache.folder / name, tmp_path)
    monkeypatch.setenv("BENDAY_CACHE_DIR", str(tmp_path))
    return tmp_path


def scaled_by(factor):
    """Each whole number gives another kernel."""
    b = bd.Builder()
    return b.build(b.op.Mul(b.input("x", np.int64, ["n"]), factor, name="y"))


def run(factor):
    assert bd.Runner(scaled_by(factor)).run({"x": [1, 2]})["y"].tolist() == [factor, 2 * factor]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".image", ".kernel", ".so"])
@pytest.mark.parametrize("fault", ["swapped", "one bit", "empty", "missing"])
def test_no_entry_is_trusted(fault, suffix, folder):
    runtime = contents(folder, suffix)
    run(3), run(5)
    first, second = contents(folder, suffix).keys() - runtime
    ours, theirs = first.read_bytes(), second.read_bytes()
    flipped = ours[:-9] + bytes([ours[-9] ^ 1]) + ours[-8:]
    first.unlink()
    if fault != "missing":
        first.write_bytes({"swapped": theirs, "one bit": flipped, "empty": b""}[fault])
    gc.collect()
    run(3), run(5)
    assert suffix == ".so" or first.read_bytes() == ours


def test_another_compilers_kernels_are_not_used(folder, monkeypatch):
    run(3)
    before = contents(folder, ".kernel")
    monkeypatch.setenv("CC", "cc -DANOTHER_PROCESSOR -O0")
    run(3)
    assert len(contents(folder, ".kernel")) == 2 * len(before)


def test_a_kernel_is_found_whatever_it_was_built_beside(folder):
    b = bd.Builder()
    x, other = b.input("x", np.int64, ["n"]), b.input("other", np.int64, ["m"])
    bd.Runner(b.build(b.op.Mul(x, 3, name="y"), b.op.Mul(other, 5, name="z"))).run({"x": [1, 2], "other": [1, 2]})
    before = contents(folder, ".so")
    gc.collect()
    run(5)
    assert contents(folder, ".so") == before


def test_the_least_recently_used_go_first_and_nothing_else_does(folder, monkeypatch):
    monkeypatch.setenv("BENDAY_CACHE_LIMIT", str(limit := current_cache().size() + 200_000))
    (folder / "notes.txt").write_bytes(bytes(2 * limit))
    before = contents(folder, ".image", ".kernel")
    run(3)
    used = {path: built for path, built in contents(folder, ".image", ".kernel").items() if path not in before}
    run(4)
    unused = contents(folder, ".image").keys() - used
    for factor in range(5, 20):
        run(factor), run(3)
        assert current_cache().size() <= limit
    assert used.items() <= contents(folder, ".image", ".kernel").items()
    assert not any(path.exists() for path in unused)
    assert (folder / "notes.txt").exists()


@pytest.mark.slow
def test_jobs_go_on_while_the_cache_is_emptied_under_them(folder):
    stop = threading.Event()

    def empty_it():
        while not stop.wait(0.002):
            BuildCache(folder, 1).trim()

    with ThreadPoolExecutor() as pool:
        emptying = pool.submit(empty_it)
        try:
            for factor in (3, 4, 5) * 5:
                run(factor)
        finally:
            stop.set()
    emptying.result()


@pytest.mark.slow
def test_the_command_shows_and_clears_it(folder):
    run(3)
    (abandoned := folder / f"{'0' * 32}.part").mkdir()
    os.utime(abandoned, (0, 0))
    assert result_of("cache", cwd=folder) == {
        "folder": str(folder),
        "bytes": current_cache().size(),
        "limit_bytes": 2**30,
        "data_bytes": 0,
        "data_limit_bytes": 20 * 2**30,
        "weight_bytes": 0,
        "weight_limit_bytes": 50 * 2**30,
    }
    assert command("cache", "--clear").stdout.splitlines() == [
        f"{folder}: 0 B of at most 1.0 GiB",
        "Tokenized data takes 0 B more, of at most 20.0 GiB.",
        "Quantized weights take 0 B more, of at most 50.0 GiB.",
    ]
    assert list(folder.iterdir()) == []


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_libraries_are_unloaded_with_the_last_image_that_uses_them(folder, monkeypatch):
    monkeypatch.setattr("benday.runtime.engine.MOST_LOADED_EXECUTABLES", 3)

    def loaded():
        return len(set(re.findall(rf"{re.escape(str(folder))}\S+", Path("/proc/self/maps").read_text())))

    b = bd.Builder()
    x = b.input("x", np.int64, ["n"])
    runner = bd.Runner(b.build(b.op.Mul(x, b.op.Shape(x), name="y")))
    for length in (*range(1, 12), 1):
        assert runner.run({"x": [1] * length})["y"].tolist() == [length] * length
        assert loaded() <= 1 + 3
    assert len(contents(folder, ".so")) > 10
    del runner
    assert loaded() == 1


def test_an_unusable_cache_folder_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("BENDAY_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.raises(bd.ToolchainError, match="BENDAY_CACHE_DIR"):
        bd.Runner(perceptron()).run(labelled())


def test_no_text_from_a_model_reaches_the_c_source(folder):
    name = '*/ marker {0} "\n#error'
    proto = parse("(float[3] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }")
    proto.graph.node[0].name = proto.graph.node[0].input[1] = proto.graph.input[1].name = name
    assert bd.Runner(bd.load(proto)).run({"x": [4, 5, 6], name: [1]})["y"] == 5
    sources = [path.read_text() for path in folder.glob("*.c")]
    assert sources
    assert not any("marker" in source for source in sources)


def test_the_runtime_is_built_though_its_early_start_was_interrupted(tmp_path, monkeypatch):
    monkeypatch.setenv("BENDAY_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CC", "cc -O0")
    (loader := current_loader()).start_on(RUNTIME_SOURCE)
    loader._parts[RUNTIME_SOURCE]._process.send_signal(signal.SIGTERM)
    run(3)
