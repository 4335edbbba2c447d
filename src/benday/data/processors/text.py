"""From text to token ids."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from benday.base.errors import InputError
from benday.data.processors.tokenizer import Frame, Tokenizer
from benday.ir.types import INT32, Array

#: The tokenizer's results take a hundred times the memory of a text, so it gets about this many characters at a time.
CHARACTERS_AT_ONCE, PASSAGE = 50_000, 20_000
LONGEST_WORD = 200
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


def _passages(pieces: Iterable[str]) -> Iterator[str]:
    """Cut a long text, which comes in pieces of any size, into parts that each end with a word."""
    passage, rest = re.compile(rf"(?s).{{1,{PASSAGE}}}\S{{0,{LONGEST_WORD}}}"), ""
    for piece in pieces:
        text, start = rest + piece, 0
        while len(text) - start >= PASSAGE + LONGEST_WORD and (found := passage.match(text, start)):
            yield found[0]
            start = found.end()
        rest = text[start:]
    yield from passage.findall(rest)


@dataclass
class TextSettings:
    """A tokenizer with its length limit, special tokens and padding side. It turns texts into rows of ids."""

    tokenizer: str  # the content of a tokenizer.json
    max_length: int
    column: str | None = None
    second_column: str | None = None  # of a pair
    #: The id for each role of `SPELLINGS`. Older models have none, and were tuned with the first of those spellings.
    #: A model that was tuned for seq2seq also has its decoder's "start".
    specials: dict[str, int | None] = field(default_factory=dict)
    pads_left: bool = False
    cuts_left: bool = False
    chat: dict[str, Any] | None = None  # the fields of its `ChatTemplate`, if it was tuned with one
    target_tokenizer: str | None = None  # with the same ids, if a translation's targets are split in another way

    def for_targets(self) -> "TextSettings":
        return replace(self, tokenizer=self.target_tokenizer) if self.target_tokenizer else self

    def following(self, own: Mapping[str, Any], model: Mapping[str, Any]) -> "TextSettings":
        """Return a copy that follows the tokenizer's `own` config and the model's.

        For padding the model's id wins, since models look for their own.
        """
        size, padding = self.vocabulary_size, self.loaded.padding

        def token_for(role: str) -> int | None:
            name = own.get(FILE_NAMES[role])
            name = name.get("content") if isinstance(name, dict) else name
            if (named := None if name is None else self.loaded.id_of(str(name))) is None and name:
                raise InputError(f"The tokenizer lacks {name!r}, its {FILE_NAMES[role]}. Give the model's own files.")
            numbered = model.get(f"{FILE_NAMES[role]}_id")
            numbered = numbered[0] if isinstance(numbered, list) and numbered else numbered
            said = [numbered, named, padding.get("pad_id")] if role == "pad" else [named, numbered]
            spelled = [self.loaded.id_of(spelling) for spelling in SPELLINGS[role]]
            spelled.sort(key=lambda token: token not in self.special_ids)
            found = (token for token in (*said, *spelled) if isinstance(token, int) and 0 <= token < size)
            return next(found, None)

        specials = {role: token_for(role) for role in SPELLINGS}
        specials["pad"] = specials["end"] if specials["pad"] is None else specials["pad"]
        side = own.get("padding_side") or padding.get("direction", "")
        is_cut_left = own.get("truncation_side") == "left"
        return replace(self, specials=specials, pads_left=str(side).lower() == "left", cuts_left=is_cut_left)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the loaded tokenizer out of a pickle or a copy. It is built again when it is needed."""
        return {name: value for name, value in vars(self).items() if name != "loaded"}

    @cached_property
    def loaded(self) -> Tokenizer:
        return Tokenizer(self.tokenizer)

    def types_of(self, ids: Array) -> Array:
        """Return each token's type, as the tokenizer's template assigns them for a single text."""
        types = np.full_like(ids, self.loaded.frame.body_type)
        for token, type in self.loaded.frame.other_types.items():
            types[ids == token] = type
        return types

    def special(self, role: str) -> int | None:
        if self.specials:
            return self.specials.get(role)

        return next((int(n) for spelling in SPELLINGS[role] if (n := self.loaded.id_of(spelling)) is not None), None)

    @property
    def special_ids(self) -> list[int]:
        return self.loaded.special_ids

    @property
    def vocabulary_size(self) -> int:
        return self.loaded.size

    def ids_of(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's ids, with no truncation and no special token added."""
        return list(self.each_ids_of(texts))

    def each_ids_of(self, texts: Iterable[str]) -> Iterator[list[int]]:
        return (ids for group in _groups(texts) for ids in self.loaded.ids_of(group))

    @property
    def frame(self) -> Frame:
        return self.loaded.frame

    def spelled(self, token: int) -> str:
        return self.loaded.spelled(token)

    @property
    def _text_capacity(self) -> int:
        """How many of a text's own tokens fit into a row, beside the special ones."""
        frame = self.loaded.frame
        return max(self.max_length - len(frame.before) - len(frame.after), 1)

    def _framed(self, ids: Iterable[int]) -> Array:
        return np.array([*self.loaded.frame.before, *ids, *self.loaded.frame.after], INT32)

    def _enough_of(self, text: str, keep_end: bool) -> str:
        """Return a part of the text that fills two rows.

        The cut is then too far from the first row to change any of its tokens.
        """
        size = CHARACTERS_PER_TOKEN * self.max_length
        while size < len(text):
            if (
                len(self.loaded.ids_of([part := text[-size:] if keep_end else text[:size]])[0])
                > 2 * self._text_capacity
            ):
                return part
            size *= 2
        return text

    def leading_ids(self, text: str, after: str = "") -> list[int]:
        """Return the ids of a text that follows another. Of a long one, it returns only more than fill a row."""
        size = CHARACTERS_PER_TOKEN * self.max_length
        while True:
            ids = self.loaded.ids_after(after, text[:size])
            if size >= len(text) or len(ids) > 2 * self.max_length:
                return ids
            size *= 2

    def unframed(self, ids: list[int]) -> list[int]:
        """Remove the tokens that the tokenizer puts around each text, where the text already spells them."""
        before, after = self.frame.before, self.frame.after
        if ids[: len(before)] == before:
            ids = ids[len(before) :]
        if after and ids[-len(after) :] == after:
            ids = ids[: -len(after)]
        return ids

    def rows(self, texts: Sequence[str], keep_end: bool = False, frame_once: bool = False) -> tuple[list[Array], int]:
        """Return a row of ids for each text, and how many were cut off.

        With `frame_once`, a text that spells the tokenizer's first or last token does not get that token twice.
        """
        keep_end, capacity = keep_end or self.cuts_left, self._text_capacity
        rows, cut = [], 0
        for group in _groups(self._enough_of(text, keep_end) for text in texts):
            for own in self.loaded.ids_of(group):
                ids = self.unframed(own) if frame_once else own
                rows.append(self._framed(ids[-capacity:] if keep_end else ids[:capacity]))
                cut += len(ids) > capacity
        return rows, cut

    def pair_rows(self, firsts: Sequence[str], seconds: Sequence[str]) -> tuple[list[Array], list[int], int]:
        """Return a row of ids for each pair, how many tokens each first text has kept, and how many pairs were cut off.

        The longer text of a pair is cut first.
        """
        frame, rows, kept, cut = self.loaded.pair_frame, [], [], 0
        capacity = max(self.max_length - sum(map(len, frame.ids)), 2)
        sides = (self.each_ids_of(self._enough_of(text, self.cuts_left) for text in side) for side in (firsts, seconds))
        for row, (first, second) in enumerate(zip(*sides, strict=True)):
            half = capacity // 2
            if capacity % 2 and min(len(first), len(second)) > half:  # the odd token goes to the longer text
                half += self._token_count(firsts[row], first) > self._token_count(seconds[row], second)
            own = min(len(first), max(half, capacity - len(second)))
            other = min(len(second), capacity - own)
            parts = (ids[len(ids) - n :] if self.cuts_left else ids[:n] for ids, n in ((first, own), (second, other)))
            rows.append(np.array(frame.filled(*parts), INT32))
            kept.append(own)
            cut += len(first) + len(second) > capacity
        return rows, kept, cut

    def _token_count(self, text: str, ids: list[int]) -> int:
        """Count the tokens of the whole text, of which `ids` may be those of only a part."""
        return len(ids) if len(ids) <= 2 * self._text_capacity else sum(map(len, self._passage_ids([text])))

    def _passage_ids(self, pieces: Iterable[str]) -> Iterator[list[int]]:
        previous = ""
        for passage in _passages(pieces):
            yield self.loaded.ids_after(previous, passage)
            previous = passage

    @cached_property
    def _space(self) -> str:
        """What a word needs before it, to get the tokens that it has inside a sentence."""
        joined, first, second = self.loaded.ids_of(["a a", "a", " a"])
        return " " if joined != first * 2 and joined == first + second else ""

    def word_rows(self, words: Sequence[str]) -> Iterator[tuple[Array, list[int]]]:
        """Yield rows that hold all the words between them, each with the positions at which its words start."""
        ids, starts, lead = list[int](), list[int](), len(self.loaded.frame.before)
        for pieces in self.ids_of([self._space + word for word in words]):
            pieces = pieces[: self._text_capacity] or [self.special("pad") or 0]  # an invisible word needs a place too
            if len(ids) + len(pieces) > self._text_capacity:
                yield self._framed(ids), starts
                ids, starts = [], []
            starts.append(lead + len(ids))
            ids += pieces
        if starts:
            yield self._framed(ids), starts

    def pair_types(self, length: int, first: int) -> list[int]:
        return self.loaded.pair_frame.types_for(length, first)

    def blocks(self, pieces: Iterable[str]) -> Iterator[Array]:
        """Cut a running text into rows of the longest length. Each has the special tokens that any text gets."""
        capacity, rest = self._text_capacity, list[int]()
        for passage_ids in self._passage_ids(pieces):
            ids, start = rest + passage_ids, 0
            while len(ids) - start > capacity:
                yield self._framed(self.unframed(ids[start : start + capacity]))
                start += capacity
            rest = ids[start:]
        if len(rest) > 1:  # a single token has nothing to predict
            yield self._framed(self.unframed(rest))
