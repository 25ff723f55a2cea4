"""BMP, whose colour profile Pillow does not read."""

import struct
from typing import BinaryIO

from PIL.BmpImagePlugin import BmpImageFile

from reelvec.media import MAX_METADATA_BYTES
from reelvec.media.stills.base import StillFile

_FILE_HEADER_BYTES = 14
# Of version 5: its size, the kind of colour space, and the profile's offset and length.
_HEADER = struct.Struct("<I52x4s52xII4x")
_EMBEDDED_PROFILE = b"DEBM"


class Bmp(StillFile):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(BmpImageFile(file))
        file.seek(_FILE_HEADER_BYTES)
        header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
        size, space, offset, length = _HEADER.unpack(header)
        if size == _HEADER.size and space == _EMBEDDED_PROFILE:
            file.seek(_FILE_HEADER_BYTES + offset)
            self.image.info["icc_profile"] = file.read(min(length, MAX_METADATA_BYTES))
