"""Which characters of a text each of its tokens stands for. Version 1 of the `tokenizers` library does not tell.

The tokens are decoded and matched against the text, ignoring what a normalizer may change: case, accents, white space
and the form of a character.
"""

import unicodedata
from collections.abc import Sequence
from functools import cache

import numpy as np

from benday.data.processors.tokenizer import UNFINISHED, Tokenizer
from benday.ir.types import INT32, Array

#: After tokens that spell nothing, such as an unknown word, the next is looked for within so many characters of each.
LONGEST_GAP = 200
MOST_FRAGMENTS = 16


@cache
def _essence_of(character: str) -> str:
    parts = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    return "".join(part for part in parts if unicodedata.category(part)[0] not in "MZC" and part != UNFINISHED)


def _essence(text: str) -> str:
    return "".join(map(_essence_of, text))


class OffsetFinder:
    """Call it with a text and its ids, for a row with the first character and the end of each token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._lead = tokenizer, tokenizer.ids_of(["a"])[0]
        self._spellings: dict[tuple[int, ...], str] = {}

    def _spelling(self, ids: tuple[int, ...]) -> str:
        """Decode tokens as they read inside a text. At its start, a word's later piece would keep its ##."""
        if ids not in self._spellings:
            before = self._tokenizer.text_of(self._lead)
            self._spellings[ids] = self._tokenizer.text_of([*self._lead, *ids])[len(before) :]
        return self._spellings[ids]

    def _matched(self, essence: str, begins_word: Array, ids: Sequence[int]) -> Array:
        """Return each token's start and end in the text's essence."""
        spans = np.zeros((len(ids), 2), INT32)
        position = first = unmatched = 0  # tokens from `unmatched` on have no span yet
        for end in range(1, len(ids) + 1):
            spelling = self._spelling(tuple(ids[first:end]))
            if spelling.endswith(UNFINISHED) and end - first < MOST_FRAGMENTS:
                continue
            piece, gaps = _essence(spelling), first - unmatched
            limit = position + LONGEST_GAP * (gaps + 1) + len(piece)
            found = essence.find(piece, position + bool(gaps), limit)
            while gaps and spelling.startswith(" ") and piece and found >= 0 and not begins_word[found]:
                found = essence.find(piece, found + 1, limit)  # that was still a part of the unknown word
            if spelling and found >= 0 and (piece or not gaps):
                spans[unmatched:first], spans[first:end] = (position, found), (found, found + len(piece))
                position, unmatched = found + len(piece), end
            first = end
        spans[unmatched:] = position, len(essence)
        return spans

    def __call__(self, text: str, ids: Sequence[int]) -> Array:
        sizes = [len(_essence_of(character)) for character in text]
        starts = np.append(np.repeat(np.arange(len(text)), sizes), len(text))
        ends = np.arange(1, len(text) + 1)
        for place in reversed(range(len(text) - 1)):  # an accent goes with the character before it
            if unicodedata.category(text[place + 1])[0] == "M":
                ends[place] = ends[place + 1]
        ends = np.append(0, np.repeat(ends, sizes))
        is_cased = np.array([False, *(character.lower() != character.upper() for character in text)])
        spans = self._matched(_essence(text), np.repeat(~(is_cased[:-1] & is_cased[1:]), sizes), ids)
        last = ends[spans[:, 1]]
        return np.column_stack([np.minimum(starts[spans[:, 0]], last), last]).astype(INT32)
