"""What import-linter cannot see."""

import re

from support import ROOT, TESTS

SOURCE = ROOT / "src" / "benday"


def test_no_protobuf_message_is_reached_through_a_document():
    others = [path for path in SOURCE.rglob("*.py") if path.relative_to(SOURCE).parts[0] not in ("formats", "importer")]
    assert [path for path in others if re.search(r"\.skeleton\b|onnx_graph\.graph\b", path.read_text())] == []


def test_the_tests_mirror_the_source():
    def folders(parent):
        return {path.name for path in parent.iterdir() if any(path.glob("*.py"))}

    assert folders(TESTS) - {"support"} <= folders(SOURCE)


def test_no_test_file_imports_another():
    importing = re.compile(r"^\s*(from|import) [\w.]*\btest_", re.MULTILINE)
    assert [path for path in TESTS.rglob("*.py") if importing.search(path.read_text())] == []
