"""The worst misses, on a page of their own, since it shows the videos and their texts."""

import base64
import io
from collections.abc import Sequence
from contextlib import closing
from heapq import nlargest
from typing import Any

from PIL import Image

from reelvec.errors import MediaError
from reelvec.evals.video.clock import Clock
from reelvec.evals.video.reports.names import Names
from reelvec.evals.video.row import Row
from reelvec.io.writing import load_template
from reelvec.media.decoder import Decoder
from reelvec.media.files import stamp_file
from reelvec.media.preprocess import Preprocess
from reelvec.media.requests import FrameRequest
from reelvec.media.sampling import Sampling

_MISSES = 4  # for each task and model
_THUMBNAIL = FrameRequest((Sampling(1),), Preprocess(160, 160, 160, False, "bilinear", (), ()))


def render_misses(rows: Sequence[Row], names: Names, clock: Clock) -> str:
    groups: dict[str, list[dict[str, Any]]] = {}
    thumbnails: dict[str, str] = {}
    with closing(Decoder()) as decoder:
        for row in rows:
            for (model, frames, option), made in row.made.items():
                if option or frames != row.frame_counts[-1]:
                    continue
                wrong = (entry for entry in made if entry.value is not None and entry.rank != 1)
                for entry in nlargest(_MISSES, wrong, key=lambda entry: entry.loss):
                    path = row.path(entry.item)
                    if path not in thumbnails and clock.elapsed < clock.budget_seconds:
                        thumbnails[path] = _thumbnail(decoder, path)
                    cards = groups.setdefault(f"{row.task.name}, {names.model(model)}", [])
                    cards.append({"entry": entry, "picture": thumbnails.get(path)})
    return load_template("evals/video/reports/misses.html").render(groups=groups)


def _thumbnail(decoder: Decoder, path: str) -> str:
    try:
        [chunk] = decoder.decode(path, stamp_file(path), {"thumbnail": _THUMBNAIL}).chunks
    except MediaError:
        return ""
    Image.fromarray(chunk.pixels[0]).save(data := io.BytesIO(), "JPEG")
    return base64.b64encode(data.getvalue()).decode()
