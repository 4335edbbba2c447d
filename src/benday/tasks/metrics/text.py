"""How near generated texts are to their references."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from benday.ir.types import Array
from benday.tasks.metrics.standard import Metrics

LONGEST_RUN, RECALL_WEIGHT = 6, 2


def _runs(text: str, length: int) -> Counter[str]:
    return Counter(text[start : start + length] for start in range(len(text) - length + 1))


def chrf(answers: Sequence[str], references: Sequence[str]) -> float:
    """Return Popović's F-score of character n-grams, from 0 to 100, over all the texts together, as in sacreBLEU."""
    counts = np.zeros((LONGEST_RUN, 3))
    for pair in zip(answers, references, strict=True):
        texts = ["".join(text.split()) for text in pair]
        for length in range(1, min(LONGEST_RUN, len(texts[1])) + 1):
            written, wanted = (_runs(text, length) for text in texts)
            counts[length - 1] += (written & wanted).total(), written.total(), wanted.total()
    if not counts[:, 0].any():
        return 0.0
    counts = counts[counts[:, 1] > 0]
    precision, recall = (counts[:, :1] / counts[:, 1:]).mean(0)
    return float(100 * (1 + RECALL_WEIGHT**2) * precision * recall / (RECALL_WEIGHT**2 * precision + recall))


def text_metrics(answers: Sequence[str], references: Sequence[str]) -> Metrics:
    """Return the exact match and chrF.

    A match ignores the kind and amount of space between words, which tokenizers do not keep.
    """
    matches = [answer.split() == reference.split() for answer, reference in zip(answers, references, strict=True)]
    return {"exact_match": float(np.mean(matches)), "chrf": chrf(answers, references)}


def _squad_words(text: str) -> list[str]:
    bare = "".join(character for character in text.lower() if character not in string.punctuation)
    return re.sub(r"\b(an?|the)\b", " ", bare).split()


def squad_scores(answer: str, references: Sequence[str]) -> tuple[float, float]:
    """Return SQuAD's exact match and F1 against the nearest reference. With none, only an empty answer is right."""
    words = _squad_words(answer)
    wanted = list(filter(None, map(_squad_words, references))) or [[]]

    def f1(other: list[str]) -> float:
        shared = (Counter(words) & Counter(other)).total()
        return 2 * shared / (len(words) + len(other)) if words and other else float(words == other)

    return float(words in wanted), max(map(f1, wanted))


def edit_distance(first: Sequence[str], second: Sequence[str]) -> int:
    """Return how many items must be replaced, removed or inserted to turn one into the other."""
    items, steps = np.array(list(second), object), np.arange(len(second) + 1)
    distances = steps
    for count, item in enumerate(first, 1):
        without_insertions = np.append(count, np.minimum(distances[1:] + 1, distances[:-1] + (items != item)))
        distances = np.minimum.accumulate(without_insertions - steps) + steps
    return int(distances[-1])


def spoken_words(text: str) -> list[str]:
    """Return a transcript's words in lower case, without punctuation. A dash parts two words."""
    kinds = ((character, unicodedata.category(character)) for character in unicodedata.normalize("NFKC", text).lower())
    return "".join(" " if kind == "Pd" else "" if kind[0] == "P" else character for character, kind in kinds).split()


def transcript_errors(transcript: str, reference: str) -> list[int]:
    """Return the wrong words and the reference's words, and then the same of characters."""
    words, wanted = spoken_words(transcript), spoken_words(reference)
    text, wanted_text = " ".join(words), " ".join(wanted)
    return [edit_distance(words, wanted), len(wanted), edit_distance(text, wanted_text), len(wanted_text)]


def error_rates(errors: Array) -> Metrics:
    """Return the word and character error rates of all transcripts together, from a row of errors for each."""
    wrong_words, words, wrong_characters, characters = errors.sum(0).tolist()
    return {"wer": wrong_words / max(words, 1), "cer": wrong_characters / max(characters, 1)}
