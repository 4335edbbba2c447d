"""From a SentencePiece model to the parts of a tokenizer.json that split text as it does."""

import base64
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

from google.protobuf.message import DecodeError

Parts = dict[str, Any]
SPACE = "▁"  # as SentencePiece spells it
PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE}
REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}


def merges_by_score(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """Return BPE's merges for SentencePiece, which joins the two neighbours that make the best-scored piece."""
    merges = []
    for piece in sorted(scores, key=lambda piece: (-scores[piece], -len(piece))):
        # Of equal candidates, SentencePiece joins the leftmost, which has grown the longest left part.
        splits = ((piece[:cut], piece[cut:]) for cut in range(len(piece) - 1, 0, -1))
        merges += [(left, right) for left, right in splits if left in scores and right in scores]
    return merges


def decoder_of_pieces(strips_first_space: bool) -> Parts:
    steps: list[Parts] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if strips_first_space:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": steps}


class SentencePieceModel:
    """The contents of a file such as spiece.model or tokenizer.model."""

    def __init__(self, content: bytes) -> None:
        self._proto = import_module("sentencepiece.sentencepiece_model_pb2").ModelProto()
        try:
            self._proto.ParseFromString(content)
        except DecodeError as error:
            raise ValueError("not a SentencePiece model") from error
        trainer = self._proto.trainer_spec
        if not self._proto.pieces or trainer.model_type not in (trainer.UNIGRAM, trainer.BPE):
            raise ValueError("not a Unigram or BPE model of SentencePiece")
        if trainer.treat_whitespace_as_suffix:
            raise ValueError("a SentencePiece model with treat_whitespace_as_suffix")
        self.is_unigram: bool = trainer.model_type == trainer.UNIGRAM
        self.adds_space: bool = self._proto.normalizer_spec.add_dummy_prefix
        self.pieces: list[str] = [entry.piece for entry in self._proto.pieces]

    def pieces_of_type(self, *types: str) -> dict[str, float]:
        """Return the score of each piece that is NORMAL, UNKNOWN, CONTROL, USER_DEFINED or BYTE, as `types` say."""
        numbers = [getattr(self._proto.SentencePiece, name) for name in types]
        return {entry.piece: entry.score for entry in self._proto.pieces if entry.type in numbers}

    def _normalizers(self) -> list[Parts]:
        settings, steps = self._proto.normalizer_spec, list[Parts]()
        if settings.precompiled_charsmap:
            table = base64.b64encode(settings.precompiled_charsmap).decode()
            steps.append({"type": "Precompiled", "precompiled_charsmap": table})
        if settings.remove_extra_whitespaces:
            steps.append({"type": "Strip", "strip_left": not self.adds_space, "strip_right": True})
            steps.append({"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "})
        return steps

    def _unigram(self, tokens: Sequence[str], special: Sequence[str], unknown: str) -> Parts:
        """A token that is no piece of this model scores so low that it only stands in for the unknown token."""
        scores = dict.fromkeys(special, 0.0) | {entry.piece: entry.score for entry in self._proto.pieces}
        per_character = 2 * min(scores.values()) - 1
        vocabulary = [(token, scores.get(token, per_character * len(token) + 1)) for token in tokens]
        return {"type": "Unigram", "unk_id": tokens.index(unknown), "vocab": vocabulary, "byte_fallback": False}

    def _byte_pairs(self, tokens: Sequence[str], unknown: str) -> Parts:
        return {
            "type": "BPE",
            "unk_token": unknown,
            "fuse_unk": True,
            "byte_fallback": self._proto.trainer_spec.byte_fallback,
            "vocab": {token: number for number, token in enumerate(tokens)},
            "merges": merges_by_score(self.pieces_of_type("NORMAL", "USER_DEFINED")),
        }

    def tokenizer_parts(self, tokens: Sequence[str], special: Sequence[str], unknown: str, space_scheme: str) -> Parts:
        """Return the normalizer, pre-tokenizer, model and decoder. `tokens` are all of them, in the order of their ids.

        `space_scheme` says which parts of a text start with a space: "always", "first" or "never".
        """
        normalizers = self._normalizers()
        splits = self._proto.trainer_spec.split_by_whitespace and self._proto.normalizer_spec.remove_extra_whitespaces
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
            "pre_tokenizer": {
                "type": "Metaspace",
                "replacement": SPACE,
                "prepend_scheme": space_scheme,
                "split": splits,
            },
            "model": self._unigram(tokens, special, unknown) if self.is_unigram else self._byte_pairs(tokens, unknown),
            "decoder": decoder_of_pieces(space_scheme != "never"),
        }
