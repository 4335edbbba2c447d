"""Greedy generation beside transformers: whether the tokens are equal, and tokens a second. The two take turns.

python benchmarks/generation.py [OWNER/REPO ...]
"""

import statistics
import sys
import time

import torch
import transformers

from benday.base.system import default_threads
from benday.models.loading import load
from benday.tasks.config.processors import text_settings
from benday.tasks.jobs.text_generator import GREEDY, TextGenerator

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "google-t5/t5-small", "google/flan-t5-small")
PROMPTS = (
    "Write a long story about a lighthouse keeper.",
    "translate English to German: The café by the station closes at nine, so we should hurry.",
    "summarize: " + "The council met on Monday to discuss the new bridge, which has been delayed twice. " * 3,
)
NEW_TOKENS, TURNS = 64, 5


def rate(write):
    """Of the whole call, with the reading of the prompt."""
    start = time.perf_counter()
    write()
    return NEW_TOKENS / (time.perf_counter() - start)


def compare(name):
    document = load(f"hf://{name}")
    ours = TextGenerator(document, text_settings(document, None, None, None, NEW_TOKENS))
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


if __name__ == "__main__":
    torch.set_num_threads(default_threads())
    results = [compare(each) for each in sys.argv[1:] or MODELS]
    sys.exit(not all(results))
