"""Sends each of a file's frames to the batcher whose precision it needs.

A low precision's errors cancel only among several different frames. So photos, and the frames of a
video that stands still, may go to a more exact backend.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from reelvec.media.requests import Chunk, Windows
from reelvec.media.sampling import distinct_times
from reelvec.pipeline.batching import Batcher
from reelvec.pipeline.ledger import OpenFile
from reelvec.runtimes.precisions import MIN_POOLED_FRAMES


class EncoderBatchers(NamedTuple):
    """One encoder's batchers on one device."""

    video: Batcher
    photo: Batcher | None  # None if photos need no backend of their own


class FrameRouter:
    """Queues one file's chunks for one encoder. `windows` are the file's, for that encoder."""

    def __init__(self, file: OpenFile, windows: Windows, batchers: EncoderBatchers) -> None:
        self._file = file
        self._batchers = batchers
        self._photo_times = _photo_times(windows) if batchers.photo else set()
        self._first_pictures: set[int] = set()  # the hashes of the first few distinct ones

    def put(self, chunk: Chunk) -> None:
        video_batcher, photo_batcher = self._batchers
        if photo_batcher is None:
            video_batcher.put(self._file, chunk)
            return
        start = 0
        for is_photo, run in groupby(self._are_photos(chunk)):
            end = start + len(list(run))
            batcher = photo_batcher if is_photo else video_batcher
            batcher.put(self._file, chunk.part(start, end))
            start = end

    def _are_photos(self, chunk: Chunk) -> Iterator[bool]:
        """Say of each frame whether it is pooled with few others, or repeats one of the first few.

        Equal frames have equal errors, which pooling does not cancel.
        """
        for row, time_us in enumerate(chunk.times_us):
            if time_us in self._photo_times:
                yield True
            elif len(self._first_pictures) >= MIN_POOLED_FRAMES:
                yield False
            else:
                picture = xxh3_64_intdigest(chunk.pixels[row].tobytes())
                yield picture in self._first_pictures
                self._first_pictures.add(picture)


def _photo_times(windows: Windows) -> set[int]:
    """Return the times of the frames that some sampling pools with few others, or with none."""
    by_sampling = map(distinct_times, windows.values())
    return {time_us for times in by_sampling if len(times) < MIN_POOLED_FRAMES for time_us in times}
