"""Decodes video with NVIDIA DALI, and with PyAV wherever DALI might give other pictures.

DALI runs in this process, so that its frames stay on the GPU. It is not trusted with a file by
itself: a decoder process first probes the file with PyAV and returns a `DaliPlan`, and the first
frame of each of DALI's calls is compared with PyAV's picture of it.
"""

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
from reelvec.media.requests import (
    Chunk,
    DaliAbilities,
    DaliPlan,
    Decoded,
    DisplayTransform,
    FrameRequest,
    VideoFormat,
)

MAX_FILE_BYTES = 256 << 20  # each call copies and indexes the whole file
MAX_MEAN_LEVELS = 2.5  # between the two decoders' first frames; rounding alone gives up to 1.5
_FAILURES_TO_GIVE_UP = 3  # on a format that has never worked, such as AV1 on an H100
_FILTERS = {"bicubic": types.INTERP_CUBIC, "bilinear": types.INTERP_LINEAR}
_ON_GPU = DaliAbilities(
    formats=frozenset(product(("mov", "matroska"), ("h264", "hevc", "vp8", "vp9", "av1"))),
    pixel_formats=frozenset({"yuv420p", "yuvj420p"}),
    odd_sizes=False,
)
_ON_CPU = DaliAbilities(
    formats=frozenset(product(("mov", "matroska", "avi"), ("vp8", "vp9", "mjpeg"))),
    pixel_formats=frozenset({"yuv420p", "yuvj420p", "yuvj422p", "yuvj444p"}),
    odd_sizes=True,
)


class DaliDecoder(Decoder):
    """A decoder that gives what it can to DALI: on a GPU or, with no `gpu_index`, on the CPU."""

    def __init__(self, gpu_index: int | None, for_gpu: bool = False) -> None:
        super().__init__(for_gpu)
        self.frames_given = 0  # that came from DALI, and not from PyAV
        self._gpu_index = gpu_index
        self._abilities = _ON_CPU if gpu_index is None else _ON_GPU
        self._graphs: dict[Preprocess, Any] = {}  # only the last one that worked
        self._working_formats: set[VideoFormat] = set()
        self._failures: Counter[VideoFormat] = Counter()

    def close(self) -> None:
        super().close()
        self._graphs.clear()

    def decode(self, path: str, stamp: Stamp, requests: Mapping[str, FrameRequest]) -> Decoded:
        if len(requests) == 1 and stamp.size <= MAX_FILE_BYTES:
            [(name, request)] = requests.items()
            if request.preprocess and request.preprocess.resample in _FILTERS:
                [(windows, plan)] = self._ask("probe", path, stamp, request, self._abilities)
                if plan is not None:
                    return Decoded({name: windows}, self._chunks(path, stamp, name, request, plan))
        return super().decode(path, stamp, requests)

    def _chunks(
        self, path: str, stamp: Stamp, name: str, request: FrameRequest, plan: DaliPlan
    ) -> Iterator[Chunk]:
        """Yield DALI's frames for as long as they come out right, and then PyAV's."""
        assert request.preprocess
        done_us = set(request.known_us)
        for times_us, pixels in self._run_plan(plan, path, stamp, request.preprocess):
            done_us.update(times_us)
            yield Chunk(name, times_us, pixels)
        last_time_us = plan.calls[-1].times_us[-1]
        if last_time_us not in done_us:
            rest = {name: replace(request, known_us=done_us)}
            yield from super().decode(path, stamp, rest).chunks

    def _run_plan(
        self, plan: DaliPlan, path: str, stamp: Stamp, preprocess: Preprocess
    ) -> Iterator[tuple[list[int], Any]]:
        """Yield the times and pixels of each call, and stop at one that fails or looks wrong."""
        try:
            data = np.fromfile(path, np.uint8, stamp.size)
        except OSError:
            return  # PyAV names the cause
        check_unchanged(path, stamp)
        inputs = graph_inputs(plan.transform, preprocess)
        for call in plan.calls:
            # DALI declares a graph invalid after an error, so only a good call puts it back.
            graph = self._graphs.pop(preprocess, None) or build_graph(preprocess, self._gpu_index)
            indices = np.array(call.indices, np.int32)
            try:
                frames_batch, first_batch = graph.run(data=[data], indices=[indices], **inputs)
            except (RuntimeError, ValueError, IndexError, MemoryError):
                self._count_failure(plan.format)
                return
            self._graphs = {preprocess: graph}
            self._working_formats.add(plan.format)

            frames = frames_batch[0]  # a batch is one file
            first = np.asarray(first_batch[0], np.int16)
            mean_difference = np.abs(first - call.expected_first).mean()
            if mean_difference > MAX_MEAN_LEVELS or frames.shape()[0] != len(indices):
                return
            self.frames_given += len(indices)
            yield call.times_us, np.from_dlpack(frames) if self._gpu_index is None else frames

    def _count_failure(self, video_format: VideoFormat) -> None:
        """Note a failed call, and stop offering DALI a format that only ever fails."""
        self._failures[video_format] += 1
        is_hopeless = self._failures[video_format] >= _FAILURES_TO_GIVE_UP
        if is_hopeless and video_format not in self._working_formats:
            formats = self._abilities.formats - {video_format}
            self._abilities = replace(self._abilities, formats=formats)


def build_graph(preprocess: Preprocess, gpu_index: int | None) -> Pipeline:
    """Build the graph that takes a file's bytes and some frames' indices, and resizes those frames.

    Its other inputs come from `graph_inputs`. Its outputs are the frames, uint8 [F, H, W, 3] on the
    device, and the first of them on the host. A batch is one file, so that a bad one fails alone.
    """
    batch_size = 1
    threads = 1
    with Pipeline(
        batch_size, threads, gpu_index, prefetch_queue_depth=1, exec_dynamic=True
    ) as graph:
        inputs = {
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
            size=inputs["size"],
            roi_start=inputs["start"],
            roi_end=inputs["end"],
            roi_relative=True,
            interp_type=_FILTERS[preprocess.resample],
            antialias=True,
        )
        frames = fn.coord_transform(frames, M=inputs["colour"], dtype=types.UINT8)
        frames = fn.warp_affine(
            frames,
            matrix=inputs["turn"],
            size=[preprocess.height, preprocess.width],
            interp_type=types.INTERP_NN,
        )
        graph.set_outputs(frames, frames[0].cpu())
    return graph


def graph_inputs(
    transform: DisplayTransform, preprocess: Preprocess
) -> dict[str, list[NDArray[Any]]]:
    """Return the inputs that make the graph show one file's frames as a player does.

    The graph crops and resizes the frames as they are stored, and turns the small result upright.
    """
    turn = np.reshape(transform.turn, (2, 2))  # from shown (x, y) to stored, both about the centre
    crop_box = preprocess.box(*transform.shown_size)
    shown_corners = np.reshape(crop_box, (2, 2)) / transform.shown_size  # from 0 to 1
    stored_corners = (shown_corners - 0.5) @ turn.T + 0.5
    shown_size = np.array([preprocess.width, preprocess.height])
    stored_size = np.abs(turn) @ shown_size
    inputs = {
        "size": stored_size[::-1],  # DALI's sizes and regions are (y, x)
        "start": stored_corners.min(axis=0)[::-1],
        "end": stored_corners.max(axis=0)[::-1],
        "turn": np.column_stack([turn, (stored_size - turn @ shown_size) / 2]),
        "colour": _BT709_MEND if transform.bt709 else np.eye(3),
    }
    return {name: [np.ascontiguousarray(value, np.float32)] for name, value in inputs.items()}


def _ycbcr_to_rgb(red: float, blue: float) -> NDArray[np.float64]:
    """Return the matrix from Y, Cb and Cr to RGB, given a standard's weights in luma."""
    green = 1 - red - blue
    cr = 2 * (1 - red)
    cb = 2 * (1 - blue)
    return np.array([[1, 0, cr], [1, -cb * blue / green, -cr * red / green], [1, cb, 0]])


# DALI takes all video for BT.601. This matrix undoes that and applies BT.709.
_BT709_MEND = _ycbcr_to_rgb(0.2126, 0.0722) @ np.linalg.inv(_ycbcr_to_rgb(0.299, 0.114))
