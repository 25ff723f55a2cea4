"""A file that today's readers show otherwise is encoded again, and no other."""

import hashlib
import shutil
import time
from functools import partial

import numpy as np
import pytest
from PIL import Image

from reelvec import Engine, maintenance
from reelvec.media import CURRENT_REVISION
from reelvec.store.reader import snapshot
from support.stores import IndexCounts, counts, execute, problems, serve_folder


def page(colour):
    return Image.new("RGB", (16, 16), colour)


@pytest.fixture
def photos(tmp_path):
    """The first readers saw only the first page of pages.tif, and plain.png as today's do."""
    folder = tmp_path / "photos"
    folder.mkdir()
    page("red").save(folder / "pages.tif", save_all=True, append_images=[page("blue")])
    page("blue").save(folder / "plain.png")
    return folder


@pytest.fixture
def old_engine(engine, photos):
    """An engine whose store is as the first readers left it."""
    pages = photos / "pages.tif"
    whole = pages.read_bytes()
    page("red").save(pages)
    first_page = hashlib.sha256(pages.read_bytes()).digest()
    engine.index(photos, metadata={"pages.tif": {"kind": "scan"}})
    pages.write_bytes(whole)
    digest = hashlib.sha256(whole).digest()
    status = pages.stat()
    change = partial(execute, engine.store)
    change("UPDATE contents SET sha256 = ? WHERE sha256 = ?", digest, first_page)
    stamp = status.st_size, status.st_mtime_ns
    change("UPDATE items SET size = ?, mtime_ns = ? WHERE path = ?", *stamp, bytes(pages))
    change("UPDATE changes SET state_ns = ?", time.time_ns())
    change("UPDATE contents SET revision = 1")
    change("DELETE FROM arrivals")
    return engine


def shows_both_pages(store, name="pages.tif"):
    """Say whether a file's windows are pooled from two frames that differ."""
    assert problems(store) == []
    with snapshot(store) as reader:
        windows = [window for window in reader.item_windows() if window.path.endswith(name)]
        frames = np.concatenate([reader.window_frames(window.id)[1] for window in windows])
    return len(np.unique(frames, axis=0)) == 2


def test_only_the_changed_file_is_encoded_again(old_engine, photos):
    assert not shows_both_pages(old_engine.store)
    assert counts(old_engine.index(photos)) == IndexCounts(added=1, unchanged=1, frames_encoded=2)
    assert shows_both_pages(old_engine.store)
    assert len(old_engine.search("a", where={"kind": "scan"})) == 1


def test_each_content_is_checked_once(old_engine, photos, monkeypatch):
    old_engine.index(photos)
    monkeypatch.setattr("reelvec.media.decoder.Decoder._ask", None)
    assert counts(old_engine.index(photos)) == IndexCounts(unchanged=2)


def test_a_file_that_is_encoded_again_keeps_its_frame_count(old_engine, photos):
    execute(old_engine.store, "UPDATE settings SET value = 7 WHERE key = 'frames'")
    with Engine(old_engine.store) as engine:
        engine.index(photos)
    assert execute(old_engine.store, "SELECT DISTINCT frames FROM samplings") == [(4,)]


def test_a_moved_file_is_checked_too(old_engine, photos, tmp_path):
    assert old_engine.index(photos.rename(tmp_path / "moved")).frames_encoded == 2
    assert shows_both_pages(old_engine.store)


def test_a_copy_outside_the_run_keeps_its_old_vectors_until_it_is_indexed(old_engine, photos):
    old_engine.index(shutil.copy(photos / "pages.tif", photos.parent / "copy.tif"))
    assert not shows_both_pages(old_engine.store)
    assert counts(old_engine.index(photos)) == IndexCounts(added=1, unchanged=1)
    assert shows_both_pages(old_engine.store)


def test_a_url_is_checked_too(old_engine, photos):
    with serve_folder(photos) as root:
        report = old_engine.index([f"{root}/pages.tif", f"{root}/plain.png"])
    assert report.frames_encoded == 2
    assert shows_both_pages(old_engine.store, f"{root}/pages.tif")


def test_embed_takes_no_unchecked_frames(old_engine, photos, tiny):
    with Engine(model=tiny, frames=4) as fresh:
        assert np.allclose(old_engine.embed(photos).vectors, fresh.embed(photos).vectors, atol=1e-5)


def test_a_store_merged_from_an_old_one_is_checked_too(old_engine, photos, tmp_path):
    merged = tmp_path / "merged"
    maintenance.merge(merged, old_engine.store)
    with Engine(merged) as engine:
        assert counts(engine.index(photos)) == IndexCounts(added=1, unchanged=1, frames_encoded=2)


def test_a_merge_carries_the_new_vectors(old_engine, photos, tmp_path):
    merged = tmp_path / "merged"
    maintenance.merge(merged, old_engine.store)
    old_engine.index(photos)
    assert counts(maintenance.merge(merged, old_engine.store)) == IndexCounts(added=1, unchanged=1)
    assert shows_both_pages(merged)


def test_a_merge_does_not_bring_the_old_vectors_back(old_engine, photos, tmp_path):
    stale = shutil.copytree(old_engine.store, tmp_path / "stale")
    old_engine.index(photos)
    maintenance.compact(old_engine.store)
    execute(stale, "UPDATE changes SET state_ns = ?", time.time_ns())
    maintenance.merge(old_engine.store, stale)
    assert shows_both_pages(old_engine.store)


def test_a_repair_does_not_pass_for_a_check(old_engine, photos):
    execute(old_engine.store, "UPDATE windows SET vector = zeroblob(96)")
    assert maintenance.repair(old_engine.store).lost
    assert old_engine.index(photos).frames_encoded == 2


def test_a_failure_of_the_first_readers_is_tried_again(engine, photos, monkeypatch):
    (photos / "bad.png").write_text("no picture")
    with monkeypatch.context() as patch:
        patch.setattr("reelvec.indexing.run.CURRENT_REVISION", CURRENT_REVISION - 1)
        engine.index(photos / "bad.png")
    execute(engine.store, "UPDATE items SET failure = 'as the first readers put it'")
    [failure] = engine.index(photos / "bad.png").failed
    assert "first readers" not in failure.reason
