"""Input past each stated limit is refused by a process that has little memory and little time."""

import json
import os
import struct
import subprocess
import sys
import zipfile
from fractions import Fraction

import av
import pytest
from PIL import Image

from support.clips import write_numbered
from support.photos import encoded

# Makes each call that it is given, with 400 MiB to spare, and prints the error as a line of JSON.
CHILD = """
import json, resource, sys
from pathlib import Path
from reelvec import ReelvecError, read_frames
from reelvec.io.lists import read_labels
from reelvec.media.video import packets
from reelvec.indexing.metadata import read_metadata
from reelvec.runtimes.prompts import label_prompts

packets.MAX_VIDEO_PACKETS = 10  # no header can be trusted with it, so packets are counted
taken = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (taken + (400 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
for call in sys.argv[1:]:
    try:
        eval(call)
        print(json.dumps("it was accepted"), flush=True)
    except ReelvecError as error:
        print(json.dumps(str(error)), flush=True)
"""
VIDEO_PIXELS = "limit of 67,108,864 pixels"
IMAGE_PIXELS = "limit of 268,435,456 pixels"
REFUSALS = {  # what each call's error must say
    "read_frames('a.png', 1025)": "1 to 1024",
    "read_frames('a.png', 1024)": "more than 8 GiB",
    "read_frames('20000.pgm')": IMAGE_PIXELS,
    "read_frames('huge.jpg')": IMAGE_PIXELS,
    "read_frames('huge.heic')": IMAGE_PIXELS,
    "read_frames('huge.y4m')": VIDEO_PIXELS,
    "read_frames('huge.gif')": VIDEO_PIXELS,
    "read_frames('mjpeg.avi')": VIDEO_PIXELS,
    "read_frames('mjpeg.mov')": VIDEO_PIXELS,
    "read_frames('long.mkv')": "limit of 1000 hours",
    "read_frames('many.avi')": "limit of 10 frames",
    "label_prompts(read_labels(Path('long.txt')), ['{}'])": "the limit is 100,000",
    "read_labels(Path('large.txt'))": "limit of 16 MiB",
    "read_labels(Path('/dev/zero'))": "limit of 16 MiB",
    "read_labels(Path('large.xlsx'))": "limit of 16 MiB",
    "read_metadata(Path('large.csv'))": "limit of 512 MiB",
    "read_metadata(Path('large.jsonl'))": "limit of 2,048 MiB",
    "read_metadata(Path('wide.csv'))": "limit of 100,000,000 cells",
    "read_metadata(Path('item.csv'))": "limit of 64 KiB",
}


def jpeg_that_claims(side):
    """Return a small JPEG whose header says that it is a square of this side."""
    data = bytearray(encoded(Image.new("RGB", (64, 64)), "JPEG"))
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, side, side)
    return bytes(data).ljust(side * side // 200, b"\0")  # FFmpeg checks that it could hold them


def write_mjpeg(path, frames):
    """Write JPEGs, given by their second, into a container which says that they are small."""
    with av.open(path, "w") as container:
        stream = container.add_stream("mjpeg", 1, width=64, height=64, pix_fmt="yuvj420p")
        for second, data in frames.items():
            packet = av.Packet(data)
            packet.stream = stream
            packet.time_base = Fraction(1)
            packet.is_keyframe = True
            packet.pts = packet.dts = second
            container.mux(packet)


def write_images(folder):
    Image.new("L", (2000, 2000)).save(folder / "a.png")
    (folder / "20000.pgm").write_bytes(b"P5 20000 20000 255 " + bytes(100))
    (folder / "huge.jpg").write_bytes(jpeg_that_claims(16_385))
    heic = bytearray(encoded(Image.new("RGB", (64, 64)), "HEIF"))
    struct.pack_into(">II", heic, heic.index(b"ispe") + 8, 17_000, 17_000)
    (folder / "huge.heic").write_bytes(heic)


def write_videos(folder):
    (folder / "huge.y4m").write_bytes(b"YUV4MPEG2 W12000 H12000 F25:1 C420\nFRAME\n" + bytes(1000))
    gif = bytearray(encoded(Image.new("P", (8, 8)), "GIF"))
    struct.pack_into("<HH", gif, 6, 12_000, 12_000)
    (folder / "huge.gif").write_bytes(gif)
    for name in ("mjpeg.avi", "mjpeg.mov"):
        write_mjpeg(folder / name, dict.fromkeys(range(3), jpeg_that_claims(12_000)))
    write_mjpeg(folder / "long.mkv", dict.fromkeys((0, 1001 * 3600), jpeg_that_claims(64)))
    write_numbered(folder / "many.avi", 11)


def write_texts(folder):
    (folder / "long.txt").write_text("a\n" + "x" * 100_001)
    size_limits = {"large.txt": 16 << 20, "large.csv": 512 << 20, "large.jsonl": 2 << 30}
    for name, size in size_limits.items():
        (folder / name).touch()
        os.truncate(folder / name, size + 1)
    with zipfile.ZipFile(folder / "large.xlsx", "w", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/worksheets/sheet1.xml", bytes((16 << 20) + 1))
    (folder / "wide.csv").write_text("path" + "," * 20_000 + "\na,b" * 20_000)
    (folder / "item.csv").write_text("path,note\na.mp4," + "x" * (64 << 10))


@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's limit on address space")
def test_input_past_a_limit_is_refused_in_little_memory_and_time(heic_writer, tmp_path):
    write_images(tmp_path)
    write_videos(tmp_path)
    write_texts(tmp_path)
    command = [sys.executable, "-c", CHILD, *REFUSALS]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    for (call, expected), line in zip(REFUSALS.items(), done.stdout.splitlines(), strict=True):
        assert expected in json.loads(line), call
