"""Fixed test inputs, on which each copy of a tokenizer, a resize or a tower is checked."""

import string
from collections.abc import Iterator

import numpy as np
from PIL import Image

TEXTS = (
    "a dog catches a frisbee",
    "AC/DC Concert <LIVE> at 9:30pm, it's $20!",
    "Crème brûlée à São Paulo, ÅNGSTRÖM, İstanbul, ΟΔΟΣ, cafe\u0301",
    "一只狗在接飞盘 こんにちは ｆｕｌｌ 안녕 🐕",
    "  spaces\tand\nlines &amp; snake_case  ",
    "a very long text " * 200,
    "",
    string.punctuation,
    *(f"x{mark}y {mark} z{mark}" for mark in string.punctuation),
)
_BLOB_PIXELS = 12
_FOOTAGE_WIDTH = 320
_FOOTAGE_HEIGHT = 240
_PAN_PIXELS = 4  # from one frame to the next


def picture(seed: int, width: int = 333, height: int = 250) -> Image.Image:
    """Return random blobs of colour, sharp enough that a crop one pixel out of place shows."""
    shape = (height // _BLOB_PIXELS, width // _BLOB_PIXELS, 3)
    blobs = np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
    return Image.fromarray(blobs).resize((width, height), Image.Resampling.BILINEAR)


def footage(frames: int) -> Iterator[Image.Image]:
    """Yield a pan with sharp light and soft colour, as cameras record and codecs keep them."""
    scene_size = (_FOOTAGE_WIDTH + _PAN_PIXELS * frames, _FOOTAGE_HEIGHT)
    colour = picture(0, 96, 48).resize(scene_size, Image.Resampling.BICUBIC)
    light = picture(1, *scene_size).convert("L").convert("RGB")
    scene = Image.blend(colour, light, 0.4)
    for left in range(0, _PAN_PIXELS * frames, _PAN_PIXELS):
        yield scene.crop((left, 0, left + _FOOTAGE_WIDTH, _FOOTAGE_HEIGHT))
