"""HEIC, through libheif, and AVIF, through Pillow's libavif."""

import io
import re
from typing import BinaryIO

from PIL import Image
from PIL.AvifImagePlugin import AvifImageFile

from reelvec.media._aperture import clap_crop
from reelvec.media._pyav_picture import HDR_CURVES
from reelvec.media.stills.base import PARSE_ERRORS, Display, StillFile, camera_size, stretch_of
from reelvec.media.stills.colour import Conversion, from_code_points
from reelvec.media.stills.heif_boxes import main_properties

_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations that swap width and height
# The entry that lists an EXIF block among a file's items, up to its type.
_EXIF_ITEM = re.compile(rb"(infe\x02.{7}|infe\x03.{9})Exif", re.DOTALL)


class _Heif(StillFile):
    """What the two formats share: their container."""

    def __init__(self, image: Image.Image, file: BinaryIO) -> None:
        super().__init__(image)
        self._properties = main_properties(file)

    def colour(self) -> Conversion | None:
        """A profile outranks code points, unless they name an HDR curve."""
        nclx = self._properties.get(b"nclx", b"")
        primaries, curve = int.from_bytes(nclx[:2]), int.from_bytes(nclx[2:4])
        if self.image.info.get("icc_profile") and curve not in HDR_CURVES:
            return super().colour()
        return from_code_points(primaries, curve)

    def _pixel_shape(self) -> tuple[int, int]:
        pasp = self._properties.get(b"pasp", b"")
        return int.from_bytes(pasp[:4]), int.from_bytes(pasp[4:])


class Heic(_Heif):
    """libheif crops and turns the image as the container says."""

    def __init__(self, file: BinaryIO) -> None:
        from pillow_heif import HeifImageFile

        super().__init__(HeifImageFile(file), file)

    def display(self) -> Display:
        width, height = self._pixel_shape()
        if int.from_bytes(self._properties.get(b"irot", b"")) % 2:
            width, height = height, width
        stretch = stretch_of(width, height)
        return Display(colour=self.colour(), stretch=stretch, orientation=self._exif_orientation())

    def _exif_orientation(self) -> int | None:
        """EXIF repeats the container's turn. Some files state theirs in EXIF alone."""
        orientation: int | None = self.image.info.get("original_orientation")
        if orientation not in range(2, 9) or self._properties.keys() & {b"irot", b"imir"}:
            return None
        width, height = self.image.size
        is_turned_already = width != height and camera_size(self.image) == (height, width)
        # A converter has then turned the pixels, and copied the camera's tags as they were.
        return None if orientation in _QUARTER_TURNS and is_turned_already else orientation


class Avif(_Heif):
    """Pillow gives the container's turn as the EXIF orientation, and does not crop."""

    def __init__(self, file: BinaryIO) -> None:
        try:
            image = AvifImageFile(file)
        except (*PARSE_ERRORS, RuntimeError):  # damaged EXIF is fatal to libavif
            file.seek(0)
            image = AvifImageFile(io.BytesIO(_EXIF_ITEM.sub(rb"\1skip", file.read())))
        super().__init__(image, file)

    def display(self) -> Display:
        stretch = stretch_of(*self._pixel_shape())
        crop = clap_crop(self._properties.get(b"clap", b""), self.image.size)
        return Display(crop=crop, colour=self.colour(), stretch=stretch)
