"""Random changes to a training image that leave its label true."""

from collections.abc import Collection, Iterable
from typing import Any, Literal, get_args

import numpy as np

from benday.base.errors import InputError, suggest

Change = Literal["flip", "crop"]
#: A crop keeps at least this share of the area, and its sides' shares differ by at most this factor.
LEAST_AREA, MOST_STRETCH = 0.5, 4 / 3
FLIP_LEFT_RIGHT = 0  # as Pillow numbers it


def checked_changes(given: Iterable[str] | str | None) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else list(given or ())
    for name in (name for name in names if name not in get_args(Change)):
        raise InputError(f"There is no augmentation {name!r}. {suggest(str(name), get_args(Change))}")
    return tuple(sorted(set(names)))


def varied(image: Any, changes: Collection[str], random: np.random.Generator) -> Any:
    if "crop" in changes:
        area, stretch = random.uniform(LEAST_AREA, 1), MOST_STRETCH ** random.uniform(-1, 1)
        shares = np.sqrt([area * stretch, area / stretch]).clip(max=1)
        size = np.ceil(shares * image.size).astype(int)
        corner = random.integers(image.size - size + 1)
        image = image.crop((*corner.tolist(), *(corner + size).tolist()))
    return image.transpose(FLIP_LEFT_RIGHT) if "flip" in changes and random.random() < 0.5 else image
