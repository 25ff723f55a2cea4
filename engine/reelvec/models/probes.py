"""Fixed inputs on which every copy of a tokenizer, a resize or a tower is checked."""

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


def picture(seed: int, width: int = 333, height: int = 250) -> Image.Image:
    """Return blobs of colour, sharp enough that a crop one pixel out of place shows."""
    cells = np.random.default_rng(seed).integers(0, 256, (height // 12, width // 12, 3), np.uint8)
    return Image.fromarray(cells).resize((width, height), Image.Resampling.BILINEAR)


def footage(frames: int) -> Iterator[Image.Image]:
    """Yield a pan with sharp light and soft colour, as cameras record and codecs keep them."""
    size = (320 + 4 * frames, 240)
    colour = picture(0, 96, 48).resize(size, Image.Resampling.BICUBIC)
    scene = Image.blend(colour, picture(1, *size).convert("L").convert("RGB"), 0.4)
    return (scene.crop((4 * step, 0, 4 * step + 320, 240)) for step in range(frames))
