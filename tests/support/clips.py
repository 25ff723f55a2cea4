"""Small generated clips."""

from PIL import Image

from reelvec.media.reader import open_media
from reelvec.media.writing import write_video
from reelvec_bench.fixtures.footage import panning
from support.make_media import draw, read_marks


def write_clip(path, seed=0, frames=20, rate=10):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_video(path, panning(seed, frames, (64, 48)), rate)
    return path


def write_numbered(path, frames, rate=25, codec="libx264", **options):
    """Write a clip in which each frame shows its own number."""
    pictures = (Image.fromarray(draw(n, (128, 96), (25, 205, 40))) for n in range(frames))
    write_video(path, pictures, rate, codec, options)
    return path


def numbers(pixels):
    return [read_marks(picture)["frame"] for picture in pixels]


def middles(frames, count):
    return [frames * (2 * span + 1) // (2 * count) for span in range(count)]


def revision_of(path):
    with open_media(str(path)) as media:
        return media.revision()
