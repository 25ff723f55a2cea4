"""Reading the standard datasets' annotation files, and finding their videos."""

import gzip
import os
import pickle
import shutil

import pytest

from reelvec.evals.video.datasets import annotations
from reelvec.evals.video.datasets.catalogue import DatasetCatalogue
from reelvec.evals.video.datasets.user import describe_classes, read_descriptions
from reelvec.evals.video.tasks import TASKS, TaskItem

REAL_ITEM_COUNTS = {
    "k700": 34198,
    "ucf101": 3783,
    "hmdb51": 1530,
    "msrvtt-retrieval": 1000,
    "msvd-retrieval": 27763,
    "didemo-retrieval": 1037,
    "msrvtt-qa": 0,  # the test data lacks its file
    "msvd-qa": 13157,
    "tgif-transition": 6232,
    "tgif-action": 2274,
    "tgif-frame": 13691,
    "msrvtt-mc": 2990,
    "msrvtt-caption": 2990,
    "msvd-caption": 670,
}


def find(folder, task, split="1"):
    return DatasetCatalogue(folder, split, "utf-8-sig").find(TASKS[task])


@pytest.fixture(scope="module")
def real(real_data):
    """What is found of each task in the real files."""
    catalogue = DatasetCatalogue(real_data, "1", "utf-8-sig")
    return {name: catalogue.find(task) for name, task in TASKS.items()}


@pytest.mark.slow
class TestRealFiles:
    def test_each_task_has_its_items(self, real):
        assert {task: len(data.split.items) for task, data in real.items()} == REAL_ITEM_COUNTS

    def test_each_task_has_its_classes_or_vocabulary(self, real):
        sizes = {task: len(data.split.answers) for task, data in real.items() if data.split.answers}
        expected = {"k700": 700, "ucf101": 101, "hmdb51": 51, "msvd-qa": 1000, "tgif-frame": 933}
        assert sizes == expected

    def test_msvd_qa_has_the_papers_vocabulary(self, real):
        split = real["msvd-qa"].split
        vocabulary = set(split.answers)
        assert sum(item.answer in vocabulary for item in split.items) == 11983

    @pytest.mark.parametrize(
        ("task", "count"), [("ucf101", 81), ("msvd-caption", 16), ("msrvtt-mc", 13)]
    )
    def test_the_sample_clips_are_found(self, real, task, count):
        assert len(real[task].paths) == count

    def test_missing_files_are_named(self, real):
        assert "test_qa.json" in real["msrvtt-qa"].problem
        assert "Train_frameqa_question.csv" in real["tgif-frame"].split.deviations[0]

    def test_every_class_of_ucf101_has_a_description(self, real):
        classes = real["ucf101"].split.answers
        described = describe_classes(classes, read_descriptions(None, ""), is_users_file=True)
        assert list(described) == classes

    @pytest.mark.parametrize(
        ("task", "count"), [("ucf101", 707), ("hmdb51", 590), ("msvd-caption", 522)]
    )
    def test_clips_are_traced_to_their_recordings(self, real, task, count):
        assert len({item.recording for item in real[task].split.items}) == count

    @pytest.mark.parametrize(
        ("task", "split", "count"),
        [("ucf101", "all", 13320), ("hmdb51", "all", 6766), ("ucf101", "2", 3734)],
    )
    def test_the_other_splits(self, real_data, task, split, count):
        assert len(find(real_data, task, split).split.items) == count

    @pytest.mark.parametrize(
        ("task", "names", "count"),
        [
            ("k700", ["validate.csv"], 33909),
            ("didemo-retrieval", ["DiDeMo_test.tsv"], 1004),
            ("msvd-retrieval", ["sents_test_lc_nopunc.txt", "youtube_mapping.txt"], 27763),
            ("msvd-qa", ["test_qa.json", "youtube_mapping.txt", "answer_set.txt"], 13157),
        ],
    )
    def test_the_other_copies(self, real_data, tmp_path, task, names, count):
        dataset = TASKS[task].dataset
        (tmp_path / dataset).mkdir()
        for name in names:
            shutil.copy(real_data / dataset / "annotations" / name, tmp_path / dataset)
        assert len(find(tmp_path, task).split.items) == count


def test_a_bare_youtube_id_counts_only_if_one_clip_has_it(tmp_path, write_files):
    title_and_header = "\ufeffKinetics;;\r\nLabel;YouTube ID;time_start;time_end\r\n"
    rows = "a;x;0;10\r\n\r\nb;y;0;10\r\nb;y;5;15"
    write_files({"VAL.CSV": title_and_header + rows}, "k700")
    write_files({"x.MKV": "1", "y.mp4": "1", "._x.mp4": "1"}, "k700")
    assert find(tmp_path, "k700").paths == {"x_000000_000010": str(tmp_path / "k700/x.MKV")}


def test_videos_that_are_still_packed_are_named(tmp_path, write_files):
    write_files({"testlist01.txt": "A/v.avi", "UCF101.rar": "packed"}, "ucf101")
    assert find(tmp_path, "ucf101").problem.endswith("UCF101.rar")


def test_copies_that_differ_are_refused(tmp_path, write_files):
    write_files({"a/testlist01.txt": "A/v.avi", "b/testlist01.txt": "A/w.avi"}, "ucf101")
    assert "differ: remove the wrong one" in find(tmp_path, "ucf101").problem


@pytest.mark.parametrize("copy", ["A/v.avi\r\n", "\ufeffA/v.avi"])
def test_a_copy_that_differs_by_line_ends_or_a_mark_is_the_same(tmp_path, write_files, copy):
    write_files({"a/testlist01.txt": copy, "b/testlist01.txt": "A/v.avi"}, "ucf101")
    data = DatasetCatalogue(tmp_path, "1", "utf-8").find(TASKS["ucf101"])
    assert data.split.items == [TaskItem("A/v", "", "A")]


@pytest.mark.parametrize("caption", [["a", "b"], "a b"])
def test_a_pickle_gives_captions_as_words_or_whole(tmp_path, write_files, caption):
    write_files({"test_list.txt": "v", "raw-captions.pkl": pickle.dumps({"v": [caption]})}, "msvd")
    assert find(tmp_path, "msvd-retrieval").split.items == [TaskItem("v", "a b")]


def test_a_pickle_runs_nothing(tmp_path, write_files):
    write_files({"test_list.txt": "v", "raw-captions.pkl": pickle.dumps(os.getcwd)}, "msvd")
    assert "more than lists and text" in find(tmp_path, "msvd-retrieval").problem


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (gzip.compress(b" " * 5000), "past the limit"),
        (gzip.compress(b'[{"video": "a"}]'), "has no 'description'"),
        (gzip.compress(b"[" * 3000), "recursion"),
        (gzip.compress("狗".encode("gbk")), "--encoding"),
        (gzip.compress(b"[]")[:-9], "ended before"),
        (gzip.compress(b"[]"), "is empty"),
    ],
    ids=["large", "no key", "deep", "gbk", "cut short", "empty"],
)
def test_a_damaged_file_is_named_with_its_cause(tmp_path, write_files, monkeypatch, content, cause):
    monkeypatch.setattr(annotations, "MAX_FILE_BYTES", 4096)
    write_files({"test_data.json.gz": content}, "didemo")
    data = find(tmp_path, "didemo-retrieval")
    assert data.is_damaged
    assert "didemo" in data.problem
    assert cause in data.problem


@pytest.mark.parametrize(
    ("task", "name", "content", "cause"),
    [
        ("ucf101", "testlist01.txt", "My list\nA/v.avi", "'My list' is not CLASS and VIDEO"),
        ("ucf101", "testlist01.txt", "A/v.avi".encode("utf-16-le"), "--encoding"),
        ("hmdb51", "a_test_split1.txt", "v.avi;2", "'v.avi;2' is not VIDEO and FLAG"),
        ("k700", "val.csv", "label,youtube_id,time_start,time_end\n,x,0,1", "is empty"),
        ("msvd-caption", "captions_msvd.json", '{"v": "a man"}', "v needs a list of texts"),
        ("msvd-caption", "captions_msvd.json", '{"v": []}', "v needs a list of texts"),
        ("msvd-caption", "raw-captions.pkl", b"]r\xff\xff\xff\x7f.", "it is damaged"),
        ("msvd-qa", "test_qa.json", '[{"video_id":1,"question":"?","answer":null}]', "NoneType"),
        ("msrvtt-mc", "mc_test.jsonl", "{}\n// mine", "'// mine' is not a JSON object"),
        ("msrvtt-mc", "mc_test.jsonl", '{"clip_name":1,"answer":0,"options":"ab"}', "a list"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, write_files, task, name, content, cause):
    write_files({name: content, "test_list.txt": "v"}, TASKS[task].dataset)
    data = find(tmp_path, task)
    assert data.is_damaged
    assert name in data.problem
    assert cause in data.problem


def test_a_file_past_the_limit_is_not_read_to_its_end(tmp_path, write_files):
    write_files({"testlist01.txt": ""}, "ucf101")
    os.truncate(tmp_path / "ucf101/testlist01.txt", 1 << 40)  # sparse, and more than any memory
    assert "past the limit of 256 MiB" in find(tmp_path, "ucf101").problem


def test_line_ends_and_accents_as_a_mac_saves_them(tmp_path, write_files):
    write_files({"testlist01.txt": "A/caf\xe9.avi\rB/w.avi", "cafe\u0301.avi": "1"}, "ucf101")
    data = find(tmp_path, "ucf101")
    assert len(data.split.items) == 2
    assert list(data.paths) == ["A/caf\xe9"]


def test_an_answers_index_may_have_a_point_but_must_be_a_number(tmp_path, write_files):
    table = "gif_name,question,a1,a2,a3,a4,a5,answer\ng,q,a,b,c,d,e,"
    write_files({"Test_action_question.csv": table + "4.0"}, "tgif")
    [item] = find(tmp_path, "tgif-action").split.items
    assert item.answer == "e"
    write_files({"Test_action_question.csv": table + "n/a"}, "tgif")
    assert "'n/a' is not a number from 0 to 4" in find(tmp_path, "tgif-action").problem


def test_another_case_makes_no_new_class(tmp_path, write_files):
    write_files({"testlist01.txt": "yoyo/v.avi", "classInd.txt": "1 YoYo\n2 Rowing"}, "ucf101")
    split = find(tmp_path, "ucf101").split
    assert split.answers == ["Rowing", "YoYo"]
    assert split.items[0].answer == "YoYo"


def test_another_case_makes_no_new_answer(tmp_path, write_files):
    questions = '[{"video_id": 1, "question": "who?", "answer": "Man"}]'
    write_files({"test_qa.json": questions, "train_ans2label.json": '["man", "MAN", 2]'}, "msrvtt")
    split = find(tmp_path, "msrvtt-qa").split
    assert split.answers == ["man", "2"]
    assert split.items[0].answer == "man"
