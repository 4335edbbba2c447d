"""The Python examples of each page run, in order, in a folder with a small model."""

import re
import runpy
from pathlib import Path

import pytest
from helpers import labelled, perceptron

from benday.onnx_io.node import CONVERTERS

ROOT = Path(__file__).parent.parent
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("benday.onnx_io.node.CONVERTERS", dict(CONVERTERS))
    perceptron().save("model.onnx")
    names = {"batches": [labelled(), labelled(seed=1)], "__name__": "example"}
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(compile(example, page.name, "exec"), names)


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_table_of_operators_is_current():
    folder = Path(__file__).parent.parent / "docs"
    page = runpy.run_path(folder / "list_operators.py")["page"]()
    assert (folder / "operators.md").read_text() == page, "run python docs/list_operators.py"
