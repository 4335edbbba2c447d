"""LoRA on a base of 4 bits: its quality and time on SmolLM2, and its memory on a Llama of 1.1 billion weights."""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np
from jobs import apart, measure, write
from workloads import SMALL_LLAMA

WIDTH, INNER, SHARED, WORDS, LAYERS = 2048, 5632, 256, 32000, 22  # TinyLlama's
NEW_TOKENS = 64
STEP = """
import numpy as np, benday as bd
model = bd.lora(bd.quantize(bd.load("."), bits=4))
trainer = bd.Trainer(model, bd.CrossEntropy("logits", shift=True), memory_limit={limit!r})
ids = np.random.default_rng(0).integers({words}, size=(1, 512))
for _ in range(2):
    assert np.isfinite(trainer.step({{"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids}})["loss"])
"""


def write_large(folder):
    """Its values are random, which changes neither time nor memory."""
    from safetensors.numpy import save_file

    rows = {"q": WIDTH, "k": SHARED, "v": SHARED, "o": WIDTH}
    layer = {f"self_attn.{role}_proj": (count, WIDTH) for role, count in rows.items()}
    layer |= {"mlp.gate_proj": (INNER, WIDTH), "mlp.up_proj": (INNER, WIDTH), "mlp.down_proj": (WIDTH, INNER)}
    layer |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    shapes = {f"model.layers.{number}.{name}": shape for number in range(LAYERS) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (WORDS, WIDTH), "model.norm": (WIDTH,), "lm_head": (WORDS, WIDTH)}
    values = np.random.default_rng(0).normal(0, 0.02, WORDS * WIDTH).astype(ml_dtypes.bfloat16)
    arrays = {f"{name}.weight": values[: np.prod(shape)].reshape(shape) for name, shape in shapes.items()}
    save_file(arrays, Path(folder, "model.safetensors"))
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": LAYERS, "num_key_value_heads": 4}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **sizes}
    Path(folder, "config.json").write_text(json.dumps(config))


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
    parser.add_argument("--memory-limit", default="1300MiB")
    parser.add_argument("--parts", nargs="+", default=["memory", "generation", "quality"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if "memory" in arguments.parts:
            apart(write_large, folder)
            seconds, peak = measure([["-c", STEP.format(limit=arguments.memory_limit, words=WORDS)]], folder)
            print(f"1.1 billion weights, quantizing and two steps: {seconds:.0f} s, {peak:.0f} MiB", flush=True)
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
