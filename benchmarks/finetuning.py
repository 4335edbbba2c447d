"""Times a whole fine-tuning job on movie reviews, in turns with the PyTorch script that does the same."""

import argparse
import csv
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TRAINING_ROWS, TEST_ROWS, BATCH, PEAK_RATE = 2000, 1000, 16, 1e-4


def read(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write(path, rows, columns):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)


def with_pytorch():
    """One epoch with mean pooling, warm-up and decay, then predictions."""
    import torch
    import transformers

    name, rows, tests = "sentence-transformers/all-MiniLM-L6-v2", read("train.csv"), read("test.csv")
    torch.manual_seed(0)
    tokenizer, encoder = transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModel.from_pretrained(name)
    head, steps = torch.nn.Linear(384, 2), len(rows) // BATCH
    optimizer = torch.optim.AdamW([*encoder.parameters(), *head.parameters()], PEAK_RATE, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)

    def batches(source):
        for part in (source[start : start + BATCH] for start in range(0, len(source), BATCH)):
            inputs = tokenizer([row["text"] for row in part], padding=True, truncation=True, return_tensors="pt")
            mask = inputs["attention_mask"][..., None]
            yield part, head((encoder(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1))

    encoder.eval()  # as in the ONNX file, which has no dropout
    for part, logits in batches(rows):
        torch.nn.functional.cross_entropy(logits, torch.tensor([int(row["label"]) for row in part])).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    torch.save(encoder.state_dict() | head.state_dict(), "tuned.pt")
    with torch.no_grad():
        found = [
            r | {"prediction": int(p)} for part, y in batches(tests) for r, p in zip(part, y.argmax(1), strict=True)
        ]
    write("predictions.csv", found, ["label", "prediction"])


def measure(lines, folder, cache):
    """Seconds and peak resident MiB of the commands, one after another, and the accuracy that they leave."""
    start, peak = time.perf_counter(), 0
    for line in lines:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen(
            [sys.executable, *line], cwd=folder, env=os.environ | {"BENDAY_CACHE_DIR": cache}, **quiet
        )
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, line
        peak = max(peak, usage.ru_maxrss / 1024)
    rows = read(Path(folder, "predictions.csv"))
    return time.perf_counter() - start, peak, sum(row["label"] == row["prediction"] for row in rows) / len(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "reviews", help="a CSV file of Rotten Tomatoes reviews, with the columns text and label (0 or 1)"
    )
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    rows = read(arguments.reviews)
    random.Random(0).shuffle(rows)
    train = "-m benday train hf://Xenova/all-MiniLM-L6-v2 train.csv --task classify -o tuned.onnx"
    ours = [train.split(), ["-m", "benday", "run", "tuned.onnx", "test.csv", "-o", "predictions.csv"]]
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, "train.csv"), rows[:TRAINING_ROWS], ["text", "label"])
        write(Path(folder, "test.csv"), rows[TRAINING_ROWS : TRAINING_ROWS + TEST_ROWS], ["text", "label"])
        for turn in range(arguments.turns):
            for name, lines in (("Benday", ours), ("PyTorch", [[Path(__file__).absolute(), "pytorch"]])):
                seconds, peak, accuracy = measure(lines, folder, f"{folder}/cache{turn}")
                print(f"{name:8} {seconds:6.1f} s {peak:6.0f} MiB {accuracy:6.1%}", flush=True)


if __name__ == "__main__":
    with_pytorch() if sys.argv[1:] == ["pytorch"] else main()
