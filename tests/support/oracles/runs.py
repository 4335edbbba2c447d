"""Holds a run's learning rates to transformers, its logs to TensorBoard, and its adapter to PEFT."""

import itertools
import json
import math
import sys
import tempfile
import warnings
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import peft
import torch
import transformers as hf
from huggingface_hub import ModelCard
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.util.tensor_util import make_ndarray

import benday as bd

sys.path.insert(0, str(Path(__file__).parents[2]))
from support.checkpoints import write_recorded
from support.helpers import perceptron
from support.sample_files import measurements, write_csv
from support.text_models import reviews, save_tokenizer

SCHEDULERS = {"linear": "linear", "cosine": "cosine", "constant": "constant_with_warmup"}


def of_transformers(schedule, warmup, steps):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.01)
    warmup_steps = math.ceil(warmup * steps) if warmup < 1 else warmup  # as TrainingArguments has it
    scheduler = hf.get_scheduler(SCHEDULERS[schedule], optimizer, warmup_steps, steps)
    for _ in range(steps):
        yield scheduler.get_last_lr()[0]
        optimizer.step()
        scheduler.step()


def check_schedules(job):
    cases = list(itertools.product(SCHEDULERS, (0, 1, 5, 60, 0.03, 0.1, 0.5), (2, 7, 30, 101)))
    for schedule, warmup, steps in cases:
        reports = []
        bd.finetune(job, "out.onnx", steps=steps, lr=0.01, schedule=schedule, warmup=warmup, callbacks=[reports.append])
        expected = list(of_transformers(schedule, warmup, steps))
        np.testing.assert_allclose([report["lr"] for report in reports], expected, rtol=1e-9)
    print(f"{len(cases)} schedules equal transformers'.")


def check_logs(job):
    """The second run crashes three steps after its checkpoint, and the third repeats those steps."""
    options = {"steps": 12, "checkpoint": "state", "log_dir": "logs"}
    bd.finetune(job, "out.onnx", callbacks=[lambda report: report["step"] == 5], **options)
    with suppress(ZeroDivisionError):
        bd.finetune(job, "out.onnx", callbacks=[lambda report: 1 / (8 - report["step"])], **options)
    bd.finetune(job, "out.onnx", **options)
    entries = [json.loads(line) for line in Path("logs/metrics.jsonl").read_text().splitlines()]
    expected = [(entry["step"], entry["loss"]) for entry in entries if "loss" in entry]
    assert [step for step, _ in expected] == list(range(1, 13))

    reader = event_accumulator.EventAccumulator("logs").Reload()
    assert [(event.step, event.value) for event in reader.Scalars("train/loss")] == expected
    assert [event.step for event in reader.Scalars("validation/f1")] == [0, 5, 10, 12]
    tensors = plugin_event_accumulator.EventAccumulator("logs").Reload().Tensors("train/loss")  # the server's reader
    assert [(event.step, make_ndarray(event.tensor_proto).item()) for event in tensors] == expected
    print(f"TensorBoard reads each step once, of {', '.join(reader.Tags()['scalars'])}.")


def check_adapter():
    write_recorded("m", "DistilBertForMaskedLM", pad_token_id=0)
    save_tokenizer("m/tokenizer.json")
    data = write_csv(Path("a.csv"), ["text", "label"], reviews(24))
    job = bd.prepare("m", data, lora=2, lora_alpha=7, lora_dropout=0.2)
    bd.finetune(job, "adapter", steps=5, lr=0.05, format="peft")
    base = hf.AutoModelForSequenceClassification.from_pretrained("m", num_labels=2)
    theirs = peft.PeftModel.from_pretrained(base, "adapter").eval()
    assert {layer.lora_dropout["default"].p for layer in theirs.modules() if hasattr(layer, "lora_dropout")} == {0.2}
    batch = {name: array for name, array in next(job.batches(4)).items() if name in ("input_ids", "attention_mask")}
    expected = theirs(**{name: torch.tensor(array) for name, array in batch.items()}).logits.detach()
    np.testing.assert_allclose(bd.Runner(bd.load("adapter")).run(batch)["logits"], expected, atol=1e-4)
    assert ModelCard.load("adapter/README.md").data.library_name == "peft"
    print("PEFT has the adapter's alpha and dropout, and the hub's client reads its card.")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        table, _ = measurements(Path("data.csv"), lambda x: x[:, :3].argmax(1))
        for check in (check_schedules, check_logs):
            check(bd.prepare(perceptron(), table))
        check_adapter()
