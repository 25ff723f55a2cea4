"""Decoding through DALI, with PyAV behind it for every file or frame that DALI cannot be given.

DALI runs in this process, so that its frames stay on the GPU. It sees only the bytes of a file
that a decoder process has probed, and each call's first frame is compared with PyAV's.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from reelvec.media._dali_graph import FILTERS, build_graph, graph_inputs
from reelvec.media.decoder import Decoder
from reelvec.media.files import Stamp, check_unchanged
from reelvec.media.preprocess import Preprocess
from reelvec.media.requests import Chunk, Decoded, FrameRequest
from reelvec.media.route import Abilities, Route

MAX_FILE_BYTES = 256 << 20  # each call copies and indexes the whole file
MAX_MEAN_LEVELS = 2.5  # between the two decoders' first frames; rounding alone gives up to 1.5
_FAILURES_TO_GIVE_UP = 3  # on a format that has never worked, as AV1 does not on an H100
_ON_GPU = Abilities(
    frozenset(product(("mov", "matroska"), ("h264", "hevc", "vp8", "vp9", "av1"))),
    frozenset({"yuv420p", "yuvj420p"}),
    odd_sizes=False,
)
_ON_CPU = Abilities(
    frozenset(product(("mov", "matroska", "avi"), ("vp8", "vp9", "mjpeg"))),
    frozenset({"yuv420p", "yuvj420p", "yuvj422p", "yuvj444p"}),
    odd_sizes=True,
)


class DaliDecoder(Decoder):
    """`frames_given` counts the frames that came from DALI and not from PyAV."""

    def __init__(self, gpu_index: int | None, bulk: bool = False) -> None:
        super().__init__(bulk)
        self.frames_given = 0
        self._gpu_index = gpu_index
        self._able = _ON_CPU if gpu_index is None else _ON_GPU
        self._graphs: dict[Preprocess, Any] = {}
        self._worked: set[tuple[str, str]] = set()
        self._failures: Counter[tuple[str, str]] = Counter()

    def close(self) -> None:
        super().close()
        self._graphs.clear()

    def decode(self, path: str, stamp: Stamp, requests: Mapping[str, FrameRequest]) -> Decoded:
        by_pyav = super().decode
        if len(requests) != 1 or stamp.size > MAX_FILE_BYTES:
            return by_pyav(path, stamp, requests)
        [(name, request)] = requests.items()
        preprocess = request.preprocess
        if preprocess is None or preprocess.resample not in FILTERS:
            return by_pyav(path, stamp, requests)
        [(windows, route)] = self._ask("probe", path, stamp, request, self._able)
        if route is None:
            return by_pyav(path, stamp, requests)

        def chunks() -> Iterator[Chunk]:
            done = set(request.known_us)
            for times_us, pixels in self._follow(route, path, stamp, preprocess):
                done.update(times_us)
                yield Chunk(name, times_us, pixels)
            if route.legs[-1].times_us[-1] not in done:
                yield from by_pyav(path, stamp, {name: replace(request, known_us=done)}).chunks

        return Decoded({name: windows}, chunks())

    def _follow(
        self, route: Route, path: str, stamp: Stamp, preprocess: Preprocess
    ) -> Iterator[tuple[list[int], Any]]:
        """Yield the route's legs for as long as they come out right."""
        try:
            data = np.fromfile(path, np.uint8, stamp.size)
        except OSError:
            return  # PyAV names the cause
        check_unchanged(path, stamp)
        inputs = graph_inputs(route.look, preprocess)
        for leg in route.legs:
            # DALI declares a graph invalid after an error, so only a good call puts it back.
            graph = self._graphs.pop(preprocess, None) or build_graph(preprocess, self._gpu_index)
            try:
                indices = np.array(leg.indices, np.int32)
                frames, first = graph.run(data=[data], indices=[indices], **inputs)
            except (RuntimeError, ValueError, IndexError, MemoryError):
                self._count_failure(route.format)
                return
            self._graphs = {preprocess: graph}
            self._worked.add(route.format)
            drift = np.abs(np.asarray(first[0], np.int16) - leg.first).mean()
            if drift > MAX_MEAN_LEVELS or frames[0].shape()[0] != len(indices):
                return
            self.frames_given += len(indices)
            pixels = np.from_dlpack(frames[0]) if self._gpu_index is None else frames[0]
            yield leg.times_us, pixels

    def _count_failure(self, kind: tuple[str, str]) -> None:
        self._failures[kind] += 1
        if kind not in self._worked and self._failures[kind] >= _FAILURES_TO_GIVE_UP:
            self._able = replace(self._able, formats=self._able.formats - {kind})
