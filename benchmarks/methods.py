"""DPO and GRPO in turns with TRL, distillation against its teacher, and the cost of a large batch of triplets."""

import argparse
import json
import random
import tempfile
from pathlib import Path
from statistics import median

from jobs import apart, measure, write

RECIPES = str(Path(__file__).absolute().with_name("method_recipes.py"))
#: For each part: its contenders, which are functions of `method_recipes`.
PARTS = {
    "dpo": ("benday_dpo", "trl_dpo"),
    "grpo": ("benday_grpo", "trl_grpo"),
    "distillation": ("distilled", "teacher"),
    "triplets": ("large_batch", "small_batches"),
}


def rows_for(part, draws):
    """Return the training rows and the validation rows."""
    import job_data

    def says(role, text):
        return [{"role": role, "content": text}]

    if part == "grpo":
        rows = [{"prompt": says("user", prompt)} for prompt, _ in job_data.exchanges(draws) if len(prompt) < 60]
        return rows[:40], []
    sentences, reviews = (job_data.movie_reviews(source, draws) for source in ("rotten_tomatoes", "imdb"))
    if part == "distillation":
        return [{"text": row["text"]} for row in sentences[:2000]], sentences[2000:3000]
    if part == "triplets":
        long = [row["text"][:1000] for row in reviews if len(row["text"]) > 1000]
        return [dict(zip(("anchor", "positive", "negative"), long[3 * n :], strict=False)) for n in range(1024)], []
    praise, blame = ([row["text"] for row in sentences if row["label"] == label] for label in "10")
    prompts = (f"A viewer wrote: {' '.join(row['text'].split()[:30])}... What did you think?" for row in reviews)
    rows = [
        {"prompt": says("user", prompt), "chosen": says("assistant", good), "rejected": says("assistant", bad)}
        for prompt, good, bad in zip(prompts, praise[:256], blame, strict=False)
    ]
    return rows[:160], rows[160:]


def lay_out(part, seed, folder):
    for stem, rows in zip(("train", "test"), rows_for(part, random.Random(seed)), strict=True):
        write(Path(folder, f"{stem}.jsonl"), rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
    parser.add_argument("--turns", type=int, default=3, help="each draws its own rows")
    parser.add_argument("--alone", action="store_true", help="run only the first contender")
    arguments = parser.parse_args()
    for part in arguments.parts:
        ratios = []
        for seed in range(arguments.turns):
            with tempfile.TemporaryDirectory() as folder:
                apart(lay_out, part, seed, folder)
                times = []
                for contender in PARTS[part][: 2 - arguments.alone]:
                    seconds, peak = measure([[RECIPES, contender]], folder)
                    figures = json.loads(Path(folder, "figures.json").read_text())
                    print(f"{contender:13} {seconds:6.1f} s {peak:6.0f} MiB {figures}", flush=True)
                    times.append(seconds)
                ratios.append(times[-1] / times[0])
        if PARTS[part][1].startswith("trl") and not arguments.alone:
            print(f"{part}: {median(ratios):.2f} times as fast", flush=True)


if __name__ == "__main__":
    main()
