"""What moves through the pipeline."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reelvec.errors import MediaError
from reelvec.media.decoder import Chunk, Decoder
from reelvec.media.files import Stamp
from reelvec.media.sampling import Window


@dataclass(eq=False, slots=True)
class Job:
    """One file on its way through the pipeline."""

    path: str
    stamp: Stamp
    digest: bytes | None = None
    known_us: Collection[int] = ()  # frames whose vectors the caller has already
    windows: list[Window] | None = None  # stays None if the job was not decoded
    error: MediaError | None = None
    frames_due: int = 0
    frames_done: int = 0


class Frame(NamedTuple):
    job: Job
    time_us: int
    vector: NDArray[np.float32]  # raw
    backend: str


@dataclass
class Handover:
    """Take `frames` before `finished`. `files_done` counts unfinished files in part."""

    frames: list[Frame] = field(default_factory=list)
    finished: list[Job] = field(default_factory=list)
    files_done: float = 0.0


Admit = Callable[[Job, Decoder], bool]  # runs in a decoder's thread; False skips the decode
Message = tuple[Job, Chunk | None]  # a job's last message has no chunk
