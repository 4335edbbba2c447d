"""A tokenizer.json for a model that has only a vocab.txt, or a vocab.json and a merges.txt."""

import json
from collections.abc import Mapping
from typing import Any

from benday.base.errors import InputError
from benday.base.options import option

BERT = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
ROBERTA = {"bos": "<s>", "eos": "</s>", "sep": "</s>", "cls": "<s>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"}
GPT2 = dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>")
#: By the start of the tokenizer's class, or the model's type: its special tokens, where its settings name none.
FAMILIES = {
    **dict.fromkeys(("bert", "distilbert", "electra", "mobilebert"), BERT),
    **dict.fromkeys(("roberta", "bart"), ROBERTA),
    **dict.fromkeys(("gpt2", "qwen2", "qwen3"), GPT2),
    "mpnet": ROBERTA | {"unk": "[UNK]"},
}
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def _word_pieces(words: dict[str, int], own: Mapping[str, Any], unknown: str) -> dict[str, Any]:
    if own.get("do_basic_tokenize") is False or own.get("never_split"):
        raise InputError(
            f"The tokenizer's do_basic_tokenize or never_split needs a tokenizer.json. Give {option('tokenizer')}."
        )
    normalizer = {
        "clean_text": True,
        "handle_chinese_chars": own.get("tokenize_chinese_chars", True),
        "strip_accents": own.get("strip_accents"),
        "lowercase": own.get("do_lower_case", True),
    }
    model = {"vocab": words, "unk_token": unknown, "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "normalizer": {"type": "BertNormalizer", **normalizer},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {"type": "WordPiece", **model},
    }


def _byte_pairs(words: dict[str, int], merges: str, own: Mapping[str, Any], is_qwen: bool) -> dict[str, Any]:
    as_bytes = {"type": "ByteLevel", "add_prefix_space": bool(own.get("add_prefix_space")), "trim_offsets": True}
    split = {"type": "Split", "pattern": {"Regex": QWEN_WORDS}, "behavior": "Isolated", "invert": False}
    of_qwen = {"type": "Sequence", "pretokenizers": [split, as_bytes | {"use_regex": False}]}
    pairs = [line for line in merges.split("\n") if line and not line.startswith("#version")]
    return {
        "normalizer": {"type": "NFC"} if is_qwen else None,
        "pre_tokenizer": of_qwen if is_qwen else as_bytes,
        "decoder": as_bytes,
        "model": {"type": "BPE", "vocab": words, "merges": pairs},
    }


def _template(before: list[str], between: list[str], after: list[str], ids: Mapping[str, int]) -> dict[str, Any]:
    """Return the post-processor that puts special tokens around texts.

    With one token between a pair, as BERT has, the second text has a type of its own.
    """

    def pieces(before: list[str], text: str, after: list[str], type: int) -> list[dict[str, Any]]:
        tokens = [{"SpecialToken": {"id": token, "type_id": type}} for token in (*before, *after)]
        return [*tokens[: len(before)], {"Sequence": {"id": text, "type_id": type}}, *tokens[len(before) :]]

    return {
        "type": "TemplateProcessing",
        "single": pieces(before, "A", after, 0),
        "pair": [*pieces(before, "A", between, 0), *pieces([], "B", after, int(len(between) == 1))],
        "special_tokens": {token: {"id": token, "ids": [ids[token]], "tokens": [token]} for token in (*before, *after)},
    }


def _added_tokens(own: Mapping[str, Any], named: list[Any], added: Mapping[str, int], ids: dict[str, int]) -> list[Any]:
    """Return the `added_tokens` of a tokenizer.json, and enter the new ones in `ids`."""
    entries: dict[str, dict[str, Any]] = {
        content: {"id": number, "normalized": True} for content, number in added.items()
    }
    for token in named:
        entry = token if isinstance(token, dict) else {"content": token}
        if (content := entry["content"]) in ids or content in entries:
            entries[content] = entry | {"id": added.get(content, ids.get(content)), "special": True}
    for number, entry in (own.get("added_tokens_decoder") or {}).items():
        entries[entry["content"]] = entry | {"id": int(number)}
    ids |= {content: entry["id"] for content, entry in entries.items()}
    found = [
        {"id": entry["id"], "content": name} | {flag: bool(entry.get(flag)) for flag in FLAGS}
        for name, entry in entries.items()
    ]
    return sorted(found, key=lambda entry: entry["id"])


def tokenizer_from(files: Mapping[str, str], own: Mapping[str, Any], model_type: str) -> str:
    """Return a tokenizer.json that gives the same ids as transformers' class for those files.

    `own` holds the tokenizer's settings.
    """
    named = str(own.get("tokenizer_class") or model_type)
    family = named.lower().removesuffix("fast").removesuffix("tokenizer")
    needed = {"vocab.txt"} if FAMILIES.get(family, {}).get("unk") == "[UNK]" else {"vocab.json", "merges.txt"}
    if family not in FAMILIES or not needed <= files.keys():
        raise InputError(
            f"Benday cannot make a tokenizer for {named} of {', '.join(sorted(files))}. Put tokenizer.json beside the "
            f"model, or give {option('tokenizer', 'hf://OWNER/REPO')}."
        )
    usual: dict[str, Any] = dict(FAMILIES[family])
    if usual.get("mask") == "<mask>":  # it takes the space before it, as a word does
        usual["mask"] = {"content": "<mask>", "lstrip": True}
    given = {role: own.get(f"{role}_token") for role in ROBERTA}
    roles = usual | {role: token for role, token in given.items() if token and token != FAMILIES[family].get(role)}
    spelled = {role: token["content"] if isinstance(token, dict) else token for role, token in roles.items()}
    if "vocab.txt" in needed:
        ids = {word: number for number, word in enumerate(files["vocab.txt"].removesuffix("\n").split("\n"))}
        parts = _word_pieces(dict(ids), own, spelled["unk"])
    else:
        ids = json.loads(files["vocab.json"])
        parts = _byte_pairs(dict(ids), files["merges.txt"], own, family.startswith("qwen"))
    specials = [*roles.values(), *(own.get("additional_special_tokens") or ())]
    parts["added_tokens"] = _added_tokens(own, specials, json.loads(files.get("added_tokens.json", "{}")), ids)
    if "cls" in usual:
        between = [spelled["sep"]] * (1 if FAMILIES[family] is BERT else 2)
        parts["post_processor"] = _template([spelled["cls"]], between, [spelled["sep"]], ids)
    elif own.get("add_bos_token"):
        parts["post_processor"] = _template([spelled["bos"]], [], [], ids)
    return json.dumps({"version": "1.0", **parts})


def lowering_case(description: str) -> str:
    """Return that tokenizer.json with a first step that puts every text in lower case."""
    parts = json.loads(description)
    steps = [{"type": "Lowercase"}, *filter(None, [parts.get("normalizer")])]
    return json.dumps(parts | {"normalizer": {"type": "Sequence", "normalizers": steps}})
