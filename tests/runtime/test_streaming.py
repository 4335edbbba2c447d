"""Frozen weights stream from their mapped files when memory is short, and the results keep every bit."""

import copy
import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import benday as bd
from benday.backends.cpu import streaming
from benday.base import mapped
from benday.cli import outlook
from benday.formats.safetensors import read_tensors
from benday.models.adapters import TokenRows
from benday.report.workload import workload_of
from benday.runtime import engine, machine
from support.gguf_files import WIDTH, token_batch, write_twins
from support.helpers import assert_close, command, normal, parse, run_onnxruntime

LOSS = bd.CrossEntropy("logits")
slow = pytest.mark.slow
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def use_target(monkeypatch, **numbers):
    monkeypatch.setattr(machine, "TARGET", replace(machine.TARGET, **numbers))


@pytest.fixture
def small_windows(monkeypatch, tmp_path, fresh_executables):
    """Scales streaming down to models of a megabyte."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(mapped, "FAULT_BYTES", mapped.mmap.PAGESIZE)
    monkeypatch.setattr("benday.models.quantized_cache.FEWEST_CACHED_WEIGHTS", 1)
    use_target(monkeypatch, weight_slice_bytes=32 << 10)


def base_in(encoding):
    quantized, floats = write_twins(".")
    if encoding == "bfloat16":
        weights = load_file(floats / "model.safetensors")
        save_file({name: x.astype(ml_dtypes.bfloat16) for name, x in weights.items()}, floats / "model.safetensors")
    model = bd.load(quantized if encoding == "gguf" else floats)
    return bd.quantize(model, bits=4) if encoding == "4 bits" else model


def trainer_of(base, **options):
    return bd.Trainer(
        bd.lora(base, rank=4), LOSS, bd.SGD(lr=0.1, momentum=0.9 if "offload" in options else 0), **options
    )


def streaming_twin(trainer, base, batch, **options):
    limited = trainer_of(base, memory_limit=trainer.plan(batch).total_bytes - 1, **options)
    plan = limited.plan(batch)
    assert plan.streams and plan.arena_bytes == trainer.plan(batch).arena_bytes
    return limited


def assert_same_bits(first, second):
    assert {name: x.tobytes() for name, x in first.items()} == {name: x.tobytes() for name, x in second.items()}


@pytest.mark.parametrize(
    ("encoding", "options"),
    [
        ("gguf", {}),
        pytest.param("float32", {}, marks=slow),
        pytest.param("bfloat16", {}, marks=slow),
        pytest.param("4 bits", {}, marks=slow),
        pytest.param("gguf", {"micro_batches": 2}, marks=slow),
        pytest.param("gguf", {"precision": "bfloat16"}, marks=slow),
    ],
)
def test_streaming_changes_no_bit(encoding, options, small_windows):
    base, batch = base_in(encoding), token_batch()
    free = trainer_of(base, **options)
    limited = streaming_twin(free, base, batch, **options)
    for _ in range(2):
        assert_same_bits(limited.step(batch), free.step(batch))
    assert_same_bits(limited.parameters, free.parameters)
    assert limited._step.engine.store.streams and not free._step.engine.store.streams


@slow
def test_series_evaluation_and_offloading_stream_too(small_windows):
    base, batch = base_in("gguf"), token_batch()
    free = trainer_of(base, offload=".")
    limited = streaming_twin(free, base, batch, offload=".")
    series = {name: np.stack([array, array]) for name, array in batch.items()}
    assert_same_bits(limited.steps(series), free.steps(series))
    assert_same_bits(limited.evaluate(batch), free.evaluate(batch))
    assert limited._step.engine.store.streams


def test_a_job_beyond_the_available_memory_streams_by_itself(small_windows, monkeypatch):
    base, batch = base_in("gguf"), token_batch()
    free, squeezed = trainer_of(base), trainer_of(base)
    expected, plan = free.step(batch), free.plan(batch)
    monkeypatch.setattr(engine, "available_for", lambda *_: plan.total_bytes - 1)
    assert_same_bits(squeezed.step(batch), expected)
    assert squeezed._step.engine.store.streams


def test_a_frozen_weight_that_was_set_is_not_released(small_windows):
    """Dropping the pages of memory that no file backs would turn it to zeros."""
    base, batch, name = base_in("float32"), token_batch(), "model.layers.0.mlp.up_proj.weight"
    free = bd.Trainer(base, LOSS, trainable="model.norm.weight")
    limited = bd.Trainer(base, LOSS, trainable="model.norm.weight", memory_limit=free.plan(batch).total_bytes - 1)
    for trainer in (free, limited):
        trainer.parameters[name] = normal(WIDTH, WIDTH) / 16
    for _ in range(2):
        assert_same_bits(limited.step(batch), free.step(batch))
    assert limited._step.engine.store.streams


def test_the_error_names_a_limit_that_works_by_streaming(small_windows):
    base, batch = base_in("gguf"), token_batch()
    with pytest.raises(bd.MemoryLimitError) as caught:
        trainer_of(base, memory_limit=1).plan(batch)
    plan = trainer_of(base, memory_limit=caught.value.minimum_bytes).plan(batch)
    assert plan.streams and plan.total_bytes <= caught.value.minimum_bytes


def test_the_error_of_a_run_names_no_option_of_training():
    table, batch = bd.nn.Parameter(normal(40, 24)), {"ids": np.zeros((3, 13), np.int64), "x": normal(5, 24)}
    with pytest.raises(bd.MemoryLimitError, match=r"is weights\. To go on, set memory_limit to that, or use a"):
        bd.Runner(tied_table(table), memory_limit=1).plan(batch)


class TiedTable(bd.nn.Module):
    """Looks rows up in a table, and multiplies by it in both directions."""

    def __init__(self, table):
        self.table = table

    def forward(self, ids, x):
        return {
            "rows": bd.nn.functional.embedding(ids, self.table),
            "logits": bd.nn.functional.linear(x, self.table) + x[:, :1],
            "features": bd.nn.functional.linear(x, self.table).tanh() @ self.table,
        }


def tied_table(table):
    return bd.trace(TiedTable(table), {"ids": (np.int64, [3, 13]), "x": (np.float32, [5, table.shape[1]])})


@pytest.mark.parametrize("encoding", ["gguf", pytest.param("bfloat16", marks=slow)])
def test_ops_on_slices_of_a_large_weight_agree_with_numpy(encoding, small_windows, monkeypatch):
    monkeypatch.setattr("benday.planning.slicing.ROW_MULTIPLE", 32)
    use_target(monkeypatch, largest_unsliced_weight=32 << 10)
    table = base_in(encoding).to_module().lm_head.weight.requires_grad_(False)
    values, batch = table.values.astype(float), {"ids": np.arange(39).reshape(3, 13) * 7, "x": normal(5, WIDTH)}
    runner = bd.Runner(tied_table(table))
    results = runner.run(batch)
    np.testing.assert_array_equal(results["rows"], values[batch["ids"]])
    assert_close(results["logits"].astype(float), batch["x"] @ values.T + batch["x"][:, :1], 1e-5)
    assert_close(results["features"].astype(float), np.tanh(batch["x"] @ values.T) @ values, 1e-5)

    plan = runner.plan(batch)
    assert plan._executable.windows[-1].resident_bytes < table.stored.nbytes
    assert sum(kernel["kind"] == "repeat" for kernel in plan.to_json()["kernels"]) == 1


@slow
@pytest.mark.parametrize("encoding", ["gguf", "4 bits"])
def test_slices_give_the_gradients_of_the_whole(encoding, small_windows, monkeypatch):
    base, batch = base_in(encoding), token_batch(rows=64, length=64)  # enough rows for the chunked head
    batch["labels"][:, 8:] = -100
    whole = trainer_of(base)
    monkeypatch.setattr("benday.planning.slicing.ROW_MULTIPLE", 128)
    use_target(monkeypatch, largest_unsliced_weight=16 << 10, weight_slice_bytes=16 << 10)
    sliced = trainer_of(base)
    assert len(sliced.plan(batch)._executable.tasks) > len(whole.plan(batch)._executable.tasks)
    for _ in range(2):
        assert_close(sliced.step(batch)["loss"], whole.step(batch)["loss"], 1e-5)
    for name, expected in whole.parameters.items():
        assert_close(sliced.parameters[name], expected, 1e-5)


def resident_bytes(path):
    mappings = Path("/proc/self/smaps").read_text()
    return sum(map(int, re.findall(rf"{re.escape(str(path.resolve()))}\n.*?Rss: +(\d+) kB", mappings, re.S))) << 10


@linux_only
def test_the_resident_part_of_a_file_stays_within_the_plan(tmp_path, monkeypatch):
    use_target(monkeypatch, largest_unsliced_weight=8 << 20, weight_slice_bytes=8 << 20)
    rows, path = 1 << 17, tmp_path / "table.safetensors"
    save_file({"table": np.resize(normal(1001) / 64, (rows, WIDTH))}, path)  # 128 MiB
    table = bd.nn.Parameter.empty(rows, WIDTH).share(read_tensors(path)["table"]).requires_grad_(False)
    batch = {"ids": np.arange(39).reshape(3, 13) * 3000, "x": normal(5, WIDTH)}
    runner, enter, seen = bd.Runner(tied_table(table), memory_limit="64MiB"), streaming._Pager.enter, []

    def watched(pager, number):
        seen.append(resident_bytes(path))  # when the last window has run
        enter(pager, number)

    monkeypatch.setattr(streaming._Pager, "enter", watched)
    results = runner.run(batch)
    assert 8 << 20 <= max(seen) <= runner.plan(batch).state_bytes < 64 << 20
    assert resident_bytes(path) == 0
    assert_same_bits(results, bd.Runner(tied_table(table)).run(batch))
    assert resident_bytes(path) >= table.stored.nbytes


@pytest.mark.parametrize(
    ("encoding", "name"), [("gguf", "tuned"), ("gguf", "tuned.gguf"), ("bfloat16", "tuned"), ("4 bits", "tuned")]
)
def test_weights_that_are_merged_and_written_in_pieces_are_those_of_the_whole(
    encoding, name, small_windows, monkeypatch
):
    model = bd.lora(base_in(encoding), rank=4)
    model = model.with_token_rows([TokenRows("model.embed_tokens.weight", [3, 200, 287], normal(3, WIDTH))])
    changes = {name: normal(*array.shape) / 8 for name, array in model.arrays.items() if "lora_B" in name}
    model = model.with_arrays(model.arrays | changes)
    expected = {name: np.array(array, np.float32) for name, array in base_state(model).items()}
    for module, down, up, scale, _ in model.adapters(model.arrays.__getitem__):
        expected[f"{module}.weight"] += scale * (down @ up).T
    expected["model.embed_tokens.weight"][[3, 200, 287]] += normal(3, WIDTH)

    monkeypatch.setattr(mapped, "PIECE_BYTES", 50 * WIDTH * 4)
    bd.export(model, name, dtype="float32")
    written = bd.load(name).arrays
    for weight, array in expected.items():
        assert_close(written[weight], array, 1e-6)


def base_state(model):
    """Return the matrices of a model with adapters, decoded whole."""
    quantized = model.quantized_weights(model.arrays.__getitem__)
    matrices = {name: model.matrix(name)[:] for name in model.arrays if re.search(r"(proj|tokens)\.weight$", name)}
    return matrices | {name: weight.blocks.decoded() for name, weight in quantized.items()}


def test_plan_says_what_fits_and_how_long_a_step_takes(small_windows, monkeypatch):
    write_twins(".")
    line = ["plan", "model.gguf", "--shape", "input_ids=2x8", "--lora", "4"]
    monkeypatch.setattr(outlook, "PROCESS_BYTES", 0)
    found = json.loads(command(*line, "--json").stdout)
    resident, streamed, *_ = ways = found["ways"]
    assert (resident["name"], streamed["name"]) == ("resident", "streamed") and resident["fits"]
    assert found["total_bytes"] == resident["total_bytes"] > streamed["total_bytes"]
    assert found["estimated_seconds"] == resident["seconds"] > 0

    monkeypatch.setattr(outlook, "available_bytes", lambda: resident["total_bytes"] - 1)
    assert re.search(r"All in memory .* does not fit\nFrozen weights streamed .* fits\n", command(*line).stdout)
    limited = json.loads(command(*line, "--memory-limit", str(ways[-1]["total_bytes"]), "--json").stdout)
    assert limited["total_bytes"] == ways[-1]["total_bytes"] and limited["streamed_bytes"] > 0


def test_the_workload_counts_each_multiplication():
    plan = bd.Runner(tied_table(bd.nn.Parameter(normal(40, 24)))).plan(
        {"ids": np.zeros((3, 13), np.int64), "x": normal(5, 24)}
    )
    assert workload_of(plan._schedule, {}).multiplies == 2 * 5 * 24 * 40  # the two equal products are one


def test_weights_stream_into_the_branches_and_loops_of_an_onnx_file(small_windows):
    model = parse(
        """
        (float[4, 128] x, bool which) => (float[4, 128] y, float[8, 4, 128] each) {
            h = MatMul(x, first)
            y = If(which) <
                then_branch = a () => (float[4, 128] p) { q = MatMul(h, second)  p = MatMul(q, third) },
                else_branch = b () => (float[4, 128] r) { r = MatMul(h, fourth) }
            >
            each = Scan(stack) <
                num_scan_inputs = 1,
                body = c (float[128, 128] w) => (float[4, 128] s) { s = MatMul(y, w) }
            >
        }
        """,
        stack=normal(8, 128, 128),
        **{name: normal(128, 128, seed=seed) for seed, name in enumerate(["first", "second", "third", "fourth"])},
    )
    onnx.save(copy.deepcopy(model), "model.onnx", save_as_external_data=True)
    free, limited = bd.Runner(bd.load("model.onnx")), bd.Runner(bd.load("model.onnx"), threads=2, memory_limit="400KiB")
    for which in (True, False):
        batch = {"x": normal(4, 128), "which": np.array(which)}
        assert_same_bits(limited.run(batch), free.run(batch))
        assert_close(limited.run(batch)["each"], run_onnxruntime(model, batch)["each"], 1e-5)
    assert limited.plan(batch).streamed_bytes > 8 * 128 * 128 * 4


@slow
def test_generation_streams_and_writes_the_same_text(small_windows, monkeypatch):
    model, entered, enter = base_in("gguf"), [], streaming._Pager.enter
    monkeypatch.setattr(streaming._Pager, "enter", lambda *given: entered.append(enter(*given)))

    def texts(limit):
        return bd.generate(model, ["a b c"], max_new_tokens=8, temperature=1, raw=True, memory_limit=limit)

    expected = texts(None)
    assert not entered
    with pytest.raises(bd.MemoryLimitError) as caught:
        texts(1)
    assert texts(caught.value.minimum_bytes) == expected and entered
