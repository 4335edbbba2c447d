"""From a tokenizer.json to the vocabulary of a GGUF file, for which llama.cpp gives the same tokens."""

import re
from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import Any

from benday.base.errors import ModelError
from benday.formats.gguf.pre_tokenizers import name_of_pre_tokenizer
from benday.formats.sentencepiece_models import PREPEND_SPACE, REPLACE_SPACES, SPACE

#: llama.cpp stops at a token with one of these spellings, whatever a file says.
END_SPELLINGS = (
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
)
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")

Parts = Mapping[str, Any]  # the content of a tokenizer.json


class TokenType(IntEnum):
    """The values of tokenizer.ggml.token_type."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def unlike_tokenizer(difference: str) -> ModelError:
    """Return the error for a tokenizer that llama.cpp cannot follow."""
    return ModelError(
        f"The model's tokenizer {difference}, so llama.cpp would give other tokens for a GGUF file of it. Write the "
        "format 'transformers'."
    )


def vocabulary_metadata(parts: Parts, added_tokens: Mapping[int, str], size: int, chat: str | None) -> dict[str, Any]:
    """Return the tokens of a model with `size` embeddings, and how llama.cpp is to split text into them.

    `added_tokens` has their spellings by id. `chat` is a conversation as the model gets it, if it gets any.
    """
    model = parts["model"]
    if model.get("type", "BPE") != "BPE" or "merges" not in model:
        raise unlike_tokenizer(f"is of the type {model.get('type')} and not BPE")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise unlike_tokenizer(f"has {key} = {model[key]!r}")
    for token in parts.get("added_tokens", ()):
        for flag in ("lstrip", "rstrip", "single_word"):
            if token.get(flag):
                raise unlike_tokenizer(f"has {flag} on its token {token['content']!r}")

    merges = [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in model["merges"]]
    spellings = {number: token for token, number in model["vocab"].items()} | dict(added_tokens)
    tokens = [spellings.get(number, f"[PAD{number}]") for number in range(size)]
    types = dict.fromkeys(model["vocab"], TokenType.NORMAL)
    for token in parts.get("added_tokens", ()):
        types[token["content"]] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED

    if model.get("byte_fallback") and "ByteLevel" not in (step["type"] for step in _steps(parts.get("pre_tokenizer"))):
        metadata = {
            "model": "llama",
            "pre": "default",
            "add_space_prefix": _adds_space_prefix(parts, chat),
            "scores": _scores(tokens, merges, types),
        }
        types |= _sentencepiece_types(types, merges, model.get("unk_token"))
    else:
        metadata = {"model": "gpt2", "pre": _byte_level_name(parts), "merges": [" ".join(merge) for merge in merges]}
    metadata |= {"tokens": tokens, "token_type": [int(types.get(token, TokenType.UNUSED)) for token in tokens]}
    metadata["clean_spaces"] = False
    if metadata.get("merges") == []:
        raise unlike_tokenizer("has no merges, which llama.cpp cannot do without")
    return {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}


def _steps(description: Parts | None) -> Iterator[Parts]:
    """Yield the steps of a normalizer or a pre-tokenizer."""
    if description and description["type"] == "Sequence":
        for step in description.get("normalizers") or description.get("pretokenizers") or ():
            yield from _steps(step)
    elif description:
        yield description


def _byte_level_name(parts: Parts) -> str:
    """Return llama.cpp's name for the way in which a byte-level tokenizer splits text."""
    for step in _steps(parts.get("normalizer")):
        if step["type"] != "NFC":  # llama.cpp has none, but text from a keyboard is in that form already
            raise unlike_tokenizer(f"has the normalizer {step['type']}")
    name = name_of_pre_tokenizer(list(_steps(parts.get("pre_tokenizer"))), bool(parts["model"].get("ignore_merges")))
    if name is None:
        raise unlike_tokenizer("has a pre-tokenizer that is none of those which Benday knows llama.cpp to have")
    return name


def _space_scheme(parts: Parts) -> str:
    """Return where a SentencePiece tokenizer puts a space before text: "legacy", or one of Metaspace's schemes."""
    normalizers, splitters = list(_steps(parts.get("normalizer"))), list(_steps(parts.get("pre_tokenizer")))
    if REPLACE_SPACES in normalizers:  # which leaves no space to split at
        splitters = [step for step in splitters if step.get("pattern") != {"String": " "} or step.get("invert")]
    if not splitters and normalizers in ([REPLACE_SPACES], [PREPEND_SPACE, REPLACE_SPACES]):
        return "legacy" if PREPEND_SPACE in normalizers else "never"
    if not normalizers and len(splitters) == 1:
        (step,) = splitters
        if (step["type"], step.get("replacement"), step.get("split")) == ("Metaspace", SPACE, False):
            return str(step.get("prepend_scheme", "always"))
    raise unlike_tokenizer("has a normalizer or pre-tokenizer that is not SentencePiece's")


def _adds_space_prefix(parts: Parts, chat: str | None) -> bool:
    """Return whether llama.cpp is to put a space before text. It does so after each added token too, or nowhere."""
    scheme = _space_scheme(parts)
    if chat is None or scheme == "never":
        return scheme != "never"
    markers = [token for token in parts.get("added_tokens", ()) if token["content"] in chat]
    for token in markers:
        if scheme == "legacy" and token.get("normalized"):
            raise unlike_tokenizer(f"finds its token {token['content']!r} only after a space")
    longest_first = sorted((token["content"] for token in markers), key=len, reverse=True)
    gets_space = set()
    for position, text in enumerate(re.split("|".join(map(re.escape, longest_first)) or "(?!)", chat)):
        is_due = scheme == "always" or position == 0
        if text:
            gets_space.add(scheme == "legacy" or (is_due and not text.startswith(" ")))
    if len(gets_space) > 1:
        raise unlike_tokenizer("puts a space before some parts of a chat and not before others")
    return True in gets_space


def _scores(tokens: list[str], merges: list[tuple[str, ...]], types: Mapping[str, TokenType]) -> list[float]:
    """Return scores that rank the tokens as the merges do.

    llama.cpp joins any two neighbours that make a token, so the merges must list each way to make one.
    """
    ordinary, listed = {token for token, type in types.items() if type is TokenType.NORMAL}, set(merges)
    for token in tokens:
        for cut in range(1, len(token) if token in ordinary else 0):
            left, right = token[:cut], token[cut:]
            if left in ordinary and right in ordinary and (left, right) not in listed:
                raise unlike_tokenizer(f"does not merge {left!r} and {right!r}, as SentencePiece would")
    ranks = {token: rank for rank, token in enumerate(dict.fromkeys(map("".join, merges)))}
    return [-float(ranks.get(token, len(ranks))) for token in tokens]


def _sentencepiece_types(
    types: Mapping[str, TokenType], merges: list[tuple[str, ...]], unknown: str | None
) -> dict[str, TokenType]:
    """Return the types that only a SentencePiece vocabulary gives to its tokens."""
    changed = {token: TokenType.BYTE for token in types if BYTE_TOKEN.fullmatch(token)}
    for token in map("".join, merges):
        # Gemma lists its runs of spaces as added tokens, which llama.cpp would print as they are spelled.
        if types.get(token) is TokenType.USER_DEFINED and not token.strip(SPACE):
            changed[token] = TokenType.NORMAL
    if unknown is not None and types.get(unknown) is TokenType.CONTROL:
        changed[unknown] = TokenType.UNKNOWN
    return changed
