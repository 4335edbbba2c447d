"""Each kind of CUDA kernel against the CPU's, at the sizes where its packs, teams and tiles begin and end."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

import benday as bd
from benday.backends.cuda.cublas import matmul_for
from benday.backends.cuda.driver import find_card
from support.attention_forms import FORMS, arrays_for, results_of, trainer_for
from support.control_graphs import CONTROL_GRAPHS, LOOP_CONSTANTS
from support.cuda.checks import (
    ARCHITECTURES,
    assert_as_on_cpu,
    assert_compiles,
    small_products_in_the_library,
    with_gradients,
)
from support.helpers import normal, parse

pytestmark = pytest.mark.usefixtures("card")
SLOW = pytest.mark.slow


def model_of(build, *shapes, dtype=np.float32):
    b, batch = bd.Builder(), {f"x{n}": normal(*shape, seed=n, dtype=dtype) for n, shape in enumerate(shapes)}
    return b.build(build(b.op, *(b.input(name, dtype, each.shape) for name, each in batch.items()))), batch


def check(build, *shapes, dtype=np.float32, tolerance=2e-5, having="", **options):
    images = assert_as_on_cpu(with_gradients(*model_of(build, *shapes, dtype=dtype), **options), tolerance)
    assert any(having in source for image in images for source in image.sources)
    assert_compiles(images, ARCHITECTURES[-1:] if dtype == np.float32 and not options else ARCHITECTURES)
    return images


@pytest.mark.parametrize(("shape", "having"), [((3, 517), ""), ((5, 260), "load_pack"), ((1, 1), "")], ids=str)
def test_maps(shape, having):
    check(lambda op, x, y, z: op.Tanh(x * y + op.Transpose(z)), shape, shape[1:], shape[::-1], having=having)


def test_a_slice_that_starts_inside_a_pack_is_not_read_as_packs():
    check(lambda op, x: op.Exp(op.Slice(x, [1], [33], [1])), (4, 40))


@pytest.mark.parametrize(
    ("shape", "team"),
    [
        pytest.param((300, 3), "4, 1", marks=SLOW),
        ((11, 384), "32, 1"),
        pytest.param((9, 1028), "128, 1", marks=SLOW),
        pytest.param((9, 1301), "256, 1", marks=SLOW),
        pytest.param((9, 4100), "256, 1", marks=SLOW),
    ],
    ids=str,
)
def test_rows(shape, team):
    def build(op, x, scale):
        return op.Softmax(op.LayerNormalization(x, scale))

    check(build, shape, shape[1:], having=f"over_team<{team}>" if shape[1] > 3 else "")


@pytest.mark.parametrize(
    "shape", [(700, 9), *(pytest.param(shape, marks=SLOW) for shape in [(3, 70), (40, 70), (1100, 64)])], ids=str
)
def test_columns(shape):
    check(lambda op, x: op.Softmax(x, axis=0), shape, having="over_team")


@pytest.mark.parametrize("reduction", [pytest.param("none", marks=SLOW), "add", pytest.param("max", marks=SLOW)])
def test_scatters_go_in_order(reduction):
    index = np.random.default_rng(0).integers(9, size=(203, 1)) ** 2 % 23
    check(lambda op, x, updates: op.ScatterND(x, index, updates, reduction=reduction), (23, 35), (203, 35))


@SLOW
@pytest.mark.parametrize("count", [8, 32, 33, 1100], ids=["unsorted", "one pass", "two passes", "three passes"])
def test_an_embeddings_gradient_sorts_its_indices(count):
    ids = np.random.default_rng(0).integers(-9, 9, size=count) ** 3 // 20
    images = check(lambda op, table: op.Sin(op.Gather(table, ids)), (40, 6))
    assert any("merge_runs" in source for image in images for source in image.sources) == (count > 8)


@SLOW
def test_each_row_of_a_scatter_sorts_its_own_indices():
    index = np.random.default_rng(0).integers(7, size=(3, 45, 2))
    check(lambda op, x: op.Sin(op.GatherElements(x, index, axis=1)), (3, 7, 2), having="merge_runs")


@pytest.mark.parametrize("dtype", [pytest.param(np.int32, marks=SLOW), np.int64])
def test_integers_wrap_as_in_numpy(dtype):
    """The double traps a signed overflow, from which NVRTC would deduce that `x + 1 > x`."""
    b, x = bd.Builder(), np.array([np.iinfo(dtype).max, np.iinfo(dtype).min, 3], dtype)
    given, one = b.input("x", dtype, [3]), np.ones((), dtype)
    results = given + one, given - one, given * given, b.op.Neg(given), b.op.Abs(given), b.op.ReduceSum(given * given)
    found = bd.Runner(b.build(*results), device="cuda").run({"x": x}).values()
    expected = x + one, x - one, x * x, -x, abs(x), (x * x).sum(dtype=dtype, keepdims=True)
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [pytest.param((3001,), 0, marks=SLOW), ((70, 5), 0), pytest.param((7, 33), 1, marks=SLOW)],
    ids=str,
)
def test_a_running_sum_is_one_launch(shape, axis):
    images = check(lambda op, x: op.CumSum(x, axis, reverse=1), shape)
    assert len(images[0].tasks) <= 2 and len(images[0].commands) < 100


@pytest.mark.parametrize(
    ("shapes", "dtype"),
    [
        (((67, 37), (37, 19)), np.float32),
        pytest.param(((8, 1200), (1200, 20)), np.float32, marks=SLOW),
        pytest.param(((40, 36), (36, 72)), np.float16, marks=SLOW),
        pytest.param(((3, 130, 20), (3, 20, 68)), np.float32, marks=SLOW),
        pytest.param(((1500, 24), (24, 1404)), np.float32, marks=SLOW),
        pytest.param(((1500, 24), (24, 1404)), np.float16, marks=SLOW),
        pytest.param(((9, 700), (700, 5)), np.float16, marks=SLOW),
        pytest.param(((70, 600), (600, 66)), np.float64, marks=SLOW),
    ],
    ids=str,
)
@pytest.mark.sweep
def test_products_with_an_epilogue(shapes, dtype):
    def build(op, x, w, bias):
        return op.Sin(x @ w * 0.1 + bias)

    tolerance = {np.float16: 4e-3, np.float32: 2e-5, np.float64: 1e-12}[dtype]
    having = "tensor_cores.cuh" if dtype == np.float16 else "product.cuh"
    check(build, *shapes, shapes[1][-1:], dtype=dtype, tolerance=tolerance, having=having)


@SLOW
@pytest.mark.parametrize(
    ("channels", "options"), [(8, {"pads": [1] * 4}), (6, {"strides": [2, 1], "dilations": [1, 2], "group": 2})]
)
def test_convolutions_are_products_over_windows(channels, options):
    def build(op, x, w, v):
        return op.Conv(op.Tanh(op.Conv(x, w)), v, **options)

    shapes = (2, 3, 17, 19), (channels, 3, 1, 1), (12, channels // options.get("group", 1), 3, 3)
    check(build, *shapes, having="product.cuh")


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ik,kj->ij", ((13, 7), (7, 9))),
        ("ki,jk->ji", ((7, 13), (9, 7))),
        ("bik,bjk->bij", ((3, 13, 7), (3, 9, 7))),
        ("ibk,kbj->ibj", ((13, 3, 7), (7, 3, 9))),
    ],
)
@pytest.mark.parametrize("has_algorithms", [True, pytest.param(False, marks=SLOW)])
def test_the_library_reads_matrices_as_they_lie(equation, shapes, has_algorithms, card, monkeypatch):
    monkeypatch.setattr("benday.backends.cuda.recording.matmul_for", matmul_for.__wrapped__)
    before = card and card.matmuls
    if card:
        monkeypatch.setattr(card, "has_no_algorithms", not has_algorithms)
    refusals, is_refused = find_card(None, 0).library_refusals, card and not has_algorithms
    with small_products_in_the_library(), pytest.warns(match="has no algorithm") if is_refused else nullcontext():
        check(lambda op, x, y: op.Einsum(x, op.Slice(y, [0], [99]), equation=equation), *shapes)
    assert (find_card(None, 0).library_refusals > refusals) == bool(is_refused)
    assert not card or (card.matmuls >= before + 6 if has_algorithms else card.matmuls == before)


@SLOW
@pytest.mark.parametrize("in_library", [False, True])
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_multiplies_in_16_bits(precision, in_library):
    def build(op, x, w, v):
        return op.Tanh(x @ w * 0.2) @ v

    with small_products_in_the_library() if in_library else nullcontext():
        shapes, tolerance = ((24, 20), (20, 35), (35, 12)), 3e-2 if precision == "bfloat16" else 4e-3
        check(build, *shapes, precision=precision, loss_scale=1, tolerance=tolerance, having="tensor_cores.cuh")


@SLOW
def test_float32_is_not_rounded_beside_16_bit_weights():
    def build(op, x):
        return x @ op.Cast(op.Cast(op.Sin(op.Transpose(x)), to=np.float16), to=np.float32)

    for context in (nullcontext(), small_products_in_the_library()):
        with context:
            work = with_gradients(*model_of(build, (24, 20)))
            assert_as_on_cpu(lambda device, work=work: dict([next(iter(work(device).items()))]), 1e-5)


#: The batch, the heads of the queries and of the keys, the numbers of queries and keys, and the two widths.
HEADS = {
    "small": (2, 4, 2, 5, 7, 3, 2),
    "tiled": (1, 2, 1, 70, 133, 20, 8),
    "wide, in parts": (1, 1, 1, 260, 70, 136, 200),
}
QUICK_ATTENTION = ("causal", "tiled", "float32")


@pytest.mark.parametrize(
    ("name", "sizes", "dtype"),
    [
        pytest.param(name, sizes, dtype, marks=[SLOW] * ((name, sizes, dtype) != QUICK_ATTENTION))
        for name in FORMS
        for sizes, dtype in [
            ("small", "float64"),
            ("tiled", "float32"),
            ("tiled", "float16"),
            ("wide, in parts", "float32"),
        ]
    ],
)
@pytest.mark.sweep
def test_attention(name, sizes, dtype):
    form, roles = FORMS[name]
    arrays, tolerance = (
        arrays_for(HEADS[sizes], roles, dtype),
        {"float16": 1e-2, "float32": 2e-5, "float64": 1e-12}[dtype],
    )
    images = assert_as_on_cpu(lambda device: results_of(trainer_for(form, arrays, device=device), arrays), tolerance)
    assert_compiles(images, ARCHITECTURES[-1:] if (name, sizes, dtype) == QUICK_ATTENTION else ARCHITECTURES)


@SLOW
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float16", 1e-2)])
def test_attention_sums_the_gradients_of_shared_keys_in_its_kernel(dtype, tolerance, monkeypatch, fresh_executables):
    monkeypatch.setattr("benday.planning.attention_statistics.FEWEST_KEYS_FOR_SUMMING", 1)
    form, roles = FORMS["causal"]
    arrays = arrays_for((2, 6, 2, 70, 70, 20, 8), roles, dtype)
    images = assert_as_on_cpu(lambda device: results_of(trainer_for(form, arrays, device=device), arrays), tolerance)
    plan = trainer_for(form, arrays, device="cuda", outputs=["grad:keys", "grad:values"]).plan(arrays)
    assert any("sums_heads" in op.attributes for op in plan._graph.ops)
    assert_compiles(images)


@SLOW
@pytest.mark.parametrize("fill", [-3.4e38, -np.inf])
def test_attention_skips_only_the_tiles_that_masks_empty(fill):
    form, arrays = (
        replace(FORMS["plain"][0], zero_for_nan=True),
        arrays_for((3, 1, 1, 70, 200, 4, 4), ("mask", "fill"), "float32"),
    )
    is_real = np.stack([np.arange(200) < 50, np.arange(200) > 140, np.zeros(200, bool)])
    arrays |= {"mask": is_real[:, None, None] & arrays["mask"], "fill": np.full((1, 1, 1, 1), fill, np.float32)}

    def work(device):
        trainer = trainer_for(form, arrays, device=device)
        return {"y": trainer.evaluate(arrays)["y"]} | trainer.gradients(arrays, ["queries", "keys", "values"])

    assert_as_on_cpu(work)


@SLOW
@pytest.mark.parametrize("band", [None, (-999, 0), (-20, 0)], ids=str)
def test_attention_in_segments(band):
    form, roles = replace(FORMS["in segments"][0], band=band), FORMS["in segments"][1]
    arrays = arrays_for((2, 2, 1, 400, 400, 4, 4), roles, "float32")
    packed = np.repeat(range(5), [64, 30, 150, 100, 56])
    scattered = np.random.default_rng(0).choice([-(2**31), 2**31 - 1, 2**31 - 2], 400)
    segments = np.stack([packed, scattered]).astype(np.int32)
    arrays |= {"query_segments": segments[:, None, :, None], "key_segments": segments[:, None, None]}
    assert_compiles(assert_as_on_cpu(lambda device: results_of(trainer_for(form, arrays, device=device), arrays)))

    # A NaN shows which tiles were multiplied, even by zero. The first segment fills a tile of queries and of keys.
    arrays["values"][0, :, 0] = arrays["queries"][0, :, -1] = np.nan
    gradients = ["grad:queries", "grad:keys", "grad:values"]
    found = trainer_for(form, arrays, device="cuda").evaluate(arrays, outputs=["y", *gradients])
    assert np.isnan(found["y"][0, :, 0]).all() and np.isfinite(found["y"][0, :, 64:-1]).all()
    for name in gradients:
        assert np.isfinite(found[name][0, :, 64:192]).all(), name


@pytest.mark.parametrize(
    "name",
    [pytest.param(each, marks=[SLOW] * (each != "ends early on data")) for each in CONTROL_GRAPHS],
)
def test_control_flow(name):
    proto = parse(f"(double[3] x, double[3] w) => (double[] y) {{ {CONTROL_GRAPHS[name]} }}", **LOOP_CONSTANTS)
    batch = {"x": normal(3, dtype=np.float64), "w": normal(3, seed=1, dtype=np.float64)}
    images = assert_as_on_cpu(with_gradients(bd.load(proto), batch), 1e-12)
    assert_compiles(images)


@SLOW
def test_the_library_in_an_arm_that_is_not_taken_changes_nothing():
    text = """(float[6, 6] x, float[6, 6] w, bool c) => (float[6, 6] y) { y = If(c) <
        then_branch = t () => (float[] a) { a = MatMul(x, w) },
        else_branch = e () => (float[] b) { b = MatMul(w, x) }> }"""
    with small_products_in_the_library():
        for condition in (True, False):
            batch = {"x": normal(6, 6), "w": normal(6, 6, seed=1), "c": np.array(condition)}
            assert_as_on_cpu(with_gradients(bd.load(parse(text)), batch))
