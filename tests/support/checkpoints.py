"""Tiny checkpoints whose weights follow from their names, and a short training of them.

tests/support/oracles/pretrained.py gives transformers the same, and records its answers.
"""

import json
import math
import zlib
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import benday as bd
from benday.generation.generator import Generator
from benday.generation.sampling import Sampling
from benday.runtime.machine import Machine

RECORDED = Path(__file__).parent / "recorded" / "checkpoints.npz"
ROWS, LENGTH, VOCABULARY, RATE, STEPS = 3, 12, 23, 0.03, 2
#: A key of a config that only the tests read.
ROW_LENGTHS = "row_lengths"
NEW_TOKENS = 4
MISTRAL_7B = {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
MISTRAL_7B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": False}


def random_for(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


def values_for(name, shape):
    if name.endswith("num_batches_tracked"):
        return np.zeros(shape, np.int64)
    values = random_for(name).normal(size=shape)
    if name.endswith("A_log"):  # some heads of the gated delta rule then remember many chunks
        return (values - 4).astype(np.float32)
    if len(shape) > 1:
        return (values / np.sqrt(np.prod(shape[1:]))).astype(np.float32)
    return (values / 8 + (not name.endswith(("bias", "mean")))).astype(np.float32)


def write_checkpoint(folder, config, shapes):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    arrays = {name: np.asarray(values_for(name, shape)) for name, shape in shapes.items()}
    save_file(arrays, Path(folder, "model.safetensors"), {"format": "pt"})
    return arrays


def batch_for(config, inputs):
    """Padded rows, each closed by an end token. The id of padding is a real token of the first too."""
    random, padding = random_for("batch"), config.get("text_config", config).get("pad_token_id") or 0
    lengths = np.array(config.get(ROW_LENGTHS, [LENGTH, 7, 9]))
    ids, mask = random.integers(3, VOCABULARY, (ROWS, max(lengths))), np.arange(max(lengths)) < lengths[:, None]
    ids[np.arange(ROWS), lengths - 1], ids[0, 3] = 2, padding
    every = {
        "input_ids": np.where(mask, ids, padding),
        "attention_mask": mask.astype(np.int64),
        "token_type_ids": random.integers(0, 2, ids.shape),
        "decoder_input_ids": random.integers(0, VOCABULARY, (ROWS, 7)),
        "pixel_values": random.normal(size=(ROWS, config.get("num_channels", 3), 44, 52)).astype(np.float32),
    }
    if "input_values" in inputs:
        every["attention_mask"] = every["attention_mask"].repeat(20, 1)
        every["input_values"] = (random.normal(size=every["attention_mask"].shape) * mask.repeat(20, 1)).astype("f4")
    if "input_features" in inputs:
        every["input_features"] = random.normal(size=(ROWS, *inputs["input_features"].shape[1:])).astype(np.float32)
    return {name: every[name] for name in inputs}


def direction_for(batch, shape):
    """The loss is the output's sum with these weights. They are zero at padding, where libraries differ."""
    direction = random_for("direction").normal(size=shape).astype(np.float32) / np.prod(shape) ** 0.5
    is_by_token = "attention_mask" in batch and shape[:2] == batch["attention_mask"].shape
    return ((direction.T * batch["attention_mask"].T).T if is_by_token else direction).astype(np.float32)


def prompts_in(batch):
    """The batch's rows without their padding, and short enough to leave a position for each new token."""
    return [
        ids[mask != 0][: len(ids) - NEW_TOKENS].tolist()
        for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ]


def greedy_tokens(model, prompts, start=None):
    generator = Generator(model, {"decoder_start_token_id": start}, lambda: model.max_positions, Machine())
    answers = [[] for _ in prompts]
    for number, token in generator.tokens(prompts, NEW_TOKENS, Sampling(), ends=()):
        answers[number].append(token)
    return answers


def main_output(model):
    return "sentence_embedding" if "sentence_embedding" in model.outputs else next(iter(model.outputs))


def trainer_for(model, direction, **options):
    output = main_output(model)

    def loss(model, batch):
        return (model(batch, outputs=output) * direction).sum()

    return bd.Trainer(model, loss, bd.SGD(lr=RATE), **options)


def sketch(name, change):
    """Two numbers that stand for a weight's change."""
    return [np.linalg.norm(change), np.sum(change * random_for(f"sketch {name}").choice([-1, 1], change.shape))]


@cache
def recorded():
    with np.load(RECORDED) as file:
        cases = json.loads(file["cases"].tobytes())
        return {
            name: each | {key: file[f"{name} {key}"] for key in ("output", "changes")} for name, each in cases.items()
        }


def write_recorded(folder, name, **settings):
    case = recorded()[name]
    write_checkpoint(folder, case["config"] | settings, case["shapes"])
    return folder


def write_blank_llama(folder, sizes, dtype, model_type="llama", is_aligned=True):
    """A decoder of any size, as two sparse files of zeros. `sizes` are settings of its config."""
    width, inner, words = sizes["hidden_size"], sizes["intermediate_size"], sizes["vocab_size"]
    keys = width // sizes["num_attention_heads"] * sizes["num_key_value_heads"]
    layer = {
        f"self_attn.{role}_proj": (rows, width) for role, rows in {"q": width, "k": keys, "v": keys, "o": width}.items()
    }
    layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    layers = range(sizes["num_hidden_layers"])
    shapes = {f"model.layers.{n}.{name}": shape for n in layers for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (words, width), "model.norm": (width,)}
    shapes |= {} if sizes["tie_word_embeddings"] else {"lm_head": (words, width)}
    Path(folder).mkdir(exist_ok=True)
    places = {f"{name}.weight": f"model-{number % 2}.safetensors" for number, name in enumerate(shapes)}
    for shard in set(places.values()):
        entries, end = {}, 0
        for name in (name for name in places if places[name] == shard):
            shape = shapes[name.removesuffix(".weight")]
            size = {"BF16": 2, "F32": 4}[dtype] * math.prod(shape)
            entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size]}
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % 8 + (not is_aligned))
        with Path(folder, shard).open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(file.tell() + end)
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    config = sizes | {"model_type": model_type, "architectures": [f"{model_type.title()}ForCausalLM"]}
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder


def write_large(folder):
    """Seven billion bfloat16 zeros in the shapes of Mistral 7B, whose data is not even aligned."""
    return write_blank_llama(folder, MISTRAL_7B, "BF16", "mistral", is_aligned=False)
