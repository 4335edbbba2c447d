"""The `tokenizers` library, through the calls that its versions 0 and 1 share."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from itertools import chain, pairwise
from typing import Any

from benday.base.errors import InputError
from benday.base.options import option

#: Put into a special token's spelling, so that it is read as plain text. Unicode keeps it for a program's own use.
ESCAPE = "\ufdd0"
#: What a tokenizer makes of bytes that are not yet a whole character.
UNFINISHED = "\ufffd"
#: So much of a text decides how the next one starts.
CONTEXT_CHARACTERS = 64


@dataclass(frozen=True)
class Frame:
    """The special tokens that the template puts around one text, and the token types that it gives."""

    before: list[int]
    after: list[int]
    body_type: int
    other_types: dict[int, int]  # by id


@dataclass(frozen=True)
class PairFrame:
    """The special tokens and token types around a pair of texts.

    Each list has five entries: before, the first text, between, the second, and after.
    """

    ids: list[list[int]]  # none for the texts
    types: list[list[int]]  # one for each text

    def filled(self, first: list[int], second: list[int]) -> list[int]:
        return [*self.ids[0], *first, *self.ids[2], *second, *self.ids[4]]

    def types_for(self, length: int, first: int) -> list[int]:
        """Return the token types of a row of that `length`, whose first text has `first` tokens."""
        before, of_first, between, of_second, after = self.types
        return [*before, *of_first * first, *between, *of_second * (length - first - sum(map(len, self.ids))), *after]


def _built(parts: dict[str, Any]) -> Any:
    library = import_module("tokenizers")
    tokenizer = library.Tokenizer.from_str(json.dumps(parts | {"padding": None, "truncation": None}))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


class Tokenizer:
    """Wraps the tokenizer of a tokenizer.json. It never pads or truncates, whatever that file asks for."""

    def __init__(self, description: str) -> None:
        self._description = description
        try:
            parts = json.loads(description)
            self.padding: dict[str, Any] = parts.get("padding") or {}
            self._inner = _built(parts)
        except Exception as error:  # it raises nothing narrower
            raise InputError(
                f"The tokenizer cannot be read: {error}. Give a tokenizer.json as {option('tokenizer')}."
            ) from error
        self.size = int(self._inner.get_vocab_size())
        self.special_ids = [self.id_of(token["content"]) for token in parts.get("added_tokens", ()) if token["special"]]
        #: The spelling of each token that is matched before the text is split, by its id. The special ones are here.
        self.added_tokens: dict[int, str] = {
            self.id_of(token["content"]): token["content"] for token in parts.get("added_tokens", ())
        }

    @property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._inner.get_vocab())

    def id_of(self, token: str) -> Any:
        return self._inner.token_to_id(token)

    def spelled(self, token: int) -> str:
        return str(self._inner.decode([token], skip_special_tokens=False))

    def text_of(self, ids: Sequence[int]) -> str:
        """Decode the ids, leaving out special tokens.

        A model may have more embeddings than its tokenizer has tokens, and those ids spell nothing.
        """
        return str(self._inner.decode([token for token in ids if token < self.size], skip_special_tokens=True))

    def _encoded(self, texts: Sequence[str | tuple[str, str]], framed: bool, is_escaped: bool = False) -> list[Any]:
        try:
            tokenizer = self._unescaping if is_escaped else self._inner
            return list(tokenizer.encode_batch(texts, add_special_tokens=framed))
        except Exception as error:  # it raises nothing narrower
            raise InputError(f"The tokenizer fails on this text: {error}. Check that it fits the model.") from error

    def ids_of(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's ids, without the special tokens that the template puts around it."""
        return [encoding.ids for encoding in self._encoded(texts, framed=False)]

    @cached_property
    def _special_spellings(self) -> re.Pattern[str]:
        spellings = (self.added_tokens[token] for token in self.special_ids)
        escapable = [re.escape(spelling) for spelling in spellings if len(spelling) > 1 and spelling.strip()]
        return re.compile("|".join(escapable) or "(?!)")

    def escaped(self, text: str) -> str:
        """Return the text in a form in which `ids_after` reads the spellings of special tokens as plain text."""
        count = 1
        while count:  # one spelling may overlap another
            text, count = self._special_spellings.subn(lambda found: found[0][0] + ESCAPE + found[0][1:], text)
        return text

    @cached_property
    def _unescaping(self) -> Any:
        """The same tokenizer, which removes `ESCAPE` after it has looked for special tokens."""
        parts = json.loads(self._description)
        remove = {"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}
        own = parts.get("normalizer") or {"type": "Sequence", "normalizers": []}
        parts["normalizer"] = {"type": "Sequence", "normalizers": [remove, *own.get("normalizers", [own])]}
        for token in parts.get("added_tokens", ()):
            if token["special"]:
                token["normalized"] = False
        return _built(parts)

    def ids_after(self, before: str, text: str) -> list[int]:
        """Return the ids of `text` where it follows the finished tokens of `before`, as it does in generation.

        Tokenized alone, it might gain a leading space. Tokenized together, one token might span both texts.
        """
        context = before[-CONTEXT_CHARACTERS:]
        is_escaped = ESCAPE in context or ESCAPE in text
        # A word does not merge with a line break before it, nor white space with a letter. Nothing merges with "".
        for start in (context, "a" if text[:1].isspace() else "\n", ""):
            head, ids = (found.ids for found in self._encoded([start, start + text], False, is_escaped))
            if ids[: len(head)] == head:
                break
        following: list[int] = ids[len(head) :]
        if ESCAPE in text:
            self._require_plain_spellings(text, following)
        return following

    def _require_plain_spellings(self, text: str, ids: list[int]) -> None:
        """Some vocabularies give a special token for its spelling even when that is read as plain text."""
        for token in set(self.special_ids).intersection(ids):
            spelling = self.added_tokens[token]
            if spelling in text.replace(ESCAPE, "") and ids.count(token) > text.count(spelling):
                raise InputError(
                    f"A message holds {spelling!r}, which this tokenizer can read only as its special token. Take it "
                    "out of the message."
                )

    @cached_property
    def _trial(self) -> str:
        """A text that has none of the template's own tokens."""
        own = set(self._encoded([""], framed=True)[0].ids)
        texts = map(self.spelled, chain(range(self.size // 2, self.size), range(self.size // 2)))
        return next((text for text in texts if (ids := self.ids_of([text])[0]) and own.isdisjoint(ids)), "")

    def _parts(self, count: int) -> tuple[list[list[int]], list[list[int]]]:
        """Return the ids and types before, in, between and after `count` texts, found by encoding a trial text."""
        body = self.ids_of([text := self._trial])[0]
        (trial,) = self._encoded([text if count == 1 else (text, text)], framed=True)
        ids, types, bounds = trial.ids, trial.type_ids, [0]
        for _ in range(count):
            starts = (place for place in range(bounds[-1], len(ids)) if ids[place : place + len(body)] == body)
            if not body or (start := next(starts, None)) is None:
                raise InputError(
                    "The tokenizer's template has no place for the text. Give the model's own tokenizer.json."
                )
            bounds += [start, start + len(body)]
        spans = [slice(*span) for span in pairwise([*bounds, len(ids)])]
        return [ids[span] for span in spans], [types[span] for span in spans]

    @cached_property
    def frame(self) -> Frame:
        (before, _, after), (of_before, (body_type, *_), of_after) = self._parts(1)
        types = zip((*before, *after), (*of_before, *of_after), strict=True)
        return Frame(before, after, body_type, {token: type for token, type in types if type != body_type})

    @cached_property
    def pair_frame(self) -> PairFrame:
        ids, types = self._parts(2)
        ids[1], ids[3], types[1], types[3] = [], [], types[1][:1], types[3][:1]
        return PairFrame(ids, types)
