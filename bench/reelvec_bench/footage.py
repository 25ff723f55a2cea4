"""The files that benchmarks run on."""

from collections.abc import Iterator, Sequence
from itertools import chain, cycle, islice
from pathlib import Path

import av
from PIL import Image

from reelvec.errors import InputError
from reelvec.media.files import list_media
from reelvec.media.reader import open_media
from reelvec.media.writing import write_video
from reelvec.models.probes import picture

RATE = 30
LONG_GOP_SECONDS, LONG_GOP_FRAMES = 60, 250
OTHER_SECONDS, LARGE_SECONDS = 20, 10
_X264 = {"preset": "veryfast", "g": str(LONG_GOP_FRAMES), "sc_threshold": "0"}
_CODECS = {
    "HEVC, 720p": ("hevc.mp4", "libx265", {"preset": "ultrafast", "x265-params": "log-level=none"}),
    "VP9, 720p": (
        "vp9.webm",
        "libvpx-vp9",
        {"deadline": "realtime", "cpu-used": "8", "b": "1500k"},
    ),
}


def panning(seed: int, frames: int, size: tuple[int, int] = (320, 240)) -> Iterator[Image.Image]:
    """Yield a camera's pan over blobs of colour."""
    width, height = size
    scene = picture(seed, width + frames, height)
    return (scene.crop((left, 0, left + width, height)) for left in range(frames))


def short_clips(paths: Sequence[str], count: int, folder: Path) -> list[str]:
    """Take `count` videos spread evenly over `paths`, or draw them if there are no paths."""
    if not paths:
        for seed in range(count):
            write_video(folder / f"clip{seed}.mp4", panning(seed, 6 * RATE), RATE)
        paths = [str(folder)]
    listing = list_media(paths)
    if unread := next((failure for failure in listing.failed if failure.path in paths), None):
        raise InputError(f"cannot use {unread.path}: {unread.reason}")
    if not listing.files:
        raise InputError(f"no videos were found in {', '.join(paths)}")
    files = list(listing.files)
    chosen = list(dict.fromkeys(files[index * len(files) // count] for index in range(count)))
    for path in chosen:
        with open_media(path) as media:
            if not media.timeline.duration_us:
                raise InputError(f"{path} is a still image, and this benchmark needs videos")
    return chosen


def write_clips(folder: Path, count: int) -> list[Path]:
    """Draw tiny clips that all differ."""
    folder.mkdir()
    for seed in range(count):
        write_video(folder / f"{seed}.mp4", panning(seed, 8, (64, 48)), 8)
    return [folder / f"{seed}.mp4" for seed in range(count)]


def resized_frames(clip: str, size: tuple[int, int]) -> Iterator[Image.Image]:
    with open_media(clip) as media:
        for frame in media.pictures(media.timeline.times_us.tolist()):
            yield frame.resize(size, Image.Resampling.BILINEAR)


def joined(clips: Sequence[str], size: tuple[int, int], seconds: int) -> Iterator[Image.Image]:
    every = chain.from_iterable(resized_frames(clip, size) for clip in cycle(clips))
    return islice(every, seconds * RATE)


def long_gop_720p(clips: Sequence[str], path: Path) -> Path:
    """Join the clips into a minute of H.264 with x264's default GOP length and B-frames."""
    write_video(path, joined(clips, (1280, 720), LONG_GOP_SECONDS), RATE, options=_X264)
    return path


def long_files(clips: Sequence[str], folder: Path) -> dict[str, Path]:
    """Join the clips into a file for each codec."""
    files = {"H.264, 720p": long_gop_720p(clips, folder / "h264.mp4")}
    for kind, (name, codec, options) in _CODECS.items():
        files[kind] = folder / name
        write_video(files[kind], joined(clips, (1280, 720), OTHER_SECONDS), RATE, codec, options)
    # One palette, and transparency where nothing changed: no frame can be passed over.
    first, *rest = islice(joined(clips, (480, 270), min(OTHER_SECONDS, 6)), 0, None, 2)
    palette, files["GIF"] = first.quantize(255), folder / "clips.gif"
    later = [frame.quantize(palette=palette) for frame in rest]
    palette.save(files["GIF"], save_all=True, append_images=later, duration=70, optimize=True)
    return files


def in_1080p(clips: Sequence[str], folder: Path) -> list[str]:
    """Scale each clip up, and repeat it to the length of a Kinetics clip."""
    folder.mkdir()
    paths = [folder / f"{number}.mp4" for number in range(len(clips))]
    for clip, path in zip(clips, paths, strict=True):
        write_video(path, joined([clip], (1920, 1080), LARGE_SECONDS), RATE, options=_X264)
    return list(map(str, paths))


def distinct_copies(clip: Path, count: int, folder: Path) -> Path:
    """Write copies that differ in a trailing `free` box, so that each has to be encoded."""
    folder.mkdir()
    data = clip.read_bytes()
    for index in range(count):
        box = (16).to_bytes(4) + b"free" + index.to_bytes(8)
        (folder / f"{index}{clip.suffix}").write_bytes(data + box)
    return folder


def looped(clip: Path, times: int, path: Path) -> Path:
    """Repeat a clip's packets, which makes hours of video in seconds."""
    with av.open(clip) as source, av.open(path, "w") as target:
        video = source.streams.video[0]
        stream = target.add_stream_from_template(video)
        packets = [(bytes(p), p) for p in source.demux(video) if p.size]
        for lap in range(times):
            shift = lap * (video.duration or 0)
            for data, original in packets:
                packet = av.Packet(data)
                packet.pts, packet.dts = (original.pts or 0) + shift, (original.dts or 0) + shift
                packet.time_base, packet.duration = original.time_base, original.duration
                packet.is_keyframe, packet.stream = original.is_keyframe, stream
                target.mux(packet)
    return path
