"""A large video is scanned while it is hashed, and is then decoded without being opened again."""

import hashlib
import sys
from contextlib import closing

import numpy as np
import psutil
import pytest

from reelvec import MediaError, read_frames
from reelvec.media import decoder as decoder_module
from reelvec.media.decoder import Decoder
from reelvec.media.files import stamp_file
from reelvec.media.requests import FrameRequest
from reelvec.media.sampling import Sampling

# A decoder process to which every file is large, and which exits if it opens a video twice.
WORKER = """
import os
from reelvec.media import worker
worker._MAX_CACHED_BYTES = 0
worker._HASH_BLOCK_BYTES = 100
opener = worker.open_media
opened = []
def open_media(path, beat):
    if path in opened and "bad" not in os.path.basename(path):
        os._exit(1)
    opened.append(path)
    return opener(path, beat)
worker.open_media = open_media
worker.main()
"""
REQUESTS = {"pictures": FrameRequest((Sampling(4),), None)}


@pytest.fixture
def decoder(monkeypatch):
    monkeypatch.setattr(decoder_module, "_COMMAND", [sys.executable, "-c", WORKER])
    with closing(Decoder()) as decoder:
        yield decoder


def checked_digest(decoder, path):
    stamp = stamp_file(str(path))
    assert decoder.digest(str(path), stamp) == hashlib.sha256(path.read_bytes()).digest()
    return str(path), stamp


def open_videos(decoder):
    files = psutil.Process(decoder._process.pid).open_files()
    return {file.path for file in files if file.path.endswith(".mp4")}


def test_one_opening_gives_the_hash_and_the_frames(decoder, videos):
    for name in ("a.mp4", "b.mp4"):
        chunks = decoder.decode(*checked_digest(decoder, videos / name), REQUESTS).chunks
        pixels = np.concatenate([chunk.pixels for chunk in chunks])
        assert np.array_equal(pixels, read_frames(videos / name, 4).pixels)
        assert not open_videos(decoder)


def test_a_file_that_is_only_hashed_is_closed_again(decoder, videos):
    checked_digest(decoder, videos / "a.mp4")
    path, _ = checked_digest(decoder, videos / "b.mp4")
    assert open_videos(decoder) == {path}
    decoder.release()
    assert not open_videos(decoder)


def test_a_damaged_video_has_its_hash_and_then_its_error(decoder, videos):
    bad = videos / "bad.mp4"
    bad.write_bytes((videos / "a.mp4").read_bytes()[:900])
    path, stamp = checked_digest(decoder, bad)
    with pytest.raises(MediaError, match="truncated"):
        decoder.decode(path, stamp, REQUESTS)
