"""A picture to the uint8 square that an image tower takes. The tower does the normalising."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class Preprocess:
    """A model's own way to resize, crop and normalise."""

    height: int
    width: int
    short_edge: int | None  # resize the shorter side to this and crop the centre; None squashes
    round_crop: bool  # torchvision rounds an odd margin's half to even, transformers floors it
    resample: str  # the name of a Pillow filter
    mean: tuple[float, ...]  # per channel, on the 0-1 scale
    std: tuple[float, ...]

    def apply(self, picture: "Image") -> NDArray[np.uint8]:
        """Return uint8 [height, width, 3] from an RGB picture."""
        from PIL.Image import Resampling

        resample = Resampling[self.resample.upper()]
        return np.asarray(picture.resize((self.width, self.height), resample, self._box(picture)))

    def _box(self, picture: "Image") -> tuple[float, float, float, float]:
        """Map the crop back onto the picture, so that what is cut away is never resized."""
        width, height = picture.size
        if self.short_edge is None:
            return 0, 0, width, height
        short = min(width, height)
        left, right = self._span(width, self.short_edge * width // short, self.width)
        top, bottom = self._span(height, self.short_edge * height // short, self.height)
        return left, top, right, bottom

    def _span(self, length: int, resized: int, kept: int) -> tuple[float, float]:
        start = round((resized - kept) / 2) if self.round_crop else (resized - kept) // 2
        return start * length / resized, (start + kept) * length / resized
