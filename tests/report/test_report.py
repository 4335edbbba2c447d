import json
import os
import re
import shutil
import subprocess
from urllib.parse import unquote

import numpy as np
import pytest

import benday as bd
from support.helpers import command, normal, perceptron

NAME = '</title><img src=x onerror="document.title=1"><b>&amp;'
HOVER = """<script>
  const block = [...document.querySelectorAll("#arena rect")].find(each => each.dataset.tip.startsWith("</title>"));
  block.dispatchEvent(new MouseEvent("mousemove", {bubbles: true, clientX: 9, clientY: 9}));
  const box = block.getBoundingClientRect(), tip_now = document.getElementById("tip");
  document.body.dataset.report = encodeURIComponent(JSON.stringify({
    title: document.title, tip: tip_now.hidden ? null : tip_now.textContent, area: box.width * box.height,
    injected: document.querySelectorAll("img, b").length, refused: document.getElementById("refused").textContent}));
</script>"""


def odd_plan():
    b = bd.Builder()
    hidden = b.op.MatMul(b.input("x", np.float32, [8, 8]), b.parameter("w", normal(8, 8)), name=NAME)
    model = b.build(b.op.MatMul(b.op.Exp(hidden, name="e"), hidden, name="y"))
    model.prefer_inplace("e", {"ExpInplace": 99})
    return bd.Trainer(model, bd.L1("y", None), patterns=bd.Patterns(disable=["Fuse"])).plan({"x": normal(8, 8)})


def test_the_data_is_consistent_and_the_page_self_contained(tmp_path):
    plan = odd_plan()
    data = json.loads(json.dumps(plan.to_json()))
    assert data["kernels"][data["peak"]]["live_bytes"] <= data["lower_bound_bytes"] <= data["arena_bytes"]
    assert all(each["address"] + each["extent"] <= data["arena_bytes"] for each in data["tensors"])
    assert {each["kind"] for each in data["tensors"]} >= {"input", "activation", "gradient"}
    assert all(word in plan.explain("e") for word in ("producer", "kernel", "storage", "lifetime", "refused"))
    with pytest.raises(bd.InputError, match="no tensor"):
        plan.explain("nothing")
    plan.save_html(tmp_path / "plan.html")
    page = (tmp_path / "plan.html").read_text()
    assert NAME not in page
    assert "http" not in page


@pytest.mark.slow
def test_the_page_in_a_browser(tmp_path):
    odd_plan().save_html(tmp_path / "plan.html")
    (tmp_path / "probe.html").write_text((tmp_path / "plan.html").read_text().replace("</body>", f"{HOVER}</body>"))
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    browser = shutil.which("chromium")
    assert browser, "This test needs chromium on PATH."
    line = [browser, *flags, "--dump-dom", (tmp_path / "probe.html").as_uri()]
    dom = subprocess.run(line, capture_output=True, text=True, timeout=120).stdout
    report = json.loads(unquote(re.search(r'data-report="([^"]*)"', dom)[1]))
    assert (report["title"], report["injected"]) == ("Benday plan", 0)
    assert report["tip"].startswith(f"{NAME}\nfloat32[8, 8], 256 B")
    assert report["area"] > 0
    assert NAME in report["refused"]
    assert "still needs it afterwards" in report["refused"]


def test_the_plan_command(tmp_path):
    perceptron().save(tmp_path / "m.onnx")
    done = command("plan", "m.onnx", "--shape", "x=64x5", "--json", "--html", "plan.html", cwd=tmp_path)
    expected = bd.Trainer(perceptron(), bd.CrossEntropy("logits")).plan({"x": normal(64, 5), "labels": [0] * 64})
    assert json.loads(done.stdout)["total_bytes"] == expected.total_bytes
    assert (tmp_path / "plan.html").exists()
    unsized = command("plan", "m.onnx", cwd=tmp_path)
    assert (unsized.returncode, "--shape x=" in unsized.stderr) == (2, True)


@pytest.mark.parametrize("options", ["", "--micro-batches 2", "--device cuda", "--offload ."])
def test_the_ir_and_the_source_are_printed(options, tmp_path):
    perceptron().save(tmp_path / "m.onnx")
    line = f"plan m.onnx --shape x=8x5 --ir --source {options}".split()
    plan = json.loads(command(*line, "--json", cwd=tmp_path).stdout)
    assert "%x: float32[8, 5]" in plan["ir"] and "# backward" in plan["ir"] and "# update" in plan["ir"]
    headings = re.findall(r"^// Kernel ([\d, ]+): (.*)\n.", plan["source"], re.MULTILINE)
    listed = {int(number) for numbers, _ in headings for number in numbers.split(",")}
    assert listed == {number for number, kernel in enumerate(plan["kernels"]) if kernel["kind"] == "kernel"}
    assert all(ops == " + ".join(plan["kernels"][int(numbers.split(",")[0])]["ops"]) for numbers, ops in headings)
    assert command(*line, cwd=tmp_path).stdout.startswith(f"{plan['ir']}\n\n{plan['source']}\n\nTotal")
