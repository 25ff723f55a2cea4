"""Reads HEIC, through libheif, and AVIF, through Pillow's libavif.

Both are HEIF containers. Such a file is a table of *items*, of which one is the main image and
others may be its tiles, its alpha plane or its EXIF. An item has *properties*: its turn, its crop,
its colours and so on. The decoders pass on only some of those, so this reads the table too.
"""

import io
import re
import struct
from collections.abc import Iterator
from typing import BinaryIO

import av
from av.stream import Disposition
from PIL import Image
from PIL.AvifImagePlugin import AvifImageFile
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from reelvec.media import MAX_METADATA_BYTES, MAX_VIDEO_PIXELS, Unreadable
from reelvec.media.colour import HDR_CURVES, Conversion, from_code_points
from reelvec.media.containers import (
    ByteRange,
    clap_crop,
    find_box,
    mp4_boxes,
    read_span,
    whole_file,
)
from reelvec.media.stills.base import (
    DAMAGED,
    PARSE_ERRORS,
    DisplaySteps,
    StillFile,
    exif_directory,
    image_of_frame,
    stretch_of,
)
from reelvec.media.video.track import LENIENT_TAGS

_ORIENTATIONS_THAT_SWAP_SIDES = (5, 6, 7, 8)  # in EXIF
# The entry that lists an EXIF block among a file's items, up to its type.
_EXIF_ITEM = re.compile(rb"(infe\x02.{7}|infe\x03.{9})Exif", re.DOTALL)
_ALPHA_ITEM = b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha"
_VERSION_AND_FLAGS_BYTES = 4  # with which some boxes begin


class _Heif(StillFile):
    """What HEIC and AVIF share: the colours and the pixel shape in their container."""

    def __init__(self, image: Image.Image, file: BinaryIO) -> None:
        super().__init__(image)
        self._properties = _main_image_properties(file)

    def colour(self) -> Conversion | None:
        """Follow the profile or else the code points, which win if they name an HDR curve."""
        nclx = self._properties.get(b"nclx", b"")
        primaries = int.from_bytes(nclx[:2])
        curve = int.from_bytes(nclx[2:4])
        if self.image.info.get("icc_profile") and curve not in HDR_CURVES:
            return super().colour()
        return from_code_points(primaries, curve)

    def _pixel_shape(self) -> tuple[int, int]:
        """Return a stored pixel's width and height, which are 0 if the file does not say."""
        pasp = self._properties.get(b"pasp", b"")
        return int.from_bytes(pasp[:4]), int.from_bytes(pasp[4:])


class Heic(_Heif):
    """A HEIC. libheif itself crops and turns the image as the container says."""

    def __init__(self, file: BinaryIO) -> None:
        from pillow_heif import HeifImageFile

        super().__init__(HeifImageFile(file), file)

    def display_steps(self) -> DisplaySteps:
        width, height = self._pixel_shape()
        quarter_turns = int.from_bytes(self._properties.get(b"irot", b""))
        if quarter_turns % 2:
            width, height = height, width
        return DisplaySteps(
            colour=self.colour(),
            stretch=stretch_of(width, height),
            orientation=self._orientation_in_exif_alone(),
        )

    def _orientation_in_exif_alone(self) -> int | None:
        """Return the turn that is still to be made. Most files' EXIF only repeats the container."""
        orientation: int | None = self.image.info.get("original_orientation")
        container_turns = self._properties.keys() & {b"irot", b"imir"}
        if orientation not in range(2, 9) or container_turns:
            return None
        if orientation in _ORIENTATIONS_THAT_SWAP_SIDES and self._is_turned_already():
            return None
        return orientation

    def _is_turned_already(self) -> bool:
        """Say whether a converter has turned the pixels, and copied the camera's tags unchanged."""
        tags = exif_directory(self.image, IFD.Exif)
        camera_size = (tags.get(Tag.ExifImageWidth), tags.get(Tag.ExifImageHeight))
        width, height = self.image.size
        return width != height and camera_size == (height, width)


class Avif(_Heif):
    """An AVIF. Pillow gives the container's turn as the EXIF orientation, and does not crop."""

    def __init__(self, file: BinaryIO) -> None:
        try:
            image = AvifImageFile(file)
        except (*PARSE_ERRORS, RuntimeError):  # damaged EXIF is fatal to libavif
            file.seek(0)
            without_exif = _EXIF_ITEM.sub(rb"\1skip", file.read())
            image = AvifImageFile(io.BytesIO(without_exif))
        super().__init__(image, file)

    def display_steps(self) -> DisplaySteps:
        return DisplaySteps(
            crop=clap_crop(self._properties.get(b"clap", b""), self.image.size),
            colour=self.colour(),
            stretch=stretch_of(*self._pixel_shape()),
        )


def open_transparent_avif(file: BinaryIO) -> StillFile:
    """Open, with FFmpeg, an AVIF whose alpha plane states no size.

    Early encoders wrote those. Browsers accept them, and Pillow does not.
    """
    has_alpha = _ALPHA_ITEM in file.read(4096)
    file.seek(0)
    options = {"max_pixels": str(MAX_VIDEO_PIXELS)}
    frames = {}  # by stream's index
    try:
        with av.open(file, "r", "mov", options=options, **LENIENT_TAGS) as container:
            streams = container.streams.video
            if not has_alpha or len(streams) != 2:  # the rest would be tiles, or an animation
                raise Unreadable(DAMAGED)
            default_first = sorted(streams, key=lambda s: Disposition.default not in s.disposition)
            main_index, alpha_index = (stream.index for stream in default_first)
            for packet in container.demux(streams):
                for frame in packet.decode():
                    frames[packet.stream.index] = frame
    except av.FFmpegError as error:
        raise Unreadable(DAMAGED) from error
    image = image_of_frame(frames[main_index])
    image.putalpha(image_of_frame(frames[alpha_index]).convert("L"))
    return StillFile(image)


def _main_image_properties(file: BinaryIO) -> dict[bytes, bytes]:
    """Return each property's content by its kind: "irot", "clap" and so on, and "nclx" for colour.

    A tiled image that states no colours has those of its first tile.
    """
    table = read_span(file, find_box(file, whole_file(file), b"meta"), MAX_METADATA_BYTES)
    boxes = dict(_boxes_in(table[_VERSION_AND_FLAGS_BYTES:]))
    if b"pitm" not in boxes or b"iprp" not in boxes:
        return {}
    main_item = int.from_bytes(boxes[b"pitm"][_VERSION_AND_FLAGS_BYTES:])
    properties = _item_properties(boxes[b"iprp"], main_item)
    tile = _first_tile(boxes.get(b"iref", b""), main_item)
    states_colours = properties.keys() & {b"nclx", b"prof", b"rICC"}
    if tile is not None and not states_colours:
        tile_properties = _item_properties(boxes[b"iprp"], tile)
        if b"nclx" in tile_properties:
            properties[b"nclx"] = tile_properties[b"nclx"]
    return properties


def _boxes_in(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield each box's kind and content."""
    for kind, content in mp4_boxes(io.BytesIO(data), ByteRange(0, len(data))):
        yield kind, data[content.start : content.end]


def _item_properties(iprp: bytes, item: int) -> dict[bytes, bytes]:
    """Return an item's properties. In the iprp box, ipco lists them all and ipma assigns them."""
    boxes = list(_boxes_in(iprp))
    ipco = dict(boxes).get(b"ipco", b"")
    by_number = dict(enumerate(_boxes_in(ipco), start=1))
    properties = {}
    for ipma in (content for kind, content in boxes if kind == b"ipma"):
        for number in _property_numbers(ipma, item):
            if number not in by_number:
                continue
            kind, content = by_number[number]
            if kind == b"colr":  # which begins with its own kind
                properties[content[:4]] = content[4:]
            else:
                properties[kind] = content
    return properties


def _property_numbers(ipma: bytes, item: int) -> Iterator[int]:
    """Yield the numbers of an item's properties. An entry is an item, a count and the numbers."""
    version = ipma[0]
    has_long_numbers = ipma[3] & 1
    item_bytes = 4 if version else 2
    number_bytes = 2 if has_long_numbers else 1
    number_mask = 0x7FFF if has_long_numbers else 0x7F  # the highest bit says "essential"
    offset = _VERSION_AND_FLAGS_BYTES + 4  # past the count of entries
    while offset + item_bytes < len(ipma):
        entry_item = int.from_bytes(ipma[offset : offset + item_bytes])
        count = ipma[offset + item_bytes]
        numbers_start = offset + item_bytes + 1
        offset = numbers_start + count * number_bytes
        if entry_item == item:
            for start in range(numbers_start, offset, number_bytes):
                yield int.from_bytes(ipma[start : start + number_bytes]) & number_mask


def _first_tile(iref: bytes, item: int) -> int | None:
    """Return the first of the items that an image is put together from, if it has tiles."""
    has_short_ids = iref.startswith(b"\0")
    reference = struct.Struct(">H2xH" if has_short_ids else ">I2xI")
    for kind, content in _boxes_in(iref[_VERSION_AND_FLAGS_BYTES:]):
        if kind == b"dimg" and len(content) >= reference.size:
            whole, tile = reference.unpack_from(content)
            if whole == item:
                return int(tile)
    return None
