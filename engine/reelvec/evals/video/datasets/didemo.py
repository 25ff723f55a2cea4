"""DiDeMo as paragraph-to-video retrieval."""

from reelvec.evals.video.datasets.folder import Folder, video_stem
from reelvec.evals.video.datasets.formats import grouped, item, json_records
from reelvec.evals.video.tasks import Item, Split, SplitName
from reelvec.tables import split_rows


def retrieval(folder: Folder, _: SplitName) -> Split:
    def from_moments(text: str) -> list[Item]:
        # 33 videos are listed under two suffixes. Each name is a query; the gallery has them once.
        groups = grouped((r["video"], r["description"]) for r in json_records(text))
        return [item(video_stem(video), " ".join(texts)) for video, texts in groups.items()]

    def from_table(text: str) -> list[Item]:
        return [item(video_stem(video), paragraph) for paragraph, video in split_rows(text)]

    names = ("test_data.json", "DiDeMo_test.tsv")
    return Split(folder.read(from_moments if folder.has(names[0]) else from_table, *names))


def flickr_names(video: str) -> list[str]:
    """The authors' downloader keeps the name; others keep the photo's id or its secret."""
    return [video, video.partition("_")[2], *video.split("_")[1:]]
