"""Inputs whose results `oracles/speech_and_questions.py` records from other libraries."""

import json
from pathlib import Path

import numpy as np

RECORDED = Path(__file__).parent / "recorded" / "speech_and_questions.json"
#: Pairs of a transcript and its reference.
TRANSCRIPTS = [
    ("the cat sat", "the cat sat on the mat"),
    ("", "nothing was heard"),
    ("one two two three", "one three two"),
    ("straße über alles", "strasse über"),
    ("kitten", "sitting"),
]
#: Pairs of an answer and its references.
ANSWERS = [
    ("The Denver Broncos.", ["Denver Broncos", "Broncos"]),
    ("in 1990, a year", ["1990", "the year 1991"]),
    ("", []),
    ("the", []),
    ("Paris", []),
    ("", ["Paris"]),
    ("New-York new york", ["new york new york", "an"]),
    ("theatre “A”", ["the atre A"]),
]
#: For each row: its targets, and its frames. The last three are empty, impossible, and just possible.
CTC_ROWS = [([1, 2, 2, 3], 7), ([3], 4), ([], 3), ([2, 2], 2), ([1, 1, 2], 4)]


def chirp(samples):
    times = np.arange(samples) / 16_000
    return (np.sin(9000 * times * (1 + times)) * np.exp(-times) / 3 + 0.01).astype(np.float32)


def ctc_arrays():
    targets = np.array([[*own, *[-100] * (4 - len(own))] for own, _ in CTC_ROWS])
    logits = np.random.default_rng(0).normal(size=(7, len(CTC_ROWS), 4)).astype(np.float32)
    return logits, targets, np.array([frames for _, frames in CTC_ROWS]), (targets >= 0).sum(1)


def sample_of(features):
    return features.ravel()[np.random.default_rng(0).integers(features.size, size=60)]


def recorded(name):
    return json.loads(RECORDED.read_text())[name]
