"""The videos that are made for the benchmarks."""

import pytest

from reelvec import read_frames
from reelvec_bench.fixtures.footage import write_looped
from support.clips import write_clip


def test_a_looped_clip_is_as_long_as_asked(tmp_path):
    two_seconds = write_clip(tmp_path / "a.mp4")
    looped = write_looped(two_seconds, 50, tmp_path / "long.mp4")
    middle_frame = read_frames(looped, 1)
    assert middle_frame.seconds == pytest.approx([50])
