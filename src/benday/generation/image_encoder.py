"""Runs a frozen vision tower, once for each image."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from benday.api.runner import inference_engine
from benday.base.errors import MemoryLimitError, NonFiniteError
from benday.base.options import option
from benday.base.progress import activity
from benday.base.sizes import format_bytes
from benday.data.caching.features import FeatureStore
from benday.data.collation.image_tokens import IMAGE_TILES, TILE_PLACES, ImageCatalog
from benday.generation.arithmetic import tower_precision
from benday.ir.types import FLOAT32, Array
from benday.models.model import Model
from benday.models.pretrained.with_images import require_vision, tower_of
from benday.runtime.engine import Engine
from benday.runtime.machine import Machine
from benday.training.step_spec import EntryPoint

FEWEST_TILES = 16


def padded_count(tiles: int) -> int:
    """Round a number of small tiles up to a power of two, or to one and a half times such. Each needs a compile."""
    count = FEWEST_TILES
    while count < tiles:
        count = count * 3 // 2 if count.bit_count() == 1 else count * 4 // 3
    return count


class ImageEncoder:
    """Gives the features of a catalog's images, and keeps them on the disk.

    Each image is encoded by itself, so that its features do not depend on a batch. The tower's weights stream from
    their file and its activations are freed after each call, so it takes next to no memory beside a training step.
    """

    def __init__(self, model: Model, images: ImageCatalog, machine: Machine, exact: bool = True) -> None:
        """Unless it is `exact`, it may compute in the precision that `arithmetic` chooses."""
        self.images, self.width, self._tower = images, require_vision(model).feature_width, tower_of(model)
        self.compute_on(machine)
        self._low_precision = None if exact else tower_precision(self._tower, machine)

    def compute_on(self, machine: Machine, beside: Engine | None = None) -> None:
        """Start anew on that machine, in the precision of the engine that it runs `beside`.

        Under a memory limit, it takes turns with that engine in what the engine's weights and state leave.
        """
        self._machine, self._beside, self._held_bytes = machine, beside, 0
        self._low_precision = beside.step_spec.low_precision if beside else None
        if beside and machine.limit_bytes is not None:
            self._held_bytes = beside.store.layout.total_bytes - beside.store.layout.mapped_bytes
        self._loaded: tuple[Engine, EntryPoint] | None = None
        self._stored, self._is_full = FeatureStore(), False

    def has_features(self, number: int) -> bool:
        return number in self._stored

    def features(self, numbers: Iterable[int], tiles_of: Callable[[int], Array]) -> dict[int, Array]:
        """Return the features of those images, [tokens, width], by their numbers."""
        numbers = list(numbers)
        found = {number: self._stored[number] for number in numbers if number in self._stored}
        if len(found) == len(numbers):
            return found
        if self._beside and self._machine.limit_bytes is not None:
            self._beside.release_arena()
        with activity("Encoding images"), self._naming_the_limit():
            for number in (number for number in numbers if number not in found):
                found[number] = self._encoded(number, tiles_of(number))
                self._store(number, found[number])
        self._engine()[0].release_arena()
        return found

    @contextmanager
    def _naming_the_limit(self) -> Iterator[None]:
        try:
            yield
        except MemoryLimitError as error:
            limit, needed = self._machine.limit_bytes, error.minimum_bytes + self._held_bytes
            if limit is None or needed <= limit:  # it is the machine that has no room
                raise
            raise MemoryLimitError(
                f"{option('memory_limit')} is {format_bytes(limit)}, and encoding an image needs {needed:,} bytes "
                f"({format_bytes(needed)}). Set it to that, or give a smaller {option('image_size')}.",
                needed,
            ) from error

    def _engine(self) -> tuple[Engine, EntryPoint]:
        if self._loaded is None:
            machine, limit = self._machine, self._machine.limit_bytes
            if limit is not None:
                machine = replace(machine, memory_limit=max(limit - self._held_bytes, 1))
            engine, entry_point = inference_engine(self._tower, None, None, machine, self._low_precision)
            engine.load_weights(self._tower)
            engine.streams = engine.store.device.is_host  # a GPU would copy the tower for each image
            self._loaded = engine, entry_point
        return self._loaded

    def _encoded(self, number: int, tiles: Array) -> Array:
        images, (engine, entry_point) = self.images, self._engine()
        calls: Iterable[dict[str, Array]]
        if TILE_PLACES in self._tower.inputs:  # the tiles of an image see each other
            calls = [images.tower_inputs([number], {number: tiles}, padded_count(len(tiles)))]
        else:
            calls = ({IMAGE_TILES: images.processor.normalized(tile[None])} for tile in tiles)
        parts = [
            engine.run(entry_point, {name: array[None] for name, array in call.items()})["logits"][0] for call in calls
        ]
        features = np.concatenate(parts, dtype=FLOAT32)[: images.token_count(number)]
        if not np.isfinite(features).all():
            raise NonFiniteError(
                f"The vision tower's features of {str(images.files[number].path)!r} are not finite. Check its weights, "
                "or compute in float32."
            )
        return features

    def _store(self, number: int, features: Array) -> None:
        self._stored.add(number, features)
        if number not in self._stored and not self._is_full:
            self._is_full = True
            warnings.warn(
                "The images' features fill a quarter of the cache folder's free space, so further images are encoded "
                "each time. Set BENDAY_CACHE_DIR to a folder on a larger disk.",
                stacklevel=2,
            )
