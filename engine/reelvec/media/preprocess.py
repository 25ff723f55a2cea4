"""A picture to the uint8 square that an image tower takes. The tower does the normalising."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL.Image import Image


class Weights(NamedTuple):
    """A channel becomes `down @ channel @ across`, rounded to uint8 after each product."""

    across: NDArray[np.float32]
    down: NDArray[np.float32]
    across_first: bool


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
        box = self.box(*picture.size)
        return np.asarray(picture.resize((self.width, self.height), resample, box))

    def weights(self, width: int, height: int) -> Weights:
        """Return `apply` for one size as matrices, read off Pillow's own results.

        Nothing less will do: on soft video, rounding that differs by a level here and there moves
        SigLIP's vector to a cosine of 0.995.
        """
        from PIL import Image

        resample, box = Image.Resampling[self.resample.upper()], self.box(width, height)

        def along(length: int, kept: int, start: float, end: float) -> NDArray[np.float32]:
            identity = Image.fromarray(np.eye(length, dtype=np.float32))
            return np.array(identity.resize((kept, length), resample, (start, 0, end, length)))

        across, down = along(width, self.width, *box[::2]), along(height, self.height, *box[1::2]).T
        # Which pass comes first depends on the size, by a rule that Pillow has changed before.
        noise = np.random.default_rng(0).integers(0, 256, (height, width), np.uint8)
        want = self.apply(Image.fromarray(noise))
        misses = [
            np.abs(got.round().clip(0, 255) - want).sum()
            for got in (
                down @ (noise @ across).round().clip(0, 255),
                (down @ noise).round().clip(0, 255) @ across,
            )
        ]
        return Weights(across, down, bool(misses[0] <= misses[1]))

    def box(self, width: int, height: int) -> tuple[float, float, float, float]:
        """Map the crop back onto the picture, so that what is cut away is never resized."""
        if self.short_edge is None:
            return 0, 0, width, height
        short = min(width, height)
        left, right = self._span(width, self.short_edge * width // short, self.width)
        top, bottom = self._span(height, self.short_edge * height // short, self.height)
        return left, top, right, bottom

    def _span(self, length: int, resized: int, kept: int) -> tuple[float, float]:
        start = round((resized - kept) / 2) if self.round_crop else (resized - kept) // 2
        return start * length / resized, (start + kept) * length / resized
