"""What a camera's EXIF tags say of a photo, besides its orientation."""

from contextlib import suppress
from typing import Any

from PIL import Image
from PIL.ExifTags import IFD, Base

from reelvec.media.stills.source import PARSE_ERRORS

_UNCALIBRATED = 0xFFFF
_INTEROPERABILITY_INDEX, _ADOBE_RGB_INDEX = 1, "R03"


def camera_size(image: Image.Image) -> tuple[object, object]:
    """Return the width and height that the camera stored, before any turn."""
    tags = _directory(image, IFD.Exif)
    return tags.get(Base.ExifImageWidth), tags.get(Base.ExifImageHeight)


def is_adobe_rgb(image: Image.Image) -> bool:
    """Cameras that are set to Adobe RGB say so here, and most embed no profile."""
    return (
        _ADOBE_RGB_INDEX.encode() in image.info.get("exif", b"")  # spares most photos the parsing
        and _directory(image, IFD.Exif).get(Base.ColorSpace) == _UNCALIBRATED
        and _directory(image, IFD.Interop).get(_INTEROPERABILITY_INDEX) == _ADOBE_RGB_INDEX
    )


def _directory(image: Image.Image, which: IFD) -> dict[int, Any]:
    with suppress(*PARSE_ERRORS):
        return image.getexif().get_ifd(which)
    return {}
