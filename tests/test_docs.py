"""The commands and examples of each page run, in order, in a folder of small files."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from support import ROOT
from support.helpers import command, labelled
from support.manual import STAND_INS, write_workplace

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
#: A Python block that is a whole source file is left to test_extending.py.
BLOCK = re.compile(r"^```(sh|python|toml)\n(?!# src/)(.*?)^```", re.DOTALL | re.MULTILINE)
#: These pages run on the hub's own models, since a new user's first command must give a model that is good.
#: A sampled run has time for the first alone.
WITH_REAL_MODELS = ("README.md", "docs/tutorials/text-classifier.md")
PYTORCH_PACKAGES = ("torch", "transformers", "peft", "sentence_transformers")
NEEDS_PYTORCH = re.compile(r"^from (transformers|peft|sentence_transformers) |export_from_pytorch", re.MULTILINE)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def run_program(line):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(line, shell=True, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def check_installation(words):
    """test_install.py really installs. Here the extras must exist."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert words[2] in (".", *(f".[{name}]" for name in extras))


def run_command(line):
    """Return what the command printed."""
    words = shlex.split(line, comments=True)
    if words[:2] == ["pip", "install"]:
        return check_installation(words) or ""
    if ".venv" in line or (words[0] == "ollama" and not shutil.which("ollama")):
        return ""
    if words[0] == "make" and "-C" not in words:  # these are the targets that run the tests
        line = f"make --dry-run -C {shlex.quote(str(ROOT))} {words[1]}"
    if words[0] == "llama-cli":
        if not shutil.which("llama-cli") and not os.environ.get("BENDAY_TEST_LLAMA_CPP"):
            return ""
        line += " --grammar 'root ::= [a-z]+'"  # it aborts on the broken UTF-8 that a random model writes
    done = command(*words[1:]) if words[0] == "benday" else run_program(line)
    assert done.returncode == 0, f"{line}\n{done.stderr}"
    return done.stdout + done.stderr


def run_page(page, stand_ins):
    """Return what its commands printed."""
    text, printed = page.read_text(encoding="utf-8"), []
    for address, stand_in in stand_ins.items():
        text = text.replace(address, stand_in)
    names = {"batches": [labelled(), labelled(seed=1)], "__name__": "example"}
    for language, block in BLOCK.findall(text):
        if language == "toml":  # its first line names the file
            Path(block.split()[1]).write_text(block)
        elif NEEDS_PYTORCH.search(block) and not all(map(importlib.util.find_spec, PYTORCH_PACKAGES)):
            continue
        elif language == "python":
            exec(compile(block, page.name, "exec"), names)
        else:
            printed += map(run_command, re.split(r"\n| && ", block.replace("\\\n", "").strip()))
    return "\n".join(printed)


@pytest.mark.slow
@pytest.mark.usefixtures("forget_own_ops")
@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=name_of)
def test_the_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    write_workplace()
    if page.name == "gpu.md":
        request.getfixturevalue("card")
    is_real = name_of(page) in (WITH_REAL_MODELS if request.config.getoption("--sample") == 1 else WITH_REAL_MODELS[:1])
    printed = run_page(page, {} if is_real else STAND_INS)
    if name_of(page) == "README.md":
        assert re.search(r"^Arr, .*Rome.*matey!$", printed, re.MULTILINE), printed
    elif is_real:
        accuracy = re.findall(r"Validation loss .*accuracy ([\d.]+)%", printed)[-1]
        assert float(accuracy) >= 80 and "no better" not in printed, printed


def anchors_of(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_and_anchors_lead_somewhere():
    """`make docs` checks the site's. These are as a reader of the Markdown files finds them."""
    for page in (*PAGES, ROOT / "CHANGELOG.md", ROOT / "examples/README.md"):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{name_of(page)} links to {path}"
            assert not anchor or anchor in anchors_of(target), f"{name_of(page)} links to {path}#{anchor}"


def test_the_files_that_the_pages_and_the_source_name_exist():
    for file in (*PAGES, *ROOT.glob("src/**/*.py"), *ROOT.glob("benchmarks/*.py")):
        text = file.read_text(encoding="utf-8")
        for name in re.findall(r"(?<![\w/])((?:docs|benchmarks|examples|tests)/[\w/-]+\.\w+)", text):
            assert (ROOT / name).exists(), f"{name_of(file)} names {name}"


def test_the_generated_pages_are_current():
    done = subprocess.run([sys.executable, ROOT / "docs/tools/generate.py", "--check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
