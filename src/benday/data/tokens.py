"""From text to token ids."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from benday.base.errors import InputError
from benday.base.extras import import_extra
from benday.ir.types import INT32, Array

#: The tokenizer's results take a hundred times the room of a text, so it is given about this many characters at a time.
CHARACTERS_AT_ONCE, PASSAGE = 50_000, 20_000
CHARACTERS_PER_TOKEN = 16  # a first guess, on the high side
#: What transformers' files call each role.
FILE_NAMES = {"pad": "pad_token", "mask": "mask_token", "end": "eos_token"}
#: For a role that no file names.
SPELLINGS = {
    "pad": ("[PAD]", "<pad>", "<|pad|>"),
    "mask": ("[MASK]", "<mask>"),
    "end": ("<|endoftext|>", "</s>", "<|end_of_text|>", "<eos>"),
}


def _groups(texts: Iterable[str]) -> Iterator[list[str]]:
    group, size = [], 0
    for text in texts:
        group.append(text)
        if (size := size + len(text) + CHARACTERS_PER_TOKEN) > CHARACTERS_AT_ONCE:
            yield group
            group, size = [], 0
    yield group


@dataclass
class TextSettings:
    tokenizer: str  # the content of a tokenizer.json
    max_length: int
    column: str | None = None
    #: The id for each role of `SPELLINGS`. Older models have none, and were tuned with the first of those spellings.
    specials: dict[str, int | None] = field(default_factory=dict)
    pads_left: bool = False
    cuts_left: bool = False

    def following(self, own: Mapping[str, Any], model: Mapping[str, Any]) -> "TextSettings":
        """With what the tokenizer's `own` settings and the model's say. Models look for their own id of padding."""
        size, padding = self.vocabulary_size, json.loads(self.tokenizer).get("padding") or {}

        def token_for(role: str) -> int | None:
            name = own.get(FILE_NAMES[role])
            name = name.get("content") if isinstance(name, dict) else name
            if (named := None if name is None else self._tokenizer.token_to_id(str(name))) is None and name:
                raise InputError(f"The tokenizer lacks {name!r}, its {FILE_NAMES[role]}. Give the model's own files.")
            numbered = model.get(f"{FILE_NAMES[role]}_id")
            numbered = numbered[0] if isinstance(numbered, list) and numbered else numbered
            said = [numbered, named, padding.get("pad_id")] if role == "pad" else [named, numbered]
            spelled = [self._tokenizer.token_to_id(each) for each in SPELLINGS[role]]
            spelled.sort(key=lambda each: each not in self.special_ids)
            found = (each for each in (*said, *spelled) if isinstance(each, int) and 0 <= each < size)
            return next(found, None)

        specials = {role: token_for(role) for role in SPELLINGS}
        specials["pad"] = specials["end"] if specials["pad"] is None else specials["pad"]
        side = own.get("padding_side") or padding.get("direction", "")
        is_cut_left = own.get("truncation_side") == "left"
        return replace(self, specials=specials, pads_left=str(side).lower() == "left", cuts_left=is_cut_left)

    @cached_property
    def _tokenizer(self) -> Any:
        tokenizers = import_extra("tokenizers", "text", "Reading text", below_version=1)
        try:
            tokenizer = tokenizers.Tokenizer.from_str(self.tokenizer)
        except Exception as error:  # it raises nothing narrower
            raise InputError(f"The tokenizer cannot be read: {error}. Give a tokenizer.json as --tokenizer.") from error
        tokenizer.no_padding()
        return tokenizer

    def types_of(self, ids: Array) -> Array:
        """Each token's type, as the tokenizer's template gives them to one text."""
        body, by_id = self._types
        types = np.full_like(ids, body)
        for token, type in by_id.items():
            types[ids == token] = type
        return types

    @cached_property
    def _types(self) -> tuple[int, dict[int, int]]:
        frame = self._encoded([self.spelled(self.vocabulary_size // 2)], with_specials=True)[0]
        tokens = list(zip(frame.ids, frame.type_ids, frame.sequence_ids, strict=True))
        body = next((type for _, type, sequence in tokens if sequence is not None), 0)
        return body, {token: type for token, type, sequence in tokens if sequence is None and type != body}

    def special(self, role: str) -> int | None:
        if self.specials:
            return self.specials.get(role)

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

    def _enough_of(self, text: str, keep_end: bool) -> str:
        """A part that fills two rows. The cut is then too far from the first to change any of its tokens."""
        size = CHARACTERS_PER_TOKEN * self.max_length
        while size < len(text):
            if len(self._encoded([part := text[-size:] if keep_end else text[:size]], True)[0].overflowing) > 1:
                return part
            size *= 2
        return text

    def rows(self, texts: Sequence[str], keep_end: bool = False) -> tuple[list[Array], int]:
        """A row of ids for each text, and how many were cut off."""
        keep_end = keep_end or self.cuts_left

        self._tokenizer.enable_truncation(self.max_length, direction="left" if keep_end else "right")
        rows, cut = [], 0
        for group in _groups(self._enough_of(text, keep_end) for text in texts):
            for encoding in self._encoded(group, with_specials=True):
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
