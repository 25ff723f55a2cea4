"""`index` records each file's facts, and leaves alone an upload whose id is a file's path."""

from PIL import Image

from reelvec.results import Failure
from support.stores import IndexCounts, counts, execute, found_names


def test_facts_are_recorded_and_stored_files_get_theirs_without_encoding(engine, videos):
    Image.new("RGB", (4000, 9)).save(videos / "wide.png")
    engine.index(videos, metadata={"a.mp4": {"Kind": "advert"}})
    assert found_names(engine.store, where={"kind": "video"}) == ["b.mp4", "c.mp4"]
    assert found_names(engine.store, where={"width": {"gte": 4000}}) == ["wide.png"]
    recorded = execute(engine.store, "SELECT * FROM facts")

    execute(engine.store, "DELETE FROM facts WHERE kind = 'video'")
    assert found_names(engine.store, where={"kind": {"ne": "video"}}) == ["a.mp4", "wide.png"]
    (videos / "b.mp4").rename(videos / "moved.mp4")
    assert counts(engine.index(videos)) == IndexCounts(added=1, unchanged=3, removed=1)
    assert execute(engine.store, "SELECT * FROM facts") == recorded


def test_a_file_at_the_id_of_an_upload_fails(engine, videos):
    taken_id = str(videos / "a.mp4")
    engine.add(taken_id, Image.new("RGB", (9, 9)), metadata={"mine": True})
    engine.add("b.mp4", Image.new("RGB", (9, 9)), metadata={"mine": True})
    report = engine.index(videos, metadata={"b.mp4": {"mine": False}})
    assert report.failed == [Failure(taken_id, "an item was added under this id")]
    assert found_names(engine.store, where={"mine": True}) == ["a.mp4", "b.mp4"]
    assert found_names(engine.store, where={"mine": False, "kind": "video"}) == ["b.mp4"]
