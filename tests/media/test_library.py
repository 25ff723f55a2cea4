"""A phone's folder, and people's own names and lists, through the commands."""

import os
import shutil
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image
from pyarrow import parquet

from reelvec import Engine, InputError
from reelvec.cli.options import all_paths
from reelvec.cli.output import printable
from reelvec.indexing.metadata import read_metadata
from support.clips import write_clip
from support.commands import cli, cli_json
from support.make_media import draw
from support.stores import counts


def write_photo(path, number):
    pillow_heif.register_heif_opener()
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(draw(number, (160, 120), (25, 205, 40))).save(path)
    return path


def test_a_camera_roll(engine, ffmpeg, tmp_path):
    roll, clip = tmp_path / "camera-roll", write_clip(tmp_path / "clip.mp4")
    photos = ["IMG_1.HEIC", "IMG_2.JPG", "PXL_3.MP.jpg", "Screenshot 9.41\u202fAM.png"]
    for number, name in enumerate([*photos, ".trashed-1-IMG_4.jpg", "@eaDir/IMG_2.JPG/THUMB.jpg"]):
        write_photo(roll / name, number)
    with (roll / "PXL_3.MP.jpg").open("ab") as motion_photo:
        motion_photo.write(clip.read_bytes())
    live = "-c copy -movflags use_metadata_tags -metadata com.apple.quicktime.content.identifier=A1"
    ffmpeg("-i", clip, live, roll / "IMG_1.MOV")
    shutil.copy(roll / "IMG_1.MOV", roll / "no still.MOV")
    shutil.copy(clip, roll / "IMG_2.MOV")  # only its number is the photo's
    ffmpeg("-stream_loop 9 -i", clip, live, roll / "PXL_3.MP.mov")  # too long for a Live Photo's
    for name in ("IMG_1.AAE", "IMG_2.JPG.json", "PXL_3.MP.jpg.json", "IMG_5.DNG"):
        (roll / name).write_text("other")
    whole = write_photo(tmp_path / "IMG_6.HEIC", 9).read_bytes()
    (roll / "IMG_6.HEIC").write_bytes(whole[: len(whole) * 2 // 3])

    report = engine.index(roll)
    found = {Path(hit.path).name for hit in engine.search("a", k=99)}
    assert found == {*photos, "IMG_2.MOV", "no still.MOV", "PXL_3.MP.mov"}
    assert report.passed_over == {
        ".json": 2, ".aae": 1, ".dng": 1, "Live Photo movies": 1,
        "hidden files": 1, "hidden or system folders": 1,
    }  # fmt: skip
    assert [("IMG_6" in own.path, "truncated" in own.reason) for own in report.failed] == [(1, 1)]

    (roll / "IMG_6.HEIC").write_bytes(whole)
    (roll / "IMG_2.JPG").rename(roll / ".trashed-2-IMG_2.JPG")
    done = cli("index", roll.rename(tmp_path / "photos"), "--store", engine.store, "--prune")
    assert done.stdout == "7 added, 0 unchanged, 7 removed, 0 failed; 1 frames encoded\n"
    assert "passed over: 2 hidden files, 2 .json, 1 hidden or system folders, 1 .aae" in done.stderr


def test_odd_names_through_every_command(tiny, tmp_path):
    names = ["-a b.mp4", "[1] {x}*.mp4", "caf\udce9.mp4", "视频/片段.mp4"]
    for seed, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_clip(tmp_path / "clip.mp4", seed).rename(tmp_path / name)
    (tmp_path / "labels.txt").write_text("猫\n狗", "gbk")

    def run(command, *words):
        return cli_json(command, "--store", "库 [\udce9]#?", *words, cwd=tmp_path)

    given = [f"./{name}" for name in names]
    assert run("index", *given, "--model", tiny, "--frames", 2)["added"] == 4
    [hit] = run("search", f"--like={names[0]}", "--prefix", "./caf\udce9")
    assert hit["path"] == str(tmp_path / names[2])
    rows = run("classify", *given, "--labels", "labels.txt", "--encoding", "gbk")
    assert [row["path"] for row in rows] == given
    assert {own["label"] for own in rows[0]["labels"]} == {"猫", "狗"}
    for suffix in ("npz", "parquet"):
        run("embed", *given, f"--output=-\udce9 [出].{suffix}")
    assert np.load(tmp_path / "-\udce9 [出].npz")["paths"].tolist() == given
    with (tmp_path / "-\udce9 [出].parquet").open("rb") as file:
        paths = parquet.read_table(file)["path"].to_pylist()
    assert paths == [name.replace("\udce9", r"\xe9") for name in given]


def test_a_printed_name_can_be_pasted():
    name = "Screenshot 9.41\u202fAM 家族\u3000👨\u200d👩.png"
    assert printable(f"{name}\u202e\x1b\u2028") == name + r"\u202e\x1b\u2028"


def test_a_run_says_that_it_takes_the_fast_preset_from_its_store(tiny, videos, tmp_path):
    with Engine(store := tmp_path / "store", model=tiny, preset="fast") as engine:
        assert counts(engine.index(videos))[0] == 3
    assert "the store's preset, fast" in cli("index", videos, "--store", store).stderr
    assert "preset" not in cli("index", videos, "--store", store, "--preset", "fast").stderr


@pytest.mark.parametrize("name", ["gb-k2", "base64"])
def test_an_unknown_encoding_is_refused_before_any_work(name, tmp_path):
    done = cli("index", tmp_path, "--store", tmp_path / "store", "--encoding", name, status=2)
    assert done.stderr.startswith(f"error: unknown encoding '{name}'")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk", "utf-16"])
def test_lists_and_tables_as_people_save_them(encoding, tmp_path):
    listed, table = tmp_path / "list.txt", tmp_path / "facts.CSV"
    listed.write_bytes('# mine\r\n\r\n"视频 1.mp4"\r\n b.mp4 \r\n'.encode(encoding))
    table.write_bytes("Our files;\r\n;\r\nPATH;地点\r\n;\r\n视频 1.mp4;北京\r\n".encode(encoding))
    named = "utf-8" if encoding == "utf-8-sig" else encoding
    assert all_paths(None, listed, named) == ["视频 1.mp4", "b.mp4"]
    assert read_metadata(table, named).rows == {"视频 1.mp4": {"地点": "北京"}}
    if named == "gbk":  # UTF-16 has a byte order mark
        with pytest.raises(InputError, match=r"list\.txt.*--encoding"):
            all_paths(None, listed, "utf-8-sig")
        with pytest.raises(InputError, match=r"facts\.CSV.*--encoding"):
            read_metadata(table)
