import os
import signal
import sys
from collections import Counter
from functools import cache
from importlib import import_module, metadata

import pytest

from benday.api import selection
from benday.formats.onnx.own_ops import OWN_OPS
from benday.importer.node import CONVERTERS
from benday.ir.definition import DEFINITIONS
from benday.runtime.engine import Engine
from support import ROOT, TESTS
from support.sample_files import write_photos

#: The doubles of NVIDIA's libraries are written for Linux.
collect_ignore_glob = [] if sys.platform == "linux" else ["backends/test_cuda_*.py"]


def pytest_addoption(parser):
    parser.addoption("--on-cuda", action="store_true", help="Run all models on the card, or on its double.")
    parser.addoption("--sample", type=int, default=1, metavar="N", help="Of a sweep's slow cases, run every Nth.")


def pytest_collection_modifyitems(config, items):
    seen, left_out = Counter(), set()
    for item in items:
        if item.get_closest_marker("sweep") and item.get_closest_marker("slow"):
            if seen[item.function] % config.getoption("--sample"):
                left_out.add(item)
            seen[item.function] += 1
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [each for each in items if each not in left_out]


@pytest.fixture(scope="session", autouse=True)
def build_cache():
    """The tests have their own, which lasts from run to run. BENDAY_TEST_CACHE may name another, such as a new one."""
    os.environ["BENDAY_CACHE_DIR"] = os.environ.get("BENDAY_TEST_CACHE") or str(ROOT / "build" / "test-cache")


@pytest.fixture(scope="session", autouse=True)
def settings_for_child_processes():
    os.environ["MPIR_CVAR_CH4_PROGRESS_THROTTLE"] = "1"  # a rank that waits then leaves its core to the other tests
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(TESTS), os.environ.get("PYTHONPATH"))))


@pytest.fixture(scope="session", autouse=True)
def installed_patterns_are_listed_once():
    """Each Runner and Trainer looks through all installed packages, which would take a sixth of a small test's time."""

    @cache
    def entry_points(group, search_path):
        return metadata.entry_points(group=group)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("benday.api.selection.entry_points", lambda group: entry_points(group, tuple(sys.path)))
        yield


@pytest.fixture(scope="session", autouse=True)
def dirty_arena():
    """Every call in every test meets an arena full of NaN, so a read of unwritten memory shows."""
    arena_for = Engine._arena_for

    def dirty(self, image):
        arena = arena_for(self, image)
        if self.store.device.is_host:
            arena.block.fill(0xFF)
        elif arena.size:
            with (lane := self.store.device.lane).card.current():
                lane.card.call("cuMemsetD8Async", arena.address, 0xFF, arena.size, lane.main.handle)
        return arena

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "_arena_for", dirty)
        yield


@pytest.fixture(scope="session")
def card(build_cache):
    """Makes `device="cuda"` work. It is the double's state, or None for a real card."""
    if sys.platform != "linux":
        pytest.skip("The double is written for Linux.")
    return import_module("support.cuda.double").install()  # only now, since NVIDIA has no wheels for some systems


@pytest.fixture
def emulated(card):
    """The double's state, whose settings a test may change."""
    if card is None:
        pytest.skip("It looks inside the double, or needs no card.")
    before = {name: getattr(card, name) for name, _ in card._fields_[:7]}
    yield card
    for name, value in before.items():
        setattr(card, name, value)


@pytest.fixture(scope="session", autouse=True)
def default_device(request):
    if request.config.getoption("--on-cuda"):
        request.getfixturevalue("build_cache")
        import_module("support.cuda.double").use_for_all_models()


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path)


@pytest.fixture
def fresh_executables(monkeypatch):
    """For a test that changes the compiler itself, which no key can know of."""
    monkeypatch.setattr("benday.runtime.compiling.compiler.key_of", lambda _: None)


@pytest.fixture(autouse=True)
def forget_plugin_patterns():
    """A plugin's patterns join every later compile of the process, so those that a test loads are gone after it."""
    yield
    selection._from_files.clear()


@pytest.fixture
def forget_own_ops():
    """Those that a test defines are gone after it, or when it calls this."""
    before = [(table, dict(table)) for table in (OWN_OPS, CONVERTERS, DEFINITIONS)]

    def forget():
        for table, contents in before:
            table.clear(), table.update(contents)

    yield forget
    forget()


@pytest.fixture
def usual_signals():
    """The tests may run under nohup, or in the background."""
    wanted = {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: signal.SIG_DFL}
    found = {number: signal.signal(number, handler) for number, handler in wanted.items()}
    yield
    assert {number: signal.signal(number, handler) for number, handler in found.items()} == wanted
