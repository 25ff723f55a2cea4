"""A file that today's readers show otherwise is encoded again, and no other."""

import hashlib
import shutil
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image

from reelvec import Engine, maintenance
from reelvec.media import CURRENT_REVISION
from reelvec.store.integrity import find_problems
from reelvec.store.reader import snapshot
from support.stores import counts, execute


def plain(colour):
    return Image.new("RGB", (16, 16), colour)


@pytest.fixture
def photos(tmp_path):
    """The first readers saw only the first page of pages.tif, and plain.png as today's do."""
    (folder := tmp_path / "photos").mkdir()
    plain("red").save(folder / "pages.tif", save_all=True, append_images=[plain("blue")])
    plain("blue").save(folder / "plain.png")
    return folder


@pytest.fixture
def old(engine, photos):
    """An engine whose store is as the first readers left it."""
    pages = photos / "pages.tif"
    whole = pages.read_bytes()
    plain("red").save(pages)
    first_page = hashlib.sha256(pages.read_bytes()).digest()
    engine.index(photos, metadata={"pages.tif": {"kind": "scan"}})
    pages.write_bytes(whole)
    digest, status = hashlib.sha256(whole).digest(), pages.stat()
    change = partial(execute, engine.store)
    change("UPDATE contents SET sha256 = ? WHERE sha256 = ?", digest, first_page)
    stamp = status.st_size, status.st_mtime_ns
    change("UPDATE items SET size = ?, mtime_ns = ? WHERE path = ?", *stamp, bytes(pages))
    change("UPDATE changes SET state_ns = ?", time.time_ns())
    change("UPDATE contents SET revision = 1")
    change("DELETE FROM arrivals")
    return engine


def shows_both_pages(store, name="pages.tif"):
    with snapshot(store) as reader:
        assert find_problems(reader) == []
        [window] = [each for each in reader.item_windows() if each.path.endswith(name)]
        times, frames = reader.window_frames(window.id)
    return len(set(times)) == len(np.unique(frames, axis=0)) == 2


def test_only_the_changed_file_is_encoded_again(old, photos):
    assert not shows_both_pages(old.store)
    assert counts(old.index(photos)) == (1, 1, 0, 2)
    assert shows_both_pages(old.store)
    assert len(old.search("a", where={"kind": "scan"})) == 1


def test_each_content_is_checked_once(old, photos, monkeypatch):
    old.index(photos)
    monkeypatch.setattr("reelvec.media.decoder.Decoder._ask", None)
    assert counts(old.index(photos)) == (0, 2, 0, 0)


def test_it_keeps_its_frame_count(old, photos):
    execute(old.store, "UPDATE settings SET value = 7 WHERE key = 'frames'")
    with Engine(old.store) as engine:
        engine.index(photos)
    assert execute(old.store, "SELECT DISTINCT frames FROM samplings") == [(4,)]


def test_a_moved_file_is_checked_too(old, photos, tmp_path):
    assert old.index(photos.rename(tmp_path / "moved")).frames_encoded == 2
    assert shows_both_pages(old.store)


def test_a_copy_outside_the_run_is_still_found_and_is_mended_by_its_own(old, photos):
    old.index(shutil.copy(photos / "pages.tif", photos.parent / "copy.tif"))
    assert not shows_both_pages(old.store)
    assert counts(old.index(photos)) == (1, 1, 0, 0)
    assert shows_both_pages(old.store)


def test_a_url_is_checked_too(old, photos):
    files = partial(SimpleHTTPRequestHandler, directory=photos)
    with ThreadingHTTPServer(("127.0.0.1", 0), files) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        report = old.index([f"{root}/pages.tif", f"{root}/plain.png"])
        server.shutdown()
    assert report.frames_encoded == 2
    assert shows_both_pages(old.store, f"{root}/pages.tif")


def test_embed_takes_no_unchecked_frames(old, photos, tiny):
    with Engine(model=tiny, frames=4) as fresh:
        assert np.allclose(old.embed(photos).vectors, fresh.embed(photos).vectors, atol=1e-5)


def test_a_merge_of_an_old_store_is_checked_like_it(old, photos, tmp_path):
    maintenance.merge(merged := tmp_path / "merged", old.store)
    with Engine(merged) as engine:
        assert counts(engine.index(photos)) == (1, 1, 0, 2)


def test_a_merge_carries_the_new_vectors(old, photos, tmp_path):
    maintenance.merge(merged := tmp_path / "merged", old.store)
    old.index(photos)
    assert counts(maintenance.merge(merged, old.store)) == (1, 1, 0, 0)
    assert shows_both_pages(merged)


def test_a_merge_does_not_bring_the_old_vectors_back(old, photos, tmp_path):
    stale = shutil.copytree(old.store, tmp_path / "stale")
    old.index(photos)
    maintenance.compact(old.store)
    execute(stale, "UPDATE changes SET state_ns = ?", time.time_ns())
    maintenance.merge(old.store, stale)
    assert shows_both_pages(old.store)


def test_a_repair_does_not_pass_for_a_check(old, photos):
    execute(old.store, "UPDATE windows SET vector = zeroblob(96)")
    assert maintenance.repair(old.store).lost
    assert old.index(photos).frames_encoded == 2


def test_a_failure_of_the_first_readers_is_tried_again(engine, photos, monkeypatch):
    (photos / "bad.png").write_text("no picture")
    with monkeypatch.context() as patch:
        patch.setattr("reelvec.indexing.run.CURRENT_REVISION", CURRENT_REVISION - 1)
        engine.index(photos / "bad.png")
    execute(engine.store, "UPDATE items SET failure = 'as the first readers put it'")
    [failure] = engine.index(photos / "bad.png").failed
    assert "first readers" not in failure.reason
