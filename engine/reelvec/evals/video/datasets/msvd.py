"""MSVD's three rows. Its QA test videos are not its retrieval ones."""

import io
import json
import pickle
import pickletools
from typing import Any, NoReturn

from reelvec.evals.video.datasets.annotations import (
    Folder,
    captioned,
    grouped,
    json_records,
    lines,
    most_frequent,
    pairs,
    question,
    video_id,
    video_stem,
)
from reelvec.evals.video.tasks import Split, SplitName, TaskItem
from reelvec.io.reading import reading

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

        def from_sentences(text: str) -> list[TaskItem]:
            found = pairs(text, r"(?P<VIDEO>\S+)\s+(?P<CAPTION>.+)")
            if unknown := next((video for video, _ in found if video.lower() not in names), None):
                raise ValueError(f"a line starts with {unknown[:80]!r}, no video of {_MAPPING}")
            groups = grouped((names[video.lower()], caption) for video, caption in found)
            return [captioned(video, own) for video, own in groups.items()]

        return Split(folder.read(from_sentences, _SENTENCES))
    videos = list(map(video_stem, folder.read(lines, "test_list.txt", _SENTENCES)))

    def from_json(text: str) -> list[TaskItem]:
        groups = json.loads(text)
        return [captioned(video, groups[video]) for video in videos]

    if folder.has(_CAPTIONS):
        return Split(folder.read(from_json, _CAPTIONS))
    with reading(place := folder.find(_CAPTIONS, _PICKLE, _SENTENCES)):
        groups = _unpickle(place.read())
        return Split([captioned(video, list(map(_joined, groups[video]))) for video in videos])


def retrieval(folder: Folder, split: SplitName) -> Split:
    videos = captions(folder, split).items
    return Split([TaskItem(video.video, text) for video in videos for text in video.choices])


def qa(folder: Folder, _: SplitName) -> Split:
    def parse(text: str) -> list[TaskItem]:
        return [
            question(_numbered(r["video_id"]), r["question"], r["answer"])
            for r in json_records(text)
        ]

    items, names = folder.read(parse, "test_qa.json"), youtube_names(folder)
    items = [
        TaskItem(names.get(entry.video, entry.video), entry.text, entry.answer) for entry in items
    ]
    if folder.has("answer_set.txt") and not folder.has("train_qa.json"):
        change = "the answers are those of answer_set.txt, since train_qa.json is missing"
        return Split(items, folder.read(lines, "answer_set.txt"), [change])
    answers = (entry.answer for entry in folder.read(parse, "train_qa.json", "answer_set.txt"))
    return Split(items, most_frequent(answers, _VOCABULARY))


def youtube_names(folder: Folder) -> dict[str, str]:
    """Map names such as vid1301 to the clips' own."""
    found = folder.read(lambda text: pairs(text, r"(?P<CLIP>\S+)\s+(?P<NUMBER>\S+)"), _MAPPING)
    return {number.lower(): clip for clip, number in found}


def _numbered(video: object) -> str:
    """Files call one video 1301 and vid1301."""
    return "vid" + video_id(video).lower().removeprefix("vid")


def _unpickle(data: bytes) -> Any:
    """A length or an index in a damaged pickle could claim gigabytes, so they are read first."""
    for code, argument, _ in pickletools.genops(data):
        if code.name.endswith(("PUT", "FRAME")) and argument and argument > len(data):
            raise pickle.UnpicklingError("it is damaged")
    return _PlainData(io.BytesIO(data)).load()


def _joined(caption: Any) -> str:
    return caption if isinstance(caption, str) else " ".join(caption)
