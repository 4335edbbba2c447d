"""Small stand-ins for the models and the data files that the manual names."""

import json
from itertools import product
from pathlib import Path

import numpy as np
import soundfile

from support import ROOT
from support.checkpoints import write_recorded
from support.decoders import write_decoder
from support.helpers import labelled, perceptron
from support.sample_files import image_model, lines, write_csv, write_photos
from support.speech import PITCHES, RATE, spoken, write_whisper
from support.text_models import WORDS, reviews, save_tokenizer, transformer, write_tokenizer
from support.vision import write_model

PAIR = "[CLS] $A [SEP] $B:1 [SEP]:1"
STAND_INS = {
    "hf://HuggingFaceTB/SmolLM2-135M-Instruct": "smol",
    "hf://distilbert/distilgpt2": "smol",
    "hf://distilbert/distilbert-base-uncased": "bert",
    "hf://cross-encoder/ms-marco-MiniLM-L6-v2": "bert",
    "hf://sentence-transformers/all-MiniLM-L6-v2": "bert",
    "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx": "encoder.onnx",
    "hf://google-t5/t5-small": "t5",
    "hf://microsoft/resnet-18": "resnet",
    "hf://HuggingFaceTB/SmolVLM-256M-Instruct": "smolvlm",
    "hf://google/siglip-base-patch16-224": "siglip",
    "--image-size 512": "--image-size 12",
    "hf://openai/whisper-tiny": "whisper",
    "hf://distilbert/distilbert-base-cased-distilled-squad": "reader",
}


def write_models():
    perceptron().save("model.onnx")
    transformer().save("encoder.onnx")
    transformer(causal=True).save("distilgpt2.onnx")
    save_tokenizer("tokenizer.json")
    image_model().save("resnet.onnx")
    write_decoder("smol", eos_token_id=[2, 4], num_hidden_layers=1)
    write_recorded("bert", "BertForMaskedLM", pad_token_id=0, num_hidden_layers=1)
    write_recorded("t5", "T5ForConditionalGeneration", num_layers=1, decoder_start_token_id=4, eos_token_id=3)
    write_tokenizer("t5/tokenizer.json", WORDS, WORDS[:5], "[UNK]", "[CLS] $A [SEP]")
    write_recorded("resnet", "ResNetForImageClassification")
    write_whisper()
    write_model("idefics3", "smolvlm")
    write_model("siglip", "siglip")
    write_recorded("reader", "BertForQuestionAnswering", pad_token_id=0, num_hidden_layers=1)
    for folder in ("bert", "reader"):
        write_tokenizer(Path(folder, "tokenizer.json"), WORDS, WORDS[:5], "[UNK]", "[CLS] $A [SEP]", PAIR)


def write_data():
    Path("examples").symlink_to(ROOT / "examples")
    np.savez("data.npz", **labelled(40))
    write_photos(Path())
    Path("notes.txt").write_text("the film was great\n" * 50)
    rows = reviews(20)
    for name in ("reviews.csv", "new.csv", "test.csv"):
        write_csv(Path(name), ["text", "label"], rows)
    write_csv(Path("feedback.csv"), ["review", "sentiment"], rows)
    write_csv(Path("pairs.csv"), ["question", "answer", "label"], [(text, text, label) for text, label in rows])
    write_csv(Path("rewrites.csv"), ["source", "target"], [(text, text.split()[0]) for text, _ in rows])
    lines(map(json.loads, Path("examples/pirate.jsonl").read_text().splitlines()), "chats.jsonl")
    write_csv(Path("unlabelled.csv"), ["text"], [(text,) for text, _ in rows])
    lines(({"prompt": text, "chosen": str(label), "rejected": "no idea"} for text, label in rows), "preferences.jsonl")
    lines(
        ({"prompt": text, "completion": "good", "label": n % 2 == 0} for n, (text, _) in enumerate(rows)),
        "verdicts.jsonl",
    )
    lines(({"prompt": f"{n} + 1?", "answer": str(n + 1)} for n in range(20)), "sums.jsonl")
    Path("recordings").mkdir()
    for digit, (word, speaker) in enumerate(product(PITCHES, ("george", "lucas", "theo"))):
        soundfile.write(f"recordings/{digit}_{speaker}_0.wav", spoken(word), RATE)
    asked = [{"question": "very", "answers": [{"text": text.split()[0], "answer_start": 0}]} for text, _ in rows]
    paragraphs = [{"context": text, "qas": [question]} for (text, _), question in zip(rows, asked, strict=True)]
    Path("xquad.en.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))


def write_workplace():
    """Write them all into the current folder."""
    write_models()
    write_data()
