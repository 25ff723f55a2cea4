"""The program that a decoder process runs. `decoder` is the other end, and describes the messages.

It opens each file with `open_media`, decodes the frames that the requests lack, and sends them as
`chunking` packs them. For DALI it only probes a file, and says how DALI should decode it.

Its one argument, if it has any, is the descriptor of shared memory for frames.
"""

import hashlib
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from av import VideoFrame
from numpy.typing import NDArray

from reelvec.errors import MediaError
from reelvec.media import Heartbeat
from reelvec.media.chunking import Chunker
from reelvec.media.colour import HDR_CURVES
from reelvec.media.decoder import FrameSlots, ReplyKind
from reelvec.media.fast import RepeatFilter, read_in_parallel
from reelvec.media.files import Stamp, check_unchanged, unchanged
from reelvec.media.preprocess import Preprocess
from reelvec.media.reader import Media, open_media
from reelvec.media.requests import DaliAbilities, DaliCall, DaliPlan, FrameRequest, View
from reelvec.media.resizing import Raster
from reelvec.media.video import Video, plan_runs
from reelvec.media.video.packets import PacketTable
from reelvec.media.writing import render

_Call = tuple[str, tuple[Any, ...]]  # a method's name and its arguments

_BEAT_SECONDS = 0.2
_HASH_BLOCK_BYTES = 1 << 20
_MAX_CACHED_BYTES = 64 << 20  # a smaller file is still in the system's cache after it is hashed

_FRAMES_PER_DALI_CALL = 64
_PIXELS_PER_DALI_CALL = 1 << 26  # DALI holds all the frames of a call at their full size
_BT709_MATRIX = 1
_DALI_MATRICES = (_BT709_MATRIX, 2, 5, 6)  # 2 is unspecified, and 5 and 6 are both BT.601


def main() -> None:
    """Answer the requests on stdin, one at a time, until the parent is gone."""
    # A service manager signals the whole group, and the parent may still have work to finish.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    slots = FrameSlots(int(sys.argv[1])) if len(sys.argv) > 1 else None
    server = _DecodeServer(os.fdopen(os.dup(1), "wb"), slots)
    os.dup2(2, 1)  # a library that prints must not write into the replies
    calls = SimpleQueue[_Call]()
    threading.Thread(target=_read_calls, args=(calls,), daemon=True).start()
    while True:
        method, arguments = calls.get()
        server.handle(method, arguments)


def _read_calls(calls: SimpleQueue[_Call]) -> None:
    """Queue the parent's requests, and exit when it ends, whatever the main thread is stuck in."""
    try:
        while True:
            calls.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


class _DecodeServer:
    """Answers the parent's requests. Each names one of the public methods, which sends replies.

    `probe` serves `DaliDecoder`. The others serve the methods of `Decoder` with the same names.
    """

    def __init__(self, replies: BinaryIO, slots: FrameSlots | None) -> None:
        self._replies = replies
        self._slots = slots
        self._last_flush_time = 0.0
        self._reply_lock = threading.Lock()  # a fast request's threads all send beats
        self._scanned: _ScannedFile | None = None  # by `digest`, for the request that follows

    def handle(self, method: str, arguments: tuple[Any, ...]) -> None:
        """Run one request, and end its replies with "done" or "error"."""
        self._last_flush_time = time.monotonic()
        scanned = self._scanned
        try:
            getattr(self, method)(*arguments)
        except MediaError as error:
            self._send("error", error)
        else:
            self._send("done", None)
        if self._slots:
            self._slots.drop_unlent()
        if scanned:
            scanned.opening.close()
            if scanned is self._scanned:
                self._scanned = None
        self._flush()

    def decode(
        self,
        path: str,
        stamp: Stamp,
        requests: Mapping[str, FrameRequest],
        for_gpu: bool,
        threads: int,
    ) -> None:
        """Send the requests' windows, then their chunks, and last a fast one's final windows."""
        with self._open(path, stamp) as media:
            windows = {name: request.windows(media.timeline) for name, request in requests.items()}
            self._send("item", windows)
            missing = {
                name: set(request.missing_times(windows[name]))
                for name, request in requests.items()
            }
            chunker = Chunker(requests, missing, for_gpu, self._allocate)
            if any(request.is_fast for request in requests.values()):
                [(name, request)] = requests.items()  # it cannot share a decode
                reopen = partial(open_media, path, self._beat)
                read = partial(read_in_parallel, media, reopen, threads=threads)
                kept_frames = RepeatFilter(request, windows[name], read)
                self._send_chunks(path, stamp, chunker, kept_frames)
                self._send("item", {name: kept_frames.windows()})
            else:
                rasters = media.rasters(chunker.times_us, chunker.tower_side)
                self._send_chunks(path, stamp, chunker, zip(chunker.times_us, rasters, strict=True))
            self._send("facts", (stamp, media.facts()))

    def digest(self, path: str, stamp: Stamp) -> None:
        """Send a file's hash, and whether it is left open: a large video is scanned on the way."""
        check_unchanged(path, stamp)
        try:
            with open(path, "rb", buffering=0) as file:
                digest = _RunningDigest(file, self._beat)
                is_left_open = stamp.size > _MAX_CACHED_BYTES and self._scan(path, stamp, digest)
                digest.read_to(stamp.size)
        except OSError as error:
            raise MediaError(path, f"cannot be read: {error.strerror}", lasting=False) from error
        check_unchanged(path, stamp)
        self._send("item", (digest.value, is_left_open))

    def release(self, path: str) -> None:
        """Do nothing. Like any request, it closes the file that `digest` has left open."""

    def revision(self, path: str, stamp: Stamp) -> None:
        with self._open(path, stamp) as media:
            revision = media.revision()
        self._send("item", revision)

    def facts(self, path: str, stamp: Stamp) -> None:
        with self._open(path, stamp) as media:
            facts = media.facts()
        self._send("facts", (stamp, facts))

    def render(self, path: str, stamp: Stamp, view: View) -> None:
        with self._open(path, stamp) as media:
            data = render(media, view)
        self._send("item", data)

    def first_frame_seconds(self, path: str, stamp: Stamp) -> None:
        seconds = 0.0
        with self._open(path, stamp) as media:
            if isinstance(media, Video):
                media.narrow(0, 0)
                table = media.table
                first_stamp = int(table.stamps[table.shown[0]])
                seconds = float(first_stamp * table.tick)
        self._send("item", seconds)

    def probe(
        self, path: str, stamp: Stamp, request: FrameRequest, abilities: DaliAbilities
    ) -> None:
        """Send a request's windows, and a plan for DALI or else None."""
        with self._open(path, stamp) as media:
            windows = request.windows(media.timeline)
            times_us = request.missing_times(windows)
            plan = None
            if isinstance(media, Video) and request.preprocess and times_us:
                plan = plan_for_dali(media, times_us, request.preprocess, abilities)
            self._send("item", (windows, plan))
            if plan:
                self._send("facts", (stamp, media.facts()))

    def _scan(self, path: str, stamp: Stamp, digest: "_RunningDigest") -> bool:
        """Scan a video's packets with the hash following, so that the disk reads each part once.

        Say whether the file is now open. If not, the decode will meet the fault again, and name it.
        """
        with suppress(MediaError), ExitStack() as opening:
            media = opening.enter_context(open_media(path, self._beat))
            if isinstance(media, Video):
                media.scan(digest.read_to)
            self._scanned = _ScannedFile(path, stamp, media, opening.pop_all())
            return True
        return False

    @contextmanager
    def _open(self, path: str, stamp: Stamp) -> Iterator[Media]:
        scanned = self._scanned
        with unchanged(path, stamp):
            if scanned and (scanned.path, scanned.stamp) == (path, stamp):
                with scanned.opening:
                    yield scanned.media
            else:
                with open_media(path, self._beat) as media:
                    yield media

    def _allocate(self, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        return self._slots.allocate(shape) if self._slots else np.empty(shape, np.uint8)

    def _send_chunks(
        self, path: str, stamp: Stamp, chunker: Chunker, frames: Iterable[tuple[int, Raster]]
    ) -> None:
        for chunk in chunker.chunks(frames):
            # Frames are stored under the content's hash as they come, so none may be from a later
            # version of the file.
            check_unchanged(path, stamp)
            pixels = self._slots.lend(chunk.pixels) if self._slots else chunk.pixels
            self._send("item", chunk._replace(pixels=pixels))
            has_last_frame = chunk.times_us[-1] == chunker.times_us[-1]
            if not has_last_frame:  # that one is sent together with "done"
                self._flush()

    def _beat(self) -> None:
        if time.monotonic() - self._last_flush_time > _BEAT_SECONDS:
            self._send("beat", None)
            self._flush()

    def _send(self, kind: ReplyKind, value: object) -> None:
        """Add a reply to those that the next flush sends: each wakes the parent, at some cost."""
        with self._writing():
            pickle.dump((kind, value), self._replies, pickle.HIGHEST_PROTOCOL)

    def _flush(self) -> None:
        with self._writing():
            self._replies.flush()
        self._last_flush_time = time.monotonic()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with self._reply_lock:
                yield
        except BrokenPipeError:
            os._exit(0)


class _ScannedFile(NamedTuple):
    """A file that was opened while it was hashed. Closing `opening` closes it."""

    path: str
    stamp: Stamp
    media: Media
    opening: ExitStack


class _RunningDigest:
    """The SHA-256 of a file's bytes up to some position."""

    def __init__(self, file: BinaryIO, beat: Heartbeat) -> None:
        self._file = file
        self._beat = beat
        self._hash = hashlib.sha256()
        self._position = 0

    @property
    def value(self) -> bytes:
        return self._hash.digest()

    def read_to(self, position: int) -> None:
        """Read on, in whole blocks, until this position or the file's end is reached."""
        while self._position < position and (block := self._file.read(_HASH_BLOCK_BYTES)):
            self._hash.update(block)
            self._position += len(block)
            self._beat()


def plan_for_dali(
    video: Video, times_us: Sequence[int], preprocess: Preprocess, abilities: DaliAbilities
) -> DaliPlan | None:
    """Return how DALI should decode these frames, or None if it might not give PyAV's pictures."""
    decoder = video.track.stream.codec_context
    table = video.table
    video_format = (video.track.demuxer, decoder.codec.canonical_name)
    if video_format not in abilities.formats or not _dali_finds_the_same_frames(video):
        return None

    indices = np.searchsorted(table.timeline.times_us, times_us).tolist()
    frames_that_fit = _PIXELS_PER_DALI_CALL // max(decoder.width * decoder.height, 1)
    per_call = max(1, min(_FRAMES_PER_DALI_CALL, frames_that_fit))
    first_of_calls = indices[::per_call]

    # Size and colour change only at keyframes, so those of the wanted frames speak for them all.
    inspected = sorted({*_keyframe_indices(table, indices), *first_of_calls})
    stored_size = (decoder.width, decoder.height)
    colour_kinds = set()
    expected_firsts = []
    for index, frame in zip(inspected, video.frames(table.shown[inspected].tolist()), strict=True):
        colour_kinds.add((frame.colorspace, frame.color_range))
        has_changed = len(colour_kinds) > 1 or (frame.width, frame.height) != stored_size
        if has_changed or not _dali_reads(frame, abilities):
            return None
        if video.is_interlaced or not video.painter.only_turns_and_stretches(frame):
            return None
        transform = video.painter.transform(frame, bt709=frame.colorspace == _BT709_MATRIX)
        if index in first_of_calls:
            expected_firsts.append(preprocess.apply(video.painter.paint(frame)))

    calls = []
    for number, expected_first in enumerate(expected_firsts):
        part = slice(number * per_call, (number + 1) * per_call)
        calls.append(DaliCall(list(times_us[part]), indices[part], expected_first))
    return DaliPlan(video_format, transform, calls)


def _dali_finds_the_same_frames(video: Video) -> bool:
    """Say whether a frame's index means the same frame to DALI, which counts from a keyframe."""
    stream = video.track.stream
    table = video.table
    if len(stream.container.streams.video) > 1:  # DALI might choose another
        return False
    # A header that counts more frames than there are packets has blank ones, which DALI counts.
    if stream.frames not in (0, len(table.stamps)) or video.track.has_separate_alpha:
        return False
    if not table.plannable or len(table.shown) != len(table.stamps):  # as with an edit list
        return False
    keyframes = table.keyframes
    if len(keyframes) == 0 or keyframes[0] != 0:
        return False
    index_by_packet = np.argsort(table.shown)
    return np.array_equal(index_by_packet[keyframes], keyframes)  # which open GOPs upset


def _keyframe_indices(table: PacketTable, indices: list[int]) -> list[int]:
    """Return the places in display order of the keyframes that these frames are decoded from."""
    runs = plan_runs(table.stamps, table.keyframes, table.shown[indices].tolist())
    keyframe_stamps = table.stamps[[run.first for run in runs]]
    return list(np.searchsorted(table.stamps[table.shown], keyframe_stamps).tolist())


def _dali_reads(frame: VideoFrame, abilities: DaliAbilities) -> bool:
    has_even_size = frame.width % 2 == 0 and frame.height % 2 == 0
    return (
        frame.format.name in abilities.pixel_formats
        and frame.colorspace in _DALI_MATRICES
        and frame.color_trc not in HDR_CURVES
        and (has_even_size or abilities.odd_sizes)
    )


if __name__ == "__main__":
    main()
