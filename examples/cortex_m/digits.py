"""The Python half of the example: python digits.py export|compare FOLDER"""

import json
import sys
from pathlib import Path

import numpy as np

import benday as bd
from benday.cli.demo import digits, small_network
from benday.tasks.jobs.splitting import split

BATCH, EPOCHS, PEAK_LEARNING_RATE = 4, 3, 0.004
TRAINING, HELD_OUT = split(digits(), 0.2, seed=0)


def batches(rows):
    return [rows.batch(np.arange(start, start + BATCH)) for start in range(0, len(rows) - BATCH + 1, BATCH)]


def new_trainer():
    steps = EPOCHS * len(batches(TRAINING))
    optimizer = bd.SGD(lr=lambda step: PEAK_LEARNING_RATE * (1 - step / steps), momentum=0.9)
    return bd.Trainer(small_network(0), bd.CrossEntropy("logits"), optimizer)


def export(folder):
    """The library, and the digits as a header. Each pixel is a number of sixteenths."""
    new_trainer().export_c(folder / "model", batches(TRAINING)[0], target="microcontroller")
    lines = [f"#define BATCH {BATCH}", f"#define EPOCHS {EPOCHS}"]
    for name, rows in (("training", TRAINING), ("held_out", HELD_OUT)):
        lines.append(f"static const struct digit {name}[] = {{")
        for batch in batches(rows):
            for image, label in zip(batch["images"], batch["labels"], strict=True):
                lines.append(f"    {{{{{', '.join(str(int(each * 16)) for each in image.flat)}}}, {label}}},")
        lines.append("};")
    (folder / "digits.h").write_text("\n".join([*lines, ""]))


def accuracy(trainer):
    hits = [trainer.evaluate(each)["logits"].argmax(1) == each["labels"] for each in batches(HELD_OUT)]
    return float(np.mean(hits))


def compare(folder):
    """Trains on the same batches here, and turns what the device learned into ONNX."""
    own, restored = new_trainer(), new_trainer()
    for batch in batches(TRAINING) * EPOCHS:
        own.step(batch)
    restored.restore(folder / "learned.state")
    restored.export(folder / "learned.onnx")
    hits = int.from_bytes((folder / "hits").read_bytes(), "little")
    found = {"device": hits / BATCH / len(batches(HELD_OUT)), "restored": accuracy(restored), "python": accuracy(own)}
    (folder / "results.json").write_text(json.dumps(found))
    print("Held-out accuracy:", ", ".join(f"{name} {each:.1%}" for name, each in found.items()))


if __name__ == "__main__":
    {"export": export, "compare": compare}[sys.argv[1]](Path(sys.argv[2]))
