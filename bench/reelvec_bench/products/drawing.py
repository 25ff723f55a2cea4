"""Draw what suppliers post: tables, nameplates, cards and slogans, each in a style of its own."""

from collections.abc import Sequence
from functools import cache
from random import Random

from PIL import Image, ImageDraw, ImageFilter, ImageFont

from reelvec.errors import ReelvecError

Grid = Sequence[Sequence[str]]
_CHINESE = ("Noto Sans CJK SC", "Noto Sans CJK JP", "WenQuanYi Micro Hei", "WenQuanYi Zen Hei")
_CHINESE_TOO = ("PingFang SC", "Hiragino Sans GB", "Microsoft YaHei", "SimHei")
_THEMES = (  # paper, ink, shade, rule
    ("#ffffff", "#222222", "#eef1f4", "#b8bec4"),
    ("#fbf8f1", "#3a3226", "#f0e8d6", "#cbbf9f"),
    ("#16283c", "#f2f5f8", "#23405e", "#4d6b8a"),
    ("#ffffff", "#555555", "#e3effb", "#ffffff"),
)


@cache
def font_files(language: str) -> list[str]:
    """DejaVu comes with matplotlib. A Chinese font has to be installed."""
    from matplotlib import font_manager

    if language == "en":
        return [font_manager.findfont(name) for name in ("DejaVu Sans", "DejaVu Serif")]
    for path in sorted(font_manager.findSystemFonts()):
        try:
            if ImageFont.truetype(path).getname()[0] in (*_CHINESE, *_CHINESE_TOO):
                return [path]
        except OSError:
            continue
    advice = "install one, such as fonts-wqy-microhei, or pass --language en"
    raise ReelvecError(f"there is no Chinese font: {advice}")


class Artist:
    def __init__(self, random: Random, language: str) -> None:
        self._random = random
        self._file = random.choice(font_files(language))
        self.paper, self._ink, self._shade, self._rule = random.choice(_THEMES)

    def table(self, grid: Grid, title: str, footnote: str, width: int | None = None) -> Image.Image:
        random = self._random
        size, centred = random.randint(18, 28), random.random() < 0.5
        while True:
            font = self._font(size)
            columns = [
                max(map(font.getlength, column)) + 2 * size for column in zip(*grid, strict=True)
            ]
            if not width or sum(columns) <= width - 60:
                break
            size -= 1
        width = width or max(640, round(sum(columns)) + 60)
        columns = [column * (width - 60) / sum(columns) for column in columns]
        pitch, top = round(size * random.uniform(1.8, 2.6)), 4 * size
        image = Image.new("RGB", (width, top + pitch * len(grid) + 3 * size), self.paper)
        pen = ImageDraw.Draw(image)
        pen.text((width / 2, 2 * size), title, self._ink, self._font(size + 8), "mm")
        for number, row in enumerate(grid):
            x, y = 30.0, top + number * pitch
            for text, span in zip(row, columns, strict=True):
                fill = self.paper if number % 2 else self._shade
                pen.rectangle((x, y, x + span, y + pitch), fill, self._rule)
                where = (x + (span / 2 if centred else size * 0.6), y + pitch / 2)
                pen.text(where, text, self._ink, font, "mm" if centred else "lm")
                x += span
        pen.text((30, image.height - 1.5 * size), footnote, self._ink, self._font(size - 4), "lm")
        return image

    def nameplate(self, pairs: Grid, maker: str) -> Image.Image:
        """A metal plate, photographed a little askew and a little out of focus."""
        random, font = self._random, self._font(size := self._random.randint(20, 26))
        joint = random.choice([": ", ":", "  "])
        texts, across = [joint.join(pair) for pair in pairs], random.choice([1, 2])
        span = round(max(map(font.getlength, [*texts, maker]))) + 3 * size
        rows = -(-len(texts) // across)
        plate = Image.new("RGB", (span * across + 2 * size, (2 * rows + 5) * size), "#c9ccd0")
        pen = ImageDraw.Draw(plate)
        pen.rounded_rectangle(
            (6, 6, plate.width - 6, plate.height - 6), 12, outline="#333", width=2
        )
        pen.text((plate.width / 2, 2 * size), maker, "#111", font, "mm")
        for number, text in enumerate(texts):
            row, column = divmod(number, across)
            pen.text((2 * size + column * span, (4 + 2 * row) * size), text, "#111", font)
        photo = Image.new("RGB", (plate.width + 160, plate.height + 160), "#31506b")
        photo.paste(plate, (80, 80))
        photo = photo.rotate(random.uniform(-4, 4), Image.Resampling.BICUBIC, fillcolor="#31506b")
        return photo.filter(ImageFilter.GaussianBlur(random.uniform(0.3, 0.9)))

    def cards(self, pairs: Grid, width: int) -> Image.Image:
        """Each label stands over its value."""
        image = Image.new("RGB", (width, 130 * -(-len(pairs) // 2) + 40), self.paper)
        pen = ImageDraw.Draw(image)
        for number, (label, value) in enumerate(pairs):
            x, y = width * (0.27 + 0.46 * (number % 2)), 130 * (number // 2) + 20
            pen.rounded_rectangle((x - 160, y, x + 160, y + 112), 10, self._shade)
            pen.text((x, y + 32), label, self._ink, self._font(20), "mm")
            pen.text((x, y + 76), value, self._ink, self._font(26), "mm")
        return image

    def advert(self, lines: Sequence[str], width: int, height: int) -> Image.Image:
        random = self._random
        image = Image.new("RGB", (width, height), self.paper)
        pen = ImageDraw.Draw(image)
        for _ in range(5):
            x, y = random.randint(0, width - 200), random.randint(height // 2, height - 120)
            shape = pen.ellipse if random.random() < 0.5 else pen.rectangle
            colour = tuple(random.randint(60, 220) for _ in "rgb")
            shape((x, y, x + random.randint(80, 260), y + random.randint(50, 110)), colour)
        for number, line in enumerate(lines):
            font = self._font(38 - 6 * number)
            pen.text((width / 2, 60 + 70 * number), line, self._ink, font, "mm")
        return image

    def _font(self, size: int) -> ImageFont.FreeTypeFont:
        return _font(self._file, size)


@cache
def _font(file: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)


def stack(images: Sequence[Image.Image]) -> Image.Image:
    banner, top = Image.new("RGB", (images[0].width, sum(image.height for image in images))), 0
    for image in images:
        banner.paste(image, (0, top))
        top += image.height
    return banner
