"""Generation: its speed beside the memory's bandwidth, what its rounding costs, and its tokens beside transformers'.

python benchmarks/generation.py [--parts speed rounding transformers] [--checkpoint FOLDER] [--models OWNER/REPO ...]

Only the last part needs PyTorch and transformers.
"""

import argparse
import statistics
import sys
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from bandwidth import StreamingRead
from random_models import write_random_model

import benday as bd
from benday.base.system import default_threads
from benday.generation.cache_memory import CacheSizes
from benday.generation.generator import Generator
from benday.runtime.machine import Machine
from benday.tasks.config.processors import text_settings
from benday.tasks.jobs.text_generator import GREEDY, TextGenerator

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "google-t5/t5-small", "google/flan-t5-small")
PROMPTS = (
    "Write a long story about a lighthouse keeper.",
    "translate English to German: The café by the station closes at nine, so we should hurry.",
    "summarize: " + "The council met on Monday to discuss the new bridge, which has been delayed twice. " * 3,
)
NEW_TOKENS, TURNS = 64, 5
PROMPT_TOKENS, BATCH = 32, 16
#: A turn of the speed part is so many steps of each contender.
STEPS_IN_TURN = 12
#: The rounding part scores `BATCH` passages of so many tokens of English: Python's own documentation.
PASSAGE_TOKENS = 128


class Decoding:
    """Greedy answers to `rows` random prompts, a turn at a time, through all that `bd.generate` does for a token."""

    def __init__(self, model, rows):
        self.generator, self.rows = Generator(model, {}, lambda: None, Machine()), rows
        prompts = np.random.default_rng(0).integers(1000, size=(rows, PROMPT_TOKENS)).tolist()
        new_tokens = 2 + TURNS * STEPS_IN_TURN
        self._tokens = self.generator.tokens(prompts, new_tokens, GREEDY, ends=())
        self._take(2)  # the prefill, and a step that compiles
        self.bytes_read = self._weight_bytes() + self.generator.runner.memory.bytes_for(
            CacheSizes(rows, PROMPT_TOKENS + new_tokens // 2)  # the filled part, on average
        )

    def _weight_bytes(self):
        """Return the bytes of the weights that a step reads. An embedding counts only if it is the head too."""
        step_spec = self.generator.runner.memory.engine.step_spec
        sizes = {name: place.size for name, place in self.generator.runner.memory.weights.layout.frozen.items()}
        sizes |= {name: array.nbytes for name, array in step_spec.network.constants.items()}
        has_own_head = any(name.startswith("lm_head.") for name in sizes)
        return sum(size for name, size in sizes.items() if not (has_own_head and "embed_tokens" in name))

    def _take(self, steps):
        assert len(list(islice(self._tokens, steps * self.rows))) == steps * self.rows

    def __call__(self):
        """Return the tokens a second of the next turn."""
        start = time.perf_counter()
        self._take(STEPS_IN_TURN)
        return STEPS_IN_TURN * self.rows / (time.perf_counter() - start)


def measure_speed(checkpoint):
    """The contenders take turns, and each ratio is the median of the turns' ratios."""
    model = bd.load(checkpoint)
    models = {"16 bits": model, "4 bits": bd.quantize(model, bits=4)}
    contenders = {(name, rows): Decoding(each, rows) for rows in (1, BATCH) for name, each in models.items()}
    read = StreamingRead()
    contenders |= {"prefetching read": partial(read.rate, True), "plain read": partial(read.rate, False)}
    turns = [{key: contender() for key, contender in contenders.items()} for _ in range(TURNS)]

    def median(key, over=None):
        return statistics.median(turn[key] / (turn[over] if over else 1) for turn in turns)

    fastest_read = max("prefetching read", "plain read", key=median)
    print(f"A streaming read on {default_threads()} threads: {median(fastest_read) / 1e9:.1f} GB/s")
    for name in models:
        size = contenders[name, 1].bytes_read
        print(
            f"{name}: {median((name, 1)):.1f} tokens a second of {size / 1e6:.0f} MB each, which is "
            f"{size * median((name, 1), fastest_read):.0%} of that; "
            f"{BATCH} prompts: {median((name, BATCH)):.0f} a second, {median((name, BATCH), (name, 1)):.2f} times one"
        )
    print(f"4 bits over 16: {median(('4 bits', 1), ('16 bits', 1)):.2f}", flush=True)


def log_probabilities(model, passages, exact):
    """Yield those of each next token of all passages, as decoding steps give them."""
    runner = Generator(model, {}, lambda: None, Machine(), exact=exact).runner
    assert runner.reserve(passages[:, :1], passages.shape[1]) == len(passages)
    logits = {row: runner.prefill(row, passage[:1].tolist(), None) for row, passage in enumerate(passages)}
    for tokens in passages.T[1:]:
        shifted = np.stack([own - own.max() for own in logits.values()]).astype(float)
        yield shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
        logits = runner.decode(dict(enumerate(tokens.tolist())))


def measure_rounding(source):
    """Score a text with the usual arithmetic and with `exact=True`, from the same weights."""
    from pydoc_data.topics import topics

    model = bd.load(source)
    tokenizer = text_settings(model, None, None, None, PASSAGE_TOKENS).loaded
    texts = tokenizer.ids_of([" ".join(text.split()) for _, text in sorted(topics.items())])
    passages = np.array([ids[:PASSAGE_TOKENS] for ids in texts if len(ids) >= PASSAGE_TOKENS][:BATCH])
    models = {"as stored": model}
    if not model.encodings:
        models |= {f"{bits} bits": bd.quantize(model, bits=bits) for bits in (8, 4)}
    for name, each in models.items():
        usual, exact = (log_probabilities(each, passages, is_exact) for is_exact in (False, True))
        rows, figures = np.arange(len(passages)), []
        for own, other, targets in zip(usual, exact, passages.T[1:], strict=True):
            divergence, agrees = (np.exp(other) * (other - own)).sum(1), own.argmax(1) == other.argmax(1)
            figures.append([-own[rows, targets], -other[rows, targets], divergence, agrees])
        loss, exact_loss, divergence, agreement = np.mean(figures, (0, 2))
        print(
            f"{name}: perplexity {np.exp(loss):.3f} against {np.exp(exact_loss):.3f} exact, KL divergence "
            f"{divergence:.1e}, the same likeliest token at {agreement:.2%} of {len(figures) * len(rows):,} places",
            flush=True,
        )


def rate(write):
    """Of the whole call, with the reading of the prompt."""
    start = time.perf_counter()
    write()
    return NEW_TOKENS / (time.perf_counter() - start)


def compare(name):
    """Return whether the greedy tokens are those of transformers in float32. The two are timed in turns."""
    import torch
    import transformers

    torch.set_num_threads(default_threads())
    model = bd.load(f"hf://{name}")
    ours = TextGenerator(model, text_settings(model, None, None, None, NEW_TOKENS))
    has_encoder, tokenizer = ours.generator.runner.has_encoder, transformers.AutoTokenizer.from_pretrained(name)
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    theirs = kind.from_pretrained(name, dtype=torch.float32)
    rows = [tokenizer(each)["input_ids"] for each in PROMPTS]
    if tokenizer.chat_template:
        chats = ([{"role": "user", "content": each}] for each in PROMPTS)
        rows = [tokenizer.apply_chat_template(each, add_generation_prompt=True)["input_ids"] for each in chats]

    def their_answer(row, **options):
        ids = torch.tensor([row])
        found = theirs.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, **options)
        return found[0, 1 if has_encoder else len(row) :].tolist()

    expected = list(map(their_answer, rows))
    is_equal = expected == ours.ids(rows, NEW_TOKENS) == [ours.ids([row], NEW_TOKENS)[0] for row in rows]
    contenders = (
        lambda: list(ours.generator.tokens(rows[:1], NEW_TOKENS, GREEDY, ends=())),
        lambda: their_answer(rows[0], min_new_tokens=NEW_TOKENS),
    )
    own, other = map(statistics.median, zip(*(list(map(rate, contenders)) for _ in range(TURNS)), strict=True))
    print(f"{name}: {'equal' if is_equal else 'DIFFERENT'} tokens; {own:.1f} a second against {other:.1f}", flush=True)
    return is_equal


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["speed", "rounding", "transformers"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--checkpoint", help="instead of Qwen3-0.6B's shapes for speed, and of SmolLM2 for rounding")
    parser.add_argument("--models", nargs="+", default=MODELS, help="to compare with transformers")
    arguments = parser.parse_args()
    if "speed" in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            measure_speed(arguments.checkpoint or write_random_model("qwen3-0.6b", Path(folder)))
    if "rounding" in arguments.parts:
        measure_rounding(arguments.checkpoint or f"hf://{MODELS[0]}")
    results = [compare(name) for name in arguments.models] if "transformers" in arguments.parts else []
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
