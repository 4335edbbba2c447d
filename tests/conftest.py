import os

import pytest

from benday.runtime.memory import Arena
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
    reserve = Arena.reserve

    def dirty(self, size):
        block = reserve(self, size)
        block.fill(0xFF)
        return block

    Arena.reserve = dirty
    yield
    Arena.reserve = reserve


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path)
