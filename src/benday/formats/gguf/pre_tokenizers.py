"""The ways of splitting text before byte-level BPE, as llama.cpp names them and as a tokenizer.json spells them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT = r"\p{N}"
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
WORD_START = r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED_WORDS = (f"{WORD_START}{UPPER}*{LOWER}+", f"{WORD_START}{UPPER}+{LOWER}*")
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
SYMBOLS, SYMBOLS_WITH_SLASH = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
QWEN2_WORDS = "|".join([CONTRACTION, WORD_START + r"\p{L}+", DIGIT, SYMBOLS, SPACES])
QWEN35_WORDS = "|".join([CONTRACTION, WORD_START + r"[\p{L}\p{M}]+", DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", SPACES])
LLAMA3_WORDS = "|".join([CONTRACTION, WORD_START + r"\p{L}+", DIGIT + "{1,3}", SYMBOLS, SPACES])
TEKKEN_WORDS = "|".join([*CASED_WORDS, DIGIT, SYMBOLS_WITH_SLASH, SPACES])
GPT4O_WORDS = "|".join(
    [*(f"{word}{CONTRACTION}?" for word in CASED_WORDS), DIGIT + "{1,3}", SYMBOLS_WITH_SLASH, SPACES]
)


@dataclass(frozen=True)
class PreTokenizer:
    """What llama.cpp does for one value of tokenizer.ggml.pre."""

    patterns: tuple[str, ...]  # each splits the pieces that the one before has left
    ignores_merges: bool = False  # a piece that is in the vocabulary is one token, whatever the merges say
    adds_bos: bool = False  # where the file does not say
    aliases: tuple[str, ...] = ()  # further names for the same

    def description(self) -> dict[str, Any]:
        """Return the `pre_tokenizer` of a tokenizer.json."""
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in self.patterns
        ]
        as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
        return {"type": "Sequence", "pretokenizers": [*splits, as_bytes]}


PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer((GPT2_WORDS,), aliases=("phi-2", "mpt", "olmo", "jais")),
    "smollm": PreTokenizer((DIGIT, GPT2_WORDS), aliases=("starcoder", "refact", "command-r", "codeshell", "exaone")),
    "qwen2": PreTokenizer((QWEN2_WORDS,), aliases=("deepseek-r1-qwen", "stablelm2", "megrez")),
    "qwen35": PreTokenizer((QWEN35_WORDS,)),
    "llama-bpe": PreTokenizer(
        (LLAMA3_WORDS,), ignores_merges=True, adds_bos=True, aliases=("llama3", "llama-v3", "lfm2")
    ),
    "dbrx": PreTokenizer((LLAMA3_WORDS,), aliases=("smaug-bpe",)),
    "tekken": PreTokenizer((TEKKEN_WORDS,), ignores_merges=True, adds_bos=True),
    "gpt-4o": PreTokenizer((GPT4O_WORDS,), aliases=("llama4",)),
}


def pre_tokenizer_named(name: str) -> PreTokenizer | None:
    """Return what llama.cpp does for that tokenizer.ggml.pre, or None if Benday does not know."""
    return next((known for own, known in PRE_TOKENIZERS.items() if name in (own, *known.aliases)), None)


def name_of_pre_tokenizer(steps: Sequence[Mapping[str, Any]], ignores_merges: bool) -> str | None:
    """Return llama.cpp's name for the steps of a tokenizer.json's `pre_tokenizer`, or None if it has no such."""
    patterns = _patterns_in(steps)
    for name, known in PRE_TOKENIZERS.items():
        if known.patterns == patterns and known.ignores_merges == ignores_merges:
            return name
    return None


def _patterns_in(steps: Sequence[Mapping[str, Any]]) -> tuple[str, ...] | None:
    """Return the patterns at which a byte-level pre-tokenizer splits, or None if it does anything else."""
    if not steps or steps[-1]["type"] != "ByteLevel" or steps[-1].get("add_prefix_space", True):
        return None
    patterns = []
    for step in steps[:-1]:
        pattern, behavior = step.get("pattern", {}).get("Regex"), (step.get("behavior"), step.get("invert"))
        if step["type"] == "Digits" and step.get("individual_digits"):
            patterns.append(DIGIT)
        elif step["type"] == "Split" and behavior == ("Isolated", False):
            patterns.append(pattern)
        elif step["type"] == "Split" and behavior == ("Removed", True) and pattern != DIGIT:
            patterns.append(pattern)  # it keeps only the matches, and the other patterns match all of any text
        else:
            return None
    if steps[-1].get("use_regex", True):
        patterns.append(GPT2_WORDS)
    return tuple(patterns)
