"""The step as stand-alone C, against the Python trainer."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
from small_bert import small_bert

import benday as bd
from benday.backends.cpu.standalone.formula import Formula
from benday.cli.groups import OPTIMIZERS
from support import ROOT
from support.export_cases import CASES, LOSS, assert_learns_as_in_python, tokens
from support.exported import STRICT, Exported, members_of, run
from support.gguf_files import lora_on_gguf, token_batch
from support.helpers import (
    assert_same,
    command,
    labelled,
    normal,
    parse,
    perceptron,
    result_of,
    run_onnxruntime,
    tied_model,
)

slow = pytest.mark.slow
QUICK = {"flags": STRICT.replace("-O2", "-O1")}
BAD_ARGUMENT, BAD_STATE, NOT_FINITE, SKIPPED, BAD_DATA = range(1, 6)
ARM = {"compiler": "aarch64-linux-gnu-gcc -static", "launcher": ["qemu-aarch64"]}
BUILDS = {
    "host": ("host", {}),
    "host, clang": ("host", {"compiler": "clang"}),
    "aarch64": ("aarch64", ARM),
    "portable": ("portable", {"compiler": "clang", "flags": f"{STRICT} -pedantic-errors"}),
    "microcontroller": ("microcontroller", {"compiler": "gcc -fsanitize=address,undefined -fno-sanitize-recover=all"}),
}


@pytest.mark.parametrize(
    ("case", "build"),
    [
        pytest.param(case, build, marks=[] if (case, build) == ("perceptron", "host") else slow)
        for build in BUILDS
        for case in CASES
    ],
)
@pytest.mark.sweep
def test_twenty_steps(case, build, tmp_path, monkeypatch):
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")
    (model, batch_of), (target, building) = CASES[case], BUILDS[build]
    assert_learns_as_in_python(
        lambda: bd.Trainer(model(), LOSS, bd.AdamW(lr=3e-3)), batch_of, tmp_path, target, **building
    )


def quantized_bert():
    return bd.lora(bd.quantize(small_bert(), bits=4), rank=4)


SETTINGS = {
    "a quantized base": (quantized_bert, tokens, {}, "host", 1e-4),
    "a quantized base in plain C": (quantized_bert, tokens, {}, "portable", 1e-4),
    "a quantized base in bfloat16": (quantized_bert, tokens, {"precision": "bfloat16"}, "host", 5e-3),
    "a GGUF base in plain C": (lora_on_gguf, token_batch, {}, "portable", 1e-4),
    "bfloat16": (small_bert, tokens, {"precision": "bfloat16"}, "host", 5e-3),
    "float16 in parts": (
        small_bert,
        tokens,
        {"precision": "float16", "loss_scale": 8, "micro_batches": 3},
        "portable",
        5e-3,
    ),
    "float64, clipped": (
        lambda: perceptron(np.float64),
        lambda seed: labelled(seed=seed),
        {"clip_norm": 0.1},
        "host",
        1e-6,
    ),
}


@slow
@pytest.mark.parametrize("name", SETTINGS)
def test_settings_carry_over(name, tmp_path):
    model, batch_of, settings, target, tolerance = SETTINGS[name]

    def make():
        return bd.Trainer(model(), LOSS, bd.SGD(lr=0.05, momentum=0.9), **settings)

    assert_learns_as_in_python(make, batch_of, tmp_path, target, 6, tolerance)


@slow
def test_threads_change_no_bit(tmp_path):
    batches, found = [labelled(400, seed, inputs=300) for seed in range(5)], []
    trainer = bd.Trainer(perceptron(inputs=300, hidden=300), LOSS, threads=3)
    for number, options in enumerate([[], ["OPENMP=1"]]):
        trainer.export_c(tmp_path / str(number), batches[0])
        program = Exported(tmp_path / str(number), options=options)
        assert (b"GOMP_parallel" in (program.folder / "libmodel.a").read_bytes()) == bool(options)
        found.append((program.losses(batches, [1e-3] * 5), program.state))
    assert found[0] == found[1]


def defined(folder, macro):
    return int(re.search(rf"MODEL_{macro} (\d+)", (folder / "model.h").read_text())[1])


@slow
def test_a_memory_limit_carries_over(tmp_path):
    ids = np.random.default_rng(0).integers(0, 100, (16, 32))
    batch = {"input_ids": ids, "labels": ids}
    free = bd.Trainer(small_bert(), LOSS, threads=1).plan(batch)
    limit = free.total_bytes - free.arena_bytes // 5

    def make():
        return bd.Trainer(small_bert(), LOSS, threads=1, memory_limit=limit)

    assert_learns_as_in_python(make, lambda _: batch, tmp_path, steps=3, **QUICK)
    assert defined(tmp_path, "ARENA_BYTES") <= free.arena_bytes * 4 / 5 + 64


def test_outputs_past_the_memory_limit_are_left_out(tmp_path):
    ids = np.zeros((8, 128), np.int64)
    trainer = bd.Trainer(tied_model(2000, 8), LOSS, bd.SGD(), memory_limit="4MiB", threads=1)
    with pytest.warns(UserWarning, match="cannot predict"):
        trainer.export_c(tmp_path, {"ids": ids, "labels": ids}, target="microcontroller")
    assert "predict" not in (tmp_path / "model.h").read_text()
    assert defined(tmp_path, "ARENA_BYTES") < 4 << 20


@pytest.mark.parametrize("kind", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_formulas_give_each_optimizers_numbers(kind):
    optimizer = kind(weight_decay=0.1)
    for name in {"momentum", "dampening", "lr_decay", "initial_accumulator_value"} & optimizer.settings().keys():
        setattr(optimizer, name, 0.3)
    formulas = optimizer.coefficients(optimizer.settings(), Formula("rate"), Formula("step"))
    for step in (1, 7):
        found = [
            eval(each.text, {"rate": 0.01, "step": step}) if isinstance(each, Formula) else each for each in formulas
        ]
        assert found == pytest.approx(optimizer.coefficients(optimizer.settings(), 0.01, step), rel=1e-14)


@slow
def test_a_first_step_and_a_group_with_its_own_rate(tmp_path):
    optimizer = bd.SGD(lr=0.1, momentum=0.9, dampening=0.5, groups={"second.*": {"lr": 0.4, "weight_decay": 0.1}})
    trainer, batches = bd.Trainer(perceptron(), LOSS, optimizer), [labelled(seed=seed) for seed in range(4)]
    trainer.export_c(tmp_path, batches[0], target="portable")
    optimizer.lr, optimizer.groups["second.*"]["lr"] = 0.05, 0.2
    expected = [trainer.step(each)["loss"].item() for each in batches]
    np.testing.assert_allclose(Exported(tmp_path, **QUICK).losses(batches, [0.05] * 4), expected, rtol=1e-5)
    optimizer.lr = lambda step: 0.1
    with pytest.raises(bd.InputError, match="apply the schedule in C"):
        trainer.export_c(tmp_path / "other", batches[0])


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    bd.Trainer(perceptron(), LOSS, frozen="first.bias").export_c(folder, labelled(), target="portable")
    return Exported(folder, **QUICK)


@pytest.fixture
def program(built):
    built.state = (built.folder / "model.state").read_bytes()
    return built


@pytest.mark.parametrize(
    ("change", "rate", "code", "words"),
    [
        ({"labels": [0, 1, 2, 3, 0, 0]}, 0.1, BAD_DATA, "has a bad value, outside the range 0 to 2"),
        ({"labels": [0, 1, 2, -1, 0, 0]}, 0.1, BAD_DATA, "outside the range"),
        ({"x": np.full((6, 5), np.nan)}, 0.1, NOT_FINITE, "NaN or infinite"),
        ({"x": np.where(np.eye(6, 5), np.inf, 0)}, 0.1, NOT_FINITE, "NaN or infinite"),  # its loss would be finite
        ({"labels": None}, 0.1, BAD_ARGUMENT, "null"),
        ({}, np.nan, BAD_ARGUMENT, "learning rate"),
        ({}, -1, BAD_ARGUMENT, "learning rate"),
    ],
)
def test_a_bad_step_changes_nothing(program, change, rate, code, words):
    before, batch = program.state, {name: each for name, each in (labelled() | change).items() if each is not None}
    (answer,) = program.call([("step", batch, rate)])
    assert (answer.code, words in answer.error, program.state == before) == (code, True, True), answer.error
    assert program.losses([labelled()], [0.1]) and program.state != before


def test_a_diverged_loss_changes_nothing(program):
    program.losses([labelled()], [3e38])
    before = program.state
    assert (program.call([("step", labelled(), 0.1)])[0].code, program.state) == (NOT_FINITE, before)


@slow
def test_an_overflow_under_loss_scaling_is_a_code(tmp_path):
    trainer = bd.Trainer(perceptron(), LOSS, precision="float16", loss_scale=1e9)
    trainer.export_c(tmp_path, labelled())
    program, before = Exported(tmp_path), dict(trainer.parameters)
    assert program.call([("step", labelled(), 0.1)])[0].code == SKIPPED
    trainer.restore(program.saved())
    assert trainer.skipped_steps == 1
    assert_same(trainer.parameters, before)


def test_a_library_knows_its_own_state(program, tmp_path):
    trainer = bd.Trainer(perceptron(), LOSS, frozen="first.bias")
    trainer.step(labelled())
    trainer.export_c(tmp_path, labelled(), target="portable")
    program.state = (tmp_path / "model.state").read_bytes()
    assert program.losses([labelled()], [0.1]) == pytest.approx([trainer.step(labelled())["loss"].item()], rel=1e-5)
    trainer.parameters["first.bias"] = np.ones(7)
    trainer.export_c(tmp_path, labelled(), target="portable")
    for other in ((tmp_path / "model.state").read_bytes(), bytes(len(program.state))):
        program.state = other
        assert [each.code for each in program.call([("step", labelled(), 0.1), ("predict", labelled(), 0)])] == [
            BAD_STATE
        ] * 2


def test_what_a_device_learned_becomes_onnx(program, tmp_path):
    program.losses([labelled()] * 3, [0.1] * 3)
    trainer = bd.Trainer(perceptron(), LOSS, frozen="first.bias")
    trainer.restore(program.saved())
    trainer.export(tmp_path / "learned.onnx")
    outputs = program.call([("predict", labelled(), 0)])[0].outputs
    assert_same(outputs, run_onnxruntime(tmp_path / "learned.onnx", labelled()), atol=1e-5)
    assert np.abs(outputs["logits"] - bd.Runner(perceptron()).run(labelled())["logits"]).max() > 0.1


def other_base():
    trainer = bd.Trainer(perceptron(), LOSS, frozen="first.bias")
    trainer.parameters["first.bias"] = np.ones(7)
    return trainer


@pytest.mark.parametrize(
    ("make", "damage", "words"),
    [
        (other_base, bytes, "other frozen weights"),
        (lambda: bd.Trainer(perceptron(), LOSS), bytes, "lacks"),
        (lambda: bd.Trainer(perceptron(hidden=8), LOSS, frozen="first.bias"), bytes, "as F32"),
        (lambda: bd.Trainer(perceptron(), LOSS, bd.SGD()), bytes, "of the optimizer AdamW"),
        (other_base, lambda state: state[:-1], "truncated"),
        (other_base, lambda state: state.replace(b'"version":"2"', b'"version":"3"'), "newer format"),
        (other_base, lambda state: state.replace(b"[7,1]", b"[9,9]").replace(b"[3,7]", b"[9,9]"), "truncated|as F32"),
    ],
)
def test_a_state_of_something_else_is_refused(program, make, damage, words):
    program.state, trainer = damage(program.state), make()
    with pytest.raises(bd.ModelError, match=words):
        trainer.restore(program.saved())


def test_the_library_has_no_variables_and_needs_only_libm(program):
    symbols = [
        line.split()[-2:] for line in run("nm", "libmodel.a", cwd=program.folder).decode().splitlines() if " " in line
    ]
    own = {name for kind, name in symbols if kind.isupper() and kind != "U"}
    assert all(name.startswith("model_") for name in own)
    needed = {name for kind, name in symbols if kind == "U"} - own - {"_GLOBAL_OFFSET_TABLE_", "__stack_chk_fail"}
    assert needed <= {"memcpy", "memset", "memcmp", "pow", "sqrt", "sqrtf"}
    sections = re.findall(
        r"^(\.(?:data|bss)\S*) +(\d+)", run("size", "-A", "libmodel.a", cwd=program.folder).decode(), re.M
    )
    assert sections and all(size == "0" or ".rel.ro" in name for name, size in sections)


@slow
def test_plain_c_needs_no_extension(tmp_path):
    """tcc is a compiler of its own, with none of the GNU built-ins. It also lacks the standard's _Pragma."""

    def make():
        return bd.Trainer(quantized_bert(), LOSS)

    building = {"compiler": "tcc", "flags": "-Werror '-D_Pragma(hint)='", "options": ["NEEDED=-std=c11"]}
    assert_learns_as_in_python(make, tokens, tmp_path, "portable", steps=3, **building)


NAMES = ["int", "class", "a/b:0", "a_b_0", "9 */ #error", "größe", "名前", "NULL", 'x"; ??/\\\n', "size_t", "X"]
CXX = """
#include <cerrno>
#include <cstdio>
#include <vector>
#include "first/first.h"
#include "second/second.h"

template <int SIZE> struct alignas(64) Block {
    char bytes[SIZE];
    bool read(const char *path) { return std::fread(bytes, SIZE, 1, std::fopen(path, "rb")); }
};
static Block<FIRST_STATE_BYTES> one;
static Block<SECOND_STATE_BYTES> two;
static Block<FIRST_ARENA_BYTES + SECOND_ARENA_BYTES> arena;

int main() {
    std::vector<float> x(30, 1);
    std::vector<int64_t> labels(6, 1);
    float a, b;
    const float *p = x.data();
    const second_batch wide = {p, p, p, p, p, p, p, p, p, p, p, labels.data()};
    const first_batch plain = {p, labels.data()};
    if (!one.read("first/first.state") || !two.read("second/second.state") || wide.X != wide.a_b_0) return 1;
    if (first_step(&one, &arena, &plain, FIRST_LEARNING_RATE, &a)) return 2;
    if (second_step(&two, &arena, &wide, 0.1f, &b)) return 2;
    if (first_step(&two, &arena, &plain, 0.1f, nullptr) != FIRST_BAD_STATE) return 3;
    labels[0] = 9;
    std::printf("%f %f %s", a, b, second_error(second_step(&two, &arena, &wide, 0.1f, nullptr)));
}
"""


@slow
def test_two_models_link_into_one_cxx_program_whatever_their_names(tmp_path):
    b, labels = bd.Builder(), 'the "labels" */ %s {0} ??/'
    x = b.op.Sum(*(b.input(name, np.float32, [6, 5]) for name in NAMES))
    odd = b.build(b.op.MatMul(x, b.parameter("*/ w", normal(5, 3) / 9), name="/out/*/"))
    ones, classes = np.ones((6, 5), np.float32), np.ones(6, np.int64)
    jobs = {
        "first": (bd.Trainer(perceptron(), LOSS), {"x": ones, "labels": classes}),
        "second": (bd.Trainer(odd, bd.CrossEntropy("/out/*/", labels)), dict.fromkeys(NAMES, ones) | {labels: classes}),
    }
    for name, (trainer, batch) in jobs.items():
        trainer.export_c(tmp_path / name, batch, name=name, target="portable")
        run("make", f"CFLAGS={QUICK['flags']}", cwd=tmp_path / name)
    (tmp_path / "main.cpp").write_text(CXX)
    run("g++", *STRICT.split(), "-pedantic", "main.cpp", "first/libfirst.a", "second/libsecond.a", cwd=tmp_path)
    *losses, error = run(tmp_path / "a.out", cwd=tmp_path).decode().split(" ", 2)
    expected = [trainer.step(batch)["loss"].item() for trainer, batch in jobs.values()]
    assert list(map(float, losses)) == pytest.approx(expected, abs=1e-5)
    assert labels in error


def test_members_are_in_the_models_order(tmp_path):
    text = "(float[6,3] a, float[6,5] b) => (float[6,3] logits) { h = MatMul(b, w) logits = Add(h, a) }"
    batch = {"labels": labelled()["labels"], "b": normal(6, 5), "a": normal(6, 3)}
    bd.Trainer(bd.load(parse(text, w=normal(5, 3))), LOSS).export_c(tmp_path, batch)
    assert list(members_of((tmp_path / "model.h").read_text(), "batch")) == ["a", "b", "labels"]


def test_an_input_that_was_infinite_may_be(tmp_path):
    text = "(float[6,5] x, float[6,3] mask) => (float[6,3] logits) { h = MatMul(x, w) logits = Add(h, mask) }"
    model = parse(text, w=normal(5, 3))
    batch = labelled() | {"mask": np.float32([[0, 0, -np.inf]] * 6), "labels": np.arange(6) % 2}
    trainer = bd.Trainer(bd.load(model), LOSS)
    trainer.export_c(tmp_path, batch, target="portable")
    assert Exported(tmp_path, **QUICK).losses([batch], [0.1]) == pytest.approx(
        [trainer.step(batch)["loss"].item()], rel=1e-5
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"name": "my-model"}, "C identifier"),
        ({"name": "../x"}, "C identifier"),
        ({"name": "Math"}, "hide"),
        ({"target": "arm64"}, "aarch64"),
    ],
)
def test_bad_arguments(arguments, words, tmp_path):
    with pytest.raises(bd.InputError, match=words):
        bd.Trainer(perceptron(), LOSS).export_c(tmp_path / "out", labelled(), **arguments)
    assert not list(tmp_path.iterdir())


def test_a_folder_is_replaced_only_if_nothing_is_lost(tmp_path):
    trainer = bd.Trainer(perceptron(), LOSS)
    trainer.export_c(tmp_path, labelled())
    (tmp_path / "model.o").write_text("built")
    trainer.export_c(tmp_path, labelled())
    assert not (tmp_path / "model.o").exists()
    (tmp_path / "model.state").write_text("what a device learned")
    with pytest.raises(bd.InputError, match=r"model\.state"):
        trainer.export_c(tmp_path, labelled())


@pytest.mark.slow
def test_the_command(tmp_path):
    perceptron().save(tmp_path / "model.onnx")
    options = "--shape x=6x5 -o out --target microcontroller --optimizer sgd --lora 2 --seed 3"
    line = ["export-c", "model.onnx", *options.split()]
    result = result_of(*line, cwd=tmp_path)
    program = Exported(tmp_path / "out", **QUICK)
    assert result == {
        "output": "out",
        "state_bytes": len(program.state),
        "arena_bytes": defined(program.folder, "ARENA_BYTES"),
    }
    trainer = bd.Trainer(bd.lora(bd.load(tmp_path / "model.onnx"), rank=2, alpha=4, seed=3), LOSS, bd.SGD(lr=0.5))
    expected = [trainer.step(labelled())["loss"].item() for _ in range(3)]
    assert program.losses([labelled()] * 3, [0.5] * 3) == pytest.approx(expected, rel=1e-5)
    trainer.restore(program.saved())
    refused = command(*line, "--device", "cuda", cwd=tmp_path)
    assert (refused.returncode, "--target" in refused.stderr) == (2, True)


@slow
def test_the_digits_train_on_a_cortex_m(tmp_path):
    line = ["make", "-s", f"PYTHON={sys.executable}", f"BUILD={tmp_path}"]
    subprocess.run(line, cwd=ROOT / "examples" / "cortex_m", check=True, timeout=1500)
    found = json.loads((tmp_path / "results.json").read_text())
    assert found["device"] == found["restored"] >= max(found["python"] - 0.01, 0.96)
    sections = run("arm-none-eabi-size", tmp_path / "firmware.elf").split()
    assert int(sections[7]) + int(sections[8]) <= 256 * 1024  # data, and the zeroed memory with the stack
