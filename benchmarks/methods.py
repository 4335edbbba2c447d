"""DPO and GRPO in turns with TRL, distillation against its teacher, and the cost of a large batch of triplets."""

import argparse
import json
import random
import tempfile
from pathlib import Path
from statistics import median

from jobs import apart, measure, write

RECIPES = str(Path(__file__).absolute().with_name("method_recipes.py"))
#: For each part: its data, which is a function of `sweep_data`, and its contenders, from `method_recipes`.
PARTS = {
    "dpo": ("preferences", "benday_dpo", "trl_dpo"),
    "grpo": ("prompts", "benday_grpo", "trl_grpo"),
    "distillation": ("unlabelled_reviews", "distilled", "teacher"),
    "distillation-on-sentences": ("unlabelled_sentences", "distilled", "teacher"),
    "triplets": ("triplets", "large_batch", "small_batches"),
}


def rows_for(part, draws):
    """Return the training rows and the validation rows."""
    import sweep_data

    return getattr(sweep_data, PARTS[part][0])(draws)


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
                for contender in PARTS[part][1 : 3 - arguments.alone]:
                    seconds, peak = measure([[RECIPES, contender]], folder)
                    figures = json.loads(Path(folder, "figures.json").read_text())
                    print(f"{contender:13} {seconds:6.1f} s {peak:6.0f} MiB {figures}", flush=True)
                    times.append(seconds)
                ratios.append(times[-1] / times[0])
        if PARTS[part][2].startswith("trl") and not arguments.alone:
            print(f"{part}: {median(ratios):.2f} times as fast", flush=True)


if __name__ == "__main__":
    main()
