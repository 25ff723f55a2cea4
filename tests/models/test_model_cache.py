"""An entry of the model cache appears whole or not at all."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from reelvec.models.model import CacheError, cached_folder


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REELVEC_CACHE", str(tmp_path))


def build_whole(draft):
    (draft / "file").write_text("whole")


def test_a_failed_build_changes_nothing():
    def build_half(draft):
        (draft / "file").write_text("half")
        raise OSError("disk full")

    folder = cached_folder("kind", "key", build_whole)
    with pytest.raises(CacheError, match="disk full"):
        cached_folder("kind", "key", build_half, force=True)
    assert (folder / "file").read_text() == "whole"
    assert not list(folder.parent.glob("*.partial"))


def test_of_several_callers_only_one_builds():
    builds = []

    def build_slowly(draft):
        builds.append(draft)
        time.sleep(0.1)
        build_whole(draft)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda _: cached_folder("kind", "key", build_slowly), range(3)))
    assert len(builds) == 1


def test_a_damaged_entry_is_built_again():
    file = cached_folder("kind", "key", build_whole) / "file"
    file.write_text("wh")
    cached_folder("kind", "key", build_whole)
    assert file.read_text() == "whole"
