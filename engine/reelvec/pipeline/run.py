"""The pipeline on this machine, in which decoding, encoding and the caller's work overlap.

    decoder processes -> bounded queues of frames -> batches -> a ledger -> updates for the caller

Each device has its own decoders, which all take files from one list, and its own `Batcher`s. One
decode feeds all of its device's encoders. Every stage has threads of its own, so the caller's
thread is left to write the store, and no batch waits for a commit.
"""

import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property

from reelvec.errors import MediaError
from reelvec.media.decoder import Decoder
from reelvec.media.files import Stamp
from reelvec.media.remote import local_copy
from reelvec.media.requests import FrameRequest
from reelvec.pipeline import WHOLE_PICTURES, FileRequest, FileResult, Lookup, Update
from reelvec.pipeline.batching import Batcher
from reelvec.pipeline.ledger import Ledger, OpenFile
from reelvec.pipeline.routing import EncoderBatchers, FrameRouter
from reelvec.runtimes import Backend
from reelvec.runtimes.encoder import Encoder
from reelvec.runtimes.gpus import Gpu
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
    """What all the threads of a run share."""

    waiting: deque[FileRequest]
    lookup: Lookup
    ledger: Ledger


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
        work = _Work(deque(requests), lookup, Ledger(len(requests)))
        devices = self._devices[: len(requests)]
        if self._decoder_name != "pyav":
            self._load_image_towers(devices)
        files_per_device = math.ceil(len(requests) / len(devices))
        with ExitStack() as stack:
            batchers = []
            for device in devices:
                batchers += stack.enter_context(self._started(device, work, files_per_device))
            yield from _updates(batchers, work.ledger)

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
        by_encoder = {
            name: _make_batchers(self._encoders[name], backend, work.ledger)
            for name, backend in device.backends.items()
        }
        batchers = [batcher for pair in by_encoder.values() for batcher in pair if batcher]
        threads = _DecoderThreads(work, decoders, by_encoder)
        try:
            yield batchers
        finally:
            work.ledger.close()
            for batcher in batchers:
                batcher.stop()
            threads.close()
            for batcher in batchers:
                batcher.join()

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


def _make_batchers(encoder: Encoder, backend: Backend, ledger: Ledger) -> EncoderBatchers:
    photo_backend = encoder.plan.photo_backend
    photo_batcher = Batcher(encoder, photo_backend, ledger) if photo_backend else None
    return EncoderBatchers(Batcher(encoder, backend, ledger), photo_batcher)


def _updates(batchers: list[Batcher], ledger: Ledger) -> Generator[Update, None, None]:
    """The caller's loop: take an update whenever one is due, until every file is finished."""
    is_complete = False
    due_time = time.monotonic() + UPDATE_SECONDS
    while not is_complete:
        ledger.wake.wait(due_time - time.monotonic())
        ledger.wake.clear()
        for batcher in batchers:
            batcher.start_if_needed()
        is_complete = ledger.is_complete
        if is_complete or time.monotonic() >= due_time:
            update = ledger.take_update()
            if update.frames or update.finished:
                yield update
            due_time = time.monotonic() + UPDATE_SECONDS


class _DecoderThreads:
    """A thread for each decoder, which takes waiting files and queues their frames."""

    def __init__(
        self, work: _Work, decoders: Sequence[Decoder], batchers: Mapping[str, EncoderBatchers]
    ) -> None:
        """`batchers` are by the encoder's name."""
        self._work = work
        self._batchers = batchers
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
        """Read waiting files until none is left."""
        ledger = self._work.ledger
        with suppress(IndexError):  # when no file is waiting
            while not self._stop.is_set():
                request = self._work.waiting.popleft()
                file = OpenFile(FileResult.of(request))
                try:
                    self._read(request, file, decoder)
                except MediaError as error:
                    file.result.error = error.with_traceback(None)
                except Exception as error:  # noqa: BLE001 (raised again by the caller's thread)
                    ledger.fail(error)
                    return
                ledger.end_decoding(file)
        for batchers in self._batchers.values():
            for batcher in filter(None, batchers):
                batcher.stop_lingering()

    def _read(self, request: FileRequest, file: OpenFile, decoder: Decoder) -> None:
        """Hash a file if need be, and decode the frames that no store has."""
        with local_copy(request.path, request.stamp) as copy:
            path, stamp = copy or (request.path, request.stamp)
            if request.digest is None and self._work.lookup.saves_frames:
                file.result.digest = decoder.digest(path, stamp)
            if missing := self._missing_frames(request, file.result.digest):
                self._decode(path, stamp, missing, file, decoder)
            else:
                decoder.release()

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
            name: replace(frames, known_us=known[name]) if name in known else frames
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
        routers = {}
        for name in requests.keys() - {WHOLE_PICTURES}:
            file.frames_due += len(requests[name].missing_times(windows[name]))
            routers[name] = FrameRouter(file, windows[name], self._batchers[name])
        for chunk in chunks:
            if chunk.request == WHOLE_PICTURES:
                file.result.pictures.update(zip(chunk.times_us, chunk.pixels, strict=True))
            else:
                routers[chunk.request].put(chunk)
        file.result.facts = decoder.facts(path, stamp)


def _make_decoders(name: str, gpu: Gpu | None, cores: int) -> list[Decoder]:
    """Return a device's decoders: pyav, dali or dali+pyav. DALI gives PyAV what it cannot read."""
    decoders: list[Decoder] = []
    if name != "pyav":
        from reelvec.media._dali import DaliDecoder

        gpu_index = gpu.index if gpu else None
        count = cores if gpu_index is None else _DALI_DECODERS
        decoders += [DaliDecoder(gpu_index, for_gpu=gpu is not None) for _ in range(count)]
    if name != "dali":
        decoders += [Decoder(for_gpu=gpu is not None) for _ in range(cores)]
    return decoders


def _close_all(decoders: list[Decoder]) -> None:
    for decoder in decoders:
        decoder.close()
