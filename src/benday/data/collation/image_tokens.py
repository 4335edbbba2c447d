"""A job's images, and the tokens that stand for them among a text's.

In a *coded* row, each image token has a negative id that says which token of which image it is. So equal coded rows
are equal inputs, and all that a model needs to know about a token's image follows from the row.
"""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benday.base.errors import InputError
from benday.data.chat.encoding import ImageTexts
from benday.data.processors.image import map_in_threads, open_as_rgb
from benday.data.processors.tiles import Grid, TileProcessor
from benday.ir.types import FLOAT32, INT64, Array

#: The inputs of a text model that sees images, each [batch, length, ...]: what the vision tower has made for each
#: image token; each token's number within its image, from 1, or 0 for text; and its time, height and width.
IMAGE_FEATURES, IMAGE_OFFSETS, AXIS_POSITIONS = "image_features", "image_offsets", "axis_positions"
#: The inputs of a vision tower, each [batch, tiles, ...]: the pixels; and each tile's row and column, its image's rows
#: and columns, and that image's number in the batch's row, from 1, or 0 for padding.
IMAGE_TILES, TILE_PLACES = "image_tiles", "tile_places"
MOST_TOKENS_PER_IMAGE = 1 << 20


class ImageFile(NamedTuple):
    """An image that has been looked at."""

    path: Path
    digest: str  # of its contents
    grid: Grid


class ImageCatalog:
    """Numbers the distinct images, and makes the inputs for rows that have their tokens."""

    def __init__(self, processor: TileProcessor, image_id: int) -> None:
        self.processor, self.image_id = processor, image_id
        self.files: list[ImageFile] = []
        self._numbers: dict[str | Path, int] = {}  # by digest, and by path

    def numbers_of(self, paths: Sequence[Path]) -> list[int]:
        """Return the number of each image. A new one is decoded, so that a damaged file shows now."""
        unseen = [path for path in dict.fromkeys(paths) if path not in self._numbers]
        for file in map_in_threads(self._looked_at, unseen):
            if file.digest not in self._numbers:
                self._numbers[file.digest] = len(self.files)
                self.files.append(file)
            self._numbers[file.path] = self._numbers[file.digest]
        return [self._numbers[path] for path in paths]

    def _looked_at(self, path: Path) -> ImageFile:
        grid = self.processor.grid_for(open_as_rgb(path).size)
        if sum(self.processor.runs(grid)) >= MOST_TOKENS_PER_IMAGE:
            raise InputError(f"The image {str(path)!r} would take over a million tokens. Make it smaller.")
        return ImageFile(path, hashlib.sha256(path.read_bytes()).hexdigest(), grid)

    def tile_count(self, number: int) -> int:
        return self.processor.tile_count(self.files[number].grid)

    def token_count(self, number: int) -> int:
        return self.tile_count(number) * self.processor.tokens_per_tile

    # From a conversation to its tokens

    def texts(self, numbers: Sequence[int]) -> ImageTexts | None:
        """Return what `ChatEncoder` needs for a conversation with those images."""
        texts = [self.processor.text_for(self.files[number].grid) for number in numbers]
        return ImageTexts(self.processor.marker, texts) if texts else None

    def repeats(self, ids: Array, numbers: Sequence[int]) -> tuple[Array, Sequence[int]]:
        """Return how often the model reads each of the ids that `ChatEncoder` gave, and the images that they have.

        The ids may be those of only the start of the conversation.
        """
        repeats, places, count = np.ones(len(ids), INT64), np.flatnonzero(ids == self.image_id), 0
        while len(places):
            runs = self.processor.runs(self.files[numbers[count]].grid) if count < len(numbers) else []
            if not 0 < len(runs) <= len(places):
                raise InputError(f"A message holds {self.processor.image_token!r}, the model's image token. Remove it.")
            repeats[places[: len(runs)]] = runs
            places, count = places[len(runs) :], count + 1
        return repeats, numbers[:count]

    def coded(self, ids: Array, numbers: Sequence[int]) -> Array:
        """Return the coded row for ids that have all tokens of those images."""
        row = ids.astype(INT64)
        if len(numbers):
            firsts = [int(number) * MOST_TOKENS_PER_IMAGE for number in numbers]
            codes = [first + np.arange(self.token_count(number)) for first, number in zip(firsts, numbers, strict=True)]
            row[ids == self.image_id] = -1 - np.concatenate(codes)
        return row

    # From coded rows to a model's inputs

    def plain(self, coded: Array) -> Array:
        """Return the ids that the tokenizer has for coded ones."""
        return np.where(coded < 0, self.image_id, coded)

    @staticmethod
    def numbers_in(coded: Array) -> list[int]:
        return list(map(int, np.unique((-1 - coded[coded < 0]) // MOST_TOKENS_PER_IMAGE)))

    @staticmethod
    def offsets(coded: Array) -> Array:
        return np.where(coded < 0, (-1 - coded) % MOST_TOKENS_PER_IMAGE + 1, 0)

    @staticmethod
    def features(coded: Array, of_images: Mapping[int, Array], width: int) -> Array:
        """Return the features at each token, from those of whole images by their numbers. Text has zeros."""
        numbers, places = np.divmod(-1 - coded, MOST_TOKENS_PER_IMAGE)
        features = np.zeros((*coded.shape, width), FLOAT32)
        for number, own in of_images.items():
            features[numbers == number] = own[places[numbers == number]]
        return features

    def axis_positions(self, row: Array) -> Array:
        """Return [length, 3] for a whole coded row, as Qwen counts.

        An image's tokens share a time, and count their rows and columns from it. Text goes on after the largest.
        """
        steps, within = (row >= 0).astype(INT64), np.zeros((len(row), 3), INT64)
        for first in np.flatnonzero(self.offsets(row) == 1):
            rows, columns = self.files[self.numbers_in(row[first : first + 1])[0]].grid
            end = first + rows * columns
            within[first:end, 1], within[first:end, 2] = np.divmod(np.arange(rows * columns), columns)
            steps[end - 1] = max(rows, columns)
        return np.asarray((np.cumsum(steps) - steps)[:, None] + within)

    # From files to a vision tower's inputs

    def tiles(self, number: int) -> Array:
        """Decode an image into the bytes of its tiles."""
        file = self.files[number]
        if len(tiles := self.processor.tiles(open_as_rgb(file.path))) != self.tile_count(number):
            raise InputError(f"The image {str(file.path)!r} has changed since it was first read. Start again.")
        return tiles

    def tower_inputs(self, numbers: Sequence[int], tiles: Mapping[int, Array], count: int) -> dict[str, Array]:
        """Return one row of a tower's inputs: the tiles of those images end to end, padded to `count`."""
        side, first = self.processor.side, 0
        pixels, places = np.zeros((count, 3, side, side), FLOAT32), np.zeros((count, 5), INT64)
        for position, number in enumerate(numbers, 1):
            own, grid = slice(first, first := first + len(tiles[number])), self.files[number].grid
            pixels[own] = self.processor.normalized(tiles[number])
            places[own, 0], places[own, 1] = np.divmod(np.arange(len(tiles[number])), grid.columns)
            places[own, 2:] = *grid, position
        return {IMAGE_TILES: pixels, TILE_PLACES: places}
