"""What moves through the pipeline."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import MediaError
from reelvec.media.files import Stamp
from reelvec.media.order import Chunk, Order
from reelvec.media.sampling import Window


@dataclass(eq=False, slots=True)
class Job:
    """One file on its way through the pipeline."""

    path: str
    stamp: Stamp
    digest: bytes | None = None
    copy: tuple[str, Stamp] | None = None  # of a URL's content, while it is being read
    windows: list[list[Window]] | None = None  # by order; stays None if the job was not decoded
    pictures: dict[int, NDArray[np.uint8]] = field(default_factory=dict)  # whole ones, by time
    error: MediaError | None = None
    frames_due: int = 0
    frames_done: int = 0
    ends_due: int = 0  # one from each encoder

    @property
    def local(self) -> tuple[str, Stamp]:
        return self.copy or (self.path, self.stamp)


class Frame(NamedTuple):
    job: Job
    time_us: int
    vector: NDArray[np.float32]  # raw
    backend: str
    encoder: int


class FileFrames(NamedTuple):
    """Some frames of one content, as a store takes them."""

    digest: bytes
    backend: str
    times_us: list[int]
    vectors: list[NDArray[np.float32]]


def by_file(frames: Iterable[Frame]) -> Iterator[FileFrames]:
    """Group neighbouring frames. Their files must have been hashed."""
    for (job, backend), neighbours in groupby(frames, lambda frame: (frame.job, frame.backend)):
        assert job.digest
        group = list(neighbours)
        times_us = [frame.time_us for frame in group]
        yield FileFrames(job.digest, backend, times_us, [frame.vector for frame in group])


@dataclass
class Handover:
    """Take `frames` before `finished`. `files_done` counts unfinished files in part."""

    frames: list[Frame] = field(default_factory=list)
    finished: list[Job] = field(default_factory=list)
    files_done: float = 0.0


# It runs in a decoder's thread, and returns an order for each encoder and perhaps one more for
# whole pictures; or None, to skip the decode. It may call its second argument for the file's hash.
Hash = Callable[[], bytes]
Admit = Callable[[Job, Hash], Sequence[Order] | None]
Message = tuple[Job, Chunk | None]  # a job's last message has no chunk


class Runner(Protocol):
    """A `Pipeline`, or a cluster of them."""

    def run(self, jobs: Sequence[Job], admit: Admit) -> Generator[Handover, None, None]: ...

    def close(self) -> None: ...
