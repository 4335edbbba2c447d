"""From text to token ids."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from benday.base.errors import InputError
from benday.base.extras import import_extra
from benday.ir.types import INT32, Array

#: The tokenizer's results are large, so it is given this many texts, or one of about this many characters, at a time.
TEXTS_AT_ONCE, PASSAGE = 1024, 20_000
SPELLINGS = {
    "pad": ("[PAD]", "<pad>", "<|pad|>"),
    "mask": ("[MASK]", "<mask>"),
    "end": ("<|endoftext|>", "</s>", "<|end_of_text|>", "<eos>"),
}


@dataclass
class TextSettings:
    tokenizer: str  # the content of a tokenizer.json
    max_length: int
    column: str | None = None

    @cached_property
    def _tokenizer(self) -> Any:
        tokenizers = import_extra("tokenizers", "text", "Reading text", below_version=1)
        try:
            tokenizer = tokenizers.Tokenizer.from_str(self.tokenizer)
        except Exception as error:  # it raises nothing narrower
            raise InputError(f"The tokenizer cannot be read: {error}. Give a tokenizer.json as --tokenizer.") from error
        tokenizer.no_padding()
        return tokenizer

    def special(self, role: str) -> int | None:
        return next((int(n) for each in SPELLINGS[role] if (n := self._tokenizer.token_to_id(each)) is not None), None)

    @cached_property
    def special_ids(self) -> list[int]:
        return [number for number, token in self._tokenizer.get_added_tokens_decoder().items() if token.special]

    @property
    def vocabulary_size(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    def spelled(self, token: int) -> str:
        return str(self._tokenizer.decode([token], skip_special_tokens=False))

    def _encoded(self, texts: Sequence[str], with_specials: bool) -> list[Any]:
        try:
            return list(self._tokenizer.encode_batch(texts, add_special_tokens=with_specials))
        except Exception as error:  # it raises nothing narrower
            raise InputError(f"The tokenizer fails on this text: {error}. Check that it fits the model.") from error

    def rows(self, texts: Sequence[str], keep_end: bool = False) -> tuple[list[Array], int]:
        """A row of ids for each text, and how many were cut off."""
        self._tokenizer.enable_truncation(self.max_length, direction="left" if keep_end else "right")
        rows, cut = [], 0
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            for encoding in self._encoded(texts[start : start + TEXTS_AT_ONCE], with_specials=True):
                rows.append(np.array(encoding.ids, INT32))
                cut += bool(encoding.overflowing)
        return rows, cut

    def blocks(self, text: str) -> list[Array]:
        """A running text, cut into rows of the longest length. Each has the special tokens that any text gets."""
        self._tokenizer.no_truncation()
        passages = re.findall(rf"(?s).{{1,{PASSAGE}}}\S{{0,200}}", text)  # each ends with a word
        ids = np.concatenate([np.array(self._encoded([each], False)[0].ids, INT32) for each in passages or [""]])
        frame = self._encoded([passages[0] if passages else ""], with_specials=True)[0]
        own = [place for place, sequence in enumerate(frame.sequence_ids) if sequence is not None] or [0]
        before, after = frame.ids[: own[0]], frame.ids[own[-1] + 1 :]
        length = max(self.max_length - len(before) - len(after), 1)
        pieces = (ids[start : start + length] for start in range(0, len(ids) - 1, length))
        return [np.array([*before, *piece, *after], INT32) for piece in pieces]
