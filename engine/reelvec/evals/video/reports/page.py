"""The report as one HTML page, with no script, nothing fetched, and no frame of any video."""

import base64
from contextlib import suppress
from typing import Any

from reelvec.evals.video import paper
from reelvec.evals.video import report_tables as table
from reelvec.evals.video.tasks import TASKS
from reelvec.io.writing import load_template


def render_page(report: dict[str, Any]) -> str:
    charts = {}
    with suppress(ImportError):  # matplotlib comes with the cpu and the gpu extra
        from reelvec.evals.video.reports.charts import draw_charts

        charts = draw_charts(report["rows"])
    return load_template("evals/video/reports/page.html").render(
        report=report,
        verdicts=table.verdicts(report),
        sections=table.sections(report),
        remarks=table.remarks(report),
        duration=table.duration,
        charts={title: base64.b64encode(svg).decode() for title, svg in charts.items()},
        paper_title=paper.TITLE,
        paper_tables=_paper_tables(report["rows"]),
    )


def _paper_tables(lines: list[table.Line]) -> list[table.Table]:
    tables: dict[bool, table.Table] = {}
    for task in dict.fromkeys(n["task"] for n in lines if n["scored"] and n["task"] in TASKS):
        figures = paper.paper_figures(task)
        grid = tables.setdefault(TASKS[task].kind == "caption", [["Task", "Metric", *figures]])
        for metric in next(iter(figures.values())):
            cells = (table.figure(metric, values.get(metric)) for values in figures.values())
            grid.append([task, table.metric_name(metric), *cells])
    return list(tables.values())
