"""DALI's graph: a file's bytes and some frame numbers to the uint8 squares that a tower takes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from nvidia.dali import Pipeline, fn, types

from reelvec.media.preprocess import Preprocess
from reelvec.media.route import Look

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
