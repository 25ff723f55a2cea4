"""DiDeMo as paragraph-to-video retrieval."""

from reelvec.evals.video.datasets.annotations import (
    Folder,
    grouped,
    json_records,
    query,
    video_stem,
    words,
)
from reelvec.evals.video.tasks import Split, SplitName, TaskItem
from reelvec.io.cells import filled
from reelvec.io.tables import split_rows


def retrieval(folder: Folder, _: SplitName) -> Split:
    def from_moments(text: str) -> list[TaskItem]:
        # 33 videos are listed under two suffixes. Each name is a query; the gallery has them once.
        groups = grouped(
            (r["video"], words(r["description"], r["video"])) for r in json_records(text)
        )
        return [query(video_stem(video), " ".join(texts)) for video, texts in groups.items()]

    def from_table(text: str) -> list[TaskItem]:
        rows = [filled(row) for row in split_rows(text) if row]
        if bad := next((row for row in rows if len(row) != 2 or " " in row[1]), None):
            raise ValueError(f"the row {bad} is not a paragraph and a video")
        return [query(video_stem(video), paragraph) for paragraph, video in rows]

    names = ("test_data.json", "DiDeMo_test.tsv")
    return Split(folder.read(from_moments if folder.has(names[0]) else from_table, *names))


def flickr_names(video: str) -> list[str]:
    """The authors' downloader keeps the name; others keep the photo's id or its secret."""
    return [video, video.partition("_")[2], *video.split("_")[1:]]
