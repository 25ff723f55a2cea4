import gzip
import os
import pickle

import pytest
from openpyxl import Workbook

from reelvec import InputError
from reelvec.evals.video.datasets import annotations as folder
from reelvec.evals.video.datasets.catalogue import DatasetCatalogue
from reelvec.evals.video.datasets.user import read_user_dataset
from reelvec.evals.video.options import describe, read_descriptions
from reelvec.evals.video.tasks import TASKS, TaskItem

LISTED = {"k700": 34198, "ucf101": 3783, "hmdb51": 1530, "msrvtt-retrieval": 1000}
LISTED |= {"msvd-retrieval": 27763, "didemo-retrieval": 1037, "msrvtt-qa": 0, "msvd-qa": 13157}
LISTED |= {"tgif-transition": 6232, "tgif-action": 2274, "tgif-frame": 13691, "msrvtt-mc": 2990}
LISTED |= {"msrvtt-caption": 2990, "msvd-caption": 670}


def find(data, task, split="1"):
    return DatasetCatalogue(data, split, "utf-8-sig").find(TASKS[task])


def put(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data if isinstance(data, bytes) else data.encode())


def test_the_real_annotation_files(real_data):
    catalogue = DatasetCatalogue(real_data, "1", "utf-8-sig")
    found = {name: catalogue.find(task) for name, task in TASKS.items()}
    assert {name: len(each.split.items) for name, each in found.items()} == LISTED
    counts = {name: len(each.split.answers) for name, each in found.items() if each.split.answers}
    assert counts == {"k700": 700, "ucf101": 101, "hmdb51": 51, "msvd-qa": 1000, "tgif-frame": 933}
    qa = found["msvd-qa"].split
    assert sum(item.answer in set(qa.answers) for item in qa.items) == 11983
    assert [len(found[name].paths) for name in ("ucf101", "msvd-caption", "msrvtt-mc")] == [
        81,
        16,
        13,
    ]
    assert "test_qa.json" in found["msrvtt-qa"].problem and found["tgif-frame"].split.changes
    assert describe(found["ucf101"].split.answers, read_descriptions(None, ""), strict=True)
    sizes = [
        len(find(real_data, *row).split.items)
        for row in [("ucf101", "all"), ("hmdb51", "all"), ("ucf101", "2")]
    ]
    assert sizes == [13320, 6766, 3734]


@pytest.mark.parametrize(
    ("task", "names", "count"),
    [
        ("k700", ["validate.csv"], 33909),
        ("didemo-retrieval", ["DiDeMo_test.tsv"], 1004),
        ("msvd-retrieval", ["sents_test_lc_nopunc.txt", "youtube_mapping.txt"], 27763),
        ("msvd-qa", ["test_qa.json", "youtube_mapping.txt", "answer_set.txt"], 13157),
    ],
)
def test_the_other_real_copies(real_data, tmp_path, task, names, count):
    dataset = TASKS[task].dataset
    put(
        tmp_path / dataset,
        {n: (real_data / dataset / "annotations" / n).read_bytes() for n in names},
    )
    assert len(find(tmp_path, task).split.items) == count


def test_a_bare_youtube_id_counts_only_if_one_clip_has_it(tmp_path):
    rows = "\ufeffKinetics;;\r\nLabel;YouTube ID;time_start;time_end\r\n"
    rows += "a;x;0;10\r\n\r\nb;y;0;10\r\nb;y;5;15"
    put(tmp_path / "k700", {"VAL.CSV": rows, "x.MKV": "1", "y.mp4": "1", "._x.mp4": "1"})
    assert find(tmp_path, "k700").paths == {"x_000000_000010": str(tmp_path / "k700/x.MKV")}


def test_copies_that_differ_and_packed_videos_are_named(tmp_path):
    put(tmp_path / "ucf101", {"a/testlist01.txt": "A/v.avi\r\n", "b/testlist01.txt": "A/v.avi"})
    put(tmp_path / "ucf101", {"UCF101.rar": "packed"})
    assert find(tmp_path, "ucf101").problem.endswith("UCF101.rar")
    put(tmp_path / "ucf101", {"b/testlist01.txt": "A/w.avi"})
    assert "differ: remove the wrong one" in find(tmp_path, "ucf101").problem


def test_a_pickle_gives_captions_and_runs_nothing(tmp_path):
    put(
        tmp_path / "msvd",
        {"test_list.txt": "v", "raw-captions.pkl": pickle.dumps({"v": [["a", "b"]]})},
    )
    assert find(tmp_path, "msvd-retrieval").split.items == [TaskItem("v", "a b")]
    put(tmp_path / "msvd", {"raw-captions.pkl": pickle.dumps(os.getcwd)})
    assert "more than lists and text" in find(tmp_path, "msvd-retrieval").problem


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (gzip.compress(b" " * 5000), "past the limit"),
        (gzip.compress(b'[{"video": "a"}]'), "has no 'description'"),
        (gzip.compress(b"[" * 3000), "recursion"),
        (gzip.compress("狗".encode("gbk")), "--encoding"),
        (gzip.compress(b"[]")[:-9], "ended before"),
        (gzip.compress(b"[]"), "is empty"),
    ],
)
def test_a_damaged_file_is_named_with_its_cause(tmp_path, monkeypatch, data, message):
    monkeypatch.setattr(folder, "MAX_FILE_BYTES", 4096)
    put(tmp_path / "didemo", {"test_data.json.gz": data})
    found = find(tmp_path, "didemo-retrieval")
    assert found.damaged and "didemo" in found.problem and message in found.problem


@pytest.mark.parametrize(
    ("text", "kind", "item"),
    [
        (
            "My set\n\nFile Name;Class\nclips\\a.mp4;Cat\nb;cat\nc;dog",
            "recognition",
            TaskItem("b", "", "Cat"),
        ),
        ('path,caption\nclips/a.mp4,x\nb,"a, b"', "retrieval", TaskItem("b", "a, b")),
        ("video\tQuestion\tAnswer\na\twho?\tme\nb\twhy?\tso", "qa", TaskItem("b", "why?", "so")),
        (
            "video,a1,a2,a3,answer\na,x,y,z,x\nb,x,y,,Y",
            "choice",
            TaskItem("b", "", "y", ("x", "y")),
        ),
    ],
)
def test_a_tables_columns_say_what_it_is(tmp_path, text, kind, item):
    put(tmp_path, {"own.csv": text, "clips/a.mp4": "1", "more/B.MOV": "1"})
    found = read_user_dataset(tmp_path / "own.csv", "utf-8-sig")[0]
    assert (found.task.kind, found.split.items[1], len(found.paths)) == (kind, item, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.mp4,cat", "no header"),
        ("video,label", "no rows"),
        ("video,label\na,1\nb,2", "labels are numbers"),
        ("video,label\na,cat\nb,Cat", "'cat' is the only answer"),
        ("video,label\na,cat\nb,", "row of b has no label"),
        ("video,caption\na,one, two", "more cells"),
        ("video,label,label\na,b,c", "two of its columns"),
        ("video,a1,a2,answer\na,x,y,1", "not the text of one of its options"),
    ],
)
def test_an_unclear_table_is_refused(tmp_path, text, message):
    put(tmp_path, {"own.csv": text})
    with pytest.raises(InputError, match=f"own.csv.*{message}"):
        read_user_dataset(tmp_path / "own.csv", "utf-8-sig")


@pytest.mark.parametrize("names", [("train/cat", "Test/dog"), ("0", "1")])
def test_folders_that_do_not_name_classes_are_refused(tmp_path, names):
    put(tmp_path, {f"{name}/a.mp4": "1" for name in names})
    with pytest.raises(InputError, match="must be named for their classes"):
        read_user_dataset(tmp_path, "utf-8")


def test_lists_as_other_systems_save_them(tmp_path):
    put(tmp_path / "ucf101", {"testlist01.txt": "A/caf\xe9.avi\rB/w.avi", "cafe\u0301.avi": "1"})
    found = find(tmp_path, "ucf101")
    assert (len(found.split.items), list(found.paths)) == (2, ["A/caf\xe9"])
    table = "gif_name,question,a1,a2,a3,a4,a5,answer\ng,q,a,b,c,d,e,"
    put(tmp_path / "tgif", {"Test_action_question.csv": table + "4.0"})
    assert find(tmp_path, "tgif-action").split.items[0].answer == "e"
    put(tmp_path / "tgif", {"Test_action_question.csv": table + "n/a"})
    assert "'n/a' is not a number from 0 to 4" in find(tmp_path, "tgif-action").problem


OWN = [("Video", "Label"), ("猫 [1].mp4", "猫"), ("-b.mp4", "dog, big")]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('\ufeffVIDEO,label\r\n猫 [1].MP4,猫\r\n,\r\n-b.mp4,"dog, big"\r\n', "utf-8"),
        ("视频清单;\n\nVideo;Label\n猫 [1].mp4;猫\n-b.mp4;dog, big", "gbk"),
        ("video\tlabel\r\n猫 [1].mp4\t猫\r\n-b.mp4\tdog, big", "utf-16"),
    ],
)
def test_a_table_as_people_save_it(tmp_path, text, encoding):
    put(tmp_path, {"own.csv": text.encode(encoding), "猫 [1].mp4": "1", "-b.mp4": "1"})
    [found] = read_user_dataset(tmp_path / "own.csv", encoding)
    assert [(os.path.basename(found.paths[i.video]), i.answer) for i in found.split.items] == OWN[
        1:
    ]
    if encoding == "gbk":  # UTF-16 has a byte order mark
        with pytest.raises(InputError, match=r"own\.csv as text.*--encoding"):
            read_user_dataset(tmp_path / "own.csv", "utf-8-sig")


def test_a_workbook_is_a_table(tmp_path):
    book = Workbook()
    for row in [("My clips",), (), *OWN]:
        book.active.append(row)
    book.save(tmp_path / "own.xlsx")
    [found] = read_user_dataset(tmp_path / "own.xlsx", "utf-8-sig")
    assert [(item.video, item.answer) for item in found.split.items] == OWN[1:]


def test_one_file_is_one_video_however_a_table_spells_it(tmp_path):
    cells = ["clips/a.mp4", "A", tmp_path / "clips/a.mp4", "C:\\Users\\ann\\clips\\b.mp4", "/ann/c"]
    rows = "".join(f"{cell},text\n" for cell in cells)
    put(tmp_path, {"own.csv": f"video,caption\n{rows}", "clips/a.mp4": "1", "clips/b.mp4": "1"})
    found = read_user_dataset(tmp_path / "own.csv", "utf-8-sig")[0]
    assert [item.video for item in found.split.items] == [*["clips/a.mp4"] * 3, "b.mp4", "c"]
    assert found.missing == ["c"]


def test_a_class_whose_name_is_not_text_is_refused(tmp_path):
    put(tmp_path, {"cat/a.mp4": "1", os.fsdecode("狗/b.mp4".encode("gbk")): "1"})
    with pytest.raises(InputError, match="not valid Unicode"):
        read_user_dataset(tmp_path, "utf-8-sig")


def test_another_case_makes_no_new_class_or_answer(tmp_path):
    put(tmp_path / "ucf101", {"testlist01.txt": "yoyo/v.avi", "classInd.txt": "1 YoYo\n2 Rowing"})
    split = find(tmp_path, "ucf101").split
    assert (split.answers, split.items[0].answer) == (["Rowing", "YoYo"], "YoYo")
    asked = '[{"video_id": 1, "question": "who?", "answer": "Man"}]'
    put(tmp_path / "msrvtt", {"test_qa.json": asked, "train_ans2label.json": '["man", "MAN", 2]'})
    split = find(tmp_path, "msrvtt-qa").split
    assert (split.answers, split.items[0].answer) == (["man", "2"], "man")


def test_a_copy_that_differs_by_its_mark_is_the_same(tmp_path):
    put(tmp_path / "ucf101", {"a/testlist01.txt": "\ufeffA/v.avi", "b/testlist01.txt": "A/v.avi"})
    found = DatasetCatalogue(tmp_path, "1", "utf-8").find(TASKS["ucf101"])
    assert found.split.items == [TaskItem("A/v", "", "A")]


@pytest.mark.parametrize(
    ("task", "name", "data", "message"),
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
def test_a_file_that_would_be_misread_is_refused(tmp_path, task, name, data, message):
    put(tmp_path / TASKS[task].dataset, {name: data, "test_list.txt": "v"})
    found = find(tmp_path, task)
    assert found.damaged and name in found.problem and message in found.problem


def test_a_pickle_of_whole_sentences_is_not_spelt_out(tmp_path):
    put(tmp_path / "msvd", {"test_list.txt": "v", "raw-captions.pkl": pickle.dumps({"v": ["a b"]})})
    assert find(tmp_path, "msvd-retrieval").split.items == [TaskItem("v", "a b")]


def test_a_file_past_the_limit_is_not_read_to_its_end(tmp_path):
    put(tmp_path, {"ucf101/testlist01.txt": "", "own.csv": ""})
    for name in ("ucf101/testlist01.txt", "own.csv"):
        os.truncate(tmp_path / name, 1 << 40)  # sparse, and more than any memory
    assert "past the limit of 256 MiB" in find(tmp_path, "ucf101").problem
    with pytest.raises(InputError, match="past the limit of 512 MiB"):
        read_user_dataset(tmp_path / "own.csv", "utf-8-sig")


@pytest.mark.parametrize(
    ("task", "count"), [("ucf101", 707), ("hmdb51", 590), ("msvd-caption", 522)]
)
def test_the_real_lists_clips_are_traced_to_their_recordings(real_data, task, count):
    assert len({item.recording for item in find(real_data, task).split.items}) == count
