"""What a write does to whatever is at its path, and beside it."""

import os
import stat
import subprocess
import sys

import pytest

import benday as bd
from benday.base.files import replacing
from support.helpers import perceptron

WRITERS = {
    "a model": lambda path: perceptron().save(path),
    "a checkpoint": lambda path: bd.Trainer(perceptron(), bd.CrossEntropy("logits")).save(path),
}
each_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


@each_writer
def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(write, tmp_path):
    (tmp_path / "old").touch(0o600)
    before = os.umask(0o027)
    try:
        write(tmp_path / "new"), write(tmp_path / "old")
    finally:
        os.umask(before)
    assert {each.name: stat.S_IMODE(each.stat().st_mode) for each in tmp_path.iterdir()} == {"new": 0o640, "old": 0o600}


@each_writer
def test_a_link_is_followed(write, tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "link").symlink_to("store/real")
    write(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "store/real").stat().st_size


@each_writer
def test_a_pipe_and_a_loop_of_links_are_left_alone(write, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    for name, cause in (("pipe", "pipe or device"), ("loop", "symbolic links")):
        with pytest.raises(bd.InputError, match=cause):
            write(tmp_path / name)
    assert (tmp_path / "pipe").is_fifo()
    assert (tmp_path / "loop").is_symlink()


def test_a_write_removes_what_a_killed_one_left_and_spares_a_live_one(tmp_path):
    script = "import os\nfrom benday.base.files import replacing\nwith replacing('a'): os.kill(os.getpid(), 9)"
    with replacing(tmp_path / "live") as file:
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path)
        assert len(list(tmp_path.iterdir())) == 2
        perceptron().save(tmp_path / "next")
        file.write(b"whole")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["live", "next"]
    assert (tmp_path / "live").read_bytes() == b"whole"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner_and_group(tmp_path):
    (path := tmp_path / "file").touch()
    os.chown(path, 1234, 5678)
    with replacing(path) as file:
        file.write(b"new")
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


def test_nobody_else_can_look_at_a_file_while_it_is_written(tmp_path):
    with replacing(tmp_path / "secret"):
        (folder,) = tmp_path.iterdir()
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700


@pytest.mark.parametrize("is_supported", [True, False])
def test_a_mac_flushes_the_drives_cache_where_it_can(is_supported, tmp_path, monkeypatch):
    calls = []

    def control(file, command):
        calls.append(command)
        if not is_supported:
            raise OSError("Operation not supported")

    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr("fcntl.fcntl", control)
    monkeypatch.setattr("os.fsync", lambda _: calls.append("fsync"))
    monkeypatch.setattr("sys.platform", "darwin")
    with replacing(tmp_path / "weights") as file:
        file.write(b"whole")
    assert calls == ([51] if is_supported else [51, "fsync"])
