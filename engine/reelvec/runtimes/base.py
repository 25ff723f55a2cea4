"""What the pipeline needs from a backend."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Runtime(Protocol):
    """Each tower loads on its first call. Both return raw float32 [N, D] vectors."""

    batch_size: int  # frames per call at which `encode_images` is fastest
    lanes: int  # how many `encode_images` calls should run at once to fill the device

    def load_image_tower(self) -> None:
        """Do the slow work of a first `encode_images` call now, in this thread."""

    def encode_images(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Take RGB [N, H, W, 3], already resized by the model's `Preprocess`."""

    def encode_tokens(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        """Take padded token ids [N, length]."""
