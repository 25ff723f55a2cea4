"""A phone's folder, and people's own names and lists, through the commands."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from pyarrow import parquet

from reelvec import InputError
from reelvec.cli.options import all_paths
from reelvec.cli.output import printable
from reelvec.indexing.metadata import read_metadata
from support.clips import card, write_clip
from support.commands import cli, cli_json

PHOTOS = ["IMG_1.HEIC", "IMG_2.JPG", "PXL_3.MP.jpg", "Screenshot 9.41\u202fAM.png"]
AS_LIVE_PHOTO = (
    "-c copy -movflags use_metadata_tags -metadata com.apple.quicktime.content.identifier=A1"
)


def write_photo(path, number):
    path.parent.mkdir(parents=True, exist_ok=True)
    card(number).save(path)
    return path


@pytest.fixture
def camera_roll(ffmpeg, heic_writer, tmp_path):
    """A phone's folder. Its IMG_6.HEIC is half copied, and the whole one lies beside the folder."""
    roll = tmp_path / "camera-roll"
    for number, name in enumerate([*PHOTOS, ".trashed-1-IMG_4.jpg", "@eaDir/IMG_2.JPG/THUMB.jpg"]):
        write_photo(roll / name, number)
    whole = write_photo(tmp_path / "IMG_6.HEIC", 9).read_bytes()
    (roll / "IMG_6.HEIC").write_bytes(whole[: len(whole) * 2 // 3])

    clip = write_clip(tmp_path / "clip.mp4")
    with (roll / "PXL_3.MP.jpg").open("ab") as motion_photo:
        motion_photo.write(clip.read_bytes())
    ffmpeg("-i", clip, AS_LIVE_PHOTO, roll / "IMG_1.MOV")
    shutil.copy(roll / "IMG_1.MOV", roll / "no still.MOV")
    shutil.copy(clip, roll / "IMG_2.MOV")  # only its number is the photo's
    ffmpeg("-stream_loop 9 -i", clip, AS_LIVE_PHOTO, roll / "PXL_3.MP.mov")  # too long to be one

    for name in ("IMG_1.AAE", "IMG_2.JPG.json", "PXL_3.MP.jpg.json", "IMG_5.DNG"):
        (roll / name).write_text("other")
    return roll


def test_a_camera_roll_is_indexed_and_then_kept_in_step(engine, camera_roll, tmp_path):
    report = engine.index(camera_roll)
    found = {Path(hit.path).name for hit in engine.search("a", k=99)}
    assert found == {*PHOTOS, "IMG_2.MOV", "no still.MOV", "PXL_3.MP.mov"}
    assert report.passed_over == {
        ".json": 2,
        ".aae": 1,
        ".dng": 1,
        "Live Photo movies": 1,
        "hidden files": 1,
        "hidden or system folders": 1,
    }
    [failure] = report.failed
    assert Path(failure.path).name == "IMG_6.HEIC"
    assert "truncated" in failure.reason

    shutil.copy(tmp_path / "IMG_6.HEIC", camera_roll)
    (camera_roll / "IMG_2.JPG").rename(camera_roll / ".trashed-2-IMG_2.JPG")
    moved = camera_roll.rename(tmp_path / "photos")
    done = cli("index", moved, "--store", engine.store, "--prune")
    assert done.stdout == "7 added, 0 unchanged, 7 removed, 0 failed; 1 frames encoded\n"
    assert "passed over: 2 hidden files, 2 .json, 1 hidden or system folders, 1 .aae" in done.stderr


def test_odd_names_pass_through_every_command(tiny, tmp_path):
    names = ["-a b.mp4", "[1] {x}*.mp4", "caf\udce9.mp4", "视频/片段.mp4"]
    for seed, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_clip(tmp_path / "clip.mp4", seed).rename(tmp_path / name)
    (tmp_path / "labels.txt").write_text("猫\n狗", "gbk")
    given = [f"./{name}" for name in names]

    def run(command, *words):
        return cli_json(command, "--store", "库 [\udce9]#?", *words, cwd=tmp_path)

    assert run("index", *given, "--model", tiny, "--frames", 2)["added"] == 4

    [hit] = run("search", "--like=-a b.mp4", "--prefix", "./caf\udce9")
    assert hit["path"] == str(tmp_path / "caf\udce9.mp4")

    rows = run("classify", *given, "--labels", "labels.txt", "--encoding", "gbk")
    assert [row["path"] for row in rows] == given
    assert {scored["label"] for scored in rows[0]["labels"]} == {"猫", "狗"}

    run("embed", *given, "--output=-\udce9 [出].npz")
    assert np.load(tmp_path / "-\udce9 [出].npz")["paths"].tolist() == given

    run("embed", *given, "--output=-\udce9 [出].parquet")
    with (tmp_path / "-\udce9 [出].parquet").open("rb") as file:
        paths = parquet.read_table(file)["path"].to_pylist()
    assert paths == [name.replace("\udce9", r"\xe9") for name in given]


def test_a_printed_name_can_be_pasted():
    name = "Screenshot 9.41\u202fAM 家族\u3000👨\u200d👩.png"
    assert printable(f"{name}\u202e\x1b\u2028") == name + r"\u202e\x1b\u2028"


@pytest.mark.parametrize("name", ["gb-k2", "base64"])
def test_an_unknown_encoding_is_refused_before_any_work(name, tmp_path):
    done = cli("index", tmp_path, "--store", tmp_path / "store", "--encoding", name, status=2)
    assert done.stderr.startswith(f"error: unknown encoding '{name}'")
    assert not os.listdir(tmp_path)


def write_list(folder, encoding):
    path = folder / "list.txt"
    path.write_bytes('# mine\r\n\r\n"视频 1.mp4"\r\n b.mp4 \r\n'.encode(encoding))
    return path


def write_table(folder, encoding):
    path = folder / "facts.CSV"
    path.write_bytes("Our files;\r\n;\r\nPATH;地点\r\n;\r\n视频 1.mp4;北京\r\n".encode(encoding))
    return path


@pytest.mark.parametrize(
    ("saved_as", "named"),
    [("utf-8", "utf-8"), ("utf-8-sig", "utf-8"), ("gbk", "gbk"), ("utf-16", "utf-16")],
)
def test_lists_and_tables_are_read_as_people_save_them(saved_as, named, tmp_path):
    assert all_paths(None, write_list(tmp_path, saved_as), named) == ["视频 1.mp4", "b.mp4"]
    metadata = read_metadata(write_table(tmp_path, saved_as), named)
    assert metadata.rows == {"视频 1.mp4": {"地点": "北京"}}


def test_an_encoding_with_no_byte_order_mark_must_be_named(tmp_path):
    with pytest.raises(InputError, match=r"list\.txt.*--encoding"):
        all_paths(None, write_list(tmp_path, "gbk"), "utf-8-sig")
    with pytest.raises(InputError, match=r"facts\.CSV.*--encoding"):
        read_metadata(write_table(tmp_path, "gbk"))
