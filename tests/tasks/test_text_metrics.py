"""The metrics of transcripts and of answers, against jiwer's and SQuAD's recorded results."""

import numpy as np
import pytest

from benday.tasks.metrics.text import error_rates, squad_scores, transcript_errors
from support import speech_cases as cases


def test_error_rates_are_jiwers():
    errors = np.array([transcript_errors(*pair) for pair in cases.TRANSCRIPTS])
    assert error_rates(errors) == pytest.approx(cases.recorded("error rates"))


def test_case_and_punctuation_are_no_errors():
    assert transcript_errors(" Well-known, ISN'T it?", "well known isnt it") == [0, 4, 0, 18]


def test_exact_match_and_f1_are_squads():
    np.testing.assert_allclose([squad_scores(*pair) for pair in cases.ANSWERS], cases.recorded("squad"), atol=1e-6)
