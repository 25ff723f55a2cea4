"""Files to frame vectors: the frame cache, and the decoders and batches behind it.

This module has what goes into a `Pipeline`, and what comes out of it.
"""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import MediaError
from reelvec.media.facts import MediaFacts
from reelvec.media.files import Stamp
from reelvec.media.requests import FrameRequest, Windows
from reelvec.media.sampling import Sampling, sample_times

WHOLE_PICTURES = "whole pictures"  # the name of the one request that goes to no encoder


class FileRequest(NamedTuple):
    """One file, and the frames that are wanted of it."""

    path: str
    stamp: Stamp
    digest: bytes | None  # its SHA-256, if that is known
    frames: Mapping[str, FrameRequest]  # by the encoder's name, or `WHOLE_PICTURES`


@dataclass(eq=False, slots=True)
class FileResult:
    """What became of one file. With neither windows nor an error, it was left undecoded."""

    path: str
    stamp: Stamp
    digest: bytes | None
    windows: dict[str, Windows] = field(default_factory=dict)  # by request
    pictures: dict[int, NDArray[np.uint8]] = field(default_factory=dict)  # whole ones, by time
    error: MediaError | None = None
    facts: MediaFacts | None = None  # if it was decoded

    @classmethod
    def of(cls, request: FileRequest, error: MediaError | None = None) -> "FileResult":
        return cls(request.path, request.stamp, request.digest, error=error)

    def sampled_times(self, request: str, sampling: Sampling) -> tuple[int, ...]:
        """Return the frames' times, with repeats, of one of its samplings."""
        return tuple(sample_times(self.windows[request][sampling]))

    def sampled_pictures(self, sampling: Sampling) -> list[NDArray[np.uint8]]:
        return [self.pictures[time] for time in self.sampled_times(WHOLE_PICTURES, sampling)]


class EncodedFrames(NamedTuple):
    """The vectors of some of a file's frames, with the encoder that made them."""

    file: FileResult
    encoder: str  # its name
    backend: str
    times_us: list[int]
    vectors: NDArray[np.float32]  # raw, [N, D]


@dataclass
class Update:
    """The work that a pipeline has done since its last update.

    A finished file's frames are all in this update or in earlier ones.
    """

    frames: list[EncodedFrames] = field(default_factory=list)
    finished: list[FileResult] = field(default_factory=list)
    files_done: float = 0.0  # for a progress bar: unfinished files count in part

    @property
    def frame_count(self) -> int:
        return sum(len(frames.times_us) for frames in self.frames)


class Lookup(Protocol):
    """How a pipeline asks which of a file's frames are stored already.

    `store.frames.FrameLookup` is the one that answers. A cluster's workers ask it from afar.
    """

    @property
    def saves_frames(self) -> bool: ...

    def claim(self, path: str, digest: bytes, is_new_hash: bool) -> dict[str, set[int]] | None: ...


class Pipeline(Protocol):
    """Decodes files and encodes their frames, on this machine or on a cluster."""

    def run(self, requests: Sequence[FileRequest], lookup: Lookup) -> Generator[Update, None, None]:
        """Finish every file once, with or without an error. Close the generator to stop early."""

    def close(self) -> None:
        """End its processes. They start again if it is used."""
