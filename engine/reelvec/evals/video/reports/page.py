"""The report as one HTML page, with no script and nothing fetched."""

import base64
import io
from collections.abc import Sequence
from contextlib import closing, suppress
from heapq import nlargest
from typing import Any

from PIL import Image

from reelvec.errors import MediaError
from reelvec.evals.video import paper
from reelvec.evals.video.clock import Clock
from reelvec.evals.video.reports import table
from reelvec.evals.video.row import Row
from reelvec.evals.video.tasks import TASKS
from reelvec.media.decoder import Decoder
from reelvec.media.files import stamp_file
from reelvec.media.order import Order
from reelvec.media.preprocess import Preprocess
from reelvec.media.sampling import Sampling
from reelvec.templates import template

_MISSES = 4  # for each task and model
_THUMBNAIL = Order((Sampling(1),), Preprocess(160, 160, 160, False, "bilinear", (), ()))


def render_page(report: dict[str, Any], rows: Sequence[Row], clock: Clock) -> str:
    charts = {}
    with suppress(ImportError):  # matplotlib comes with the cpu and the gpu extra
        from reelvec.evals.video.reports.charts import draw_charts

        charts = draw_charts(report["rows"])
    with closing(Decoder()) as decoder:
        misses = _misses(rows, decoder, clock)
    return template("evals/video/reports/page.html").render(
        report=report,
        sections=table.sections(report),
        remarks=table.remarks(report),
        charts={title: _data_url("image/svg+xml", svg) for title, svg in charts.items()},
        misses=misses,
        paper_title=paper.TITLE,
        paper_tables=_paper_tables(rows),
    )


def _misses(rows: Sequence[Row], decoder: Decoder, clock: Clock) -> dict[str, list[dict[str, Any]]]:
    thumbnails: dict[str, str] = {}
    groups = {}
    for row in rows:
        for (model, frames, option), made in row.made.items():
            if option or frames != row.frame_counts[-1]:
                continue
            wrong = (entry for entry in made if entry.value is not None and entry.rank != 1)
            cards = []
            for entry in nlargest(_MISSES, wrong, key=lambda entry: entry.loss):
                item, path = entry.item, row.path(entry.item)
                if path not in thumbnails and clock.elapsed < clock.budget_seconds:
                    thumbnails[path] = _thumbnail(decoder, path)
                right = item.answer or (item.choices[0] if item.choices else f"rank {entry.rank}")
                card = {"video": item.video, "text": item.text, "right": right, "said": entry.value}
                cards.append(card | {"picture": thumbnails.get(path)})
            if cards:
                groups[f"{row.task.name}, {model}"] = cards
    return groups


def _thumbnail(decoder: Decoder, path: str) -> str:
    try:
        [chunk] = decoder.decode(path, stamp_file(path), [_THUMBNAIL])[1]
    except MediaError:
        return ""
    data = io.BytesIO()
    Image.fromarray(chunk.pixels[0]).save(data, "JPEG")
    return _data_url("image/jpeg", data.getvalue())


def _paper_tables(rows: Sequence[Row]) -> list[table.Table]:
    tables: dict[bool, table.Table] = {}
    for task in (row.task for row in rows if row.task in TASKS.values()):
        figures = paper.paper_figures(task.name)
        lines = tables.setdefault(task.kind == "caption", [["Task", "Metric", *figures]])
        for metric in next(iter(figures.values())):
            cells = (table.figure(metric, values.get(metric)) for values in figures.values())
            lines.append([task.name, table.metric_name(metric), *cells])
    return list(tables.values())


def _data_url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
