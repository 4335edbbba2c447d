"""How near generated texts are to their references."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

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
