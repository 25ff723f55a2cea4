"""Pads a GPU's batches to a few fixed sizes.

The pipeline sends batches of any size. A CUDA graph runs only the size that it was captured at,
and ONNX Runtime plans its work again for each new size.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

_DIVISORS = (1, 2, 4, 16)  # of a full batch


class Padder:
    """Copies each batch to the start of `inputs`, which has room for a full one.

    The padding is whatever rows earlier batches left there.

    Attributes:
        sizes: The sizes that a padded batch may have, largest first.
    """

    def __init__(self, inputs: "Tensor") -> None:
        self._inputs = inputs
        self.sizes = sorted({max(1, len(inputs) // divisor) for divisor in _DIVISORS}, reverse=True)

    def pad(self, pixels: "Tensor") -> "Tensor":
        """Return a batch at the smallest size that holds it. The next call writes over it."""
        count = len(pixels)
        smallest_fit = min(size for size in self.sizes if size >= count)
        self._inputs[:count].copy_(pixels)
        return self._inputs[:smallest_fit]
