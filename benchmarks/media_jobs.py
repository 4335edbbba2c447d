"""Jobs on speech, questions and images, from files to predictions, in turns with PyTorch.

`digits` takes the recordings of the Free Spoken Digit Dataset, and `questions` takes XQuAD's xquad.en.json. `pictures`
and `captions` take the folder that examples/write_digits.py writes.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np
from jobs import measure, read, write

from benday.tasks.metrics.text import spoken_words, squad_scores

RECIPES = str(Path(__file__).absolute().with_name("media_recipes.py"))
MODELS = {
    "digits": "openai/whisper-tiny",
    "questions": "distilbert/distilbert-base-uncased",
    "pictures": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "captions": "google/siglip-base-patch16-224",
}
OPTIONS = {
    "digits": "--task transcribe",
    "questions": "--task qa",
    "pictures": "--task chat --image-size 512",
    "captions": "--task embed --epochs 2",
}
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def digits(folder, draws):
    """One speaker is tested on. Files are named as in 7_theo_0.wav."""
    paths = sorted(folder.absolute().glob("*.wav"))
    speaker = draws.choice(sorted({path.name.split("_")[1] for path in paths}))
    rows = [{"audio": str(path), "text": DIGITS[int(path.name[0])]} for path in paths]
    return [[row for row in rows if (f"_{speaker}_" in Path(row["audio"]).name) == is_new] for is_new in (False, True)]


def questions(file, draws):
    """A fifth of the articles is tested on."""
    articles = json.loads(file.read_text(encoding="utf-8"))["data"]
    draws.shuffle(articles)
    return [
        [
            {"question": asked["question"], "context": paragraph["context"], "answers": asked["answers"]}
            for article in part
            for paragraph in article["paragraphs"]
            for asked in paragraph["qas"]
        ]
        for part in (articles[len(articles) // 5 :], articles[: len(articles) // 5])
    ]


def _handwritten(folder):
    """Return the path and the digit's name of each image, for training and for the test."""
    return [
        [(str(path), path.parent.name) for path in sorted(folder.absolute().glob(f"{split}/*/*"))]
        for split in ("train", "test")
    ]


def pictures(folder, draws):
    return [
        [{"image": path, "question": "Which digit is this?", "answer": name} for path, name in part]
        for part in _handwritten(folder)
    ]


def captions(folder, draws):
    return [[{"image": path, "text": f"a handwritten {name}"} for path, name in part] for part in _handwritten(folder)]


DATA = {"digits": digits, "questions": questions, "pictures": pictures, "captions": captions}


def share_with_nearest_text(rows, predictions):
    """Return the share of the images whose nearest text is their own."""
    images, texts = (np.array([row[f"{kind}_embeddings"] for row in predictions]) for kind in ("image", "text"))
    return fmean(
        row["text"] == rows[nearest]["text"] for row, nearest in zip(rows, (images @ texts.T).argmax(1), strict=True)
    )


def quality(row, prediction):
    if "answers" in row:
        return squad_scores(prediction, [answer["text"] for answer in row["answers"]])[1]
    return spoken_words(prediction) == [row.get("answer") or row["text"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=MODELS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--turns", type=int, default=3, help="each draws its own rows")
    parser.add_argument("--options", default="", help="more for `benday train`")
    parser.add_argument("--only", choices=("Benday", "PyTorch"))
    arguments = parser.parse_args()
    job = arguments.job
    for seed in range(arguments.turns):
        train = f"train hf://{MODELS[job]} train.jsonl {OPTIONS[job]} --seed {seed} -o tuned {arguments.options}"
        commands = {
            "Benday": [
                ["-m", "benday", *line.split()] for line in (train, "run tuned test.jsonl -o predictions.jsonl")
            ],
            "PyTorch": [[RECIPES, job, str(seed)]],
        }
        with tempfile.TemporaryDirectory() as folder:
            training, test = DATA[job](arguments.data, random.Random(seed))
            write(Path(folder, "train.jsonl"), training)
            write(Path(folder, "test.jsonl"), test)
            for name in [arguments.only] if arguments.only else commands:
                seconds, peak = measure(commands[name], folder)
                predictions = read(Path(folder, "predictions.jsonl"))
                if job == "captions":
                    score = share_with_nearest_text(test, predictions)
                else:
                    score = fmean(map(quality, test, (row["prediction"] for row in predictions)))
                print(f"{name:8} {seconds:6.1f} s {peak:6.0f} MiB, {score:.3f} on {len(test)} rows", flush=True)


if __name__ == "__main__":
    main()
