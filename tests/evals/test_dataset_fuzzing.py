"""Whatever a file holds, the readers give items that can be scored, or name the problem."""

import json
import math
import pickle
import shutil
from contextlib import contextmanager, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reelvec import InputError
from reelvec.evals.video.datasets.catalogue import DatasetCatalogue
from reelvec.evals.video.datasets.user import read_descriptions, read_user_dataset
from reelvec.evals.video.suite import parse_duration
from reelvec.evals.video.tasks import TASKS

QA = [{"video_id": 1, "question": "who?", "answer": "man"}]
CHOICES = "question,a1,a2,a3,a4,a5,answer\ng,q,a,b,c,d,e,4"
MAPPING = {"youtube_mapping.txt": "v vid1"}
SOUND_FILES = [
    ("k700", {"val.csv": "label,youtube_id,time_start,time_end\ncat,x,0,10\ndog,y,5,15"}),
    ("ucf101", {"testlist01.txt": "A/v.avi\nB/w.avi", "classInd.txt": "1 A\n2 B"}),
    ("hmdb51", {"a_test_split1.txt": "v.avi 2\nw.avi 1"}),
    ("msrvtt-retrieval", {"MSRVTT_JSFUSION_test.csv": "video_id,sentence\nvideo1,a man"}),
    ("msrvtt-qa", {"test_qa.json": QA, "train_ans2label.json": {"man": 0}}),
    ("msrvtt-mc", {"mc_test.jsonl": {"clip_name": "video1", "answer": 1, "options": ["a", "b"]}}),
    ("msrvtt-mc", {"MSR_MC_test.csv": f"vid_key,{CHOICES}"}),
    ("msrvtt-caption", {"MSR_VTT.json": {"sentences": [{"video_id": 7010, "caption": "a"}]}}),
    ("msvd-retrieval", {"test_list.txt": "v", "captions_msvd.json": {"v": ["a man"]}}),
    ("msvd-caption", {"test_list.txt": "v", "raw-captions.pkl": {"v": [["a", "man"]]}}),
    ("msvd-caption", {"sents_test_lc_nopunc.txt": "vid1\ta man"} | MAPPING),
    ("msvd-qa", {"test_qa.json": QA, "answer_set.txt": "man"} | MAPPING),
    ("didemo-retrieval", {"test_data.json": [{"video": "v.mov", "description": "a man"}]}),
    ("didemo-retrieval", {"DiDeMo_test.tsv": "a man\tv.mov"}),
    ("tgif-action", {"Test_action_question.csv": f"gif_name,{CHOICES}"}),
    ("tgif-frame", {"Test_frameqa_question.csv": "gif_name,question,answer\ng,who?,man"}),
]
SOUND_TABLES = [
    "video,label\na.mp4,cat\n/x/b,dog",
    "video;caption\na.mp4;a cat\n../a;a dog",
    "video,question,answer\na,who?,me\nb,why?,so",
    "video,a1,a2,answer\na,x,y,x",
]
AWKWARD_BYTES = st.sampled_from(
    [*(c.encode() for c in '\0\n\r\t ,;|"/\\._-9[{²\ufeff'), b".mp4" * 2000]
)
AWKWARD_VALUES = st.recursive(
    st.sampled_from([None, True, -1, 0, 1.5, math.inf, "", " ", "a", "\ud800", "1"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("v"), inner),
    max_leaves=3,
)


def as_bytes(name, content):
    if name.endswith(".pkl"):
        return pickle.dumps(content)
    text = content if isinstance(content, str) else json.dumps(content)
    return text.encode(errors="replace")


def with_a_value_changed(draw, value):
    """Return a copy of nested lists and dictionaries, with something awkward at some depth."""
    if not isinstance(value, list | dict) or draw(st.integers(0, 3)) == 3:
        return draw(AWKWARD_VALUES)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy = value.copy()
    copy[key] = with_a_value_changed(draw, value[key])
    return copy


def damaged(draw, name, content):
    """Return a file's bytes with one of its values changed, or with a few bytes replaced."""
    if not isinstance(content, str) and draw(st.booleans()):
        return as_bytes(name, with_a_value_changed(draw, content))
    data = as_bytes(name, content)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        end = start + draw(st.integers(0, 6))
        data = data[:start] + draw(AWKWARD_BYTES | st.binary(max_size=3)) + data[end:]
    return data


def assert_can_be_scored(task_data):
    split = task_data.split
    kind = task_data.task.kind
    assert split.items
    for item in split.items:
        "".join([item.text, item.answer, *item.choices]).encode()  # raises for a lone surrogate
        if kind == "recognition":
            assert item.answer.strip()
            assert item.answer in split.answers
        elif kind == "qa":
            assert item.text.strip()
            assert item.answer.strip()
            assert split.answers
        elif kind == "choice":
            assert item.answer in item.choices
        elif kind == "caption":
            assert item.choices


@contextmanager
def any_refusal_names(path):
    try:
        yield
    except InputError as error:
        assert str(path) in str(error)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def write_and_find(folder, task, contents):
    root = folder / TASKS[task].dataset
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir()
    for name, content in contents.items():
        (root / name).write_bytes(content)
    return DatasetCatalogue(folder, "1", "utf-8-sig").find(TASKS[task])


@pytest.mark.slow
@pytest.mark.parametrize(("task", "files"), SOUND_FILES)
def test_annotation_files(folder, task, files):
    sound = {name: as_bytes(name, content) for name, content in files.items()}
    assert_can_be_scored(write_and_find(folder, task, sound))

    @settings(max_examples=40)
    @given(st.sampled_from(list(files)), st.data())
    def check(name, data):
        contents = sound | {name: damaged(data.draw, name, files[name])}
        task_data = write_and_find(folder, task, contents)
        if task_data.is_damaged:
            assert str(folder) in task_data.problem
        else:
            assert_can_be_scored(task_data)

    check()


@settings(max_examples=200)
@given(st.sampled_from(SOUND_TABLES), st.data())
def test_users_tables(folder, table, data):
    path = folder / "mine.csv"
    path.write_bytes(damaged(data.draw, path.name, table))
    with any_refusal_names(path):
        for task_data in read_user_dataset(path, "utf-8-sig"):
            assert_can_be_scored(task_data)


@given(st.data())
def test_descriptions(folder, data):
    path = folder / "descriptions.json"
    path.write_bytes(damaged(data.draw, path.name, {"cat": ["a cat"], "dog": "it"}))
    with any_refusal_names(path):
        for texts in read_descriptions(path, "utf-8-sig").values():
            assert "".join(texts).strip().encode()


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*"1.hms -e²٣", "9" * 400, "min", "inf", "0"])).map("".join))
def test_durations(text):
    with suppress(InputError):
        assert 0 <= parse_duration(text) < math.inf
