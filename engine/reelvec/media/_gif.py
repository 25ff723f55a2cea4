"""The usual kind of GIF, in which each frame is painted over the last, with less work than FFmpeg.

The canvas holds palette entries, so only wanted frames are coloured, and nothing is decoded that a
later frame covers. The pixels are FFmpeg's. Any other kind of GIF raises `ValueError`.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_CLEAR = np.array([[255, 255, 255, 0]], np.uint8)
_KEEP_CANVAS = (0, 1)  # disposal methods


class _Patch(NamedTuple):
    box: tuple[slice, slice]
    size: tuple[int, int]
    palette: bytes
    clear: int | None  # the transparent entry
    interlaced: bool
    data: memoryview  # the LZW code size, and then the blocks


def paint_gif(
    packets: Sequence[memoryview], wanted: Sequence[int], beat: Callable[[], None]
) -> Iterator[NDArray[np.uint8]]:
    """Yield BGRA [H, W, 4] after each of the rising `wanted` packets. A packet is one frame."""
    size, patches = _parse(packets[: wanted[-1] + 1])
    firsts, count = {}, len(_CLEAR)  # where each palette starts in the table
    for palette in dict.fromkeys(patch.palette for patch in patches):
        firsts[palette], count = count, count + len(palette) // 3
    rgb = np.frombuffer(b"".join(firsts), np.uint8).reshape(-1, 3)
    bgra = np.concatenate([_CLEAR, np.insert(rgb[:, ::-1], 3, 255, axis=1)])
    table = np.ascontiguousarray(bgra).view(np.uint32)[:, 0]
    canvas, done = np.zeros(size[::-1], np.min_scalar_type(count)), 0
    for last in wanted:
        covering = (n for n in range(last, done, -1) if _covers(patches[n], size))
        for patch in patches[next(covering, done) : last + 1]:
            beat()
            _paint(canvas[patch.box], patch, firsts[patch.palette])
        done = last + 1
        yield table.take(canvas)[..., None].view(np.uint8)


def _covers(patch: _Patch, size: tuple[int, int]) -> bool:
    return patch.size == size and patch.clear is None


def _paint(canvas: NDArray[np.unsignedinteger], patch: _Patch, first: int) -> None:
    options = patch.data[0], patch.interlaced, -1
    entries = np.asarray(Image.frombytes("L", patch.size, patch.data[1:], "gif", *options))
    is_drawn = True if patch.clear is None else entries != patch.clear
    if len(patch.palette) < 768 and (entries * is_drawn).max() >= len(patch.palette) // 3:
        raise ValueError("a colour is not in the palette")
    # Arithmetic, since a masked copy takes a branch for each pixel. Differences may wrap round.
    change = np.add(entries, first, dtype=canvas.dtype)
    change -= canvas
    change *= is_drawn
    canvas += change


def _parse(packets: Sequence[memoryview]) -> tuple[tuple[int, int], list[_Patch]]:
    try:
        width, height, flags = struct.unpack_from("<HHB", packets[0], 6)
        shared, offset = _palette(packets[0], 13, flags)
        frames = (packets[0][offset:], *packets[1:])
        patches = [_patch(frame, shared, width, height) for frame in frames]
    except (IndexError, struct.error) as error:
        raise ValueError("a frame is cut short") from error
    if patches[0].size != (width, height):
        raise ValueError("the background shows")
    return (width, height), patches


def _patch(data: memoryview, shared: bytes, screen_width: int, screen_height: int) -> _Patch:
    offset, clear = 0, None
    while data[offset] == ord("!"):
        if data[offset + 1] == 0xF9:
            length, flags, _, entry = struct.unpack_from("<BBHB", data, offset + 2)
            if length != 4 or flags >> 2 & 7 not in _KEEP_CANVAS:
                raise ValueError("a frame is taken back after it is shown")
            clear = entry if flags & 1 else None
        offset += 2
        while length := data[offset]:
            offset += 1 + length
        offset += 1
    mark, left, top, width, height, flags = struct.unpack_from("<c4HB", data, offset)
    own, offset = _palette(data, offset + 10, flags)
    fits = 0 < width <= screen_width - left and 0 < height <= screen_height - top
    if mark != b"," or not fits or not (own or shared) or not 2 <= data[offset] <= 8:
        raise ValueError("a frame is malformed")
    box = slice(top, top + height), slice(left, left + width)
    return _Patch(box, (width, height), own or shared, clear, bool(flags & 0x40), data[offset:])


def _palette(data: memoryview, offset: int, flags: int) -> tuple[bytes, int]:
    end = offset + (3 << (flags & 7) + 1 if flags & 0x80 else 0)
    return bytes(data[offset:end]), end
