"""DALI's graph: a file's bytes and some frame numbers to the uint8 squares that a tower takes."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from nvidia.dali import Pipeline, fn, types

from reelvec.media.decoder import Decoder
from reelvec.media.files import Stamp, check_unchanged
from reelvec.media.preprocess import Preprocess
from reelvec.media.requests import Abilities, Chunk, Decoded, FrameRequest, Look, Route

FILTERS = {"bicubic": types.INTERP_CUBIC, "bilinear": types.INTERP_LINEAR}


def _to_rgb(red: float, blue: float) -> NDArray[np.float64]:
    """Return the matrix from Y, Cb and Cr for a standard's luma weights."""
    green, cr, cb = 1 - red - blue, 2 * (1 - red), 2 * (1 - blue)
    return np.array([[1, 0, cr], [1, -cb * blue / green, -cr * red / green], [1, cb, 0]])


# DALI takes all video for BT.601. This undoes that and applies BT.709.
_BT709_MEND = _to_rgb(0.2126, 0.0722) @ np.linalg.inv(_to_rgb(0.299, 0.114))


def build_graph(preprocess: Preprocess, gpu_index: int | None) -> Pipeline:
    """Outputs: the frames [F, H, W, 3] on the device, and the first of them on the host.

    A batch is one file, so that a bad one fails alone.
    """
    with Pipeline(1, 1, gpu_index, prefetch_queue_depth=1, exec_dynamic=True) as graph:
        floats = {
            name: fn.external_source(name=name, dtype=types.FLOAT)
            for name in ("size", "start", "end", "turn", "colour")
        }
        frames = fn.decoders.video(
            fn.external_source(name="data", dtype=types.UINT8),
            frames=fn.external_source(name="indices", dtype=types.INT32),
            pad_mode="none",  # or an index past the end gives a black frame
            affine=False,
            device="cpu" if gpu_index is None else "mixed",
        )
        frames = fn.resize(
            frames,
            size=floats["size"],
            roi_start=floats["start"],
            roi_end=floats["end"],
            roi_relative=True,
            interp_type=FILTERS[preprocess.resample],
            antialias=True,
        )
        frames = fn.coord_transform(frames, M=floats["colour"], dtype=types.UINT8)
        frames = fn.warp_affine(
            frames,
            matrix=floats["turn"],
            size=[preprocess.height, preprocess.width],
            interp_type=types.INTERP_NN,
        )
        graph.set_outputs(frames, frames[0].cpu())
    return graph


def graph_inputs(look: Look, preprocess: Preprocess) -> dict[str, list[NDArray[Any]]]:
    """Crop and resize the frames as they are stored, then turn the small result upright."""
    turn = np.reshape(look.turn, (2, 2))  # from shown (x, y) to stored, both about the centre
    corners = np.reshape(preprocess.box(*look.shown_size), (2, 2)) / look.shown_size
    corners = (corners - 0.5) @ turn.T + 0.5
    shown = np.array([preprocess.width, preprocess.height])
    stored = np.abs(turn) @ shown
    inputs = {
        "size": stored[::-1],  # DALI's sizes and regions are (y, x)
        "start": corners.min(axis=0)[::-1],
        "end": corners.max(axis=0)[::-1],
        "turn": np.column_stack([turn, (stored - turn @ shown) / 2]),
        "colour": _BT709_MEND if look.bt709 else np.eye(3),
    }
    return {name: [np.ascontiguousarray(value, np.float32)] for name, value in inputs.items()}


# MERGED: Decoding through DALI, with PyAV behind it.
# MERGED:
# MERGED: DALI runs in this process, so that its frames stay on the GPU. It sees a file
# MERGED: that a decoder process has probed, and each call's first frame is compared with PyAV's.
# MERGED:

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
