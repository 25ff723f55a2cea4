"""The pictures that the review page shows: a crop of each value's evidence, and each whole image.

They are JPEGs, in a folder for each image. A file's name is a hash of all that decides its content,
so a later run makes only those that are missing, and decodes an image at most once to do so.

A whole image is copied only if a browser would not show its file as the readers saw it.
"""

import hashlib
import logging
import math
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, Image, ImageDraw

from reelvec.errors import MediaError
from reelvec.extract.cache import work_folder
from reelvec.extract.images import Box, decode
from reelvec.extract.output import Row
from reelvec.extract.review import image_path, lines_of, path_as_link
from reelvec.media.files import stamp_file
from reelvec.media.stills.base import PARSE_ERRORS
from reelvec.progress import Progress
from reelvec.system import usable_cores

_FOLDER = "review-images"
_VERSION = 1  # part of a folder's name: raise it when the pictures would come out otherwise
_WHOLE = "whole.jpg"
_MAX_THREADS = 8  # each holds a decoded image
_MAX_WHOLE_PIXELS = 16_000_000
_MAX_JPEG_SIDE = 65_000
_MAX_CROP_SIZE = (900, 360)
_OUTLINE_COLOUR = (230, 0, 120)
# In heights of the value's line of text.
_MAX_LABEL_REACH = (45, 12)  # across and down; past it, a crop with the label is too small to read
_MARGINS = (2.5, 2.5, 1.5)  # to the left, to the right, and above and below
_MARGINS_WITHOUT_LABEL = (28.0, 5.0, 2.5)  # one that was not paired is mostly to the left


class Crop(NamedTuple):
    """The part of an image that is a value's evidence. With no box, it is all of the image."""

    image_size: tuple[int, ...]  # when the value was read
    box: Box | None
    label: Box | None

    @classmethod
    def of(cls, evidence: Row) -> "Crop":
        box, label = evidence["box"], evidence.get("label_box")
        return cls(tuple(evidence["image_size"]), box and Box(*box), label and Box(*label))

    @property
    def file_name(self) -> str:
        return f"{_short_hash(self)[:10]}.jpg"


class ShownImage(NamedTuple):
    """The URLs of an image's pictures, relative to the page."""

    whole: str
    crop_folder: str


def image_names(row: Row) -> list[str]:
    """Return the names of a row's images and pages, less the blank ones and the repeats."""
    pages_by_file = defaultdict(list)
    for page in row.get("pdf_pages", ()):
        pages_by_file[page.rpartition("#")[0]].append(page)
    files = dict.fromkeys(row["image_paths"] if "image_paths" in row else [row["image_path"]])
    names = [name for file in files for name in pages_by_file.get(file, [file])]
    return [name for name in names if name not in row["skipped_images"]]


def prepare_images(out: Path, rows: Iterable[Row], progress: Progress) -> dict[str, ShownImage]:
    """Make the rows' pictures that are missing, and delete those that no row needs any more.

    The result is by `image_path`. It lacks the images that cannot be read.
    """
    crops: dict[str, set[Crop]] = {}
    for row in rows:
        for name in image_names(row):
            crops.setdefault(image_path(row, name), set())
        for line in lines_of(row):
            if line.evidence and (name := line.evidence["image"]):
                crops.setdefault(image_path(row, name), set()).add(Crop.of(line.evidence))

    out_folder = out.parent.resolve()
    root = Path(work_folder(out).name, _FOLDER)
    (out_folder / root).mkdir(parents=True, exist_ok=True)
    shown = {}
    threads = ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS))
    try:
        with progress.stage("Cropping", len(crops), "images") as advance:
            results = threads.map(lambda path: _prepare(out_folder, root, path, crops[path]), crops)
            for path, image in zip(crops, results, strict=True):
                if image:
                    shown[path] = image
                advance(1)
    finally:
        threads.shutdown(cancel_futures=True)

    in_use = {image.crop_folder.rpartition("/")[2] for image in shown.values()}
    for name in set(os.listdir(out_folder / root)) - in_use:
        shutil.rmtree(out_folder / root / name, ignore_errors=True)
    return shown


def _prepare(out_folder: Path, root: Path, path: str, crops: set[Crop]) -> ShownImage | None:
    """Bring one image's folder up to date. `root` and `path` are relative to `out_folder`."""
    source = os.path.join(out_folder, path)
    try:
        stamp = stamp_file(source)
        relative_folder = root / _short_hash((_VERSION, path, stamp))
        folder = out_folder / relative_folder
        wanted: dict[str, Crop | None] = {crop.file_name: crop for crop in crops}
        if not _browsers_show(source):
            wanted[_WHOLE] = None
        present = set(os.listdir(folder)) if folder.is_dir() else set()
        if missing := wanted.keys() - present:
            _save_pictures(decode(source, stamp), folder, {name: wanted[name] for name in missing})
    except MediaError as error:
        logging.getLogger(__name__).debug("the review page cannot show %s: %s", path, error.reason)
        return None
    for name in present - wanted.keys():
        with suppress(OSError):
            (folder / name).unlink()
    whole = str(relative_folder / _WHOLE) if _WHOLE in wanted else path
    return ShownImage(path_as_link(whole), path_as_link(str(relative_folder)))


def _browsers_show(path: str) -> bool:
    """Say from its header whether a file is a still with no turn, which all browsers show."""
    try:
        with Image.open(path, formats=("JPEG", "PNG", "WEBP")) as image:
            # Asked for EXIF that its header lacks, a PNG would be decoded.
            has_metadata = not image.info.keys().isdisjoint(("exif", "xmp"))
            turn = image.getexif().get(ExifTags.Base.Orientation, 1) if has_metadata else 1
            is_animation = image.format != "MPO" and getattr(image, "is_animated", False)
            return turn == 1 and not is_animation
    except (OSError, *PARSE_ERRORS, Image.DecompressionBombError):
        return False


def _save_pictures(image: Image.Image, folder: Path, crops: dict[str, Crop | None]) -> None:
    """Save each crop under its name, and for None the whole image."""
    folder.mkdir(exist_ok=True)
    for name, crop in crops.items():
        picture = _cut_out(image, crop) if crop else _fit_for_browser(image)
        draft = folder / f"{name}.part"
        picture.save(draft, "JPEG", quality=85)
        draft.replace(folder / name)


def _fit_for_browser(image: Image.Image) -> Image.Image:
    by_area = math.sqrt(_MAX_WHOLE_PIXELS / (image.width * image.height))
    scale = min(1, by_area, _MAX_JPEG_SIDE / max(image.size))
    return _shrunk(image, Box(0, 0, *image.size), scale)


def _cut_out(image: Image.Image, crop: Crop) -> Image.Image:
    """Return a value and its surroundings, with an outline around the value."""
    box = crop.box if crop.image_size == image.size else None  # or the file has changed since
    region = _region_around(box, crop.label, image.size) if box else Box(0, 0, *image.size)
    max_width, max_height = _MAX_CROP_SIZE
    width, height = region.right - region.left, region.bottom - region.top
    scale = min(1, max_width / width, max_height / height)
    picture = _shrunk(image, region, scale)
    if box:
        gap = 4  # pixels, so that the outline hides no print
        left, right = sorted(scale * (x - region.left) for x in (box.left, box.right))
        top, bottom = sorted(scale * (y - region.top) for y in (box.top, box.bottom))
        corners = left - gap, top - gap, right + gap, bottom + gap
        ImageDraw.Draw(picture).rectangle(corners, outline=_OUTLINE_COLOUR, width=2)
    return picture


def _region_around(box: Box, label: Box | None, image_size: tuple[int, int]) -> Box:
    """Return a region of the image with a value, its label if that is near, and a margin."""
    # A box that is much taller than wide holds sideways text, or several lines.
    line_height = max(8, min(box.bottom - box.top, 2 * (box.right - box.left)))
    before, after, down = _MARGINS_WITHOUT_LABEL
    if label:
        both = Box(*map(min, box[:2], label[:2]), *map(max, box[2:], label[2:]))
        most_across, most_down = (reach * line_height for reach in _MAX_LABEL_REACH)
        if both.right - both.left <= most_across and both.bottom - both.top <= most_down:
            box = both
            before, after, down = _MARGINS
    width, height = image_size
    left = min(max(0, round(box.left - before * line_height)), width - 1)
    top = min(max(0, round(box.top - down * line_height)), height - 1)
    right = max(min(width, round(box.right + after * line_height)), left + 1)
    bottom = max(min(height, round(box.bottom + down * line_height)), top + 1)
    return Box(left, top, right, bottom)


def _shrunk(image: Image.Image, region: Box, scale: float) -> Image.Image:
    width, height = region.right - region.left, region.bottom - region.top
    size = max(1, round(width * scale)), max(1, round(height * scale))
    picture = image.crop(region) if scale == 1 else image.resize(size, box=region, reducing_gap=2)
    picture.info.clear()  # such as a comment, which would be saved with it
    return picture


def _short_hash(facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
