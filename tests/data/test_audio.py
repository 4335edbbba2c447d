"""Sound files, and the features that transformers' extractors make of them."""

import numpy as np
import pytest
import soundfile

from benday.data.processors.audio import LogMel, Waveform
from benday.data.processors.audio_files import read_audio, split_at_pauses
from support import speech_cases as cases

RATE = 16_000


@pytest.mark.parametrize(
    ("name", "settings", "samples"),
    [
        ("80 mels", LogMel(RATE, RATE, 80, 400, 160), 9000),
        ("128 mels", LogMel(RATE, RATE, 128, 400, 160), RATE),
        ("waveform", Waveform(RATE, RATE, True, 320, 400), 9000),
    ],
)
def test_features_are_those_of_transformers(name, settings, samples):
    np.testing.assert_allclose(
        cases.sample_of(settings.features(cases.chirp(samples))), cases.recorded(name), atol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "rate", "channels"),
    [("a.wav", 8000, 1), ("a.FLAC", 96_000, 6), ("a.ogg", 22_050, 2), ("a.mp3", 44_100, 2)],
)
def test_any_format_rate_and_number_of_channels_gives_the_same_tone(name, rate, channels, tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate) * np.hanning(rate) / 4

    soundfile.write(tmp_path / name, tone(rate)[:, None] * np.arange(1, 2 * channels, 2) / channels, rate)
    np.testing.assert_allclose(read_audio(tmp_path / name, RATE), tone(RATE), atol=0.02)


def test_a_long_recording_is_cut_in_its_pauses_and_loses_nothing():
    random = np.random.default_rng(0)
    phrases = [np.pad(random.uniform(0.1, 1, RATE * seconds), (0, RATE // 2)) for seconds in random.integers(2, 7, 40)]
    pieces = split_at_pauses(whole := np.concatenate(phrases), 30 * RATE, RATE)
    np.testing.assert_array_equal(np.concatenate(pieces), whole)
    assert all(7 * RATE < len(piece) <= 30 * RATE and piece[-1] == 0 for piece in pieces)
