"""Drawn pictures and made-up texts, on which a tower is quantised and its precisions are tried.

They take no download and nobody's photos, and a seed always gives the same one. The pictures are
as varied as users' files: busy and empty, sharp and soft, dark, noisy, compressed, and slides.
"""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

_SIDE = 320
_KINDS = ("plain", "dark", "plain", "blurred", "plain", "noisy", "plain", "slide")
_LETTERS = list("aabcdeeefghiiklmnnooprrssttuvwy     ")
# Each of these has its choices between bars.
_SUBJECTS = (
    "a man|a young woman|two children|an old farmer|a black dog|the cat|a crowd of people|a chef|"
    "someone|a football player|a red car|a flock of birds|a cartoon robot|Maria|the band|a baby"
)
_ACTIONS = (
    "is running|plays the guitar|slices an onion|jumping over a fence|talks about politics|"
    "is dancing|riding a horse|opens a box|swimming|sings a song|repairs an engine|waits|"
    "explains a chart|throwing a ball|is asleep|drives away"
)
_PLACES = (
    "in the kitchen|on a stage|at the beach|in slow motion|at night|near a river in the mountains|"
    "on TV|in a video game|in 1998|under a bridge|in New York|in front of a white wall|in the snow|"
    "while others watch|, close-up|for 30 seconds"
)
_CLASSES = (
    "Darts|kneading dough|Curling|peeling garlic|Sprint|folding towels|Judo|grating cheese|Kick|"
    "sanding wood|Chess|feeding ducks|Lacrosse|brewing coffee|Sneeze|mopping floor|Polo|whittling"
)
_SYLLABLES = "ba|bur|da|fen|go|ki|lan|lo|mar|mi|nu|pel|ra|ri|sho|ta|tor|vi|wen|zu"
_SHORT_TEXTS = (
    "sunset|wedding|invoice no. 4711|archery|a photo of a tulip|a video of ice hockey|logo|"
    "Question: what is on the table? Answer: bread|who is talking?|screenshot of a spreadsheet|"
    "ein Hund läuft durch den Park|una niña en bicicleta|des montagnes sous la pluie|"
    "一个人在厨房做饭|海辺の夕日|кошка спит на диване"
)


def text(seed: int) -> str:
    """Return a label, a question, a caption or a few sentences."""
    random = np.random.default_rng(seed)
    if seed % 3 == 0:
        short_texts = _SHORT_TEXTS.split("|")
        return short_texts[seed // 3 * 5 % len(short_texts)]  # steps of 5 mix the kinds
    sentences = []
    for _ in range(random.choice([1, 1, 1, 2, 5])):
        parts = [str(random.choice(part.split("|"))) for part in (_SUBJECTS, _ACTIONS, _PLACES)]
        sentences.append(" ".join(parts[: random.integers(2, 4)]))
    return ". ".join(sentences)


def label(seed: int) -> str:
    """Return a class's prompt, or a lone rare word. Eight bits move these more than sentences."""
    random = np.random.default_rng(seed)
    if seed % 2:
        return f"a video of {random.choice(_CLASSES.split('|'))}"
    return "".join(random.choice(_SYLLABLES.split("|"), 2))


def picture(seed: int) -> Image.Image:
    """Return a picture. Every eight seeds in a row give one of each of `_KINDS`."""
    random = np.random.default_rng(seed)
    kind = _KINDS[seed % len(_KINDS)]
    if kind == "slide":
        return _slide(random)
    pixels = np.asarray(_shapes(random), np.float32)
    light = _clouds(random, roughness=random.uniform(0.45, 0.8))
    pixels = pixels * (1 + random.uniform(0.05, 0.35) * light[..., None])
    sharp = Image.fromarray(_as_bytes(pixels))
    radius = random.uniform(4, 14) if kind == "blurred" else random.uniform(0, 2)
    soft = np.asarray(sharp.filter(ImageFilter.GaussianBlur(radius)), np.float32)
    if kind == "dark":  # and clean, since noise would hide a low precision's steps
        return Image.fromarray(_as_bytes(soft * random.uniform(0.03, 0.12)))
    noise = random.uniform(10, 40) if kind == "noisy" else random.uniform(0, 3)
    grainy = Image.fromarray(_as_bytes(soft + random.normal(0, noise, soft.shape)))
    file = io.BytesIO()
    grainy.save(file, "JPEG", quality=int(random.integers(30, 95)))
    return Image.open(file).convert("RGB")


def _shapes(random: np.random.Generator) -> Image.Image:
    """Draw overlapping shapes and words, many small and few large, as things lie in a scene."""
    ground = random.uniform(50, 200) + random.normal(0, 20, 3)
    contrast = random.uniform(20, 70)
    saturation = random.uniform(3, 30)
    canvas = Image.new("RGB", (_SIDE, _SIDE), _colour(ground))
    draw = ImageDraw.Draw(canvas)
    for _ in range(int(10 ** random.uniform(0.7, 3))):
        colour = _colour(ground + random.normal(0, contrast) + random.normal(0, saturation, 3))
        size = min(_SIDE * 0.7, 5 / random.uniform(0.01, 1))
        corner = random.uniform(-0.1, 1, 2) * _SIDE
        points = corner + random.uniform(0, 2 * size, (5, 2))
        box = [*corner, *points[0]]
        match random.integers(9):
            case 0 | 1 | 2:
                draw.ellipse(box, colour)
            case 3 | 4:
                draw.polygon(points.ravel().tolist(), colour)
            case 5 | 6:
                draw.rectangle(box, colour)
            case 7:
                draw.line(points.ravel().tolist(), colour, int(random.integers(1, 4)))
            case _:
                draw.text(tuple(corner), _words(random, 8), colour, font_size=max(8, size // 2))
    return canvas


def _slide(random: np.random.Generator) -> Image.Image:
    """Draw a title and some lines of text on a plain ground, beside a small picture."""
    ground, ink = (255, 20) if random.random() < 0.7 else (15, 235)
    canvas = Image.new("RGB", (_SIDE, _SIDE), (ground,) * 3)
    canvas.paste(_shapes(random).reduce(3), (_SIDE * 3 // 5, _SIDE // 2))
    draw = ImageDraw.Draw(canvas)
    draw.text((20, 20), _words(random, 18).title(), (ink,) * 3, font_size=26)
    for line in range(random.integers(2, 11)):
        draw.text((20, 75 + 22 * line), _words(random, 26), (ink,) * 3, font_size=13)
    return canvas


def _clouds(random: np.random.Generator, roughness: float) -> NDArray[np.float32]:
    """Return shading and texture at all scales, [side, side], of about unit size."""
    clouds = np.zeros((_SIDE, _SIDE), np.float32)
    for octave in range(7):
        cells = random.standard_normal((2 + 2**octave * 2,) * 2, np.float32)
        layer = Image.fromarray(cells).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
        clouds += roughness**octave * np.asarray(layer)
    return clouds


def _words(random: np.random.Generator, length: int) -> str:
    return "".join(random.choice(_LETTERS, length))


def _colour(channels: NDArray[np.float64]) -> tuple[int, ...]:
    return tuple(_as_bytes(channels).tolist())


def _as_bytes(levels: NDArray[np.floating]) -> NDArray[np.uint8]:
    return np.asarray(np.clip(levels, 0, 255), np.uint8)
