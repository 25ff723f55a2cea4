"""MSR-VTT's four rows."""

import json
import re

from reelvec.evals.video.datasets.annotations import (
    Folder,
    captioned,
    choice,
    grouped,
    json_records,
    most_frequent,
    query,
    question,
    texts,
    video_id,
    video_stem,
)
from reelvec.evals.video.tasks import Split, SplitName, TaskItem
from reelvec.io.tables import read_records

_TEST_NUMBERS = range(7010, 10_000)
_VOCABULARY = 1500


def retrieval(folder: Folder, _: SplitName) -> Split:
    def parse(text: str) -> list[TaskItem]:
        records = read_records(text, {"video": ["videoid"], "sentence": ["sentence"]})
        return [query(_name(record["video"]), record["sentence"]) for record in records]

    return Split(folder.read(parse, "MSRVTT_JSFUSION_test.csv"))


def qa(folder: Folder, _: SplitName) -> Split:
    def parse(text: str) -> list[TaskItem]:
        return [
            question(_name(r["video_id"]), r["question"], r["answer"]) for r in json_records(text)
        ]

    items = folder.read(parse, "test_qa.json", "qa_test.json", "msrvtt_qa_test.jsonl")
    listed = ("train_ans2label.json", "msrvtt_train_ans2label.json")
    trained = ("train_qa.json", "qa_train.json", "msrvtt_qa_train.jsonl")
    if any(map(folder.has, listed)):
        return Split(items, folder.read(_vocabulary, *listed))
    answers = (entry.answer for entry in folder.read(parse, *listed, *trained))
    return Split(items, most_frequent(answers, _VOCABULARY))


def multiple_choice(folder: Folder, _: SplitName) -> Split:
    """There is no question: the options are whole captions."""

    def from_lines(text: str) -> list[TaskItem]:
        return [
            choice(_name(r["clip_name"]), "", r["options"], r["answer"]) for r in json_records(text)
        ]

    def from_table(text: str) -> list[TaskItem]:
        options = {f"a{number}": [f"a{number}"] for number in range(1, 6)}
        records = read_records(text, {"video": ["vidkey"], "answer": ["answer"]} | options)
        return [
            choice(_name(r["video"]), "", [r[name] for name in options], r["answer"])
            for r in records
        ]

    names = ("msrvtt_mc_test.jsonl", "mc_test.jsonl", "MSR_MC_test.csv")
    return Split(folder.read(from_lines if any(map(folder.has, names[:2])) else from_table, *names))


def captions(folder: Folder, _: SplitName) -> Split:
    def parse(text: str) -> list[TaskItem]:
        data = json.loads(text)
        groups = grouped(
            (_name(entry["video_id"]), entry["caption"]) for entry in data["sentences"]
        )
        if not folder.has("test_videodatainfo.json"):  # the merged file has every split
            groups = {name: groups[name] for name in map(_name, _TEST_NUMBERS) if name in groups}
        return [captioned(video, own) for video, own in sorted(groups.items())]

    return Split(folder.read(parse, "test_videodatainfo.json", "MSRVTT_data.json", "MSR_VTT.json"))


def _vocabulary(text: str) -> tuple[str, ...]:
    answers = json.loads(text)
    return texts(list(answers) if isinstance(answers, dict) else answers, "the vocabulary")


def _name(video: object) -> str:
    """Files call one video 7010, video7010, msr7010 and video7010.mp4."""
    return re.sub("^(video|msr)?", "video", video_stem(video_id(video)).lower())
