"""How a model takes images: the sizes that they are brought to, and what its decoder does with their tokens."""

import math
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

Size = tuple[int, int]  # width and height

_LONGEST_TILED_EDGE = 4096


class ImageFamily(StrEnum):
    """Models that resize images, and mark them in a prompt, in the same way."""

    IDEFICS3 = auto()
    QWEN3_5 = auto()
    GEMMA3 = auto()
    GEMMA4 = auto()


class WholeImageLayers(StrEnum):
    """The layers in which an image's tokens also see its later tokens."""

    NONE = auto()
    SLIDING = auto()
    ALL = auto()


class Tiling(NamedTuple):
    """How one image becomes tiles. Each tile is one run of the encoder, and one span of tokens."""

    sizes: list[Size]  # that it is resized to, one after the other
    grid: Size  # of the tiles that the last size is cut into. If there are several, all of it follows as one more
    tokens: Size  # of each tile

    @property
    def num_tiles(self) -> int:
        """The tiles, with the one that has the whole image."""
        return math.prod(self.grid) + (self.grid != (1, 1))


@dataclass(frozen=True)
class ImageFormat:
    """A model's settings for images. Manifests hold these field names."""

    family: ImageFamily
    patch_size: int
    merge_size: int  # a square of this many patches each way becomes one token
    resample: int  # Pillow's number for the filter
    # A pixel's value in each channel is multiplied by the scale, and then the offset is added.
    scales: tuple[float, ...]
    offsets: tuple[float, ...]
    tile_side: int = 0  # in pixels, if the encoder takes only one size
    longest_edge: int = 0  # if set, an image is first scaled to it
    splits: bool = False  # into tiles
    least_pixels: int = 0
    most_pixels: int = 0
    position_side: int = 0  # of a table of positions that is stretched over each image
    pad_token_id: int = 0  # that the decoder reads for an image's tokens
    rotary_sections: tuple[int, ...] = ()  # how many frequencies turn with time, with rows and with columns
    whole_image_layers: WholeImageLayers = WholeImageLayers.NONE

    @property
    def token_side(self) -> int:
        """The pixels each way that one token stands for."""
        return self.patch_size * self.merge_size

    def tiling(self, width: int, height: int) -> Tiling:
        """Plans an image as transformers' processor does."""
        if not (side := self.tile_side):
            fit = self._within_area if self.family is ImageFamily.QWEN3_5 else self._filling_area
            columns, rows = fit(width, height)
            return Tiling([(columns * self.token_side, rows * self.token_side)], (1, 1), (columns, rows))
        sizes = [_with_longest_edge(width, height, self.longest_edge)] if self.longest_edge else []
        grid = _grid_over(*(sizes or [(width, height)])[0], side) if self.splits else (1, 1)
        return Tiling([*sizes, (grid[0] * side, grid[1] * side)], grid, (side // self.token_side,) * 2)

    def _within_area(self, width: int, height: int) -> Size:
        """Returns the tokens of the nearest size that has from `least_pixels` to `most_pixels`."""
        step = self.token_side
        columns, rows = round(width / step), round(height / step)
        if columns * rows * step**2 > self.most_pixels:
            excess = math.sqrt(width * height / self.most_pixels)
            return max(1, math.floor(width / excess / step)), max(1, math.floor(height / excess / step))
        if columns * rows * step**2 < self.least_pixels:
            growth = math.sqrt(self.least_pixels / (width * height))
            return math.ceil(width * growth / step), math.ceil(height * growth / step)
        return columns, rows

    def _filling_area(self, width: int, height: int) -> Size:
        """Returns the tokens of the largest size that has up to `most_pixels`."""
        step, factor = self.token_side, math.sqrt(self.most_pixels / (width * height))
        columns, rows = math.floor(factor * width / step), math.floor(factor * height / step)
        if columns and rows:
            return columns, rows
        length = min(max(width, height) // min(width, height), self.most_pixels // step**2)
        return (length, 1) if width > height else (1, length)


def _with_longest_edge(width: int, height: int, edge: int) -> Size:
    def scaled(width: int, height: int, edge: int, multiple: int) -> Size:
        other = int(edge / (width / height) if width >= height else edge * (width / height))
        other = max(1, other + -other % multiple)
        return (edge, other) if width >= height else (other, edge)

    size = scaled(width, height, edge, 2)
    return scaled(*size, _LONGEST_TILED_EDGE, 1) if max(size) > _LONGEST_TILED_EDGE else size


def _grid_over(width: int, height: int, side: int) -> Size:
    count = math.ceil(max(width, height) / side)
    other = int(count * side / (width / height) if width >= height else count * side * (width / height))
    return (count, math.ceil(other / side)) if width >= height else (math.ceil(other / side), count)
