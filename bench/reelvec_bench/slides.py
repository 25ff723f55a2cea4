"""A recorded talk: ten slides, and three seconds of a clip in the middle of one."""

from collections.abc import Iterator
from itertools import cycle, islice, repeat
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from reelvec.media.writing import write_video
from reelvec_bench.fixtures.footage import RATE, resized_frames

SLIDE_SECONDS, EVENT_SECONDS = 60, 3
_SIZE, _EVENT_SLIDE, _EVENT_PLACE = (1280, 720), 5, 0.455
_SLIDES = {
    "Quarterly Revenue": ("Sales rose in the north", "Margins held"),
    "Hiring Plan": ("Four engineers", "One designer"),
    "Security Audit": ("Rotate the keys", "Review access"),
    "Customer Feedback": ("Faster replies", "Clearer prices"),
    "Product Roadmap": ("A beta in spring", "The launch in autumn"),
    "Marketing Budget": ("Less on print", "More on events"),
    "Office Move": ("A new lease", "Packing in June"),
    "Supply Chain": ("Two new vendors", "Shorter lead times"),
    "Climate Goals": ("Solar on the roof", "Fewer flights"),
    "Open Questions": ("What did we miss", "Who decides"),
}


def write_talk(path: Path, clip: str) -> list[tuple[str, float, float]]:
    """Return each slide's title, start and end in seconds, and then the event's, with no title."""
    held, event = SLIDE_SECONDS * RATE, EVENT_SECONDS * RATE
    before = round(held * _EVENT_PLACE)

    def pictures() -> Iterator[Image.Image]:
        for number, (title, points) in enumerate(_SLIDES.items()):
            slide = _draw(title, points)
            if number == _EVENT_SLIDE:
                yield from repeat(slide, before)
                yield from islice(cycle(islice(resized_frames(clip, _SIZE), event)), event)
            yield from repeat(slide, held - (before + event) * (number == _EVENT_SLIDE))

    write_video(path, pictures(), RATE, options={"preset": "veryfast"})
    start = _EVENT_SLIDE * SLIDE_SECONDS + before / RATE
    shown = [(t, n * SLIDE_SECONDS, (n + 1) * SLIDE_SECONDS) for n, t in enumerate(_SLIDES)]
    return [*shown, ("", start, start + EVENT_SECONDS)]


def _draw(title: str, points: tuple[str, ...]) -> Image.Image:
    """All share one layout, so that only their words tell them apart."""
    slide = Image.new("RGB", _SIZE, "white")
    pen = ImageDraw.Draw(slide)
    pen.rectangle((0, 0, _SIZE[0], 200), "#14375e")
    pen.text((80, 45), title, "white", ImageFont.load_default(96))
    for row, point in enumerate(points):
        pen.text((100, 290 + 120 * row), f"- {point}", "black", ImageFont.load_default(60))
    return slide
