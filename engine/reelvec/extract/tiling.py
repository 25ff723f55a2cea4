"""Cut a tall image into overlapping tiles, since shrinking it would blur its print."""

import numpy as np
from numpy.typing import NDArray

Box = tuple[int, int, int, int]  # left, top, right, bottom, in the upright image's pixels
_SHORTEST_TILE = 1000
_ASPECT = 1.5
_OVERLAP = 0.2


def tile_height(width: int) -> int:
    return max(_SHORTEST_TILE, round(width * _ASPECT))


def is_tall(width: int, height: int) -> bool:
    return height > tile_height(width) * (1 + 2 * _OVERLAP)


def cut_rows(width: int, busy: NDArray[np.int64]) -> list[tuple[int, int]]:
    """Return each tile's top and bottom. `busy` counts the edges in each row of pixels.

    Both ends of a tile move to the quietest row nearby, so that few lines of text are cut through.
    """
    height, size = len(busy), tile_height(width)
    if not is_tall(width, height):
        return [(0, height)]
    overlap, slack = round(size * _OVERLAP), round(size * _OVERLAP / 2)

    def quietest(last: int) -> int:
        return last - int(np.argmin(busy[last - slack : last + 1][::-1]))

    tiles, top = [], 0
    while height - top > size:
        tiles.append((top, quietest(top + size)))
        top = quietest(tiles[-1][1] - overlap)
    return [*tiles, (top, height)]
