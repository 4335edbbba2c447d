"""A tiny decoder whose tokenizer has a token for each byte, so that a test can read exactly what it is given."""

import json
from pathlib import Path

from support.checkpoints import VOCABULARY, recorded, write_checkpoint
from support.text_models import write_tokenizer

SPECIALS = ["<unk>", "<s>", "</s>", "<open>", "<close>"]
#: As in Llama's tokenizer, a space is "▁", and one is put before each text.
TOKENS = [*SPECIALS, "<think>", "</think>", "▁", "▁▁", ":▁", *(f"<0x{byte:02X}>" for byte in range(256)), ":"]
TURNS = (
    "{% for m in messages %}<open>{{ m.role }}\n{{ m.content }}<close>\n{% endfor %}"
    "{% if add_generation_prompt %}<open>assistant\n{% endif %}"
)


def byte_model(template=TURNS, specials=SPECIALS):
    case = recorded()["LlamaForCausalLM"]
    shapes = {
        name: [len(TOKENS) if size == VOCABULARY else size for size in shape] for name, shape in case["shapes"].items()
    }
    config = {"vocab_size": len(TOKENS), "eos_token_id": 2, "max_position_embeddings": 2048}
    write_checkpoint("m", case["config"] | config, shapes)
    vocabulary = {token: number for number, token in enumerate(TOKENS)}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    write_tokenizer(
        "m/tokenizer.json",
        TOKENS,
        [*specials, "<think>", "</think>"],
        "<unk>",
        "<s> $A",
        model={"type": "BPE", "vocab": vocabulary, "merges": [": ▁", "▁ ▁"], "byte_fallback": True},
        pre_tokenizer={"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        decoder={"type": "Sequence", "decoders": decoders},
    )
    description = json.loads(Path("m/tokenizer.json").read_text())
    for token in description["added_tokens"]:
        token["special"] = token["content"] in specials
    Path("m/tokenizer.json").write_text(json.dumps(description))
    settings = {"chat_template": template, "bos_token": "<s>", "eos_token": "</s>"}
    Path("m/tokenizer_config.json").write_text(json.dumps(settings))
    return "m"


def spelled(ids):
    """Added tokens are shown in braces, so that they differ from the same letters as text."""
    text = b""
    for token in (TOKENS[number] for number in ids):
        if token.startswith("<0x"):
            text += bytes.fromhex(token[3:5])
        else:
            text += token.replace("▁", " ").replace("<", "{").replace(">", "}").encode()
    return text.decode()


def rows_of(job):
    """Each training row as text, in sorted order, with « and » around what is scored."""
    rows = []
    for batch in job.batches(1):
        length = batch["attention_mask"][0].sum()
        text, run, was_scored = "", [], False
        for token, label in zip(batch["input_ids"][0, :length], batch["labels"][0, :length], strict=True):
            assert label in (token, -100)
            if (label >= 0) != was_scored:
                text, run, was_scored = text + spelled(run) + ("»" if was_scored else "«"), [], not was_scored
            run.append(token)
        rows.append(text + spelled(run) + ("»" if was_scored else ""))
    return sorted(rows)
