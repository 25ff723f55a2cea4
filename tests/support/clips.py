"""Small generated clips, and ways to tell what was read from them."""

from PIL import Image

from reelvec import read_frames
from reelvec.media.reader import open_media
from reelvec.media.writing import write_video
from reelvec_bench.fixtures.footage import panning
from support.make_media import draw, read_marks

GREEN = (25, 205, 40)


def write_clip(path, seed=0, frames=20, rate=10):
    """Write a clip that pans over a picture, which differs with the seed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_video(path, panning(seed, frames, (64, 48)), rate)
    return path


def write_shots(path, shots, rate=2):
    """Write a film of plain colours, given as pairs of a colour and its seconds."""
    pictures = []
    for colour, seconds in shots:
        pictures += [Image.new("RGB", (64, 48), colour)] * (seconds * rate)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_video(path, pictures, rate)
    return path


def card(number, size=(128, 96)):
    """Return a picture that shows a number, which `numbers` reads."""
    return Image.fromarray(draw(number, size, GREEN))


def write_numbered(path, frames, rate=25, codec="libx264", **options):
    """Write a clip in which each frame shows its own number."""
    write_video(path, map(card, range(frames)), rate, codec, options)
    return path


def numbers(pixels):
    """Return the number that each picture shows."""
    return [read_marks(picture)["frame"] for picture in pixels]


def sampled_numbers(path, count):
    """Return the numbers on the frames that `read_frames` takes from a file."""
    return numbers(read_frames(path, count).pixels)


def middles(frames, count):
    """Return the frames at the middles of `count` equal spans of a clip."""
    return [frames * (2 * span + 1) // (2 * count) for span in range(count)]


def revision_of(path):
    with open_media(str(path)) as media:
        return media.revision()
