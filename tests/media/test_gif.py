import struct
from contextlib import suppress

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import GifImagePlugin, Image

from reelvec import MediaError, read_frames
from reelvec.media import video as _pyav
from reelvec.media._gif import paint_gif

WIDTH, HEIGHT = 37, 23


def gif(seed, frames):
    """Each frame is (is_whole, has_own_palette, is_transparent, disposal)."""
    random = np.random.default_rng(seed)
    bits = int(random.integers(1, 9))
    data = b"GIF89a" + struct.pack("<HHBBB", WIDTH, HEIGHT, 0x80 | bits - 1, 0, 0)
    data += random.bytes(3 << bits)
    for number, (is_whole, has_own_palette, is_transparent, disposal) in enumerate(frames):
        left, top = (0, 0) if is_whole or not number else random.integers(1, 9, 2).tolist()
        shape = HEIGHT - 2 * top, WIDTH - 2 * left
        patch = Image.fromarray(random.integers(0, 1 << bits, shape, np.uint8), "P")
        patch.putpalette(random.bytes(3 << bits))
        options = {"duration": 100, "disposal": disposal, "include_color_table": has_own_palette}
        options |= {"transparency": 1} if is_transparent else {}
        data += b"".join(GifImagePlugin.getdata(patch, (left, top), **options))
    return data + b";"


def by_ffmpeg(path):
    with av.open(path) as container:
        frames = np.stack([frame.to_ndarray(format="rgba") for frame in container.decode()])
    return np.where(frames[..., 3:] == 255, frames[..., :3], 255)


def frame_kinds(disposals):
    kind = st.tuples(st.booleans(), st.booleans(), st.booleans(), st.sampled_from(disposals))
    return st.lists(kind, min_size=2, max_size=9)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("gif") / "a.gif"


@given(st.integers(0, 999), frame_kinds([0, 1, 1, 1, 1, 1, 2, 3]), st.integers(1, 9))
def test_any_gif_gives_ffmpegs_pixels(path, seed, frames, count):
    path.write_bytes(gif(seed, frames))
    got = read_frames(path, count)
    assert np.array_equal(got.pixels, by_ffmpeg(path)[np.rint(got.seconds * 10).astype(int)])


@given(st.integers(0, 999), frame_kinds([0, 1]))
def test_the_usual_kind_needs_no_ffmpeg_decoder(path, seed, frames):
    path.write_bytes(gif(seed, frames))
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(_pyav.Video, "_decode_fully")
        assert np.array_equal(read_frames(path, len(frames)).pixels, by_ffmpeg(path))


def test_frames_that_a_later_one_covers_are_not_decoded(path):
    path.write_bytes(gif(0, [(True, True, False, 1)] * 9))
    with av.open(path) as container:
        packets, beats = [memoryview(bytes(p)) for p in container.demux() if p.size], []
    assert len(list(paint_gif(packets, [3, 8], lambda: beats.append(1)))) == len(beats) == 2


@given(st.integers(0, 999), st.lists(st.tuples(st.integers(10, 2000), st.integers(0, 255))))
def test_a_damaged_gif_is_read_or_refused(path, seed, changes):
    data = bytearray(gif(seed, [(False, True, True, 1)] * 3))
    for place, value in changes:
        data[place % (len(data) - 10) + 10] = value
    path.write_bytes(data)
    with suppress(MediaError):
        assert read_frames(path, 3).pixels.shape[0] == 3
