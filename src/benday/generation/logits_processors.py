"""A model's generation settings, applied to logits in the order in which transformers applies them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from benday.base.errors import ModelError
from benday.ir.types import Array

#: The settings that change which token is greedy and are not followed, each with the value at which it does nothing.
NOT_FOLLOWED: dict[str, object] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("penalty_alpha", "encoder_no_repeat_ngram_size", "token_healing", "max_time"), 0),
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "forced_decoder_ids", "stop_strings")),
    **dict.fromkeys(("force_words_ids", "constraints", "dola_layers", "watermarking_config")),
}


class LogitsProcessors:
    """The special tokens, penalties and bans of a model's generation settings."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given
        self.ends, self.forced_first, self.forced_last = (
            self._tokens(f"{role}_token_id") for role in ("eos", "forced_bos", "forced_eos")
        )
        self.begin = next(iter(self._tokens("bos_token_id")), None)
        self.start = next(iter(self._tokens("decoder_start_token_id")), self.begin)
        self._suppressed = self._tokens("suppress_tokens")
        self._suppressed_at_start = self._tokens("begin_suppress_tokens")
        words = given.get("bad_words_ids") or []
        words = [self._tokens("bad_words_ids", word) for word in (words if isinstance(words, list) else [words])]
        self._bad_words = [word for word in words if len(word) > 1 or (word and word[0] not in self.ends)]
        self._repetition_penalty = self._number("repetition_penalty") or 1
        self._ngram_size = int(self._number("no_repeat_ngram_size"))
        self._min_new_tokens = self._number("min_new_tokens")
        self._min_length = self._number("min_length") if given.get("min_new_tokens") is None else 0
        bans = (self._suppressed, self._suppressed_at_start, self._bad_words, self._ngram_size)
        bounds = (self._min_length, self._min_new_tokens, self.forced_first, self.forced_last)
        self._changes_nothing = self._repetition_penalty == 1 and not any((*bans, *bounds))

    @property
    def fewest_tokens(self) -> int:
        return int(max(self._min_length, self._min_new_tokens))

    def _shown(self, key: str) -> str:
        return f"{key} = {json.dumps(self._given[key])[:60]}"

    def _malformed(self, key: str, wanted: str) -> ModelError:
        return ModelError(f"The model's generation settings have {self._shown(key)}. Make that {wanted}.")

    def _tokens(self, key: str, value: Any = None) -> list[int]:
        value = self._given.get(key) if value is None else value
        tokens: list[Any] = [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in tokens):
            raise self._malformed(key, "the ids of tokens")
        return [token for token in tokens if token >= 0]

    def _number(self, key: str) -> float:
        value = self._given.get(key) or 0
        if not isinstance(value, int | float) or not 0 <= value < np.inf:
            raise self._malformed(key, "a number that is not negative")
        return value

    def notes(self, samples: bool) -> list[str]:
        keys = [key for key, idle in NOT_FOLLOWED.items() if self._given.get(key) and self._given[key] != idle]
        keys += [key for key in ("top_k", "min_p", "typical_p") if samples and self._given.get(key)]
        listed = ", ".join(map(self._shown, keys))
        notes = []
        if keys:
            notes.append(f"Benday does not follow the model's {listed}, so its text may differ from transformers'.")
        if self._given.get("do_sample") and not samples:
            temperature = self._given.get("temperature") or 1
            notes.append(
                f"The model's settings ask for sampling, and this is greedy. Give a temperature of {temperature}."
            )
        return notes

    def applied(self, logits: Array, tokens: Sequence[int], written: int, most: int) -> Array:
        """Return the logits with the settings applied: a copy, or the same array if there are no such settings.

        `tokens` are all that the decoder has read. It has generated `written` of them, and may generate `most`.
        """
        if self._changes_nothing:
            return logits
        logits, count = logits.copy(), len(tokens)
        if self._repetition_penalty != 1:
            seen = logits[list(tokens)]
            logits[list(tokens)] = np.where(seen < 0, seen * self._repetition_penalty, seen / self._repetition_penalty)
        size = self._ngram_size
        ngrams = [tokens[first : first + size] for first in range(count - size + 1)] if size else []
        banned = [ngram[-1] for ngram in (*ngrams, *self._bad_words) if tokens[count - len(ngram) + 1 :] == ngram[:-1]]
        if count < self._min_length or written < self._min_new_tokens:
            banned += self.ends
        logits[[token for token in banned if token < len(logits)]] = -np.inf
        if forced := (written == most - 1 and self.forced_last) or (count == 1 and self.forced_first):
            logits = np.where(np.isin(np.arange(len(logits)), forced), 0, -np.inf)
        first_was_forced = count - written == 1 and bool(self.forced_first)
        is_first_free_token = written == (1 if first_was_forced else 0)
        suppressed = self._suppressed + self._suppressed_at_start if is_first_free_token else self._suppressed
        logits[[token for token in suppressed if token < len(logits)]] = -np.inf
        return logits
