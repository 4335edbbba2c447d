"""A tiny tokenizer, models that fit it, and reviews that they can learn."""

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import benday as bd
from support.helpers import normal

GOOD, BAD, PLAIN = (
    ["great", "fun", "café"],
    ["dull", "poor", "naïve"],
    ["the", "film", "was", "and", "very", ",", ";", '"'],
)
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *GOOD, *BAD, *PLAIN]
WIDTH = 16


def save_tokenizer(path):
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(WORDS[:5])
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    tokenizer.enable_padding(length=20)  # as the hub's MiniLM has it
    tokenizer.save(str(path))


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
