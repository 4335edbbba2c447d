"""From a sound file to samples of one channel at the rate that a model takes."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from benday.base.errors import InputError
from benday.base.extras import import_extra
from benday.ir.types import FLOAT32, Array

#: The last few are there to be named as unreadable, and not passed over.
AUDIO_SUFFIXES = {".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aiff", ".aif", ".m4a", ".aac", ".wma", ".webm"}
#: A clip whose loudest sample is below this, 80 dB under full scale, is silent.
SILENCE = 1e-4
#: libsndfile reads what is left of a cut WAV file, and says so only in its log. A recorder may give a huge length.
SHORTENED = re.compile(r"^data : (\d{1,9}) \(should be (\d+)\)", re.MULTILINE)
#: The quietest stretch of this length is where a long recording is cut.
PAUSE_SECONDS = 0.2


class AudioError(InputError):
    """A clip cannot be used. `problem` completes a sentence that starts with its name."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name} {problem}.")
        self.problem = problem


def _library(name: str) -> Any:
    return import_extra(name, "audio", "Reading sound")


def read_audio(path: Path, rate: int, most_seconds: float | None = None) -> Array:
    """Return the mean of a file's channels, resampled. A longer file is refused before it is decoded."""
    soundfile, name = _library("soundfile"), repr(str(path))
    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
            own_rate, declared, log = file.samplerate, file.frames, file.extra_info
            if most_seconds and declared > most_seconds * own_rate:
                raise AudioError(
                    name,
                    f"lasts {declared / own_rate:,.2f} seconds, and the model takes {most_seconds:g} at a time. Split "
                    "it into shorter clips",
                )
            channels = file.read(dtype="float32", always_2d=True)
    except (soundfile.LibsndfileError, OSError, ValueError, MemoryError) as error:
        cause = str(getattr(error, "error_string", error)).rstrip(".")
        raise AudioError(name, f"cannot be read ({cause}). Save it as WAV, FLAC, OGG or MP3") from error
    is_cut = any(int(said) > int(found) for said, found in SHORTENED.findall(log))
    if is_cut or len(channels) < declared - own_rate // 2 or not np.isfinite(channels).all():
        raise AudioError(name, "is damaged: it is shorter than its header says, or holds NaN. Fix or remove it")
    samples = channels.mean(1, FLOAT32)
    return np.asarray(samples if own_rate == rate else _library("soxr").resample(samples, own_rate, rate))


def is_silent(samples: Array) -> bool:
    return not len(samples) or np.ptp(samples) < 2 * SILENCE


def split_at_pauses(samples: Array, most: int, rate: int) -> list[Array]:
    """Cut a recording into pieces of at most so many samples, each at the quietest moment of its second half.

    The last piece is left a quarter of that or more, since a model makes little of a moment of sound.
    """
    pieces, pause = [], max(min(round(PAUSE_SECONDS * rate), most // 8), 1)
    while len(samples) > most:
        first, end = most // 2, min(most, len(samples) - most // 4)
        energy = np.cumsum(np.square(samples[first:end], dtype=float))
        cut = first + int((energy[pause:] - energy[:-pause]).argmin()) + pause // 2
        pieces.append(samples[:cut])
        samples = samples[cut:]
    return [*pieces, samples]
