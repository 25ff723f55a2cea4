"""Frames that come from a decoder process in shared memory."""

import mmap
import os
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from reelvec import read_frames
from reelvec.media.decoder import SLOT_BYTES, Decoder, FrameSlots, SlotLoan, make_shared_memory
from reelvec.media.files import stamp_file
from reelvec.media.requests import FrameRequest
from reelvec.media.sampling import Sampling
from support.clips import write_clip

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")


@pytest.fixture
def decoder():
    with closing(Decoder(for_gpu=True)) as decoder:
        yield decoder


@pytest.fixture
def slots():
    descriptor = make_shared_memory(slot_count=2)
    yield FrameSlots(descriptor)
    os.close(descriptor)


def decode(decoder, path):
    """Return four whole frames of a file, which come as one chunk."""
    requests = {"pictures": FrameRequest((Sampling(4),), None)}
    [chunk] = decoder.decode(str(path), stamp_file(str(path)), requests).chunks
    return chunk.pixels


def is_shared(pixels):
    return isinstance(pixels.base, mmap.mmap)


def test_frames_that_are_kept_stay_right_when_the_slots_run_out(decoder, tmp_path):
    paths = [write_clip(tmp_path / f"{seed}.mp4", seed) for seed in range(3)] * 7
    kept = [decode(decoder, path) for path in paths]
    assert is_shared(kept[0])
    assert not is_shared(kept[-1])
    for path, pixels in zip(paths, kept, strict=True):
        assert np.array_equal(pixels, read_frames(path, 4).pixels)


def test_slots_come_back(decoder, videos):
    assert all(is_shared(decode(decoder, videos / "a.mp4")) for _ in range(40))


def test_a_cpus_frames_are_shared_too_in_memory_that_has_no_name(videos):
    requests = {"pictures": FrameRequest((Sampling(4),), None)}
    path = str(videos / "a.mp4")
    with closing(Decoder()) as decoder:
        chunks = list(decoder.decode(path, stamp_file(path), requests).chunks)
        assert all(is_shared(chunk.pixels) for chunk in chunks)
        assert "/memfd:reelvec-frames (deleted)" in Path("/proc/self/maps").read_text()


def test_a_view_keeps_its_slot(decoder, videos):
    last_frame = decode(decoder, videos / "a.mp4")[-1]
    decode(decoder, videos / "b.mp4")
    assert np.array_equal(last_frame, read_frames(videos / "a.mp4", 4).pixels[-1])


def test_frames_outlive_their_process(decoder, videos):
    pixels = decode(decoder, videos / "a.mp4")
    decoder.close()
    decode(decoder, videos / "b.mp4")
    assert np.array_equal(pixels, read_frames(videos / "a.mp4", 4).pixels)


def test_two_chunks_that_fill_at_once_have_a_slot_each(slots):
    assert not np.shares_memory(slots.allocate((2, 3)), slots.allocate((2, 3)))


def test_a_failed_request_loses_no_slot(slots):
    slots.allocate((2, 3))
    slots.drop_unlent()
    assert slots.lend(slots.allocate((2, 3))) == SlotLoan(0, (2, 3))


def test_a_frame_larger_than_a_slot_crosses_the_pipe(slots):
    pixels = slots.allocate((1, SLOT_BYTES + 1))
    assert slots.lend(pixels) is pixels
