"""What each release wrote still opens and resumes, and what it offered is still there."""

import json
import shutil
from pathlib import Path

import pytest

from support import SUPPORT
from support.releases.interface import describe_interface
from support.releases.uses import USES

RESULTS = {path.parent.name: json.loads(path.read_text()) for path in sorted(SUPPORT.glob("releases/*/results.json"))}
#: The defaults that CHANGELOG.md says have changed, each with what it is now.
CHANGED_DEFAULTS = {"format KEYWORD_ONLY = 'onnx'": "format KEYWORD_ONLY = None", "--format = onnx": "--format = None"}
pytestmark = pytest.mark.filterwarnings("ignore:Cut off")


@pytest.fixture
def release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SUPPORT / "releases" / request.param, tmp_path, dirs_exist_ok=True))


def assert_holds(found, recorded):
    """Later releases may add keys, and other processors round differently."""
    if isinstance(recorded, dict):
        for key, each in recorded.items():
            assert_holds(found[key], each)
    elif isinstance(recorded, list):
        for pair in zip(found, recorded, strict=True):
            assert_holds(*pair)
    else:
        assert found == (pytest.approx(recorded, rel=1e-4, abs=1e-5) if isinstance(recorded, float) else recorded)


@pytest.mark.parametrize(
    ("release", "use"), [(name, use) for name, results in RESULTS.items() for use in results], indirect=["release"]
)
def test_stored_files_give_what_they_gave(release, use):
    uses = {function.__name__: function for function in USES}
    assert_holds(uses[use](), json.loads(Path("results.json").read_text())[use])


@pytest.mark.parametrize("release", RESULTS, indirect=True)
def test_nothing_public_is_gone_or_changed(release):
    recorded, present = json.loads(Path("interface.json").read_text()), describe_interface()
    for part, subjects in recorded.items():
        for subject, facts in subjects.items():
            now = present[part][subject]
            now = [*now, *(each.removesuffix(" repeated") for each in now)]  # such a flag may still be given once
            now += [old for old, new in CHANGED_DEFAULTS.items() if new in now]
            assert not set(facts) - set(now), f"{part} of {subject}"
    for subject, before in recorded["signatures"].items():
        now = present["signatures"][subject]
        positional = [each for each in before if "POSITIONAL" in each]
        assert now[: len(positional)] == positional, subject
        assert all(" = " in each or "VAR_" in each for each in set(now) - set(before)), subject
