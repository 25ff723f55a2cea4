"""ICC profiles: write one for a colour space that a file gives in numbers, and read a tag."""

import struct
from collections.abc import Iterable
from functools import lru_cache

import numpy as np

# The x and y of white, red, green and blue, in the order of PNG's cHRM chunk.
Chromaticities = tuple[float, ...]

_HEADER_BYTES, _TAG_ENTRY_BYTES = 128, 12
_D50 = np.array([0.9642, 1, 0.8249])
_BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
_SRGB_CURVE = (2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)


@lru_cache(maxsize=16)
def rgb_profile(chromaticities: Chromaticities, gamma: float | None) -> bytes:
    """Return a matrix profile. A `gamma` of None stands for sRGB's curve."""
    x, y = np.reshape(chromaticities, (4, 2)).T
    points = np.stack([x, y, 1 - x - y])
    white = points[:, 0] / y[0]
    to_xyz = points[:, 1:] * np.linalg.solve(points[:, 1:], white)
    cone_gains = np.diag((_BRADFORD @ _D50) / (_BRADFORD @ white))
    colorants = np.linalg.inv(_BRADFORD) @ cone_gains @ _BRADFORD @ to_xyz

    function_type, parameters = (3, _SRGB_CURVE) if gamma is None else (0, (gamma,))
    curve = struct.pack(">4s4xH2x", b"para", function_type) + _fixed_point(parameters)
    tags = {b"wtpt": b"XYZ \0\0\0\0" + _fixed_point(_D50)}
    for channel, colorant in zip((b"r", b"g", b"b"), colorants.T, strict=True):
        tags[channel + b"XYZ"] = b"XYZ \0\0\0\0" + _fixed_point(colorant)
        tags[channel + b"TRC"] = curve

    table = struct.pack(">I", len(tags))
    end = _HEADER_BYTES + len(table) + _TAG_ENTRY_BYTES * len(tags)
    for name, value in tags.items():
        table += struct.pack(">4sII", name, end, len(value))
        end += len(value)
    header = struct.pack(">I4xB3x12s12x4s28x", end, 4, b"mntrRGB XYZ ", b"acsp")
    return (
        (header + _fixed_point(_D50)).ljust(_HEADER_BYTES, b"\0") + table + b"".join(tags.values())
    )


def read_tag(profile: bytes, name: bytes) -> bytes:
    """Return a tag's value without its type, or nothing if the profile has no such tag."""
    first = _HEADER_BYTES + 4
    count = int.from_bytes(profile[_HEADER_BYTES:first])
    end = min(first + count * _TAG_ENTRY_BYTES, len(profile) - _TAG_ENTRY_BYTES)
    for entry in range(first, end, _TAG_ENTRY_BYTES):
        found, start, length = struct.unpack_from(">4sII", profile, entry)
        if found == name:
            return profile[start + 8 : start + length]
    return b""


def _fixed_point(values: Iterable[float]) -> bytes:
    return b"".join(struct.pack(">i", round(value * 65536)) for value in values)
