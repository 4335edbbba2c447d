"""One contender on one workload, in a process of its own. It takes a turn for each line of its standard input."""

import json
import os
import re
import sys
import time
from pathlib import Path

from workloads import KNOWN, LORA_RANKS, RATE, torch_module, write_onnx


def benday_stepper(workload, options):
    import benday as bd

    if os.environ.get("ATEN_CPU_CAPABILITY") == "avx2":  # as training.py --avx2 sets it
        from benday.runtime import machine

        machine.bfloat16_method = lambda: "int16"
    model = bd.load(workload.path)
    state_bytes = weight_bytes = sum(array.nbytes for array in model.parameters.values())
    if rank := LORA_RANKS.get(workload.name):
        model = bd.lora(bd.quantize(model, bits=options.pop("bits")) if "bits" in options else model, rank=rank)
        state_bytes += 3 * sum(array.nbytes for array in model.parameters.values())
    else:
        state_bytes += 2 * weight_bytes
    rows = options.pop("times_the_batch", 1)
    trainer = bd.Trainer(model, bd.CrossEntropy("logits"), bd.AdamW(lr=RATE), **options)

    def enlarged(batch):
        return batch if rows == 1 else {name: array.repeat(rows, 0) for name, array in batch.items()}

    def facts():
        plan = trainer.plan(enlarged(workload.batch(0)))
        return {"sizes": {"arena": plan.arena_bytes, "lower bound": plan.lower_bound_bytes, "state": plan.state_bytes}}

    return lambda batch: float(trainer.step(enlarged(batch))["loss"]), state_bytes, facts


def torch_stepper(workload, mode):
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    module = torch_module(workload.name, "bfloat16" if mode == "16-bit base" else "float32")
    optimizer = torch.optim.AdamW(module.parameters(), lr=RATE, fused=True)

    def loss_of(labels, *inputs):
        with torch.autocast("cpu", torch.bfloat16, enabled=mode in ("autocast", "16-bit base")):
            return torch.nn.functional.cross_entropy(module(*inputs).flatten(0, -2), labels.flatten())

    forward = torch.compile(loss_of) if mode == "compile" else loss_of

    def step(batch):
        *inputs, labels = map(torch.from_numpy, batch.values())
        loss = forward(labels, *inputs)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    def facts():
        from torch.utils.flop_counter import FlopCounterMode

        *inputs, labels = map(torch.from_numpy, workload.batch(0).values())
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
            loss_of(labels, *inputs).backward()
        return {"operations": counter.get_total_flops()}

    return step, sum(each.nbytes * (3 if each.requires_grad else 1) for each in module.parameters()), facts


def peak_resident_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def main(contender, name, options="{}"):
    workload, answers = KNOWN[name], sys.stdout
    sys.stdout = sys.stderr
    if contender == "export":
        write_onnx(workload)
        return
    if contender == "benday":
        step, state_bytes, facts = benday_stepper(workload, json.loads(options))
    else:
        step, state_bytes, facts = torch_stepper(workload, contender)
    done = 0
    for line in sys.stdin:
        batches = [workload.batch(done + number) for number in range(int(line))]
        start = time.perf_counter()
        losses = [step(batch) for batch in batches]
        seconds, done = time.perf_counter() - start, done + len(batches)
        answer = {"seconds": seconds, "losses": losses, "peak": peak_resident_bytes()}
        answer["extra"] = answer["peak"] - state_bytes
        print(json.dumps(answer if batches else answer | facts()), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
