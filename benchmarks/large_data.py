"""The time and memory that a large chat file costs, on a first run and on a second, beside those of a small one."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
MIB = 2**20


def write_chats(path, count):
    """Write conversations of one question and one answer, from the words of the project's own manual."""
    manual = " ".join(page.read_text() for page in sorted(Path(__file__).parents[1].glob("docs/**/*.md")))
    words, random = re.findall(r"\b[a-z]+\b", manual), np.random.default_rng(0)
    with path.open("w") as file:
        for number in range(count):
            starts, lengths = random.integers(len(words) - 200, size=2), random.integers([5, 10], [40, 120])
            question, answer = (" ".join(words[start : start + n]) for start, n in zip(starts, lengths, strict=True))
            messages = [{"role": "user", "content": f"{number}: {question}?"}, {"role": "assistant", "content": answer}]
            file.write(json.dumps({"messages": messages}) + "\n")


def measure(data, folder, steps):
    """Run the command, and print when it has started to train, its plan, and its peak resident memory."""
    command = [
        sys.executable,
        "-m",
        "benday",
        "train",
        MODEL,
        data,
        "--task",
        "chat",
        "--lora",
        "8",
        "--format",
        "peft",
    ]
    command += ["--steps", str(steps), "--no-checkpoint", "-o", folder / "tuned"]
    environment = os.environ | {"BENDAY_CACHE_DIR": str(folder / "cache")}
    began, plan, started_after, peak, peak_with_workers = time.monotonic(), None, None, 0, 0
    with (log := folder / "log.txt").open("w") as file:
        process = psutil.Popen(command, env=environment, stdout=file, stderr=subprocess.STDOUT)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, own := process.memory_info().rss)
            peak_with_workers = max(
                peak_with_workers, own + sum(child.memory_info().rss for child in process.children())
            )
        if not plan and (plan := re.search(r"Training on .* in ([\d,.]+ .iB)", log.read_text())):
            started_after = time.monotonic() - began
        time.sleep(0.05)
    if process.returncode:
        sys.exit(log.read_text())
    print(
        f"trains after {started_after:.0f} s, plan {plan[1]}, peak {peak / MIB:.0f} MiB "
        f"({peak_with_workers / MIB:.0f} with its child processes)"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 1_000_000])
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for count in arguments.rows:
            shutil.rmtree(folder / "cache", ignore_errors=True)
            write_chats(data := folder / f"{count}.jsonl", count)
            for run in ("first", "second"):
                print(f"{count:,} rows in {data.stat().st_size / MIB:.0f} MiB, {run} run: ", end="", flush=True)
                measure(data, folder, arguments.steps)


if __name__ == "__main__":
    main()
