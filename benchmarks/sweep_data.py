"""Small real data sets for `defaults.py` and `methods.py`, beside those of `job_data`. Each is a list of rows to train
on and a list to test on.

The images are Zalando's Fashion-MNIST, from Debian's package dataset-fashion-mnist. The ratings are from the VADER
lexicon of C. Hutto and E. Gilbert.
"""

import gzip
from importlib.resources import files
from pathlib import Path

import job_data
import numpy as np
import yaml
from PIL import Image

FASHION = Path("/usr/share/datasets/fashion-mnist")


def fashion_arrays(random):
    """500 images to train on and 1,000 to test on, each part as pixels and labels."""
    images = np.frombuffer(gzip.decompress((FASHION / "t10k-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16)
    labels = np.frombuffer(gzip.decompress((FASHION / "t10k-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    chosen = random.sample(range(len(labels)), 1500)
    return [(images.reshape(-1, 28, 28)[rows], labels[rows]) for rows in (chosen[:500], chosen[500:])]


def fashion(random):
    """Writes the images into the current folder."""
    parts = []
    for part, (images, labels) in enumerate(fashion_arrays(random)):
        rows = [{"image": f"{part}-{number}.png", "label": int(label)} for number, label in enumerate(labels)]
        for row, pixels in zip(rows, images, strict=True):
            Image.fromarray(pixels).save(row["image"])
        parts.append(rows)
    return parts


def fashion_table(random):
    """The same images as tables of numbers from 0 to 1."""
    return [
        [
            {f"pixel{place}": round(value / 255, 3) for place, value in enumerate(pixels.ravel().tolist())}
            | {"label": int(label)}
            for pixels, label in zip(images, labels, strict=True)
        ]
        for images, labels in fashion_arrays(random)
    ]


def reviews(random):
    training, test = job_data.reviews(random)
    return training[:600], test


def texts(random):
    training, test = job_data.reviews(random)
    return [[{"text": row["text"]} for row in rows] for rows in (training[:200], test[:200])]


def ratings(random):
    """How positive people found each word, from -4 to 4."""
    lines = (files("vaderSentiment") / "vader_lexicon.txt").read_text(encoding="utf-8").splitlines()
    entries = [line.split("\t") for line in lines]
    rows = [{"text": word, "label": float(rating)} for word, rating, *_ in entries if word.isalpha()]
    rows = job_data.shuffled(rows, random)
    return rows[:600], rows[600:1600]


def topics(random):
    """Two prompts of ChatterBot's corpus in each row, labelled with the topics that they are filed under."""
    by_topic = {}
    for path in sorted((files("chatterbot_corpus") / "data/english").iterdir()):
        prompts = sorted({str(turns[0]) for turns in yaml.safe_load(path.read_bytes())["conversations"]})
        if len(prompts) >= 24:
            by_topic[path.name.removesuffix(".yml")] = job_data.shuffled(prompts, random)

    def row(half):
        names = random.sample(sorted(by_topic), 2)
        return {"text": " ".join(random.choice(by_topic[name][half::2]) for name in names), "label": names}

    return [row(0) for _ in range(400)], [row(1) for _ in range(600)]


def chat(random):
    short = [pair for pair in job_data.exchanges(random) if len("".join(pair)) < 160 and "\n" not in "".join(pair)]
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in short]
    return rows[:100], rows[100:200]


def spellings(random):
    training, test = job_data.seq2seq(random)
    return training[:400], test[:200]


def says(role, text):
    return [{"role": role, "content": text}]


def preferences(random):
    """Each prompt quotes a review from IMDb. The chosen answer is praise from Rotten Tomatoes, and the other blame."""
    sentences, reviews = (job_data.movie_reviews(source, random) for source in ("rotten_tomatoes", "imdb"))
    praise, blame = ([row["text"] for row in sentences if row["label"] == label] for label in "10")
    prompts = (f"A viewer wrote: {' '.join(row['text'].split()[:30])}... What did you think?" for row in reviews)
    rows = [
        {"prompt": says("user", prompt), "chosen": says("assistant", good), "rejected": says("assistant", bad)}
        for prompt, good, bad in zip(prompts, praise[:256], blame, strict=False)
    ]
    return rows[:160], rows[160:]


def judgements(random):
    """Each answer of those pairs by itself, with whether it is the chosen one."""
    sides = {"chosen": True, "rejected": False}
    return [
        [{"prompt": row["prompt"], "completion": row[side], "label": sides[side]} for row in rows for side in sides]
        for rows in preferences(random)
    ]


def prompts(random):
    rows = [{"prompt": says("user", prompt)} for prompt, _ in job_data.exchanges(random) if len(prompt) < 60]
    return rows[:40], rows[40:72]


def _unlabelled(rows):
    """The rows to test on have the teacher's names for their classes."""
    test = [row | {"label": ("NEGATIVE", "POSITIVE")[int(row["label"])]} for row in rows[2000:3000]]
    return [{"text": row["text"]} for row in rows[:2000]], test


def unlabelled_sentences(random):
    return _unlabelled(job_data.movie_reviews("rotten_tomatoes", random))


def unlabelled_reviews(random):
    """Whole reviews of up to 150 words."""
    return _unlabelled([row for row in job_data.movie_reviews("imdb", random) if len(row["text"].split()) <= 150])


def triplets(random):
    long = [row["text"][:1000] for row in job_data.movie_reviews("imdb", random) if len(row["text"]) > 1000]
    return [dict(zip(("anchor", "positive", "negative"), long[3 * n :], strict=False)) for n in range(1024)], []
