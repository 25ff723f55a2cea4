"""The model's own torch code, in fp32 on the CPU."""

import numpy as np
import torch
from numpy.typing import NDArray

from reelvec.models.model import Model


class TorchRuntime:
    batch_size = 8
    concurrency = 1

    def __init__(self, model: Model, cores: int) -> None:
        self._model = model
        if torch.get_num_threads() > cores:  # torch does not see a cgroup's quota
            torch.set_num_threads(cores)

    def load_image_tower(self) -> None:
        self._model.load()

    def encode_images(self, *parts: NDArray[np.uint8]) -> NDArray[np.float32]:
        return _run(self._model.load().image_tower, torch.from_numpy(np.concatenate(parts)))

    def encode_tokens(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        return _run(self._model.load().text_tower, torch.from_numpy(ids))


def _run(tower: torch.nn.Module, batch: torch.Tensor) -> NDArray[np.float32]:
    with torch.inference_mode():
        vectors: NDArray[np.float32] = tower(batch).contiguous().numpy()
    return vectors
