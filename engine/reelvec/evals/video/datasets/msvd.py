"""MSVD's three rows. Its QA test videos are not its retrieval ones."""

import io
import json
import pickle
from typing import NoReturn

from reelvec.evals.video.datasets.folder import Folder, video_stem
from reelvec.evals.video.datasets.formats import grouped, item, json_records, lines, most_frequent
from reelvec.evals.video.tasks import Item, Split, SplitName

_MAPPING, _SENTENCES = "youtube_mapping.txt", "sents_test_lc_nopunc.txt"
_CAPTIONS, _PICKLE = "captions_msvd.json", "raw-captions.pkl"
_VOCABULARY = 1000


class _PlainData(pickle.Unpickler):
    """With no class to be found, a pickle can hold nothing that runs."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it holds more than lists and text: {module}.{name}")


def captions(folder: Folder, _: SplitName) -> Split:
    if folder.has(_SENTENCES) and not (folder.has(_CAPTIONS) and folder.has("test_list.txt")):
        names = youtube_names(folder)

        def from_sentences(text: str) -> list[Item]:
            rows = (line.split(maxsplit=1) for line in lines(text))
            groups = grouped((names[row[0]], row[1]) for row in rows)
            return [item(video, choices=texts) for video, texts in groups.items()]

        return Split(folder.read(from_sentences, _SENTENCES))
    videos = list(map(video_stem, folder.read(lines, "test_list.txt", _SENTENCES)))

    def from_json(text: str) -> list[Item]:
        groups = json.loads(text)
        return [item(video, choices=groups[video]) for video in videos]

    def from_pickle(data: bytes) -> list[Item]:
        groups = _PlainData(io.BytesIO(data)).load()
        return [item(video, choices=map(" ".join, groups[video])) for video in videos]

    if folder.has(_CAPTIONS):
        return Split(folder.read(from_json, _CAPTIONS))
    return Split(folder.read_bytes(from_pickle, _CAPTIONS, _PICKLE, _SENTENCES))


def retrieval(folder: Folder, split: SplitName) -> Split:
    videos = captions(folder, split).items
    return Split([Item(video.video, text) for video in videos for text in video.choices])


def qa(folder: Folder, _: SplitName) -> Split:
    def parse(text: str) -> list[Item]:
        return [
            item(f"vid{str(r['video_id']).removeprefix('vid')}", r["question"], r["answer"])
            for r in json_records(text)
        ]

    items, names = folder.read(parse, "test_qa.json"), youtube_names(folder)
    items = [Item(names.get(entry.video, entry.video), entry.text, entry.answer) for entry in items]
    if folder.has("answer_set.txt") and not folder.has("train_qa.json"):
        change = "the answers are those of answer_set.txt, since train_qa.json is missing"
        return Split(items, folder.read(lines, "answer_set.txt"), [change])
    answers = (entry.answer for entry in folder.read(parse, "train_qa.json", "answer_set.txt"))
    return Split(items, most_frequent(answers, _VOCABULARY))


def youtube_names(folder: Folder) -> dict[str, str]:
    """Map names such as vid1301 to the clips' own."""
    return folder.read(lambda text: {b: a for a, b in map(str.split, lines(text))}, _MAPPING)
