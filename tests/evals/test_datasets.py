import gzip
import os
import pickle

import pytest

from reelvec import InputError
from reelvec.evals.video.datasets import folder
from reelvec.evals.video.datasets.catalogue import Catalogue
from reelvec.evals.video.datasets.own import read_own
from reelvec.evals.video.options import describe, read_descriptions
from reelvec.evals.video.tasks import TASKS, Item

LISTED = {"k700": 34198, "ucf101": 3783, "hmdb51": 1530, "msrvtt-retrieval": 1000}
LISTED |= {"msvd-retrieval": 27763, "didemo-retrieval": 1037, "msrvtt-qa": 0, "msvd-qa": 13157}
LISTED |= {"tgif-transition": 6232, "tgif-action": 2274, "tgif-frame": 13691, "msrvtt-mc": 2990}
LISTED |= {"msrvtt-caption": 2990, "msvd-caption": 670}


def find(data, task, split="1"):
    return Catalogue(data, split, "utf-8-sig").find(TASKS[task])


def put(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data if isinstance(data, bytes) else data.encode())


def test_the_real_annotation_files(real_data):
    catalogue = Catalogue(real_data, "1", "utf-8-sig")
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
    assert find(tmp_path, "msvd-retrieval").split.items == [Item("v", "a b")]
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
        ("My set\n\nFile Name;Class\nclips\\a.mp4;Cat\nb;cat", "recognition", Item("b", "", "Cat")),
        ('path,caption\nclips/a.mp4,x\nb,"a, b"', "retrieval", Item("b", "a, b")),
        ("video\tQuestion\tAnswer\na\twho?\tme\nb\twhy?\tso", "qa", Item("b", "why?", "so")),
        ("video,a1,a2,a3,answer\na,x,y,z,x\nb,x,y,,Y", "choice", Item("b", "", "y", ("x", "y"))),
    ],
)
def test_a_tables_columns_say_what_it_is(tmp_path, text, kind, item):
    put(tmp_path, {"own.csv": text, "clips/a.mp4": "1", "more/B.MOV": "1"})
    found = read_own(tmp_path / "own.csv", "utf-8-sig")[0]
    assert (found.task.kind, found.split.items[1], len(found.paths)) == (kind, item, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.mp4,cat", "no header"),
        ("video,label", "no rows"),
        ("video,label\na,1\nb,2", "labels are numbers"),
        ("video,label\na,cat\nb,", "row of b has no label"),
        ("video,caption\na,one, two", "more cells"),
        ("video,label,label\na,b,c", "two of its columns"),
        ("video,a1,a2,answer\na,x,y,1", "not the text of one of its options"),
    ],
)
def test_an_unclear_table_is_refused(tmp_path, text, message):
    put(tmp_path, {"own.csv": text})
    with pytest.raises(InputError, match=f"own.csv.*{message}"):
        read_own(tmp_path / "own.csv", "utf-8-sig")


@pytest.mark.parametrize("names", [("train/cat", "Test/dog"), ("0", "1")])
def test_folders_that_do_not_name_classes_are_refused(tmp_path, names):
    put(tmp_path, {f"{name}/a.mp4": "1" for name in names})
    with pytest.raises(InputError, match="must be named for their classes"):
        read_own(tmp_path, "utf-8")


def test_lists_as_other_systems_save_them(tmp_path):
    put(tmp_path / "ucf101", {"testlist01.txt": "A/caf\xe9.avi\rB/w.avi", "cafe\u0301.avi": "1"})
    found = find(tmp_path, "ucf101")
    assert (len(found.split.items), list(found.paths)) == (2, ["A/caf\xe9"])
    table = "gif_name,question,a1,a2,a3,a4,a5,answer\ng,q,a,b,c,d,e,"
    put(tmp_path / "tgif", {"Test_action_question.csv": table + "4.0"})
    assert find(tmp_path, "tgif-action").split.items[0].answer == "e"
    put(tmp_path / "tgif", {"Test_action_question.csv": table + "n/a"})
    assert "'n/a' is not a number from 0 to 4" in find(tmp_path, "tgif-action").problem
