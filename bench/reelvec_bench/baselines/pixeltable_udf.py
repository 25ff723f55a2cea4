"""The Pixeltable function that encodes frames: like its own `clip`, but for any dual encoder.

It has a module to itself, because Pixeltable refuses a function that is defined in a script.
"""

from functools import cache
from typing import Any

import pixeltable as pxt
import torch
import transformers
from PIL.Image import Image
from pixeltable.func import Batch


@cache
def _load(name: str) -> tuple[Any, Any]:
    network = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    return network, transformers.AutoImageProcessor.from_pretrained(name)


@pxt.udf(batch_size=16)  # type: ignore[untyped-decorator]
def encode(images: Batch[Image], *, name: str) -> Batch[pxt.Array[(None,), pxt.Float]]:
    network, processor = _load(name)
    with torch.inference_mode():
        features = network.get_image_features(**processor(images, return_tensors="pt"))
    return list(features.pooler_output.numpy())
