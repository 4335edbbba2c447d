"""Races Benday on a card against PyTorch's three modes, in float32 and bfloat16. See docs/internals/cuda.md."""

import argparse
import multiprocessing
import os
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from statistics import median

import numpy as np
import torch
from gpu_workloads import WORKLOADS
from workloads import RATE

import benday as bd
from benday.api.self_check import check_card
from benday.backends.cuda.driver import find_card

PEERS, MIB = ("eager", "compile", "reduce-overhead"), 2**20
#: Seconds that are kept for the turns of those who compiled in time.
RESERVE = 20
#: How far the first losses may lie from eager PyTorch's.
TOLERANCES = {"bfloat16": 3e-2, "float32": 2e-3}


def export(name, path, rows):
    mode = torch.onnx.TrainingMode.TRAINING if name == "resnet" else torch.onnx.TrainingMode.EVAL
    options = {"input_names": ["x"], "output_names": ["logits"], "do_constant_folding": False, "training": mode}
    x = torch.from_numpy(WORKLOADS[name].batch(0, rows)["x"])
    torch.onnx.export(WORKLOADS[name].module(name), (x,), path, dynamo=False, **options)


def benday_trainer(name, precision, device, path):
    options = {"trainable": ["*lora*"]} if name == "llama" else {}
    loss, optimizer = bd.CrossEntropy("logits"), bd.AdamW(lr=RATE)
    return bd.Trainer(bd.load(path), loss, optimizer, device=device, precision=precision, **options)


def benday_stepper(name, precision, arguments, path):
    trainer, batch = benday_trainer(name, precision, arguments.device, path), WORKLOADS[name].batch(0, arguments.rows)

    def facts():
        plan, train_step, by_kind = trainer.plan(batch), trainer._step, Counter()
        seconds = train_step.engine.profile(train_step.entry_point, batch, train_step.coefficients())
        for entry, each in zip(plan._schedule.launched(), seconds, strict=True):
            by_kind[" ".join(dict.fromkeys(node.op.source.type for node in entry.nodes))] += each
        return plan.total_bytes, [f"{each * 1e3:8.3f} ms  {kind}" for kind, each in by_kind.most_common(10)]

    trainer._is_device_checked = True  # by `main`
    return lambda batch: float(trainer.step(batch)["loss"]), facts


def torch_stepper(name, precision, arguments, mode):
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True  # float32 means float32 for all
    device = torch.device(arguments.device)
    layout = {"memory_format": torch.channels_last} if name == "resnet" else {}
    module = WORKLOADS[name].module(name).to(device, **layout)
    optimizer = torch.optim.AdamW([each for each in module.parameters() if each.requires_grad], lr=RATE, fused=True)

    def loss_of(x, labels):
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16"):
            return torch.nn.functional.cross_entropy(module(x).flatten(0, -2), labels.flatten())

    forward = loss_of if mode == "eager" else torch.compile(loss_of, mode=None if mode == "compile" else mode)

    def step(batch):
        loss = forward(*(torch.from_numpy(each).to(device) for each in batch.values()))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step, lambda: (torch.cuda.max_memory_reserved() if device.type == "cuda" else np.nan, [])


def serve(pipe, name, contender, precision, arguments, path):
    """In a process of its own, with empty caches. A message asks for so many steps, or with 0 for its facts."""
    try:
        cache = tempfile.mkdtemp(dir=Path(path).parent)
        os.environ.update(dict.fromkeys(("BENDAY_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), cache))
        make, last = (benday_stepper, path) if contender == "benday" else (torch_stepper, contender)
        (step, facts), batches = (
            make(name, precision, arguments, last),
            [WORKLOADS[name].batch(n, arguments.rows) for n in range(4)],
        )
        while count := pipe.recv():
            start = time.perf_counter()
            losses = [step(batches[number % len(batches)]) for number in range(count)]
            pipe.send(((time.perf_counter() - start) / count, losses))
        pipe.send(facts())
    except Exception:
        pipe.send(traceback.format_exc(limit=-4))


class Contender:
    """Once it has failed, it has no more answers."""

    def __init__(self, *given):
        context, self.failure = multiprocessing.get_context("spawn"), None
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, *given))
        self.process.start()
        theirs.close()
        self.pipe.send(1)

    def answer(self, deadline, count=None):
        try:
            if not self.failure and count is not None:
                self.pipe.send(count)
            is_ready = not self.failure and self.pipe.poll(max(deadline - time.monotonic(), 0))
            found = self.pipe.recv() if is_ready else self.failure or "The time ran out."
        except (EOFError, OSError):
            found = "Its process died."
        self.failure = found if isinstance(found, str) else None
        return (np.nan, []) if self.failure else found


def race(name, precision, arguments, path, deadline):
    """The contenders compile side by side, and then take turns. Benday answers first, should the time run out."""
    workload, everyone = WORKLOADS[name], ("benday", *arguments.peers)
    contenders = {each: Contender(name, each, precision, arguments, path) for each in everyone}
    try:
        firsts = {key: each.answer(deadline - RESERVE) for key, each in contenders.items()}
        losses = {key: firsts[key][1] + each.answer(deadline, 4)[1] for key, each in contenders.items()}
        count = workload.steps_per_turn
        turns = [
            {key: each.answer(deadline, count)[0] for key, each in contenders.items()} for _ in range(arguments.turns)
        ]
        facts = {key: each.answer(deadline, 0) for key, each in contenders.items()}
    finally:
        for each in contenders.values():
            each.process.kill()
    yield f"{workload.title}, {precision} (the goal is {workload.goal} times the fastest)"
    for key, each in contenders.items():
        if each.failure:
            yield f"  {key:16} FAILED: {each.failure}"
            continue
        expected = losses.get("eager", [])
        agrees = len(expected) == len(losses[key]) and np.allclose(losses[key], expected, TOLERANCES[precision])
        yield (
            f"  {key:16} {median(turn[key] for turn in turns) * 1e3:9.3f} ms a step, "
            f"{median(turn[key] / turn['benday'] for turn in turns):5.2f} x Benday's; {facts[key][0] / MIB:7.0f} MiB; "
            f"first step {firsts[key][0]:5.1f} s; "
            + ("losses agree" if agrees else f"LOSSES {losses[key]}, not {expected}")
        )
    yield from (f"    {line}" for line in facts["benday"][1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=np.inf, help="end by then, and list what was not reached")
    parser.add_argument("--precisions", nargs="+", default=list(TOLERANCES), choices=TOLERANCES)
    parser.add_argument("--peers", nargs="+", default=PEERS, choices=PEERS)
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--report", type=Path, default=Path("build/bench-gpu.txt"))
    parser.add_argument("--device", default="cuda", help="cpu tries the benchmark itself")
    parser.add_argument("--rows", type=int, help="another batch size")
    arguments = parser.parse_args()
    deadline = time.monotonic() + min(arguments.seconds, 86400)
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    with arguments.report.open("w") as report, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:

        def say(line):
            for file in (None, report):
                print(line, file=file, flush=True)

        say(torch.cuda.get_device_name() if arguments.device == "cuda" else arguments.device)
        say(f"PyTorch {torch.__version__}")
        if arguments.device == "cuda":  # here, so that it is no part of a contender's first step
            for outcome in check_card(find_card(0, 0)):
                say(f"Benday's own check in {outcome.precision}: {outcome}")
        for precision in arguments.precisions:
            for name in arguments.workloads:
                path = Path(folder, f"{name}.onnx")
                try:
                    if time.monotonic() > deadline - 3 * RESERVE:
                        say(f"{WORKLOADS[name].title}, {precision}: NOT REACHED")
                        continue
                    if not path.exists():
                        export(name, path, arguments.rows)
                    for line in race(name, precision, arguments, path, deadline):
                        say(line)
                except Exception:
                    say(f"{WORKLOADS[name].title}, {precision}: FAILED: {traceback.format_exc(limit=-4)}")


if __name__ == "__main__":
    main()
