"""A tokenizer.json for a model that has only a vocab.txt, a vocab.json and a merges.txt, or a SentencePiece model."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from benday.base.errors import InputError
from benday.base.options import option
from benday.formats.sentencepiece_models import SentencePieceModel

BERT = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
ROBERTA = {"bos": "<s>", "eos": "</s>", "sep": "</s>", "cls": "<s>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"}
GPT2 = dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>")
T5 = {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"}
LLAMA = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
GEMMA = {"bos": "<bos>", "eos": "<eos>", "unk": "<unk>", "pad": "<pad>"}


class Family(NamedTuple):
    """What one of transformers' classes of tokenizer reads, and assumes where its settings say nothing."""

    files: tuple[str, ...]
    specials: Mapping[str, str]
    #: The roles of the special tokens before a text, between a pair, and after.
    before: tuple[str, ...] = ()
    between: tuple[str, ...] = ()
    after: tuple[str, ...] = ()


MERGES = ("vocab.json", "merges.txt")
LIKE_BERT, LIKE_ROBERTA = (("cls",), ("sep",), ("sep",)), (("cls",), ("sep", "sep"), ("sep",))
#: By the start of the tokenizer's class, or the model's type.
FAMILIES = {
    **dict.fromkeys(("bert", "distilbert", "electra", "mobilebert"), Family(("vocab.txt",), BERT, *LIKE_BERT)),
    **dict.fromkeys(("roberta", "bart"), Family(MERGES, ROBERTA, *LIKE_ROBERTA)),
    **dict.fromkeys(("gpt2", "qwen2", "qwen3"), Family(MERGES, GPT2)),
    **dict.fromkeys(("t5", "mt5"), Family(("spiece.model",), T5, (), ("eos",), ("eos",))),
    **dict.fromkeys(("llama", "mistral", "phi3"), Family(("tokenizer.model",), LLAMA)),
    **dict.fromkeys(("gemma", "gemma2", "gemma3text"), Family(("tokenizer.model",), GEMMA)),
    "mpnet": Family(("vocab.txt",), ROBERTA | {"unk": "[UNK]"}, *LIKE_ROBERTA),
    "xlmroberta": Family(("sentencepiece.bpe.model",), ROBERTA, *LIKE_ROBERTA),
    "debertav2": Family(("spm.model",), BERT, *LIKE_BERT),
    "marian": Family(("source.spm", "target.spm", "vocab.json"), T5, after=("eos",)),
}
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MOST_SENTINELS = 100_000
LANGUAGE_CODE = re.compile(">>.+<<")  # which tells a Marian model what to translate into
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


def _tokens_in_order(
    name: str, model: SentencePieceModel, files: Mapping[str, bytes], own: Mapping[str, Any], specials: list[str]
) -> list[str]:
    """Return the tokens by their ids. Each class of tokenizer numbers a SentencePiece model's pieces in its own way."""
    if name == "marian":
        ids = json.loads(files["vocab.json"])
        if own.get("separate_vocabs") or sorted(ids.values()) != list(range(len(ids))):
            raise ValueError("vocab.json does not number all tokens of both languages in a row")
        return sorted(ids, key=ids.get)
    tokens = model.pieces
    if name == "xlmroberta":
        tokens = ["<s>", "<pad>", "</s>", "<unk>", *tokens[3:]]
    elif name in ("t5", "mt5"):
        tokens = [*tokens, *reversed(_sentinels(own))]
    known = {*tokens, *(entry["content"] for entry in (own.get("added_tokens_decoder") or {}).values())}
    known |= json.loads(files.get("added_tokens.json", "{}")).keys()
    return [*tokens, *(token for token in dict.fromkeys(specials) if token not in known)]


def _sentinels(own: Mapping[str, Any]) -> list[str]:
    """Return the tokens that stand for spans in T5's pretraining."""
    return [f"<extra_id_{number}>" for number in range(min(own.get("extra_ids", 100), MOST_SENTINELS))]


def _pieces(
    name: str, files: Mapping[str, bytes], own: Mapping[str, Any], spelled: Mapping[str, str]
) -> tuple[dict[str, Any], dict[str, int], list[dict[str, Any]]]:
    """Return the parts of a tokenizer for a SentencePiece model, its ids, and the tokens that it never splits."""
    model = SentencePieceModel(files[FAMILIES[name].files[0]])
    tokens = _tokens_in_order(name, model, files, own, list(spelled.values()))
    special = [*spelled.values(), *model.pieces_of_type("CONTROL"), *(_sentinels(own) if name in ("t5", "mt5") else ())]
    if not model.adds_space or own.get("add_prefix_space") is False:
        space_scheme = "never"
    else:
        space_scheme = "always" if model.is_unigram or own.get("legacy") else "first"
    parts = model.tokenizer_parts(tokens, special, spelled["unk"], space_scheme)
    if own.get("do_lower_case"):
        parts = _with_lower_case(parts)
    if own.get("split_by_punct"):
        steps = [{"type": "Punctuation", "behavior": "Isolated"}, parts["pre_tokenizer"]]
        parts["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    whole = [] if model.is_unigram else list(model.pieces_of_type("USER_DEFINED"))
    whole += [token for token in tokens if name == "marian" and LANGUAGE_CODE.fullmatch(token)]
    added = [{"content": token, "special": token in special} for token in (*whole, *special)]
    return parts, {token: number for number, token in enumerate(tokens)}, added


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
            entries[content] = {"special": True} | entry | {"id": added.get(content, ids.get(content))}
    for number, entry in (own.get("added_tokens_decoder") or {}).items():
        entries[entry["content"]] = entry | {"id": int(number)}
    ids |= {content: entry["id"] for content, entry in entries.items()}
    found = [
        {"id": entry["id"], "content": name} | {flag: bool(entry.get(flag)) for flag in FLAGS}
        for name, entry in entries.items()
    ]
    return sorted(found, key=lambda entry: entry["id"])


def _text(content: bytes) -> str:
    return content.decode("utf-8-sig").replace("\r\n", "\n")


def _frame(family: Family, own: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """Return the roles of the tokens before, between and after texts. Only a decoder's settings can change them."""
    if family.after:
        return [family.before, family.between, family.after]
    before, after = ((role,) if own.get(f"add_{role}_token") else () for role in ("bos", "eos"))
    return [before, (*after, *before), after]


def tokenizer_from(files: Mapping[str, bytes], own: Mapping[str, Any], model_type: str) -> str:
    """Return a tokenizer.json that gives the same ids as transformers' class for those files.

    `own` holds the tokenizer's settings.
    """
    named = str(own.get("tokenizer_class") or model_type)
    name = re.sub("[-_]|(tokenizer)?(fast)?$", "", named.lower())
    if name not in FAMILIES or not files.keys() >= set(FAMILIES[name].files):
        raise InputError(
            f"Benday cannot make a tokenizer for {named} of {', '.join(sorted(files))}. Put tokenizer.json beside the "
            f"model, or give {option('tokenizer', 'hf://OWNER/REPO')}."
        )
    family = FAMILIES[name]
    usual: dict[str, Any] = dict(family.specials)
    if usual.get("mask") == "<mask>":  # it takes the space before it, as a word does
        usual["mask"] = {"content": "<mask>", "lstrip": True}
    given = {role: own.get(f"{role}_token") for role in ROBERTA}
    roles = usual | {role: token for role, token in given.items() if token and token != family.specials.get(role)}
    spelled = {role: token["content"] if isinstance(token, dict) else token for role, token in roles.items()}
    whole_tokens: list[dict[str, Any]] = []
    if "vocab.txt" in family.files:
        ids = {word: number for number, word in enumerate(_text(files["vocab.txt"]).removesuffix("\n").split("\n"))}
        parts = _word_pieces(dict(ids), own, spelled["unk"])
    elif "merges.txt" in family.files:
        ids = json.loads(files["vocab.json"])
        parts = _byte_pairs(dict(ids), _text(files["merges.txt"]), own, name.startswith("qwen"))
    else:
        parts, ids, whole_tokens = _pieces(name, files, own, spelled)
    specials = [*roles.values(), *(own.get("additional_special_tokens") or ())]
    specials = [token | {"special": True} if isinstance(token, dict) else token for token in specials]
    added = json.loads(files.get("added_tokens.json", "{}"))
    parts["added_tokens"] = _added_tokens(own, [*whole_tokens, *specials], added, ids)
    before, between, after = ([spelled[role] for role in side] for side in _frame(family, own))
    if before or after:
        parts["post_processor"] = _template(before, between, after, ids)
    return json.dumps({"version": "1.0", **parts})


def for_targets(description: str, sentencepiece_model: bytes) -> str:
    """Return a tokenizer.json with the same ids as that one, which splits text as the SentencePiece model does."""
    parts = json.loads(description)
    tokens = [token for token, _ in parts["model"]["vocab"]]
    special = [token["content"] for token in parts["added_tokens"]]
    model = SentencePieceModel(sentencepiece_model)
    unknown, space_scheme = tokens[parts["model"]["unk_id"]], "always" if model.adds_space else "never"
    return json.dumps(parts | model.tokenizer_parts(tokens, special, unknown, space_scheme))


def _with_lower_case(parts: dict[str, Any]) -> dict[str, Any]:
    steps = [{"type": "Lowercase"}, *filter(None, [parts.get("normalizer")])]
    return parts | {"normalizer": {"type": "Sequence", "normalizers": steps}}


def lowering_case(description: str) -> str:
    """Return that tokenizer.json with a first step that puts every text in lower case."""
    return json.dumps(_with_lower_case(json.loads(description)))
