"""The pipeline on this machine, in which decoding, encoding and the caller's work overlap.

    decoder processes -> a bounded queue of frames -> batches -> updates for the caller

Each device has its own decoders, which all take files from one list, and a queue for each encoder.
One decode fills all of its device's queues. A queue keeps its order, so a file finishes after its
last frame.
"""

import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from queue import Full

from reelvec.errors import MediaError
from reelvec.media.decoder import Decoder
from reelvec.media.files import Stamp
from reelvec.media.remote import local_copy
from reelvec.media.requests import FrameRequest, Windows
from reelvec.media.sampling import distinct_times
from reelvec.pipeline import WHOLE_PICTURES, FileRequest, FileResult, Lookup, Update
from reelvec.pipeline.batching import Batcher, FrameQueue, Message, OpenFile, stepping_in_background
from reelvec.runtimes import Backend
from reelvec.runtimes.encoder import Encoder
from reelvec.runtimes.gpus import Gpu
from reelvec.runtimes.precisions import MIN_POOLED_FRAMES
from reelvec.system import usable_cores

UPDATE_SECONDS = 0.25  # the caller commits each update, so this bounds what a kill loses
MAX_DECODERS = 32
_MAX_THREADS_PER_DECODER = 8
_DALI_DECODERS = 8  # an H100 has seven NVDEC engines, and a file uses one
_STOP_SECONDS = 30  # a thread that is stuck inside DALI cannot be ended, and is left behind


@dataclass(frozen=True)
class _Device:
    """A GPU or the CPU, with each encoder's backend on it and the decoders that feed it."""

    backends: dict[str, Backend]  # by the encoder's name
    decoders: list[Decoder]


@dataclass(frozen=True)
class _Work:
    """What all the threads of a run share. `wake` is set whenever there is news for the caller."""

    waiting: deque[FileRequest]
    lookup: Lookup
    wake: threading.Event = field(default_factory=threading.Event)


class LocalPipeline:
    """Decodes and encodes on this machine. It keeps its decoder processes between runs.

    No backend is chosen, nor a model loaded, until there is a file to read. One run at a time.
    """

    def __init__(self, encoders: Mapping[str, Encoder]) -> None:
        self._encoders = encoders
        self._decoders: list[Decoder] = []
        weakref.finalize(self, _close_all, self._decoders)

    def close(self) -> None:
        _close_all(self._decoders)

    def run(self, requests: Sequence[FileRequest], lookup: Lookup) -> Generator[Update, None, None]:
        """Finish every file once, with or without an error. Close the generator to stop early."""
        if not requests:
            return
        work = _Work(deque(requests), lookup)
        devices = self._devices[: len(requests)]
        if self._decoder_name != "pyav":
            self._load_image_towers(devices)
        files_per_device = math.ceil(len(requests) / len(devices))
        with ExitStack() as stack:
            batchers = []
            for device in devices:
                batchers += stack.enter_context(self._started(device, work, files_per_device))
            yield from _updates(batchers, len(requests), work.wake)

    def _load_image_towers(self, devices: list[_Device]) -> None:
        """Load the towers before DALI starts, as it must not use a GPU during a graph's capture."""
        for device in devices:
            for name, backend in device.backends.items():
                self._encoders[name].runtime(backend).load_image_tower()

    @contextmanager
    def _started(self, device: _Device, work: _Work, file_count: int) -> Iterator[list[Batcher]]:
        """Start a device's decoders, and yield the batchers that they feed."""
        decoders = device.decoders[:file_count]
        for decoder in decoders:  # with few files, the idle decoders' cores go to the busy ones
            decoder.threads = min(len(device.decoders) // len(decoders), _MAX_THREADS_PER_DECODER)
        names = list(device.backends) or [WHOLE_PICTURES]  # files' ends need a queue in any case
        queues = {name: FrameQueue(max(32, 4 * len(decoders))) for name in names}
        with closing(_DecoderThreads(work, decoders, queues)), ExitStack() as stack:
            batchers = [
                Batcher(queue, work.wake, name, self._encoders.get(name), device.backends.get(name))
                for name, queue in queues.items()
            ]
            for batcher in batchers:
                stack.callback(batcher.close)
            yield batchers

    @property
    def _decoder_name(self) -> str:
        """The planned decoder. DALI resizes for one model only, so several models share PyAV."""
        if len(self._encoders) != 1:
            return "pyav"
        [encoder] = self._encoders.values()
        return encoder.plan.decoder.name

    @cached_property
    def _devices(self) -> list[_Device]:
        """The planned devices, among which the cores are divided. A CPU counts as one."""
        planned = {name: encoder.plan.backends for name, encoder in self._encoders.items()}
        device_count = max(map(len, planned.values()), default=1)
        cores = min(max(1, usable_cores() // device_count), MAX_DECODERS)
        devices = []
        for number in range(device_count):
            backends = {name: each[number % len(each)] for name, each in planned.items()}
            gpus = [backend.gpu for backend in backends.values()]
            gpu = gpus[0] if gpus and all(gpus) else None
            decoders = _make_decoders(self._decoder_name, gpu, cores)
            devices.append(_Device(backends, decoders))
            self._decoders += decoders
        return devices


def _updates(
    batchers: list[Batcher], file_count: int, wake: threading.Event
) -> Generator[Update, None, None]:
    """The main loop: step the batchers until every file is finished."""
    unfinished = file_count
    update = Update()
    last_yield = time.monotonic()
    while unfinished:
        wake.wait(UPDATE_SECONDS)
        wake.clear()
        for batcher in batchers:
            batcher.step(update)
        is_last = len(update.finished) == unfinished
        is_due = time.monotonic() - last_yield > UPDATE_SECONDS
        if is_last or (is_due and (update.frames or update.finished)):
            unfinished -= len(update.finished)
            ready = update
            update = Update()
            with stepping_in_background(batchers, update, wake):
                yield ready
            last_yield = time.monotonic()


class _Stopped(Exception):
    """The run was closed while a thread waited for room in a queue."""


class _DecoderThreads:
    """A thread for each decoder, which takes waiting files and puts their frames in the queues."""

    def __init__(
        self, work: _Work, decoders: Sequence[Decoder], queues: Mapping[str, FrameQueue]
    ) -> None:
        self._work = work
        self._queues = queues
        self._stop = threading.Event()
        self._threads = {
            decoder: threading.Thread(target=self._drive, args=(decoder,), daemon=True)
            for decoder in decoders
        }
        for thread in self._threads.values():
            thread.start()

    def close(self) -> None:
        self._stop.set()
        deadline = time.monotonic() + _STOP_SECONDS
        for decoder, thread in self._threads.items():
            while thread.is_alive() and time.monotonic() < deadline:
                decoder.abort()
                thread.join(0.1)

    def _drive(self, decoder: Decoder) -> None:
        """Read waiting files until none is left, and mark each one's end in every queue."""
        with suppress(_Stopped, IndexError):  # the latter when no file is waiting
            while True:
                request = self._work.waiting.popleft()
                file = OpenFile(FileResult.of(request), len(self._queues))
                try:
                    self._read(request, file, decoder)
                except MediaError as error:
                    file.result.error = error.with_traceback(None)
                except Exception as error:  # noqa: BLE001 (raised again by the caller's thread)
                    self._put(next(iter(self._queues.values())), error)
                for queue in self._queues.values():
                    self._put(queue, Message(file, None))

    def _read(self, request: FileRequest, file: OpenFile, decoder: Decoder) -> None:
        """Hash a file if need be, and decode the frames that no store has."""
        with local_copy(request.path, request.stamp) as copy:
            path, stamp = copy or (request.path, request.stamp)
            if request.digest is None and self._work.lookup.saves_frames:
                file.result.digest = decoder.digest(path, stamp)
            if missing := self._missing_frames(request, file.result.digest):
                self._decode(path, stamp, missing, file, decoder)

    def _missing_frames(
        self, request: FileRequest, digest: bytes | None
    ) -> Mapping[str, FrameRequest]:
        """Return the frame requests less what is stored, or none to leave the file undecoded."""
        if digest is None or not request.frames:
            return request.frames
        known = self._work.lookup.claim(request.path, digest, is_new_hash=request.digest is None)
        if known is None:
            return {}
        return {
            name: replace(frames, known_us=known.get(name, ()))
            for name, frames in request.frames.items()
        }

    def _decode(
        self,
        path: str,
        stamp: Stamp,
        requests: Mapping[str, FrameRequest],
        file: OpenFile,
        decoder: Decoder,
    ) -> None:
        windows, chunks = decoder.decode(path, stamp, requests)
        file.result.windows = windows
        photo_times = {}
        for name in requests.keys() - {WHOLE_PICTURES}:
            file.frames_due += len(requests[name].missing_times(windows[name]))
            photo_times[name] = _photo_times(windows[name])
        for chunk in chunks:
            if chunk.request == WHOLE_PICTURES:
                file.result.pictures.update(zip(chunk.times_us, chunk.pixels, strict=True))
            else:
                is_photo = not photo_times[chunk.request].isdisjoint(chunk.times_us)
                self._put(self._queues[chunk.request], Message(file, chunk, is_photo))

    def _put(self, queue: FrameQueue, message: Message | Exception) -> None:
        while not self._stop.is_set():
            with suppress(Full):
                queue.put(message, timeout=0.1)
                self._work.wake.set()
                return
        raise _Stopped


def _photo_times(windows: Windows) -> set[int]:
    """Return the times of the frames that some sampling pools with few others, or with none."""
    by_sampling = map(distinct_times, windows.values())
    return {time_us for times in by_sampling if len(times) < MIN_POOLED_FRAMES for time_us in times}


def _make_decoders(name: str, gpu: Gpu | None, cores: int) -> list[Decoder]:
    """Return a device's decoders: pyav, dali or dali+pyav. DALI gives PyAV what it cannot read."""
    decoders: list[Decoder] = []
    if name != "pyav":
        from reelvec.media._dali import DaliDecoder

        gpu_index = gpu.index if gpu else None
        count = cores if gpu_index is None else _DALI_DECODERS
        decoders += [DaliDecoder(gpu_index, bulk=gpu is not None) for _ in range(count)]
    if name != "dali":
        decoders += [Decoder(bulk=gpu is not None) for _ in range(cores)]
    return decoders


def _close_all(decoders: list[Decoder]) -> None:
    for decoder in decoders:
        decoder.close()
