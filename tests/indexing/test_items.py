"""Items by id, and media in memory."""

import io
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import reelvec
from reelvec import InputError, MediaError, UnknownItem, maintenance
from reelvec.store.integrity import find_problems, rebuild
from reelvec.store.reader import snapshot
from reelvec.store.uploads import thumbnail
from reelvec.store.writer import open_writer


def found(engine, **options):
    return {hit.path: hit.metadata for hit in engine.search("a clip", k=50, **options)}


def count(engine, table):
    with snapshot(engine.store) as reader:
        assert find_problems(reader) == []
        return reader.first_value(f"SELECT count(*) FROM {table}")


def test_media_in_memory_gives_its_files_vector(engine, videos, tmp_path, monkeypatch):
    (tmp_path / "spool").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "spool"))
    clip = videos / "a.mp4"
    frames = reelvec.read_frames(clip, 4)
    assert np.array_equal(reelvec.read_frames(clip.read_bytes(), 4).pixels, frames.pixels)
    with pytest.raises(MediaError, match=r"^<media 0>"):
        reelvec.read_frames(b"no video")
    photo = tmp_path / "photo.png"
    exif = Image.Exif()
    exif[274] = 6  # it is shown a quarter turn to the right
    Image.fromarray(np.rot90(frames.pixels[0])).save(photo, exif=exif)
    with clip.open("rb") as file:
        clips = engine.embed([clip, clip.read_bytes(), file, frames, frames.pixels])
    with Image.open(photo) as image:
        photos = engine.embed([photo, image, frames.pixels[0], reelvec.read_frames(photo)])
    assert clips.paths == [str(clip), "<media 1>", "<media 2>", "<media 3>", "<media 4>"]
    assert len(photos.paths) == 4
    for vectors in clips.vectors, photos.vectors:
        assert (vectors @ vectors[0]).min() > 0.9999
    assert engine.embed(frames.pixels).paths == ["<media 0>"]
    assert engine.scenes(frames)[-1].end_seconds == pytest.approx(2, abs=0.2)
    assert not list((tmp_path / "spool").glob("reelvec-*/*-upload"))


@pytest.mark.parametrize(
    "media", [5, None, io.StringIO("x"), np.zeros((8, 8, 3)), np.zeros((3, 8, 8), np.uint8)]
)
def test_what_is_no_media_is_a_short_error(engine, media):
    with pytest.raises(InputError, match="cannot use <media 0>") as error:
        engine.embed([media])
    assert len(str(error.value)) < 200


def test_bytes_are_never_taken_for_a_path(engine, videos):
    [failure] = engine.embed(bytes(videos / "a.mp4")).failed
    assert failure.path == "<media 0>"
    assert tempfile.gettempdir() not in failure.reason


def test_an_item_is_its_ids_whatever_its_bytes(engine, videos):
    clip = (videos / "a.mp4").read_bytes()
    inside = str(videos / "upload")
    items = [("x", clip, {"tenant": "x"}), (inside, clip), ("bad", b"junk"), (7, clip)]
    report = engine.add_many(items)
    assert (report.added, [failure.path for failure in report.failed]) == (2, ["bad", "7"])
    assert report.frames_encoded == count(engine, "frames") == 4
    assert engine.add_many(items[:2]).unchanged == 2

    engine.index(videos, metadata={str(videos / "a.mp4"): {"tenant": "files"}})
    with pytest.raises(InputError, match="path of an indexed file"):
        engine.add(str(videos / "b.mp4"), clip)
    for path in videos.iterdir():
        path.rename(videos.parent / path.name)
    (videos / "note.txt").touch()
    engine.index(videos, prune=True)
    assert found(engine) == {"x": {"tenant": "x"}, inside: {}}

    with pytest.raises(MediaError, match=r"^x: "):
        engine.add("x", b"junk")
    assert engine.update("x", {"views": 5, "tenant": None}) == {"views": 5}
    assert engine.remove(["x", "nobody"]).removed == 1
    assert engine.item("x") is None
    with pytest.raises(UnknownItem):
        engine.update("x", {"views": 6})
    engine.add("x", clip)
    assert engine.index(videos.parent / "a.mp4").added == 1
    assert found(engine)["x"] == {}
    assert found(engine)[str(videos.parent / "a.mp4")] == {"tenant": "files"}


def test_threads_take_turns_at_writing(engine, videos):
    def write(number):
        engine.add(f"v{number}", videos / "a.mp4")
        engine.update(f"v{number}", {"number": number})

    with ThreadPoolExecutor(6) as threads:
        indexing = threads.submit(engine.index, videos / "b.mp4")
        list(threads.map(write, range(3)))
        compaction = threads.submit(maintenance.compact, engine.store)
        list(threads.map(write, range(3, 6)))
        compaction.result()
        assert indexing.result().added == 1
    assert found(engine, prefix="v") == {f"v{n}": {"number": n} for n in range(6)}


def test_an_upload_of_bytes_that_were_stored_without_facts_gets_them(engine, videos):
    engine.index(videos / "a.mp4")
    with open_writer(engine.store) as store, store.transaction():
        store.connection.execute("DELETE FROM facts")
    engine.add("upload", (videos / "a.mp4").read_bytes())
    assert "upload" in found(engine, where={"kind": "video"})


def test_a_filter_on_a_key_that_no_upload_has_is_no_error(engine, videos):
    engine.add("a", videos / "a.mp4", {"tenant": "acme"})
    for where in {"plan": "free"}, {"views": {"gte": 5}}, {"tenant": {"lt": "2024-01-01"}}:
        assert found(engine, where=where) == {}
    assert list(found(engine, where={"plan": {"ne": "free"}})) == ["a"]
    engine.remove("a")
    maintenance.compact(engine.store)
    assert found(engine, where={"tenant": "acme", "kind": "video"}) == {}


def test_tenants_whose_names_look_alike_stay_apart(engine, videos):
    tenants = {"a": "acme", "b": "acme ", "c": "acme\0x", "/d": "~y"}
    engine.add_many((id, videos / "a.mp4", {"tenant": name}) for id, name in tenants.items())
    rebuild(engine.store)
    for id in "a", "b", "/d":
        assert list(found(engine, where={"tenant": tenants[id]})) == [id]
    with pytest.raises(InputError, match="null character"):
        found(engine, where={"tenant": tenants["c"]})
    assert engine.update("a", {"Tenant": "zenith"}) == {"Tenant": "zenith"}
    assert found(engine, where={"tenant": "acme"}) == {}
    assert found(engine, where={"kind": "reel"}) == found(engine, prefix="z/") == {}


def test_metadata_keeps_its_types_and_has_a_limit_of_depth(engine, videos):
    metadata = {"views": np.int64(9), "tags": {"b", "a"}, "box": np.array([1.5, 2])}
    engine.add("a", videos / "a.mp4", metadata)
    assert found(engine) == {"a": {"views": 9, "tags": ["a", "b"], "box": [1.5, 2]}}
    with pytest.raises(InputError, match="32 levels"):
        engine.update("a", {"deep": json.loads("[" * 40 + "]" * 40)})


def test_media_that_is_gone_before_its_thumbnails_leaves_no_item(engine, videos, monkeypatch):
    def delete_media(*_):
        (videos / "a.mp4").unlink()
        return {}

    monkeypatch.setattr("reelvec.indexing.items.thumbnails_of", delete_media)
    with pytest.raises(MediaError):
        engine.add("a", videos / "a.mp4")
    assert engine.item("a") is None


def test_an_old_copy_undoes_no_replacement_and_no_removal(engine, videos, tiny, tmp_path):
    engine.add_many((id, videos / "a.mp4", {"tenant": "acme"}) for id in ("replaced", "removed"))
    maintenance.merge(tmp_path / "copy", engine.store)
    engine.add("replaced", videos / "b.mp4", {"tenant": "zenith"})
    engine.remove("removed")
    maintenance.compact(engine.store)
    with reelvec.Engine(tmp_path / "copy", model=tiny) as copy:
        copy.update("replaced", {"views": 1})
    maintenance.merge(engine.store, tmp_path / "copy")
    assert found(engine) == {"replaced": {"tenant": "zenith"}}
    maintenance.compact(engine.store, forget=True)
    assert count(engine, "items") == 1


def test_uploads_outlast_merges_repair_and_compaction(engine, videos, tiny, tmp_path):
    engine.add_many((name, videos / f"{name}.mp4", {"name": name}) for name in "abc")
    maintenance.merge(tmp_path / "copy", engine.store)
    engine.remove("a")
    engine.update("b", {"name": "B"})
    maintenance.merge(engine.store, tmp_path / "copy")
    maintenance.merge(tmp_path / "copy", engine.store)
    rebuild(tmp_path / "copy")
    maintenance.compact(tmp_path / "copy")
    with reelvec.Engine(tmp_path / "copy", model=tiny) as copy:
        assert found(copy) == found(engine) == {"b": {"name": "B"}, "c": {"name": "c"}}
        assert found(copy, where={"kind": "video", "duration": {"gt": 1}}) == found(copy)
        assert count(copy, "thumbnails") == copy.item("b").scenes + copy.item("c").scenes
        assert copy.item("b").is_upload
        with snapshot(copy.store) as reader:
            jpeg = thumbnail(reader, copy.item("b").number, 10**6)
    assert Image.open(io.BytesIO(jpeg)).format == "JPEG"
