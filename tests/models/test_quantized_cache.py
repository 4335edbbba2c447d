"""Quantized weights are kept on disk. An entry is used only for the very weights and settings that made it."""

import json
import os
import shutil
import sys

import numpy as np
import pytest

import benday as bd
from benday.base import mapped
from benday.base.mapped import files_behind
from benday.base.system import physical_bytes
from benday.models import quantized_cache
from benday.models.quantized_cache import CACHE, Matrix, quantize_matrices
from benday.nn.adapters.blocks import Blocks
from support.helpers import command, normal

FLOAT32 = np.dtype("float32")


@pytest.fixture(autouse=True)
def encoded_rows(tmp_path, monkeypatch):
    """Gives each test an empty cache that takes small models, and lists the rows of them that are quantized."""
    monkeypatch.setenv("BENDAY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(quantized_cache, "FEWEST_CACHED_WEIGHTS", 1)
    monkeypatch.setattr(mapped, "PIECE_BYTES", 4096)
    rows, encode = [], Blocks.encode

    def counted(blocks, matrix):
        if matrix.shape[1] < 1000:  # not the sample in the key
            rows.append(len(matrix))
        encode(blocks, matrix)

    monkeypatch.setattr(Blocks, "encode", counted)
    return rows


def matrices(seed=0):
    return [Matrix("a", normal(37, 70, seed=seed), FLOAT32), Matrix("b", normal(64, 48, seed=1).T, FLOAT32)]


def assert_quantizes(given, bits=4, block=32):
    """Compare with each matrix quantized whole and in memory, and return the tables."""
    found = quantize_matrices(given, bits, block)
    for blocks, matrix in zip(found, given, strict=True):
        expected = Blocks.blank(matrix.values.shape, matrix.scale_dtype, bits, block)
        expected.encode(matrix.values)
        for table, expected_table in zip(blocks[:3], expected[:3], strict=True):
            np.testing.assert_array_equal(table, expected_table, strict=True)
    return [table for blocks in found for table in blocks[:3]]


def entries():
    return sorted(CACHE.folder.iterdir())


def test_the_second_job_maps_what_the_first_wrote(encoded_rows):
    quantize_matrices(matrices(), 4, 32)
    assert sum(encoded_rows) == 37 + 48 and max(encoded_rows) < 37
    encoded_rows.clear()
    quantize_matrices(matrices(), 4, 32)
    assert not encoded_rows
    (file,) = files_behind(assert_quantizes(matrices()))
    assert entries() == [file.path]


def test_other_weights_and_settings_have_other_entries(monkeypatch):
    changed = matrices()
    changed[0].values[20, 33] += 1
    square = normal(32, 32)
    for given in (matrices(), changed, [Matrix("a", square, FLOAT32)], [Matrix("a", square.T, FLOAT32)]):
        assert_quantizes(given)
    assert_quantizes(matrices(), bits=8)
    assert_quantizes(matrices(), block=16)
    assert_quantizes([matrix._replace(scale_dtype=np.dtype("float16")) for matrix in matrices()])
    monkeypatch.setattr("benday.nn.adapters.blocks.SPANS", {4: (0.7,)})  # as if an upgrade had changed the method
    assert_quantizes(matrices())
    assert len(entries()) == 8


@pytest.mark.parametrize("damage", ["a bit", "cut short", "emptied", "another's"])
def test_a_damaged_entry_is_a_miss(damage):
    quantize_matrices(matrices(seed=5), 4, 32)
    other = entries()[0].read_bytes()
    entries()[0].unlink()
    quantize_matrices(matrices(), 4, 32)
    content = entries()[0].read_bytes()
    flipped = content[:100] + bytes([content[100] ^ 1]) + content[101:]
    entries()[0].write_bytes({"a bit": flipped, "cut short": content[:-1], "emptied": b"", "another's": other}[damage])
    assert_quantizes(matrices())
    assert entries()[0].read_bytes() == content


def test_a_failure_leaves_no_entry():
    broken = matrices()
    broken[1].values[40, 0] = np.nan
    with pytest.raises(bd.ModelError, match="'b' has values that are not finite"):
        quantize_matrices(broken, 4, 32)
    assert CACHE.size() == 0 and not list(CACHE.folder.glob("*.part"))


def test_the_least_recently_used_entry_goes_and_its_job_goes_on(monkeypatch):
    used, evicted = (assert_quantizes(matrices(seed)) for seed in (2, 3))
    (used_file,), (evicted_file,) = files_behind(used), files_behind(evicted)
    before = [table.copy() for table in evicted]
    quantize_matrices(matrices(2), 4, 32)
    used_file.require_unchanged()  # marking an entry's use is no change to it
    monkeypatch.setenv("BENDAY_WEIGHT_CACHE_LIMIT", str(CACHE.size()))
    quantize_matrices(matrices(4), 4, 32)
    assert used_file.path.exists() and len(entries()) == 2 and (os.name == "nt" or not evicted_file.path.exists())
    evicted_file.require_unchanged()
    assert all(map(np.array_equal, evicted, before))


def test_a_full_disk_keeps_the_weights_in_memory(monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100))
    with pytest.warns(UserWarning, match="stay in memory.*100 B.* free"):
        assert not files_behind(assert_quantizes(matrices()))


def test_a_full_disk_evicts_old_entries_if_that_makes_room(monkeypatch):
    (old,), (recent,) = (files_behind(assert_quantizes(matrices(seed))) for seed in (2, 3))
    os.utime(old.path, (0, 0))
    usage, disk_bytes = shutil.disk_usage("."), CACHE.size() + 100
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=disk_bytes - CACHE.size()))
    kept = {recent.path}
    del old, recent  # Windows cannot remove a mapped file
    (new,) = files_behind(assert_quantizes(matrices(4)))
    assert set(entries()) == kept | {new.path}
    with pytest.warns(UserWarning, match="stay in memory"):
        assert_quantizes([*matrices(5), *matrices(6), *matrices(7)])
    assert CACHE.size() == disk_bytes - 100


@pytest.mark.parametrize("then", ["a job", "benday cache --clear"])
def test_what_a_killed_job_had_written_is_removed(then, monkeypatch):
    """It has reserved the whole entry's space, which the next job may need."""
    (abandoned := CACHE.folder / ".benday-killed.part").mkdir(parents=True)
    (abandoned / "lock").write_bytes(b"held")
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0) if abandoned.exists() else usage)
    if then == "a job":
        assert files_behind(assert_quantizes(matrices()))
    else:
        command("cache", "--clear")
    assert not abandoned.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="it counts even unwritten zeros against the paging file")
def test_a_plan_can_have_more_blank_weights_than_the_machine_has_memory():
    rows = physical_bytes() // 256
    huge = Matrix("huge", np.broadcast_to(np.float32(0), (rows, 1024)), FLOAT32)
    (blocks,) = quantize_matrices([huge], 8, 32, is_blank=True)
    assert blocks.codes.nbytes > 3 * physical_bytes() and not blocks.codes[-1].any()


def test_the_cache_command_lists_and_clears_them():
    quantize_matrices(matrices(), 4, 32)
    assert json.loads(command("cache", "--json").stdout)["weight_bytes"] == entries()[0].stat().st_size
    assert "Quantized weights take 0 B" in command("cache", "--clear").stdout
