"""A model on the card beside the same on the CPU, and its kernels under NVRTC."""

import re
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

import benday as bd
from benday.backends.cache import digest_of
from benday.backends.cuda import backend, nvrtc
from benday.backends.cuda.device import CudaDevice
from benday.backends.cuda.joining import grid_of, runs_of
from benday.backends.cuda.unrolling import Unrolled
from support.cuda import double
from support.helpers import assert_close, weighted_sum

ARCHITECTURES = ("sm_75", "sm_86", "sm_89", "sm_90", "sm_120")
#: Of sm_75, which has the least.
MOST_SHARED_BYTES, MOST_REGISTERS, MOST_BLOCKS = 64 << 10, 255, 2**31 - 1


@contextmanager
def loaded_images():
    images, load = [], CudaDevice.load
    with mock.patch.object(CudaDevice, "load", lambda self, image: images.append(image) or load(self, image)):
        yield images


def in_both_orders(work):
    """The results of `work`, which are the same to the bit whichever thread runs first. A card just runs it twice."""
    state, found = double.install(), []
    for is_reversed in (1, 0):
        if state:
            state.is_reversed = is_reversed
        found.append(work())
    for name, array in found[0].items():
        assert np.array_equal(array, found[1][name], equal_nan=array.dtype.kind == "f"), f"{name} depends on the order"
    return found[0]


def assert_as_on_cpu(work, tolerance=2e-5):
    """`work` takes a device, and gives arrays by name. Returns the images that it ran on the card."""
    expected = work("cpu")
    with loaded_images() as images:
        found = in_both_orders(lambda: work("cuda"))
    assert list(found) == list(expected) and images
    for name, array in found.items():
        is_narrow = array.dtype.name == "bfloat16"
        assert_close(*(each.astype(np.float32) if is_narrow else each for each in (array, expected[name])), tolerance)
    return images


def with_gradients(model, batch, **options):
    """As `work`: the outputs, and the gradients of the inputs for a random weighting of those."""
    outputs, random = bd.Runner(model).run(batch), np.random.default_rng(2)
    weights = {name: random.normal(size=each.shape) for name, each in outputs.items() if each.dtype.kind == "f"}
    sources = [name for name, each in batch.items() if each.dtype.kind == "f"]

    def work(device):
        found = bd.Runner(model, device=device).run(batch)
        if weights and sources:
            gradients = bd.Trainer(model, weighted_sum(weights), device=device, **options).gradients(batch, sources)
            found |= {f"grad:{name}": each for name, each in gradients.items()}
        return found

    return work


def with_target(**changes):
    return mock.patch("benday.runtime.machine.CUDA_TARGET", replace(backend.TARGET, **changes))


def small_products_in_the_library(**changes):
    """So that a test need not be large to reach cuBLASLt."""
    return with_target(fewest_library_multiplies=1, shortest_library_side=2, **changes)


def calls_of(image):
    return Unrolled(image.commands.tolist(), [0] * image.base_count).calls


def grids_of(image):
    """The launches of a step that has no transfers, where a call to cuBLASLt stands for its stand-in."""
    calls = calls_of(image)
    return [grid_of(calls, run, image.sources) for run in runs_of(calls, range(len(calls)))]


def assert_compiles(images, architectures=ARCHITECTURES):
    """NVRTC takes each kernel with no warning, none spills a register, and every launch fits the smallest card."""
    if double.HAS_CARD:  # whose time is better spent on running them
        return
    grids = [grid for image in images for grid in grids_of(image)]
    assert all(0 < grid.blocks <= MOST_BLOCKS and grid.shared_bytes <= MOST_SHARED_BYTES for grid in grids)
    sources = sorted({grid.source for grid in grids} | {source for image in images for source in image.sources})
    for architecture in architectures:
        chosen = sources if architecture == architectures[-1] else filter(_differs_by_card, sources)
        _assert_nvrtc_takes(map(nvrtc.whole_text, chosen), architecture)


def _differs_by_card(source):
    """Cards differ in their 16-bit types, and tiles may run out of registers. Other kernels include one header."""
    return source.count("#include") > 1


def _assert_nvrtc_takes(texts, architecture):
    """Compiles together those that no test has shown to this NVRTC yet. An empty file marks each that has passed."""
    settings = str(nvrtc.version()), architecture, *nvrtc.FLAGS, Path(__file__).read_bytes()
    marks = {f"k{digest_of(text, *settings)}": text for text in texts}
    new = {mark: text for mark, text in marks.items() if not (double.cache_folder() / mark).exists()}
    if not new:
        return
    code, log = double.compile_with_nvrtc(double.joined(new), architecture, ["--ptxas-options=-v"])
    assert code.startswith(b"\x7fELF") and "warning" not in log, log
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
    registers = [int(count) for count in re.findall(r"Used (\d+) registers", log)]
    assert len(registers) == len(new) and max(registers) <= MOST_REGISTERS, log
    for mark in new:
        (double.cache_folder() / mark).touch()
