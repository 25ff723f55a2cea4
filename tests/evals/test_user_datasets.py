"""Reading a user's own dataset: class folders, or a table."""

import os

import pytest
from openpyxl import Workbook

from reelvec import InputError
from reelvec.evals.video.datasets.user import read_user_dataset
from reelvec.evals.video.tasks import TaskItem

LABELS = {"猫 [1].mp4": "猫", "-b.mp4": "dog, big"}
GBK_TABLE = "视频清单;\n\nVideo;Label\n猫 [1].mp4;猫\n-b.mp4;dog, big"


def read_first_task(path, encoding="utf-8-sig"):
    return read_user_dataset(path, encoding)[0]


@pytest.mark.parametrize(
    ("table", "kind", "second_item"),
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
def test_a_tables_columns_say_what_it_is(tmp_path, write_files, table, kind, second_item):
    write_files({"mine.csv": table, "clips/a.mp4": "1", "more/B.MOV": "1"})
    data = read_first_task(tmp_path / "mine.csv")
    assert data.task.kind == kind
    assert data.split.items[1] == second_item
    assert len(data.paths) == 2


@pytest.mark.parametrize(
    ("table", "cause"),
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
def test_an_unclear_table_is_refused(tmp_path, write_files, table, cause):
    write_files({"mine.csv": table})
    with pytest.raises(InputError, match=f"mine.csv.*{cause}"):
        read_first_task(tmp_path / "mine.csv")


@pytest.mark.parametrize(
    ("table", "encoding"),
    [
        ('\ufeffVIDEO,label\r\n猫 [1].MP4,猫\r\n,\r\n-b.mp4,"dog, big"\r\n', "utf-8"),
        (GBK_TABLE, "gbk"),
        ("video\tlabel\r\n猫 [1].mp4\t猫\r\n-b.mp4\tdog, big", "utf-16"),
    ],
)
def test_a_table_as_people_save_it(tmp_path, write_files, table, encoding):
    write_files({"mine.csv": table.encode(encoding)} | dict.fromkeys(LABELS, "1"))
    [data] = read_user_dataset(tmp_path / "mine.csv", encoding)
    labels = [(os.path.basename(data.paths[item.video]), item.answer) for item in data.split.items]
    assert labels == list(LABELS.items())


def test_a_table_in_another_encoding_asks_for_the_option(tmp_path, write_files):
    write_files({"mine.csv": GBK_TABLE.encode("gbk")})
    with pytest.raises(InputError, match=r"mine\.csv as text.*--encoding"):
        read_first_task(tmp_path / "mine.csv")


def test_a_workbook_is_a_table(tmp_path):
    book = Workbook()
    for row in [("My clips",), (), ("Video", "Label"), *LABELS.items()]:
        book.active.append(row)
    book.save(tmp_path / "mine.xlsx")
    [data] = read_user_dataset(tmp_path / "mine.xlsx", "utf-8-sig")
    assert [(item.video, item.answer) for item in data.split.items] == list(LABELS.items())


def test_one_file_is_one_video_however_a_table_spells_it(tmp_path, write_files):
    cells = ["clips/a.mp4", "A", tmp_path / "clips/a.mp4", "C:\\Users\\ann\\clips\\b.mp4", "/ann/c"]
    rows = "".join(f"{cell},text\n" for cell in cells)
    write_files({"mine.csv": f"video,caption\n{rows}", "clips/a.mp4": "1", "clips/b.mp4": "1"})
    data = read_first_task(tmp_path / "mine.csv")
    videos = [item.video for item in data.split.items]
    assert videos == ["clips/a.mp4", "clips/a.mp4", "clips/a.mp4", "b.mp4", "c"]
    assert data.missing_videos == ["c"]


def test_a_table_past_the_limit_is_not_read_to_its_end(tmp_path, write_files):
    write_files({"mine.csv": ""})
    os.truncate(tmp_path / "mine.csv", 1 << 40)  # sparse, and more than any memory
    with pytest.raises(InputError, match="past the limit of 512 MiB"):
        read_first_task(tmp_path / "mine.csv")


@pytest.mark.parametrize("folders", [("train/cat", "Test/dog"), ("0", "1")])
def test_folders_that_do_not_name_classes_are_refused(tmp_path, write_files, folders):
    write_files({f"{folder}/a.mp4": "1" for folder in folders})
    with pytest.raises(InputError, match="must be named for their classes"):
        read_first_task(tmp_path)


def test_a_class_whose_name_is_not_text_is_refused(tmp_path, write_files):
    write_files({"cat/a.mp4": "1", os.fsdecode("狗/b.mp4".encode("gbk")): "1"})
    with pytest.raises(InputError, match="not valid Unicode"):
        read_first_task(tmp_path)
