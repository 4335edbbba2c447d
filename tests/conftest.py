import os

import pytest

from benday.api.engine import Engine
from support import TESTS
from support.sample_files import write_photos


@pytest.fixture(scope="session", autouse=True)
def build_cache(tmp_path_factory):
    """Each run of the suite starts with an empty cache, which its workers share."""
    base = tmp_path_factory.getbasetemp()
    os.environ["BENDAY_CACHE_DIR"] = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")


@pytest.fixture(scope="session", autouse=True)
def support_for_child_processes():
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(TESTS), os.environ.get("PYTHONPATH"))))


@pytest.fixture(scope="session", autouse=True)
def dirty_arena():
    """Every call in every test meets an arena full of NaN, so a read of unwritten memory shows."""
    arena_for = Engine._arena_for

    def dirty(self, image):
        arena = arena_for(self, image)
        arena.block.fill(0xFF)
        return arena

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "_arena_for", dirty)
        yield


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path)


@pytest.fixture
def fresh_images(monkeypatch):
    """For a test that changes the compiler itself, which no key can know of."""
    monkeypatch.setattr("benday.api.compiler.key_of", lambda _: None)
