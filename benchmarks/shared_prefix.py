"""Times a chat job whose rows share a system prompt, in turns with the same job without that prompt.

It also runs the prompted job with each row computed by itself, and compares the losses and gradients.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from workloads import RATE, SMALL_LLAMA

import benday as bd

HINTS = ("packed_length", "shared_length", "scored_share")
ROWS = 256


def write_chats(folder, prompt_tokens, own_tokens):
    """Write the same conversations with and without a system prompt. Each word of theirs is one token."""
    vocabulary = json.loads(Path(hf_hub_download(SMALL_LLAMA, "tokenizer.json")).read_bytes())["model"]["vocab"]
    words = sorted(word[1:] for word in vocabulary if word[0] == "Ġ" and word[1:].isascii() and word[1:].isalpha())
    random = np.random.default_rng(0)

    def turn(role, tokens):
        return {"role": role, "content": " ".join(random.choice(words, tokens))}

    lengths = random.integers(own_tokens // 4, own_tokens * 3 // 4 + 1, (ROWS, 2))
    chats = [[turn("user", question), turn("assistant", answer)] for question, answer in lengths]
    paths = Path(folder, "plain.jsonl"), Path(folder, "prompted.jsonl")
    for path, start in zip(paths, ([], [turn("system", prompt_tokens)]), strict=True):
        path.write_text("".join(json.dumps({"messages": start + chat}) + "\n" for chat in chats))
    return paths


def unshared(batch):
    return {name: array for name, array in batch.items() if name not in HINTS}


def check_against_padded_rows(trainer, batch):
    losses = [float(trainer.evaluate(given, ())["loss"]) for given in (batch, unshared(batch))]
    found, expected = (
        np.concatenate([array.ravel() for array in trainer.gradients(given).values()])
        for given in (batch, unshared(batch))
    )
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    print(f"loss {losses[0]:.6f} shared and {losses[1]:.6f} unshared; gradients differ by {error:.1e} of their norm")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=f"hf://{SMALL_LLAMA}", help="a checkpoint with SmolLM2's tokenizer")
    parser.add_argument("--prompt-tokens", type=int, default=300)
    parser.add_argument("--own-tokens", type=int, default=100, help="of a row's question and answer, on average")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--no-unshared", action="store_true", help="leave out the job that repeats the prompt")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        paths = write_chats(folder, arguments.prompt_tokens, arguments.own_tokens)
        jobs = [bd.prepare(arguments.model, path, task="chat", lora=8, validation=0, max_length=4096) for path in paths]
        plain, prompted = (list(job.batches(arguments.batch_size))[: arguments.turns + 1] for job in jobs)
    trainer = bd.Trainer(jobs[0].model, jobs[0].loss, bd.AdamW(lr=RATE), precision=arguments.precision)
    contenders = {"no prompt": plain, "shared prompt": prompted}
    if not arguments.no_unshared:
        contenders["repeated prompt"] = list(map(unshared, prompted))

    seconds = {name: [] for name in contenders}
    for turn in range(len(plain)):
        for name, batches in contenders.items():
            start = time.perf_counter()
            trainer.step(batches[turn])
            seconds[name].append(time.perf_counter() - start)
    for name, batches in contenders.items():
        tokens = statistics.mean(int(batch["attention_mask"].sum()) for batch in batches)
        ratio = statistics.median(np.divide(seconds[name], seconds["no prompt"])[1:])
        step = statistics.median(seconds[name][1:])
        print(f"{name:16} {tokens:6.0f} tokens in its rows, {step * 1e3:7.0f} ms a step, {ratio:.2f} x", flush=True)
    if not arguments.no_unshared:
        check_against_padded_rows(trainer, prompted[0])


if __name__ == "__main__":
    main()
