"""A tiny tokenizer, models that fit it, and reviews that they can learn."""

import json
from pathlib import Path

import numpy as np

import benday as bd
from support.checkpoints import write_recorded
from support.helpers import normal

GOOD, BAD, PLAIN = (
    ["great", "fun", "café"],
    ["dull", "poor", "naïve"],
    ["the", "film", "was", "and", "very", ",", ";", '"'],
)
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *GOOD, *BAD, *PLAIN]
WIDTH = 16


def write_tokenizer(path, words, specials, unknown, template, pair="$A $B:1", **rest):
    """As text, since the library's versions share the format and no way to make it. `template` is like "<s> $A:1"."""

    def pieces(template):
        for name, _, type in (each.partition(":") for each in template.split()):
            kind = "Sequence" if name[0] == "$" else "SpecialToken"
            yield {kind: {"id": name.removeprefix("$"), "type_id": int(type or 0)}}

    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    parts = {
        "version": "1.0",
        "added_tokens": [{"id": words.index(each), "content": each, **flags} for each in specials],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": list(pieces(template)),
            "pair": list(pieces(pair)),
            "special_tokens": {each: {"id": each, "ids": [words.index(each)], "tokens": [each]} for each in specials},
        },
        "model": {"type": "WordLevel", "vocab": {word: n for n, word in enumerate(words)}, "unk_token": unknown},
    }
    Path(path).write_text(json.dumps(parts | rest))


def save_tokenizer(path):
    """With the padding and truncation that the hub's MiniLM has, which must not be obeyed."""
    padding = {"strategy": {"Fixed": 20}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    write_tokenizer(path, WORDS, WORDS[:5], "[UNK]", "[CLS] $A [SEP]", padding=padding, truncation=truncation)


def reviews(count, seed=0):
    random, rows = np.random.default_rng(seed), []
    for number in range(count):
        words = [*random.choice(PLAIN, random.integers(1, 12)), *random.choice(GOOD if number % 2 else BAD, 2)]
        rows.append((" ".join(random.permutation(words)), "good" if number % 2 else "bad"))
    return rows


def transformer(causal=False, head=None):
    """One attention layer. A causal one takes positions and a cache, as the hub's decoders do."""
    b = bd.Builder()
    ids, mask = (
        b.input("input_ids", np.int64, ["batch", "length"]),
        b.input("attention_mask", np.int64, ["batch", "seen"]),
    )
    other = b.input("position_ids" if causal else "token_type_ids", np.int64, ["batch", "length"])
    table = b.parameter("words.weight", normal(len(WORDS), WIDTH) / 2)
    x = b.op.Gather(table, ids) + b.op.Gather(b.parameter("position_embeddings.weight", normal(24, WIDTH) / 8), other)

    def linear(name, tensor, outputs=WIDTH):
        weight = b.parameter(f"{name}.weight", normal(WIDTH, outputs, seed=len(name)) / 4)
        return tensor @ weight + b.parameter(f"{name}.bias", np.zeros(outputs, np.float32))

    keys = linear("layer.key", x)
    if causal:
        keys = b.op.Concat(
            b.input("past_key_values.0.key", np.float32, ["batch", "past", WIDTH]), keys, axis=1, name="present"
        )
    scores = linear("layer.query", x) @ b.op.Transpose(keys, perm=[0, 2, 1])
    seen = b.op.Expand(b.op.Unsqueeze(b.op.Cast(mask, to=np.float32), axes=[1]), b.op.Shape(scores))
    scores = scores + ((b.op.Trilu(seen, upper=0) if causal else seen) - 1) * 1e9
    mixed = b.op.Add(x, b.op.Softmax(scores) @ linear("layer.values", x), name="mixed")
    hidden = b.op.LayerNormalization(
        mixed, b.parameter("norm.weight", np.ones(WIDTH, np.float32)), name="last_hidden_state"
    )
    if causal:
        return b.build(b.op.MatMul(hidden, b.op.Transpose(table), name="logits"), "present")
    return b.build(
        b.op.Identity(linear("classifier", b.op.Gather(hidden, 0, axis=1), head), name="logits") if head else hidden
    )


def checkpoint(name, **settings):
    """A tiny one in the folder "m", whose tokenizer has `WORDS`."""
    save_tokenizer(
        Path(write_recorded("m", name, **{"pad_token_id": 0, "eos_token_id": 3} | settings), "tokenizer.json")
    )
    return "m"


def spelled(ids):
    return " ".join(WORDS[each] for each in ids)
