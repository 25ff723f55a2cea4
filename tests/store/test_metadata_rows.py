"""A row of metadata finds its file, however the row spells the path."""

import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

from reelvec.indexing.metadata import read_metadata
from support.stores import PUBLIC, found_names, metadata_by_path, on_any_disk, write_photo

CLEAN_CSV = "path,camera,year\nvideos/a.mp4,one,2024\nvideos/b.mp4,two,2024\n"
MESSY_CSV = "\ufeffOur clips\r\ncamera;File Name;year\r\none;a.mp4;2024\r\ntwo;videos\\b.mp4;2024"
JSON_LINES = """{"path": "a.mp4", "camera": "one", "year": 2024}
{"path": "b.mp4", "camera": "two", "year": 2024}"""


@pytest.mark.parametrize(
    ("name", "text"),
    [("m.csv", CLEAN_CSV), ("m.csv", MESSY_CSV), ("m.jsonl", JSON_LINES)],
    ids=["clean", "messy", "lines"],
)
def test_rows_from_a_file_are_filtered_on_and_follow_a_move(engine, videos, tmp_path, name, text):
    def found(**where):
        return found_names(engine.store, where=where)

    file = tmp_path / name
    file.write_text(text, "utf-8", newline="")
    assert not engine.index(videos, metadata=read_metadata(file)).failed
    assert found(year=2024) == ["a.mp4", "b.mp4"]
    assert found(camera=["one", "two"]) == ["a.mp4", "b.mp4"]
    assert found(Year="2024", camera="two\xa0") == ["b.mp4"]
    assert found(camera="One") == []

    (videos / "a.mp4").rename(videos / "moved.mp4")
    engine.index(videos)
    assert found(camera="one") == ["moved.mp4"]

    report = engine.index(videos, metadata={"moved.mp4": {"camera": "three"}, "typo.mp4": {}})
    assert found(camera="one") == []
    assert found(camera="three") == ["moved.mp4"]
    assert "typo.mp4" in report.failed[0].reason


@on_any_disk
def test_a_row_for_a_replaced_file_that_the_run_does_not_read_is_refused(library):
    os.rename("lib/2.png", "lib/3.png")
    write_photo("lib/2.png", 3)
    [failure] = library.index([], metadata={"lib/2.png": PUBLIC}).failed
    assert "replaced since it was indexed" in failure.reason
    library.index("lib")
    assert metadata_by_path(library.store)["lib/3.png"] == {}


def test_a_row_is_tried_only_against_the_folders_that_hold_its_name(library, monkeypatch):
    for number in range(40):
        os.makedirs(f"many/{number}/DCIM", exist_ok=True)
        shutil.copy("lib/2.png", f"many/{number}/DCIM/{number}.png")
    resolve = Mock(side_effect=os.path.realpath)
    monkeypatch.setattr("reelvec.indexing.metadata.stored_path", resolve)
    rows = {f"DCIM/{number}.png": PUBLIC for number in range(40)}
    assert not library.index(Path("many").iterdir(), metadata=rows).failed
    assert 0 < resolve.call_count <= 3 * len(rows)


@pytest.mark.parametrize("name", ["link/3.png", "../outside/3.png", "link\\3.png"])
def test_a_row_is_found_through_a_link_in_one_of_several_folders(library, name):
    write_photo("deep/outside/3.png", 3)
    os.mkdir("deep/second")
    os.symlink("../outside", "deep/second/link")
    library.index(["lib", "deep/second"], metadata={name: PUBLIC})
    assert metadata_by_path(library.store)["deep/outside/3.png"] == PUBLIC
