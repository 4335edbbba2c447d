"""The examples and commands of each page run, in order, in a folder of small files."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support import ROOT
from support.checkpoints import write_recorded
from support.decoders import write_decoder
from support.gguf_files import write_gguf
from support.helpers import command, labelled, perceptron
from support.sample_files import image_model, write_csv
from support.text_models import reviews, save_tokenizer, transformer

STAND_INS = {"hf://distilbert/distilgpt2": "gpt2", "hf://HuggingFaceTB/SmolLM2-135M-Instruct": "smol"}


def with_blocks(language):
    pages = (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    return [page for page in pages if f"```{language}" in page.read_text()]


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """Small stand-ins for the files that the pages name."""
    monkeypatch.chdir(tmp_path)
    perceptron().save("model.onnx")
    np.savez("data.npz", **labelled(40))
    transformer().save("encoder.onnx")
    transformer(causal=True).save("distilgpt2.onnx")
    save_tokenizer(Path(write_recorded("gpt2", "LlamaForCausalLM"), "tokenizer.json"))
    image_model().save("resnet.onnx")
    write_gguf("base.gguf")
    write_decoder("smol", eos_token_id=[2, 4])
    save_tokenizer("tokenizer.json")
    Path("examples").symlink_to(ROOT / "examples")
    Path("notes.txt").write_text("the film was great\n" * 50)
    for name in ("reviews.csv", "new.csv"):
        write_csv(Path(name), ["text", "label"], reviews(20))


def write_config_files(page):
    """A block of TOML is the file that its first line names."""
    for content, name in re.findall(r"```toml\n(# (\S+\.toml)\n.*?)```", page.read_text(), re.DOTALL):
        Path(name).write_text(content)


@pytest.mark.usefixtures("workplace", "forget_own_ops")
@pytest.mark.parametrize("page", with_blocks("python"), ids=lambda page: page.name)
def test_examples_run(page):
    """Those that are whole source files are left to test_extending.py."""
    write_config_files(page)
    names = {"batches": [labelled(), labelled(seed=1)], "__name__": "example"}
    for example in re.findall(r"```python\n(?!# src/)(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(example, page.name, "exec"), names)


@pytest.mark.slow
@pytest.mark.usefixtures("workplace", "photos", "forget_own_ops")
@pytest.mark.parametrize("page", with_blocks("sh"), ids=lambda page: page.name)
def test_commands_run(page):
    """Those that install or export aside. The encoders are the hub's, and the decoders have stand-ins."""
    write_config_files(page)
    text = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL))
    for address, folder in STAND_INS.items():
        text = text.replace(address, folder)
    lines = re.findall(r"^(?:benday|mpiexec) .*", text, re.MULTILINE)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    assert lines
    for line in lines:
        program, *arguments = shlex.split(line)
        if program == "benday":
            done = command(*arguments)
        else:
            done = subprocess.run([program, *arguments], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{line}\n{done.stderr}"
        if page.name == "README.md" and line == lines[0]:
            assert_has_learned(done.stdout + done.stderr)


def assert_has_learned(said):
    """A new user's first command must give a model that is good."""
    accuracy = re.findall(r"Validation loss .*accuracy ([\d.]+)%", said)[-1]
    assert float(accuracy) >= 80 and "no better" not in said, said


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_table_of_operators_is_current():
    folder = ROOT / "docs"
    page = runpy.run_path(folder / "list_operators.py")["page"]()
    assert (folder / "operators.md").read_text() == page, "run python docs/list_operators.py"
