"""GIFs of every kind give the pixels of a plain decode from start to end."""

import struct
from contextlib import suppress
from typing import NamedTuple

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import GifImagePlugin, Image

from reelvec import MediaError, read_frames
from support.clips import card, sampled_numbers

WIDTH, HEIGHT = 37, 23
SIGNATURE_AND_SIZE_BYTES = 10


class GifFrameKind(NamedTuple):
    fills_screen: bool
    has_palette: bool
    is_transparent: bool
    disposal: int  # 0 and 1 keep the frame, 2 clears it, and 3 restores what lay below


SEEDS = st.integers(0, 999)
DISPOSALS = st.sampled_from([0, 1, 1, 1, 1, 1, 2, 3])
FRAME_KINDS = st.builds(GifFrameKind, st.booleans(), st.booleans(), st.booleans(), DISPOSALS)


def random_gif(seed, kinds):
    """Return a GIF of noise, with one frame of each kind, each shown for 0.1 s."""
    random = np.random.default_rng(seed)
    bits = int(random.integers(1, 9))
    colours = 2**bits
    data = b"GIF89a" + struct.pack("<HHBBB", WIDTH, HEIGHT, 0x80 | (bits - 1), 0, 0)
    data += random.bytes(3 * colours)
    for number, kind in enumerate(kinds):
        left, top = (
            (0, 0) if kind.fills_screen or number == 0 else random.integers(1, 9, 2).tolist()
        )
        shape = (HEIGHT - 2 * top, WIDTH - 2 * left)
        patch = Image.fromarray(random.integers(0, colours, shape, np.uint8), "P")
        patch.putpalette(random.bytes(3 * colours))
        options = {
            "duration": 100,
            "disposal": kind.disposal,
            "include_color_table": kind.has_palette,
        }
        if kind.is_transparent:
            options["transparency"] = 1
        data += b"".join(GifImagePlugin.getdata(patch, (left, top), **options))
    return data + b";"


def every_frame_over_white(path):
    with av.open(path) as container:
        frames = np.stack([frame.to_ndarray(format="rgba") for frame in container.decode()])
    return np.where(frames[..., 3:] == 255, frames[..., :3], 255)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("gif") / "a.gif"


@given(SEEDS, st.lists(FRAME_KINDS, min_size=2, max_size=9), st.integers(1, 9))
def test_any_gif_gives_the_pixels_of_a_plain_decode(path, seed, kinds, count):
    path.write_bytes(random_gif(seed, kinds))
    frames = read_frames(path, count)
    indices = np.rint(frames.seconds * 10).astype(int)
    assert np.array_equal(frames.pixels, every_frame_over_white(path)[indices])


@given(SEEDS, st.lists(st.tuples(st.integers(10, 2000), st.integers(0, 255))))
def test_a_damaged_gif_is_read_or_refused(path, seed, changes):
    kind = GifFrameKind(fills_screen=False, has_palette=True, is_transparent=True, disposal=1)
    data = bytearray(random_gif(seed, [kind, kind, kind]))
    for place, value in changes:
        data[SIGNATURE_AND_SIZE_BYTES + place % (len(data) - SIGNATURE_AND_SIZE_BYTES)] = value
    path.write_bytes(data)
    with suppress(MediaError):
        assert len(read_frames(path, 3).pixels) == 3


@pytest.mark.parametrize("ending", [b"", b";" + b"junk" * 1000], ids=["no trailer", "junk"])
def test_a_gif_with_an_odd_ending_is_whole(ending, path):
    card(0).save(path, save_all=True, append_images=[card(1)], duration=100)
    path.write_bytes(path.read_bytes().removesuffix(b";") + ending)
    assert sampled_numbers(path, 2) == [0, 1]
