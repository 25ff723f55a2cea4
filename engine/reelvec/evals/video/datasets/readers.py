"""A reader for each standard task, which turns its dataset's annotation files into a `Split`.

Most datasets go round in several forms, so a reader lists each name that a file may have, the
usual one first. Classes are matched by name, never by position.
"""

import io
import json
import pickle
import pickletools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from reelvec.evals.video.datasets.annotations import (
    DatasetFiles,
    MissingAnnotations,
    as_text,
    as_texts,
    as_video_id,
    caption_item,
    choice_item,
    group_by_video,
    most_frequent_answers,
    parse_json_records,
    parse_lines,
    parse_pairs,
    qa_item,
    recognition_item,
    retrieval_item,
    unify_case,
    video_stem,
)
from reelvec.evals.video.tasks import Split, SplitName, TaskItem
from reelvec.io.cells import filled
from reelvec.io.reading import reading
from reelvec.io.tables import read_records, split_rows

_OPTION_COLUMNS = ("a1", "a2", "a3", "a4", "a5")
_OPTION_HEADINGS = {column: [column] for column in _OPTION_COLUMNS}

_KINETICS_HEADINGS = {
    "id": ["youtubeid"],
    "label": ["label"],
    "start": ["timestart"],
    "end": ["timeend"],
}
_HMDB_TEST_FLAG = "2"

_MSRVTT_TEST_NUMBERS = range(7010, 10_000)
_MSRVTT_VOCABULARY_SIZE = 1500

_MSVD_MAPPING = "youtube_mapping.txt"
_MSVD_TEST_LIST = "test_list.txt"
_MSVD_SENTENCES = "sents_test_lc_nopunc.txt"
_MSVD_JSON = "captions_msvd.json"
_MSVD_PICKLE = "raw-captions.pkl"
_MSVD_VOCABULARY_SIZE = 1000

# TGIF-QA's column `description` gives answers away, and is never read.
_TGIF_HEADINGS = {
    "gif": ["gifname"],
    "question": ["question"],
    "answer": ["answer"],
    **_OPTION_HEADINGS,
}
_TGIF_VOCABULARY_SIZE = 1540


def read_split(task: str, files: DatasetFiles, split: SplitName) -> Split:
    """Read a standard task's test set. Only UCF101 and HMDB51 have more than one `split`."""
    readers: dict[str, Callable[[DatasetFiles], Split]] = {
        "k700": _kinetics700,
        "ucf101": partial(_ucf101, split=split),
        "hmdb51": partial(_hmdb51, split=split),
        "msrvtt-retrieval": _msrvtt_retrieval,
        "msrvtt-qa": _msrvtt_qa,
        "msrvtt-mc": _msrvtt_multiple_choice,
        "msrvtt-caption": _msrvtt_captions,
        "msvd-retrieval": _msvd_retrieval,
        "msvd-qa": _msvd_qa,
        "msvd-caption": _msvd_captions,
        "didemo-retrieval": _didemo_retrieval,
        "tgif-transition": partial(_tgif_multiple_choice, name="Test_transition_question.csv"),
        "tgif-action": partial(_tgif_multiple_choice, name="Test_action_question.csv"),
        "tgif-frame": _tgif_frame_qa,
    }
    return readers[task](files)


def video_namer(dataset: str, files: DatasetFiles) -> Callable[[str], list[str]]:
    """Return a function that lists the names a video's file may have, the likeliest first."""
    if dataset == "kinetics700":
        return _kinetics_file_names
    if dataset in ("ucf101", "hmdb51"):
        return _class_folder_file_names
    if dataset == "didemo":
        return _didemo_file_names
    if dataset == "msvd" and files.has(_MSVD_MAPPING):
        numbers = {clip: number for number, clip in _msvd_clip_names(files).items()}
        return lambda video: [video, numbers.get(video, video)]
    return lambda video: [video]


# Kinetics-700-2020, UCF101 and HMDB51


def _kinetics700(files: DatasetFiles) -> Split:
    def parse(text: str) -> list[TaskItem]:
        items = []
        for record in read_records(text, _KINETICS_HEADINGS):
            start = _padded_seconds(record["start"])
            end = _padded_seconds(record["end"])
            items.append(recognition_item(f"{record['id']}_{start}_{end}", record["label"]))
        return items

    names = ("kinetics-700_2020_val.csv", "val.csv", "validate.csv", "kinetics_val.csv")
    return _recognition_split(files.read(parse, *names))


def _padded_seconds(cell: str) -> str:
    """Return 000012 for 12 or 12.0, as Kinetics writes a time in a clip's name."""
    number = re.fullmatch(r"(\d+)([.,]\d*)?", cell)
    if not number:
        raise ValueError(f"the time {cell!r} is not a number of seconds")
    return f"{int(number[1]):06d}"


def _kinetics_file_names(video: str) -> list[str]:
    youtube_id, start, end = video.rsplit("_", 2)
    return [video, f"{youtube_id}_{int(start)}_{int(end)}", youtube_id, f"v_{youtube_id}"]


def _ucf101(files: DatasetFiles, split: SplitName) -> Split:
    def parse_list(text: str) -> list[TaskItem]:
        pairs = parse_pairs(text, r"(?P<CLASS>[^\s/\\]+)[/\\](?P<VIDEO>[^\s/\\]+)(?:\s+\d+)?")
        return [recognition_item(f"{label}/{video_stem(name)}", label) for label, name in pairs]

    def parse_classes(text: str) -> list[str]:
        return [name for _, name in parse_pairs(text, r"(?P<NUMBER>\d+)\s+(?P<CLASS>\S+)")]

    if split == "all":
        items = files.read(parse_list, "testlist01.txt") + files.read(parse_list, "trainlist01.txt")
    else:
        items = files.read(parse_list, f"testlist0{split}.txt")
    classes = files.read(parse_classes, "classInd.txt") if files.has("classInd.txt") else []
    return _recognition_split(items, classes, split)


def _hmdb51(files: DatasetFiles, split: SplitName) -> Split:
    """Read HMDB51, which has a list for each class with a flag for each of its videos."""

    def parse(class_name: str, text: str) -> list[TaskItem]:
        label = as_text(class_name, "its name")
        return [
            recognition_item(f"{label}/{video_stem(video)}", label)
            for video, flag in parse_pairs(text, r"(?P<VIDEO>.*\S)\s+(?P<FLAG>[012])")
            if flag == _HMDB_TEST_FLAG or split == "all"
        ]

    number = "1" if split == "all" else split
    suffix = f"_test_split{number}.txt"
    classes = [name.removesuffix(suffix) for name in files.names_ending_with(suffix)]
    if not classes:
        raise MissingAnnotations(f"the lists CLASS{suffix} are missing")
    items = []
    for class_name in classes:
        items += files.read(partial(parse, class_name), class_name + suffix)
    return _recognition_split(items, classes, split)


def _class_folder_file_names(video: str) -> list[str]:
    """List a video's names. Unpacking HMDB51 often drops or replaces the punctuation in them."""
    _, _, stem = video.rpartition("/")
    return [video, stem, re.sub(r"[^\w-]", "", stem), re.sub(r"[^\w-]", "_", stem)]


def _recognition_split(
    items: list[TaskItem], listed_classes: Sequence[str] = (), split: SplitName = "1"
) -> Split:
    """Return a split whose classes are the listed ones and any others that its items have."""
    items, classes = unify_case(items, [*listed_classes, *(item.answer for item in items)])
    deviations = () if split == "1" else (f"split {split}",)
    return Split(items, sorted(classes), deviations)


# MSR-VTT


def _msrvtt_retrieval(files: DatasetFiles) -> Split:
    def parse(text: str) -> list[TaskItem]:
        records = read_records(text, {"video": ["videoid"], "sentence": ["sentence"]})
        return [retrieval_item(_msrvtt_name(r["video"]), r["sentence"]) for r in records]

    return Split(files.read(parse, "MSRVTT_JSFUSION_test.csv"))


def _msrvtt_qa(files: DatasetFiles) -> Split:
    def parse_vocabulary(text: str) -> tuple[str, ...]:
        answers = json.loads(text)
        return as_texts(list(answers) if isinstance(answers, dict) else answers, "the vocabulary")

    parse = partial(_parse_questions, _msrvtt_name)
    items = files.read(parse, "test_qa.json", "qa_test.json", "msrvtt_qa_test.jsonl")
    vocabulary_names = ("train_ans2label.json", "msrvtt_train_ans2label.json")
    if files.has(*vocabulary_names):
        return Split(items, files.read(parse_vocabulary, *vocabulary_names))
    training_names = ("train_qa.json", "qa_train.json", "msrvtt_qa_train.jsonl")
    training = files.read(parse, *vocabulary_names, *training_names)  # an error lists them all
    return Split(items, most_frequent_answers(training, _MSRVTT_VOCABULARY_SIZE))


def _parse_questions(video_name: Callable[[object], str], text: str) -> list[TaskItem]:
    """Parse the form that MSRVTT-QA and MSVD-QA share."""
    return [
        qa_item(video_name(record["video_id"]), record["question"], record["answer"])
        for record in parse_json_records(text)
    ]


def _msrvtt_multiple_choice(files: DatasetFiles) -> Split:
    """Read MSRVTT-MC, which has no questions: its options are whole captions."""

    def parse_json(text: str) -> list[TaskItem]:
        return [
            choice_item(_msrvtt_name(record["clip_name"]), "", record["options"], record["answer"])
            for record in parse_json_records(text)
        ]

    def parse_table(text: str) -> list[TaskItem]:
        records = read_records(text, {"video": ["vidkey"], "answer": ["answer"]} | _OPTION_HEADINGS)
        return [
            choice_item(_msrvtt_name(record["video"]), "", _options_of(record), record["answer"])
            for record in records
        ]

    json_names = ("msrvtt_mc_test.jsonl", "mc_test.jsonl")
    parse = parse_json if files.has(*json_names) else parse_table
    return Split(files.read(parse, *json_names, "MSR_MC_test.csv"))


def _options_of(record: dict[str, str]) -> list[str]:
    return [record[column] for column in _OPTION_COLUMNS]


def _msrvtt_captions(files: DatasetFiles) -> Split:
    test_file = "test_videodatainfo.json"

    def parse(text: str) -> list[TaskItem]:
        sentences = json.loads(text)["sentences"]
        captions = group_by_video((_msrvtt_name(s["video_id"]), s["caption"]) for s in sentences)
        videos = set(captions)
        if not files.has(test_file):  # the other files have every split
            videos &= {_msrvtt_name(number) for number in _MSRVTT_TEST_NUMBERS}
        return [caption_item(video, captions[video]) for video in sorted(videos)]

    return Split(files.read(parse, test_file, "MSRVTT_data.json", "MSR_VTT.json"))


def _msrvtt_name(video: object) -> str:
    """Return video7010 for any of 7010, video7010, msr7010 and video7010.mp4."""
    return re.sub("^(video|msr)?", "video", video_stem(as_video_id(video)).lower())


# MSVD, whose QA test videos are not its retrieval ones


def _msvd_captions(files: DatasetFiles) -> Split:
    """Read MSVD's captions: a test list with a JSON file or a pickle, or a file of sentences."""
    has_usual_files = files.has(_MSVD_JSON) and files.has(_MSVD_TEST_LIST)
    if files.has(_MSVD_SENTENCES) and not has_usual_files:
        parse_sentences = partial(_parse_msvd_sentences, _msvd_clip_names(files))
        return Split(files.read(parse_sentences, _MSVD_SENTENCES))

    listed = files.read(parse_lines, _MSVD_TEST_LIST, _MSVD_SENTENCES)
    videos = [video_stem(name) for name in listed]

    def parse_json(text: str) -> list[TaskItem]:
        captions = json.loads(text)
        return [caption_item(video, captions[video]) for video in videos]

    if files.has(_MSVD_JSON):
        return Split(files.read(parse_json, _MSVD_JSON))
    file = files.find(_MSVD_JSON, _MSVD_PICKLE, _MSVD_SENTENCES)  # an error lists them all
    with reading(file):
        captions = _unpickle_plain_data(file.read())
        return Split([caption_item(video, _as_sentences(captions[video])) for video in videos])


def _parse_msvd_sentences(clip_names: dict[str, str], text: str) -> list[TaskItem]:
    pairs = []
    for number, caption in parse_pairs(text, r"(?P<VIDEO>\S+)\s+(?P<CAPTION>.+)"):
        if number.lower() not in clip_names:
            raise ValueError(f"a line starts with {number[:80]!r}, no video of {_MSVD_MAPPING}")
        pairs.append((clip_names[number.lower()], caption))
    return [caption_item(video, captions) for video, captions in group_by_video(pairs).items()]


def _as_sentences(captions: Any) -> list[str]:
    """Join the words of each caption that a pickle holds as a list of them."""
    return [caption if isinstance(caption, str) else " ".join(caption) for caption in captions]


class _PlainDataUnpickler(pickle.Unpickler):
    """An unpickler that finds no class or function, so that a pickle can run nothing."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it holds more than lists and text: {module}.{name}")


def _unpickle_plain_data(data: bytes) -> Any:
    # A length or an index in a damaged pickle could claim gigabytes, so they are checked first.
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name.endswith(("PUT", "FRAME")) and argument and argument > len(data):
            raise pickle.UnpicklingError("it is damaged")
    return _PlainDataUnpickler(io.BytesIO(data)).load()


def _msvd_retrieval(files: DatasetFiles) -> Split:
    """Read MSVD as retrieval, in which every caption is a query for its video."""
    queries = []
    for item in _msvd_captions(files).items:
        queries += [TaskItem(item.video, caption) for caption in item.choices]
    return Split(queries)


def _msvd_qa(files: DatasetFiles) -> Split:
    parse = partial(_parse_questions, _msvd_number)
    numbered = files.read(parse, "test_qa.json")
    clip_names = _msvd_clip_names(files)
    items = [replace(item, video=clip_names.get(item.video, item.video)) for item in numbered]
    if files.has("answer_set.txt") and not files.has("train_qa.json"):
        deviation = "the answers are those of answer_set.txt, since train_qa.json is missing"
        return Split(items, files.read(parse_lines, "answer_set.txt"), (deviation,))
    training = files.read(parse, "train_qa.json", "answer_set.txt")  # an error lists both
    return Split(items, most_frequent_answers(training, _MSVD_VOCABULARY_SIZE))


def _msvd_clip_names(files: DatasetFiles) -> dict[str, str]:
    """Return each clip's own name, by its number in the form vid1301."""
    parse = partial(parse_pairs, pattern=r"(?P<CLIP>\S+)\s+(?P<NUMBER>\S+)")
    return {number.lower(): clip for clip, number in files.read(parse, _MSVD_MAPPING)}


def _msvd_number(video: object) -> str:
    """Return vid1301 for both 1301 and vid1301."""
    return "vid" + as_video_id(video).lower().removeprefix("vid")


# DiDeMo


def _didemo_retrieval(files: DatasetFiles) -> Split:
    """Read DiDeMo as paragraph-to-video retrieval: a video's descriptions make one query."""

    def parse_moments(text: str) -> list[TaskItem]:
        # 33 videos are listed under two suffixes. Each name is a query; the gallery has them once.
        descriptions = group_by_video(
            (moment["video"], as_text(moment["description"], moment["video"]))
            for moment in parse_json_records(text)
        )
        return [
            retrieval_item(video_stem(video), " ".join(texts))
            for video, texts in descriptions.items()
        ]

    def parse_table(text: str) -> list[TaskItem]:
        rows = [filled(row) for row in split_rows(text) if row]
        for row in rows:
            if row and (len(row) != 2 or " " in row[1]):
                raise ValueError(f"the row {row} is not a paragraph and a video")
        return [retrieval_item(video_stem(video), paragraph) for paragraph, video in rows]

    parse = parse_moments if files.has("test_data.json") else parse_table
    return Split(files.read(parse, "test_data.json", "DiDeMo_test.tsv"))


def _didemo_file_names(video: str) -> list[str]:
    """List the authors' name, USER_PHOTO_SECRET, and the parts that other downloaders keep."""
    _, *photo_and_secret = video.split("_")
    return [video, "_".join(photo_and_secret), *photo_and_secret]


# TGIF-QA


def _tgif_multiple_choice(files: DatasetFiles, name: str) -> Split:
    def parse(text: str) -> list[TaskItem]:
        return [
            choice_item(video_stem(r["gif"]), r["question"], _options_of(r), r["answer"])
            for r in read_records(text, _TGIF_HEADINGS)
        ]

    return Split(files.read(parse, name))


def _tgif_frame_qa(files: DatasetFiles) -> Split:
    def parse(text: str) -> list[TaskItem]:
        return [
            qa_item(video_stem(record["gif"]), record["question"], record["answer"])
            for record in read_records(text, _TGIF_HEADINGS)
        ]

    items = files.read(parse, "Test_frameqa_question.csv")
    training_name = "Train_frameqa_question.csv"
    if files.has(training_name):
        training = files.read(parse, training_name)
        return Split(items, most_frequent_answers(training, _TGIF_VOCABULARY_SIZE))
    deviation = f"the answers are the test set's own, since {training_name} is missing"
    return Split(items, most_frequent_answers(items), (deviation,))
