"""Writes the handwritten digits that come with Benday as image files and as arrays, for the tutorials.

They are the UCI digits of E. Alpaydin and C. Kaynak (CC BY 4.0). Each has 8 x 8 pixels, with values from 0 to 16.
"""

from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
SPLITS = {"train": slice(0, 300), "test": slice(300, 400)}

with np.load(files("benday.data") / "digits.npz") as arrays:
    images, labels = arrays["images"] / 16, arrays["labels"]

for split, rows in SPLITS.items():
    for number, (image, label) in enumerate(zip(images[rows], labels[rows], strict=True)):
        path = Path("digits", split, NAMES[label], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 255).astype(np.uint8)).save(path)

np.savez("digits.npz", images=images[:, None].astype(np.float32), labels=labels.astype(np.int64))
print("Wrote the folder digits, and digits.npz.")
