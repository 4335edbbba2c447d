"""Tiny models of speech, and clips in which each word is a tone of its own."""

import json
from pathlib import Path

import numpy as np
import soundfile

from support.checkpoints import write_recorded
from support.sample_files import write_csv
from support.text_models import write_tokenizer

RATE = 16_000
PITCHES = {"do": 400, "re": 1500, "mi": 4500}
#: Each word takes so many samples, and is followed by half as many of silence.
WORD = 1600
SPECIALS = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "notimestamps"]
WHISPER_WORDS = ["?", *PITCHES, "(", *(f"<|{name}|>" for name in SPECIALS)]
CHARACTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"DOREMI'"]


def token(name):
    return WHISPER_WORDS.index(f"<|{name}|>")


def spoken(text, rate=RATE, seed=0):
    times, random = np.arange(WORD * rate // RATE) / rate, np.random.default_rng(seed)
    tones = (np.sin(2 * np.pi * PITCHES[word] * times) * np.hanning(len(times)) / 2 for word in text.split())
    samples = np.concatenate([np.pad(tone, (0, len(tone) // 2)) for tone in tones])
    return (samples + random.normal(0, 1e-3, len(samples))).astype(np.float32)


def write_clips(count, folder="clips", seed=0, most_words=2):
    """Return the path and the text of each clip. They are listed in the folder's metadata.csv too."""
    Path(folder).mkdir(parents=True)
    random, rows = np.random.default_rng(seed), []
    for number in range(count):
        text = " ".join(random.choice(list(PITCHES), random.integers(1, most_words + 1)))
        soundfile.write(f"{folder}/{number}.wav", spoken(text, seed=(seed, number)), RATE)
        rows.append((f"{number}.wav", text))
    write_csv(Path(folder, "metadata.csv"), ["file_name", "text"], rows)
    return [(f"{folder}/{name}", text) for name, text in rows]


def write_whisper(folder="whisper", **generation):
    """It takes half a second of sound."""
    ids = {"eos_token_id": token("endoftext"), "decoder_start_token_id": token("startoftranscript")}
    write_recorded(folder, "WhisperForConditionalGeneration", pad_token_id=token("endoftext"), **ids)
    write_tokenizer(Path(folder, "tokenizer.json"), WHISPER_WORDS, WHISPER_WORDS[-len(SPECIALS) :], "?", "$A")
    settings = ids | {"is_multilingual": True, "suppress_tokens": [WHISPER_WORDS.index("(")]} | generation
    Path(folder, "generation_config.json").write_text(json.dumps(settings))
    return folder


def write_wav2vec2(folder="wav2vec2", name="Wav2Vec2ForCTC", **settings):
    """It makes a frame of each 200 samples."""
    write_recorded(folder, name, conv_stride=[2, 100], pad_token_id=0, **settings)
    if "CTC" in name:
        Path(folder, "vocab.json").write_text(json.dumps({character: n for n, character in enumerate(CHARACTERS)}))
    return folder
