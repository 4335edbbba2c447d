"""Measures a LoRA step over one base, in CPU time on one thread.

python benchmarks/quantized_bases.py smol-Q4_K_M.gguf
python benchmarks/quantized_bases.py hf://HuggingFaceTB/SmolLM2-135M-Instruct --base-bits 4
"""

import argparse
import resource
import time

import numpy as np

import benday as bd

ROWS, LENGTH = 4, 128


def cpu_seconds(work):
    """Return the least of three runs, of which the first may compile."""
    times = []
    for _ in range(3):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--base-bits", type=int)
given = parser.parse_args()

started = time.process_time()
model = bd.load(given.model)
if given.base_bits:
    model = bd.quantize(model, bits=given.base_bits)
loading = time.process_time() - started

ids = np.random.default_rng(0).integers(0, 1000, (ROWS, LENGTH))
batch = {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids}
trainer = bd.Trainer(bd.lora(model, rank=8), bd.CrossEntropy("logits"), bd.AdamW(lr=1e-4), threads=1)
step = cpu_seconds(lambda: trainer.step(batch))
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
weights = sum(array.nbytes for array in model.arrays.values()) / 2**20
print(f"weights {weights:.0f} MiB, loading {loading:.1f} s, step {step:.2f} s, peak {peak:.0f} MiB")
