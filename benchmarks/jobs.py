"""Whole jobs, from files to predictions, in turns with the same recipe in PyTorch: quality, time and peak memory."""

import argparse
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple


def read(path):
    return list(map(json.loads, Path(path).read_bytes().splitlines()))


def write(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def share_equal(name):
    return lambda rows, predictions: fmean(row[name] == each for row, each in zip(rows, predictions, strict=True))


def macro_f1(rows, predictions):
    from sklearn.metrics import f1_score

    return f1_score([row["label"] for row in rows], predictions, average="macro")


def entity_f1(rows, predictions):
    from seqeval.metrics import f1_score

    return f1_score([row["tags"] for row in rows], predictions)


def recall_at_1(rows, vectors):
    import numpy as np

    anchors, positives = np.split(np.array(vectors), 2)
    return np.mean((anchors @ positives.T).argmax(1) == np.arange(len(rows)))


def share_in_style(rows, answers):
    from job_data import CLOSING, OPENING

    return fmean(each.startswith(OPENING) and each.endswith(CLOSING) for each in answers)


class Job(NamedTuple):
    model: str
    options: str
    quality: Callable


MINI = "sentence-transformers/all-MiniLM-L6-v2"
JOBS = {
    "reviews": Job(MINI, "--format transformers", share_equal("label")),
    "rare": Job(MINI, "--format transformers", macro_f1),
    "embeddings": Job(MINI, "--task embed --epochs 5 --format transformers", recall_at_1),
    "pairs": Job("cross-encoder/ms-marco-MiniLM-L6-v2", "--format transformers", share_equal("label")),
    "tags": Job("distilbert/distilbert-base-uncased", "--task tag --format transformers", entity_f1),
    "chat": Job("HuggingFaceTB/SmolLM2-135M-Instruct", "--task chat --lora 8 --format peft", share_in_style),
    "seq2seq": Job("google-t5/t5-small", "--task seq2seq --lr 3e-4 --format transformers", share_equal("target")),
}


def lay_out(name, seed, folder):
    import job_data

    training, test = getattr(job_data, name)(random.Random(seed))
    texts = [{"text": row[key]} for key in ("anchor", "positive") for row in test if key in row]
    for stem, rows in (("train", training), ("test", test), ("new", texts or test)):
        write(Path(folder, f"{stem}.jsonl"), rows)


def quality(name, folder):
    rows = read(Path(folder, "predictions.jsonl"))
    found = [row["prediction"] if "prediction" in row else row["embeddings"] for row in rows]
    return float(JOBS[name].quality(read(Path(folder, "test.jsonl")), found))


def apart(function, *arguments):
    """A child's peak memory starts at its parent's, so this process loads no data or library."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(lines, folder):
    """Seconds and peak resident MiB of the commands, one after another, with an empty build cache."""
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryDirectory() as cache, Path(folder, "log").open("a+") as log:
        for line in lines:
            settings = os.environ | {"BENDAY_CACHE_DIR": cache}
            process = subprocess.Popen([sys.executable, *line], cwd=folder, env=settings, stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0, Path(log.name).read_text()
            peak = max(peak, usage.ru_maxrss / 1024)
    return time.perf_counter() - start, peak


def commands(name, seed, options):
    job = JOBS[name]
    train = f"-m benday train hf://{job.model} train.jsonl {job.options} {options} --seed {seed} -o tuned"
    return {
        "Benday": [train.split(), ["-m", "benday", "run", "tuned", "new.jsonl", "-o", "predictions.jsonl"]],
        "PyTorch": [[Path(__file__).absolute().with_name("job_recipes.py"), name, str(seed)]],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS, help=", ".join(JOBS))
    parser.add_argument("--turns", type=int, default=3, help="each draws its own rows")
    parser.add_argument("--options", default="", help="more for `benday train`, such as a --precision")
    parser.add_argument("--alone", action="store_true", help="leave out PyTorch")
    arguments = parser.parse_args()
    for name in arguments.jobs:
        turns = []
        for seed in range(arguments.turns):
            with tempfile.TemporaryDirectory() as folder:
                apart(lay_out, name, seed, folder)
                turns.append([])
                for contender, lines in list(commands(name, seed, arguments.options).items())[: 2 - arguments.alone]:
                    turns[-1].append((*measure(lines, folder), apart(quality, name, folder)))
                    print("{:11} {:8} {:6.1f} s {:6.0f} MiB {:.3f}".format(name, contender, *turns[-1][-1]), flush=True)
        if not arguments.alone:
            ratio = median(theirs[0] / ours[0] for ours, theirs in turns)
            print(f"{name}: {ratio:.2f} times as fast", flush=True)


if __name__ == "__main__":
    main()
