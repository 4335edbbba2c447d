"""The emulation can fail: each of these faults, put into a kernel's text or a call, is caught."""

import numpy as np
import pytest

import benday as bd
from benday.backends.cuda import cublas, library, nvrtc, recording
from support.cuda.checks import assert_as_on_cpu, small_products_in_the_library
from support.helpers import normal

pytestmark = pytest.mark.slow


@pytest.fixture
def corrupt(emulated, monkeypatch, fresh_executables):
    """Changes the text of every kernel from here on."""

    def change(old, new):
        whole_text = nvrtc.whole_text
        monkeypatch.setattr(nvrtc, "whole_text", lambda source: whole_text(source).replace(old, new))
        monkeypatch.setattr(recording, "functions_of", nvrtc.Functions)

    return change


def running(build, *shapes):
    b, batch = bd.Builder(), {f"x{n}": normal(*shape, seed=n) for n, shape in enumerate(shapes)}
    model = b.build(build(b.op, *(b.input(name, np.float32, each.shape) for name, each in batch.items())))
    return lambda device: bd.Runner(model, device=device).run(batch)


SOFTMAX = running(lambda op, x: op.Softmax(x), (9, 2000))
PRODUCT = running(lambda op, x, y: x @ op.Slice(y, [0], [20], [1]), (30, 150), (150, 24))


@pytest.mark.parametrize(
    ("work", "old", "new"),
    [
        (SOFTMAX, "= value;\n        __syncthreads();", "= value;"),
        (SOFTMAX, "other]);\n        __syncthreads();", "other]);"),
        (PRODUCT, "__syncthreads();\n        next_left.write", "next_left.write"),
    ],
    ids=["before a read", "before a write", "between tiles"],
)
def test_a_missing_barrier(work, old, new, corrupt):
    assert_as_on_cpu(work)
    corrupt(old, new)
    with pytest.raises((AssertionError, bd.ToolchainError), match=r"depends on the order|nan location|ILLEGAL_ADDRESS"):
        assert_as_on_cpu(work)


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ("*(pack<T, PACK> *)memory = all", "*(pack<T, PACK> *)(memory + 64) = all", "ILLEGAL_ADDRESS"),
        ("values[threadIdx.x] =", "values[threadIdx.x + 1] =", "ILLEGAL_ADDRESS"),
        ("*(const pack<T, PACK> *)memory;", "*(const pack<T, PACK> *)(memory + 1);", "MISALIGNED_ADDRESS"),
        ("= value;\n        __syncthreads();", "= value; if (threadIdx.x) __syncthreads();", "LAUNCH_FAILED"),
    ],
    ids=["past the arena", "past shared memory", "misaligned", "a barrier that not all meet"],
)
def test_a_bad_index(old, new, error, corrupt):
    corrupt(old, new)
    with pytest.raises(bd.ToolchainError, match=error):
        SOFTMAX("cuda")


@pytest.mark.parametrize(("change", "caught"), [(-4, "Not equal to tolerance"), (-8, "cuBLASLt answered")])
def test_a_wrong_leading_dimension(change, caught, emulated, monkeypatch, fresh_executables):
    def corrupted(access, of=library.Layout.of):
        return (layout := of(access))._replace(leading=layout.leading + change * (layout.leading == 24))

    with small_products_in_the_library():
        assert_as_on_cpu(PRODUCT)
        monkeypatch.setattr(library.Layout, "of", corrupted)
        with pytest.raises((AssertionError, bd.ToolchainError), match=caught):
            assert_as_on_cpu(PRODUCT)


def test_an_alignment_that_was_promised_and_not_kept(emulated, monkeypatch):
    monkeypatch.setattr(recording, "alignment_of", lambda _: cublas.ALIGNMENT)
    work = running(lambda op, x, y: x @ op.Slice(y, [4], [24], [1]), (30, 150), (150, 24))
    with small_products_in_the_library(), pytest.raises(bd.ToolchainError, match="answered Matmul with status 7"):
        work("cuda")
    assert np.isfinite(next(iter(SOFTMAX("cuda").values()))).all()  # the capture that it broke has ended


def test_a_wait_during_a_capture(emulated, monkeypatch):
    monkeypatch.setattr(recording.Recording, "open_gates", lambda self: self._lane.main.wait())
    with pytest.raises(bd.ToolchainError, match="STREAM_CAPTURE_UNSUPPORTED"):
        SOFTMAX("cuda")
