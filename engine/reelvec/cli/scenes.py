"""Small drawn clips for the demo."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw

from reelvec.media.writing import write_video

_SIZE, _RATE, _FRAMES = (320, 240), 12, 36
Pen = ImageDraw.ImageDraw


def _ball(pen: Pen, phase: float) -> None:
    pen.rectangle((0, 0, 320, 200), "white")
    pen.rectangle((0, 200, 320, 240), "gray")
    pen.circle((60 + 200 * phase, 164 - 110 * abs(math.sin(phase * 3 * math.pi))), 36, "red")


def _boat(pen: Pen, phase: float) -> None:
    x, y = 90 + 140 * phase, 160 + 4 * math.sin(phase * 12)
    pen.rectangle((0, 0, 320, 160), "skyblue")
    pen.rectangle((0, 160, 320, 240), "royalblue")
    pen.polygon([(x - 60, y), (x + 60, y), (x + 40, y + 24), (x - 40, y + 24)], "saddlebrown")
    pen.polygon([(x + 3, y - 115), (x + 55, y - 8), (x + 3, y - 8)], "white")
    pen.polygon([(x - 3, y - 95), (x - 48, y - 8), (x - 3, y - 8)], "ivory")
    pen.line((x, y - 120, x, y), "black", 3)


def _moon(pen: Pen, phase: float) -> None:
    pen.rectangle((0, 0, 320, 240), "midnightblue")
    stars = random.Random(0)
    for _ in range(60):
        pen.circle((stars.uniform(0, 320), stars.uniform(0, 240)), stars.uniform(0.5, 2), "white")
    x, y = 120 + 70 * phase, 130 - 50 * phase
    pen.circle((x, y), 48, "lightyellow")
    pen.circle((x + 22, y - 10), 42, "midnightblue")


def _snowman(pen: Pen, phase: float) -> None:
    pen.rectangle((0, 0, 320, 200), "lightsteelblue")
    pen.rectangle((0, 200, 320, 240), "snow")
    for y, radius in ((180, 46), (115, 34), (66, 24)):
        pen.circle((160, y), radius, "white", "gray")
    for spot in ((151, 60), (169, 60), (160, 105), (160, 122), (160, 165)):
        pen.circle(spot, 3, "black")
    pen.polygon([(160, 66), (186, 71), (160, 74)], "orange")
    pen.rectangle((144, 18, 176, 44), "black")
    pen.rectangle((134, 42, 186, 47), "black")
    flakes = random.Random(0)
    for _ in range(70):
        pen.circle(
            (flakes.uniform(0, 320), (flakes.uniform(0, 240) + 200 * phase) % 240), 2, "white"
        )


@dataclass(frozen=True)
class Scene:
    file_name: str
    query: str
    draw: Callable[[Pen, float], None]  # the second argument runs from 0 to 1

    def picture(self, phase: float) -> Image.Image:
        picture = Image.new("RGB", _SIZE)
        self.draw(ImageDraw.Draw(picture), phase)
        return picture


SCENES = (
    Scene("ball.mp4", "a red ball bouncing", _ball),
    Scene("boat.mp4", "a sailing boat at sea", _boat),
    Scene("moon.mp4", "the moon and stars at night", _moon),
    Scene("snowman.mp4", "a snowman in falling snow", _snowman),
)


def render(folder: Path) -> None:
    """Write the clips that `folder` lacks. No file is replaced."""
    folder.mkdir(parents=True, exist_ok=True)
    for scene in SCENES:
        if not (path := folder / scene.file_name).exists():
            write_video(path, (scene.picture(i / _FRAMES) for i in range(_FRAMES)), _RATE)
