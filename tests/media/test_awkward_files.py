"""A generated set of awkward videos and images, whose right frames are known, is read rightly."""

import pytest

from reelvec import MediaError, read_frames
from support import make_media

ASPECT_TOLERANCE = 0.08


def fault_in_reading(name, expected):
    """Say what is wrong with the frames that are read from one file, or return None."""
    is_broken = expected["kind"] == "broken"
    count = make_media.SAMPLES if is_broken else len(expected["samples"])
    try:
        pixels = read_frames(name, count).pixels
    except MediaError as error:
        if not is_broken:
            return f"refused: {error}"
        return None if name in str(error) else f"the error does not name the file: {error}"
    if is_broken:
        return "read without an error"
    for picture, accepted_numbers in zip(pixels, expected["samples"], strict=True):
        if fault := fault_in_picture(picture, accepted_numbers, expected["colour"]):
            return fault
    return None


def fault_in_picture(picture, accepted_numbers, colour):
    marks = make_media.read_marks(picture)
    if marks["frame"] not in accepted_numbers:
        return f"frame {marks['frame']} instead of {accepted_numbers}"
    if not marks["upright"]:
        return "turned or mirrored"
    if abs(marks["aspect"] - 1) > ASPECT_TOLERANCE:
        return f"stretched by {marks['aspect']:.2f}"
    if colour and marks["colour"] != pytest.approx(colour, abs=make_media.COLOUR_TOLERANCE):
        return f"colour {marks['colour']} instead of {colour}"
    return None


@pytest.mark.slow
@pytest.mark.usefixtures("ffmpeg")
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_every_file_gives_its_known_frames_or_is_refused(seed, tmp_path, monkeypatch):
    files = make_media.generate(tmp_path, seed)["files"]
    assert len(files) >= 50
    monkeypatch.chdir(tmp_path)  # bare relative names are part of the test
    faults = {name: fault_in_reading(name, expected) for name, expected in files.items()}
    assert {name: fault for name, fault in faults.items() if fault} == {}
