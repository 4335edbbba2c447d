"""How long a job takes to start, in later steps, and how often a new length needs the C compiler."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from workloads import FOLDER, RATE, WORKLOADS, ensure_exported

LENGTHS = (64, 96, 100, 37, 23, 256, 50, 17, 200, 16, 12, 9, 300, 511, 77, 8, 41, 129, 33, 150)

#: Qwen3-0.6B's shapes, and the same 28 layers made narrow. Those plan as slowly, and their short steps vary less.
DECODERS = {
    "qwen3": {"hidden_size": 1024, "intermediate_size": 3072, "vocab_size": 151936, "num_attention_heads": 16},
    "qwen3-narrow": {"hidden_size": 128, "intermediate_size": 384, "vocab_size": 8192, "num_attention_heads": 2},
}
LAYERS, HEAD_SIZE, TOKENS = 28, 128, 512


def write_decoder(name):
    """Write a Qwen3 model of these shapes with random weights, unless it is there."""
    import ml_dtypes
    from safetensors.numpy import save_file

    sizes, folder = DECODERS[name], FOLDER / name
    if (folder / "config.json").exists():
        return
    width, inner, heads = sizes["hidden_size"], sizes["intermediate_size"], sizes["num_attention_heads"]
    queries, keys = heads * HEAD_SIZE, heads // 2 * HEAD_SIZE
    layer = {"self_attn.q_proj": (queries, width), "self_attn.o_proj": (width, queries)}
    layer |= dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (keys, width))
    layer |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (HEAD_SIZE,))
    layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,))
    shapes = {f"layers.{number}.{key}": shape for number in range(LAYERS) for key, shape in layer.items()}
    shapes |= {"embed_tokens": (sizes["vocab_size"], width), "norm": (width,)}
    values = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(ml_dtypes.bfloat16)
    folder.mkdir(parents=True, exist_ok=True)
    arrays = {f"model.{key}.weight": np.resize(values, shape) for key, shape in shapes.items()}
    save_file(arrays, folder / "model.safetensors")
    config = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": True}
    config |= {"num_hidden_layers": LAYERS, "head_dim": HEAD_SIZE, "num_key_value_heads": heads // 2}
    (folder / "config.json").write_text(json.dumps(config | sizes))


def trainer_for(name, bd):
    if name not in DECODERS:
        return bd.Trainer(bd.load(WORKLOADS[name].path), bd.CrossEntropy("logits"), bd.AdamW(lr=RATE))
    return bd.Trainer(bd.lora(bd.load(FOLDER / name)), bd.CrossEntropy("logits", shift=True), bd.AdamW(lr=RATE))


def batch_for(name):
    if name not in DECODERS:
        return WORKLOADS[name].batch(0)
    ids = np.random.default_rng(0).integers(DECODERS[name]["vocab_size"], size=(1, TOKENS))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids}


def start(name):
    """In a new process: from loading the model to the end of the first step, and a later step."""
    import benday as bd

    batch, times, began = batch_for(name), [], time.perf_counter()
    trainer = trainer_for(name, bd)
    for _ in range(6):
        trainer.step(batch)
        times.append(time.perf_counter() - began)
        began = time.perf_counter()
    return times[0], statistics.median(times[1:])


def new_lengths(name):
    """Those that added a library to the cache."""
    import benday as bd

    trainer, cache, needy = trainer_for(name, bd), Path(os.environ["BENDAY_CACHE_DIR"]), []
    trainer.step(first := batch_for(name))
    for length in LENGTHS:
        before = set(cache.glob("*.so"))
        trainer.step(
            {key: np.resize(each, (len(each), length)) if each.ndim == 2 else each for key, each in first.items()}
        )
        needy += [length] * (set(cache.glob("*.so")) != before)
    return needy


def in_new_process(function, name, cache, source):
    environment = os.environ | {"BENDAY_CACHE_DIR": cache} | ({"PYTHONPATH": source} if source else {})
    code = f"import json, start; print(json.dumps(start.{function.__name__}({name!r})))"
    return json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent, env=environment))


def measure(name, sources, turns):
    if name in DECODERS:
        write_decoder(name)
    else:
        ensure_exported(WORKLOADS[name])
    found = {source: {"an empty cache": [], "a warm one": []} for source in sources}
    for _ in range(turns):
        for source, by_cache in found.items():
            with tempfile.TemporaryDirectory() as cache:
                for times in by_cache.values():
                    times.append(in_new_process(start, name, cache, source))
    print(f"{name} with LoRA, 1 x {TOKENS}" if name in DECODERS else WORKLOADS[name].title)
    for source, by_cache in found.items():
        for kind, times in by_cache.items():
            seconds, steps = statistics.median(a for a, _ in times), statistics.median(a / b for a, b in times)
            extra = statistics.median(first - later for first, later in times)
            result = f"{seconds:.2f} s, which is {steps:.1f} later steps, or {extra:.2f} s more than one"
            print(f"  {source or 'Benday'}, {kind}: {result}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["minilm"], help=", ".join([*WORKLOADS, *DECODERS]))
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--against", metavar="SRC", help="also time the package in this folder, such as a release's")
    parser.add_argument("--lengths", action="store_true", help="then step through other lengths, which takes minutes")
    arguments = parser.parse_args()
    for name in arguments.workloads:
        measure(name, [None, *filter(None, [arguments.against])], arguments.turns)
        if arguments.lengths:
            with tempfile.TemporaryDirectory() as cache:
                needy = in_new_process(new_lengths, name, cache, None)
            print(f"  {len(needy)} of {len(LENGTHS)} new lengths needed the C compiler: {needy}")


if __name__ == "__main__":
    main()
