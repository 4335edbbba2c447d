"""What `benday plan` says of well-known decoders' shapes, for each way of tuning: its memory and its estimated time."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from random_models import CONFIGS, write_random_model

METHODS = {"all weights": "", "LoRA": "--lora 16", "QLoRA": "--lora 16 --base-bits 4"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=CONFIGS, help=", ".join(CONFIGS))
    parser.add_argument("--shape", default="1x512", help="the rows and tokens of a batch")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.models:
            model = write_random_model(name, Path(folder, name), is_blank=True)
            for method, options in METHODS.items():
                flags = f"--shape input_ids={arguments.shape} --precision bfloat16 --json {options}".split()
                plan = json.loads(subprocess.check_output([sys.executable, "-m", "benday", "plan", model, *flags]))
                ways = (
                    f"{way['name']} {way['total_bytes'] / 2**30:.2f} GiB, {way['seconds']:.1f} s"
                    for way in plan["ways"]
                )
                print(f"{name}, {method}: {'; '.join(ways)}", flush=True)


if __name__ == "__main__":
    main()
