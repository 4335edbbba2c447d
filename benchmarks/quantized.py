"""LoRA on a frozen base: memory and time when it streams under a limit, and the quality of 4 bits on SmolLM2.

The part llama-3.1-8b writes 21 GB to the disk, and takes 13 GB of memory for its contender with no limit.
"""

import argparse
import hashlib
import json
import random
import resource
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from jobs import apart, measure, write
from workloads import SMALL_LLAMA

NEW_TOKENS = 64
TOKENS, RANK = 512, 16


class Streamed(NamedTuple):
    bits: int | None
    limit: str


STREAMED = {"qwen3-0.6b": Streamed(None, "520MiB"), "llama-3.1-8b": Streamed(4, "1750MiB")}


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def write_model(name, folder, layers):
    from random_models import write_random_model

    if not Path(folder, "config.json").exists():
        write_random_model(name, folder, layers)


def base_in(folder, bits):
    import benday as bd

    return bd.quantize(bd.load(folder), bits=bits) if bits else bd.load(folder)


def time_quantizing(folder, bits):
    start = time.perf_counter()
    base_in(folder, bits)
    return time.perf_counter() - start, peak_mib()


def time_steps(folder, bits, limit, precision, steps):
    """Load, plan, train and save. Return the seconds of planning and of each step, the peak, and a digest."""
    import numpy as np

    import benday as bd

    loss = bd.CrossEntropy("logits", shift=True)
    trainer = bd.Trainer(bd.lora(base_in(folder, bits), rank=RANK), loss, memory_limit=limit, precision=precision)
    ids = np.random.default_rng(0).integers(100_000, size=(1, TOKENS))
    batch = {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids}
    times = [time.perf_counter()]
    trainer.plan(batch)
    times.append(time.perf_counter())
    for _ in range(steps):
        assert np.isfinite(trainer.step(batch)["loss"])
        times.append(time.perf_counter())
    with tempfile.TemporaryDirectory() as output:
        trainer.export(Path(output, "adapter"), format="peft")
    digest = hashlib.sha256()
    for array in trainer.parameters.values():
        digest.update(array.tobytes())
    planning, *seconds = np.diff(times).tolist()
    return planning, seconds, peak_mib(), digest.hexdigest()


def race_streaming(name, folder, arguments):
    """Each contender has a process of its own. Its first step, which builds the kernels, does not count."""
    bits, limit = STREAMED[name].bits, arguments.memory_limit or STREAMED[name].limit
    apart(write_model, name, folder, arguments.layers)
    if bits:
        seconds, peak = apart(time_quantizing, folder, bits)
        print(f"{name}: quantizing, or finding that in the cache, takes {seconds:.0f} s and {peak:.0f} MiB", flush=True)
    ratios, digests = [], set()
    for _ in range(arguments.turns):
        step_seconds = []
        for contender in (None, limit):
            planning, seconds, peak, digest = apart(
                time_steps, folder, bits, contender, arguments.precision, arguments.steps
            )
            step_seconds.append(statistics.median(seconds[1:]))
            digests.add(digest)
            figures = f"{step_seconds[-1]:.1f} s a step, {peak:.0f} MiB resident, planned in {planning:.1f} s"
            print(f"{name}, {arguments.precision}, {contender or 'no limit'}: {figures}", flush=True)
        ratios.append(step_seconds[1] / step_seconds[0])
    sameness = "the same to the bit" if len(digests) == 1 else "not the same to the bit"
    print(f"{name}: the limit takes {statistics.median(ratios):.2f}x the time, and the adapters are {sameness}")


def write_chats(folder):
    import job_data

    write(Path(folder, "chats.jsonl"), job_data.chat(random.Random(0))[0])


def time_generation():
    import benday as bd
    from benday.tasks.config.processors import text_settings
    from benday.tasks.jobs.text_generator import GREEDY, TextGenerator

    def rate(text_generator):
        start = time.perf_counter()
        list(text_generator.generator.tokens([list(range(100, 132))], NEW_TOKENS, GREEDY, ends=()))
        return NEW_TOKENS / (time.perf_counter() - start)

    model = bd.load(f"hf://{SMALL_LLAMA}")
    documents = model, bd.quantize(model, bits=4)
    answerers = [TextGenerator(each, text_settings(each, None, None, None, NEW_TOKENS)) for each in documents]
    stored, packed = map(statistics.median, zip(*(list(map(rate, answerers)) for _ in range(7)), strict=True))
    print(f"Generation: {packed:.1f} tokens a second in 4 bits, and {stored:.1f} as stored", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = [*STREAMED, "generation", "quality"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=["qwen3-0.6b", "generation", "quality"])
    parser.add_argument("--memory-limit", help="in the place of each model's own")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--steps", type=int, default=2, help="of each contender in a turn; at least 2")
    parser.add_argument("--turns", type=int, default=1)
    parser.add_argument("--layers", type=int, help="makes the models shallower")
    parser.add_argument("--models", type=Path, help="a folder that keeps the random checkpoints for the next run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in (name for name in STREAMED if name in arguments.parts):
            own = f"{name}-{arguments.layers}" if arguments.layers else name
            race_streaming(name, Path(arguments.models or folder, own), arguments)
        if "generation" in arguments.parts:
            apart(time_generation)
        if "quality" in arguments.parts:
            apart(write_chats, folder)
            line = f"-m benday train hf://{SMALL_LLAMA} chats.jsonl --task chat --lora 8 --format peft -o tuned --json"
            for options in ("--precision float32", "--precision float32 --base-bits 4", "--precision bfloat16"):
                seconds, peak = measure([f"{line} {options}".split()], folder)
                log = Path(folder, "log").read_text()
                loss = json.JSONDecoder().raw_decode(log, log.rindex("\n{") + 1)[0]["validation"]["loss"]
                print(f"{options}: {seconds:.0f} s, {peak:.0f} MiB, held-out loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    main()
