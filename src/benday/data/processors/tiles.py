"""The image processors of vision-language models, as transformers has them.

Each resizes an image and cuts it into tiles: squares of one size, which become a fixed number of tokens each.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from benday.ir.types import FLOAT32, Array

#: Width and height, in Pillow's order.
Size = tuple[int, int]
#: SmolVLM's processor makes no image larger than this before it cuts it.
LONGEST_SPLIT_EDGE = 4096


class Grid(NamedTuple):
    """Into how many rows and columns of tiles an image is cut."""

    rows: int
    columns: int


@dataclass(frozen=True)
class TileProcessor(ABC):
    """A pixel from 0 to 255 becomes `(pixel * scale - mean) / deviation`."""

    side: int  # of a tile, in pixels
    tokens_per_tile: int
    resample: int  # as Pillow numbers them
    scale: float
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    #: What the chat template writes for an image, and the token that features take the place of.
    marker: str
    image_token: str
    #: Whether the text model counts an image token's position by its row and column.
    has_axis_positions: ClassVar[bool] = False

    @abstractmethod
    def grid_for(self, size: Size) -> Grid: ...

    def tile_count(self, grid: Grid) -> int:
        return grid.rows * grid.columns

    def text_for(self, grid: Grid) -> str:
        """Return what replaces the marker. It has one image token for each of the `runs`."""
        return self.image_token

    def runs(self, grid: Grid) -> list[int]:
        """Return the length of each run of image tokens."""
        return [self.tile_count(grid) * self.tokens_per_tile]

    def tiles(self, image: Any) -> Array:
        """Return the bytes of an RGB image's tiles, as [tiles, 3, side, side]."""
        return self._cut(self._resized(image, self.grid_for(image.size)))

    def normalized(self, tiles: Array) -> Array:
        mean, deviation = (np.array(values, FLOAT32)[:, None, None] for values in (self.mean, self.deviation))
        return np.asarray((tiles * FLOAT32.type(self.scale) - mean) / deviation, FLOAT32)

    def _resized(self, image: Any, grid: Grid) -> Any:
        return image.resize((grid.columns * self.side, grid.rows * self.side), self.resample)

    def _cut(self, image: Any) -> Array:
        side = self.side
        by_tile = np.asarray(image).reshape(image.height // side, side, image.width // side, side, 3)
        return by_tile.transpose(0, 2, 4, 1, 3).reshape(-1, 3, side, side)


@dataclass(frozen=True)
class OneTile(TileProcessor):
    """Gemma 3's: each image is stretched to one tile."""

    end_token: str

    def grid_for(self, size: Size) -> Grid:
        return Grid(1, 1)

    def text_for(self, grid: Grid) -> str:
        return f"\n\n{self.marker}{self.image_token}{self.end_token}\n\n"


@dataclass(frozen=True)
class NativeResolution(TileProcessor):
    """Qwen's: an image keeps its size as far as it can, and each small tile is one token."""

    fewest_pixels: int
    most_pixels: int
    has_axis_positions: ClassVar[bool] = True

    def grid_for(self, size: Size) -> Grid:
        (width, height), side = size, self.side
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > self.most_pixels:
            shrinking = math.sqrt(height * width / self.most_pixels)
            rows, columns = (math.floor(extent / shrinking / side) for extent in (height, width))
        elif rows * columns * side**2 < self.fewest_pixels:
            growth = math.sqrt(self.fewest_pixels / (height * width))
            rows, columns = (math.ceil(extent * growth / side) for extent in (height, width))
        return Grid(max(rows, 1), max(columns, 1))


@dataclass(frozen=True)
class TilesAndOverview(TileProcessor):
    """SmolVLM's: an image gets a `longest_edge` and is cut into tiles. One more tile shows all of it."""

    longest_edge: int | None  # with None it keeps its size
    splits: bool

    def _scaled(self, size: Size) -> Size:
        if self.longest_edge is None:
            return size
        width, height = _with_longest_edge(size, self.longest_edge)
        if size[0] >= size[1]:
            height = max(height + height % 2, 1)
        else:
            width = max(width + width % 2, 1)
        if max(width, height) > LONGEST_SPLIT_EDGE:
            width, height = _with_longest_edge((width, height), LONGEST_SPLIT_EDGE)
        return max(width, 1), max(height, 1)

    def grid_for(self, size: Size) -> Grid:
        if not self.splits:
            return Grid(1, 1)
        scaled = self._scaled(size)
        width, height = _with_longest_edge(scaled, math.ceil(max(scaled) / self.side) * self.side)
        return Grid(max(math.ceil(height / self.side), 1), max(math.ceil(width / self.side), 1))

    def tile_count(self, grid: Grid) -> int:
        return 1 if grid == (1, 1) else grid.rows * grid.columns + 1

    def text_for(self, grid: Grid) -> str:
        fence = "<fake_token_around_image>"
        overview = f"{fence}<global-img>{self.image_token}{fence}"
        if grid == (1, 1):
            return overview
        lines = [
            "".join(f"{fence}<row_{row}_col_{column}>{self.image_token}" for column in range(1, grid.columns + 1))
            for row in range(1, grid.rows + 1)
        ]
        return "\n".join([*lines, "", overview])

    def runs(self, grid: Grid) -> list[int]:
        return [self.tokens_per_tile] * self.tile_count(grid)

    def tiles(self, image: Any) -> Array:
        grid = self.grid_for(image.size)
        whole = self._resized(image.resize(self._scaled(image.size), self.resample), grid)
        if grid == (1, 1):
            return self._cut(whole)
        return np.concatenate([self._cut(whole), self._cut(self._resized(whole, Grid(1, 1)))])


def _with_longest_edge(size: Size, edge: int) -> Size:
    width, height = size
    ratio = width / height
    return (edge, int(edge / ratio)) if width >= height else (int(edge * ratio), edge)
