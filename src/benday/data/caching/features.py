"""What a frozen model has computed, kept on the disk so that it need not run again."""

import math
import shutil
import tempfile
from collections.abc import Hashable

import numpy as np

from benday.data.caching.scratch import ScratchFile, scratch_folder
from benday.ir.types import FLOAT32, Array, Shape

SHARE_OF_DISK = 0.25


class FeatureStore:
    """Arrays of float32 by key, in a file that lasts as long as this object. It takes a share of the free space."""

    def __init__(self, most_bytes: float = math.inf) -> None:
        free = shutil.disk_usage(scratch_folder() or tempfile.gettempdir()).free
        self._room, self._file = min(free * SHARE_OF_DISK, most_bytes), ScratchFile()
        self._places: dict[Hashable, tuple[int, Shape]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._places

    def __getitem__(self, key: Hashable) -> Array:
        offset, shape = self._places[key]
        return np.frombuffer(self._file.read(offset, math.prod(shape) * FLOAT32.itemsize), FLOAT32).reshape(shape)

    def add(self, key: Hashable, features: Array) -> None:
        """Store the features, if there is room for them."""
        if key not in self._places and self._file.size + features.nbytes <= self._room:
            self._places[key] = self._file.append(features.astype(FLOAT32, copy=False).tobytes()), features.shape
