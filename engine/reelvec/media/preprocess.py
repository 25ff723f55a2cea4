"""Resizes and crops a picture to the uint8 input of an image tower. The tower normalises it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL.Image import Image, Resampling


class ResizeMatrices(NamedTuple):
    """A resize as two products: a channel becomes `down @ channel @ across`.

    The result is rounded to uint8 after each product, so their order matters.
    """

    across: NDArray[np.float32]
    down: NDArray[np.float32]
    across_first: bool


@dataclass(frozen=True)
class Preprocess:
    """The way in which one model resizes, crops and normalises its pictures."""

    height: int
    width: int
    short_edge: int | None  # resize the shorter side to this and crop the centre; None squashes
    round_crop: bool  # torchvision rounds an odd margin's half to even, transformers floors it
    resample: str  # the name of a Pillow filter
    mean: tuple[float, ...]  # per channel, on the 0-1 scale
    std: tuple[float, ...]

    @property
    def side(self) -> int:
        """The length to which a picture's shorter side is resized, at most."""
        return self.short_edge or max(self.width, self.height)

    def apply(self, picture: "Image") -> NDArray[np.uint8]:
        """Resize and crop an RGB picture to uint8 [height, width, 3], with Pillow.

        This is the reference for the faster ways: `resizing` on a CPU, and `weights` on a GPU.
        """
        box = self.box(picture.width, picture.height)
        return np.asarray(picture.resize((self.width, self.height), self._filter(), box))

    def box(self, width: int, height: int) -> tuple[float, float, float, float]:
        """Return the left, top, right and bottom of what the crop keeps of a picture of this size.

        Resizing only this part gives the crop, and what is cut away is never resized.
        """
        if self.short_edge is None:
            return 0, 0, width, height
        shorter = min(width, height)
        left, right = self._kept_range(width, self.short_edge * width // shorter, self.width)
        top, bottom = self._kept_range(height, self.short_edge * height // shorter, self.height)
        return left, top, right, bottom

    def is_across_first(self, width: int, height: int) -> bool:
        """Say whether Pillow resizes the rows of a picture of this size before its columns."""
        rows_lost = height - self.height
        columns_lost = width - self.width
        return rows_lost <= max(0, 2 * columns_lost)

    def weights(self, width: int, height: int) -> ResizeMatrices:
        """Return `apply` for pictures of one size as matrices, read off Pillow's own results."""
        left, top, right, bottom = self.box(width, height)
        across = self._resized_identity(width, self.width, left, right)
        down = self._resized_identity(height, self.height, top, bottom).T
        return ResizeMatrices(across, down, self.is_across_first(width, height))

    def _filter(self) -> "Resampling":
        from PIL.Image import Resampling

        return Resampling[self.resample.upper()]

    def _kept_range(self, length: int, resized: int, kept: int) -> tuple[float, float]:
        """Map the central `kept` of `resized` pixels back onto a side of `length` pixels."""
        margin = round((resized - kept) / 2) if self.round_crop else (resized - kept) // 2
        return margin * length / resized, (margin + kept) * length / resized

    def _resized_identity(
        self, length: int, kept: int, start: float, end: float
    ) -> NDArray[np.float32]:
        """Return the matrix [length, kept] by which Pillow resizes a row from `start` to `end`."""
        from PIL import Image

        identity = Image.fromarray(np.eye(length, dtype=np.float32))
        return np.array(identity.resize((kept, length), self._filter(), (start, 0, end, length)))
