"""Frames from the decoders to one uint8 batch on a GPU, at the tower's size."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from reelvec.media.preprocess import Preprocess

_RESIZED_AT_ONCE = 64  # frames, which take four times their size as floats


class Uploader:
    """Always call it on the same stream."""

    def __init__(self, preprocess: Preprocess, device: torch.device) -> None:
        self._preprocess, self._device = preprocess, device
        self._weights = lru_cache(maxsize=64)(self._make_weights)

    def upload(self, parts: Sequence[Any], batch_size: int) -> torch.Tensor:
        pieces: list[torch.Tensor] = []
        for shape, alike in groupby(parts, lambda p: isinstance(p, np.ndarray) and p.shape[1:]):
            if not shape:
                pieces += map(from_dlpack, alike)
                continue
            arrays, pinned = list(alike), self._device.type == "cuda"
            count = sum(map(len, arrays))
            staging = torch.empty((count, *shape), dtype=torch.uint8, pin_memory=pinned)
            np.concatenate(arrays, out=staging.numpy())
            frames = staging.to(self._device, non_blocking=True)
            if shape[:2] == (self._preprocess.height, self._preprocess.width):
                pieces.append(frames)
            else:
                pieces += map(self._resize, frames.split(min(batch_size, _RESIZED_AT_ONCE)))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def _resize(self, frames: torch.Tensor) -> torch.Tensor:
        """Halves round up, as in Pillow."""
        across, down, across_first = self._weights(frames.shape[2], frames.shape[1])
        if torch.backends.cuda.matmul.fp32_precision == "tf32":  # the calling program's choice
            across, down = across.double(), down.double()
        planes = frames.permute(0, 3, 1, 2).to(down.dtype, memory_format=torch.contiguous_format)
        for is_across in (across_first, not across_first):
            planes = planes @ across if is_across else down @ planes
            planes.add_(0.5).floor_().clamp_(0, 255)
        return planes.permute(0, 2, 3, 1).to(torch.uint8, memory_format=torch.contiguous_format)

    def _make_weights(self, width: int, height: int) -> tuple[torch.Tensor, torch.Tensor, bool]:
        across, down, across_first = self._preprocess.weights(width, height)
        device = self._device
        return torch.tensor(across, device=device), torch.tensor(down, device=device), across_first
