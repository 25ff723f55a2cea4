"""/search, /store and /files: searching the store, listing it, and fetching its files."""

import io
import os
import shutil
from urllib.parse import unquote

import numpy as np
import pyarrow as arrow
import pytest
from PIL import Image
from pyarrow import parquet

from reelvec import maintenance, read_frames
from reelvec.store.reader import snapshot
from support.clips import write_clip

RED = 0  # the channels of a pixel
BLUE = 2


def id_of(http, name):
    """Return the id under which a search finds a file, or None."""
    hits = http.get("/search", params={"q": "a", "k": 99}).json()
    return next((hit["id"] for hit in hits if hit["path"].endswith(name)), None)


def paths_found(site, **fields):
    hits = site.http.get("/search", params={"q": "a"} | fields).json()
    return [hit["path"] for hit in hits]


def blue_hit(site, **fields):
    """Return the first hit of a search by the blue start of long.mp4."""
    fields |= {"like": id_of(site.http, "long.mp4"), "k": 1}
    [hit] = site.http.get("/search", params=fields).json()
    return hit


def vector_that_scores(site, scores):
    """Return a vector whose product with each scene is the score of its file's name, or else 0."""
    with snapshot(site.engine.store) as reader:
        windows = list(reader.item_windows())
    wanted = [scores.get(os.path.basename(window.path), 0) for window in windows]
    vector, *_ = np.linalg.lstsq([window.vector for window in windows], wanted, rcond=1e-5)
    return vector.tolist()


def all_pages(site, url):
    """Follow the `Link` headers from a first page, and return all entries."""
    entries = []
    while url:
        reply = site.http.get(url)
        entries += reply.json()
        url = reply.links.get("next", {}).get("url")
    return entries


def brightest_channel(jpeg):
    return np.argmax(Image.open(io.BytesIO(jpeg)).getpixel((5, 5)))


def test_the_pages_of_a_search_hold_the_engines_hits(site):
    found = [(hit["path"], hit["seconds"]) for hit in all_pages(site, "/search?q=a&k=3")]
    assert found == [(hit.path, hit.seconds) for hit in site.engine.search("a")]


def test_a_hit_has_the_range_of_its_scene(site):
    hits = site.http.get("/search?q=a").json()
    ranges = [(hit["start_seconds"], hit["end_seconds"]) for hit in hits]
    assert ranges == [(hit.start_seconds, hit.end_seconds) for hit in site.engine.search("a")]


def test_other_scenes_are_listed_only_when_asked_for(site):
    assert blue_hit(site)["other_scenes"] == []


def test_other_scenes_are_those_that_match_less_the_hits_own(site):
    hit = blue_hit(site, other_scenes=20)
    assert sorted(scene["start_seconds"] for scene in [hit, *hit["other_scenes"]]) == [0, 32, 96]


def test_other_scenes_are_the_best_moments_of_their_file(site):
    [other] = blue_hit(site, other_scenes=1)["other_scenes"]
    second_moment = blue_hit(site, moments=True, offset=1)
    assert other == {field: pytest.approx(second_moment[field]) for field in other}


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize(("share", "matches"), [(0.6, False), (0.7, True)])
def test_a_scene_matches_from_two_thirds_of_the_first_hits_score(site, share, matches, offset):
    vector = vector_that_scores(site, {"still.png": 1, "long.mp4": share})
    fields = {"vector": vector, "other_scenes": 20, "offset": offset, "k": 2 - offset}
    *_, second = site.http.post("/search", json=fields).json()
    assert second["path"].endswith("long.mp4")
    assert bool(second["other_scenes"]) == matches


def test_other_scenes_limit_a_pages_size(site):
    assert "100 at most" in site.refusal("GET", "/search?q=a&other_scenes=1&k=101")


def test_a_search_leaves_out_hits_below_the_least_score(site):
    first, second, third, *_ = site.engine.search("a")
    between = (second.score + third.score) / 2
    assert paths_found(site, min_score=between) == [first.path, second.path]


def test_a_search_is_filtered_by_prefix_and_by_metadata(site):
    assert paths_found(site, prefix=f"{site.videos}/sub/") == [f"{site.videos}/sub/c.mp4"]
    assert paths_found(site, where=["camera=one", "tags=y"]) == [f"{site.videos}/a.mp4"]


def test_a_filter_is_not_read_as_sql(site):
    assert paths_found(site, where="camera=' OR 1=1 --") == []
    assert paths_found(site, prefix="/%") == []


@pytest.mark.parametrize(
    "wrong", [{"k": 1001}, {"k": 0}, {"offset": 995}, {"q": " "}, {"like": 1}, {"prefx": "a"}]
)
def test_a_search_with_a_wrong_field_is_refused(site, wrong):
    assert site.http.get("/search", params={"q": "a"} | wrong).status_code == 400


def test_an_example_finds_its_moment_and_that_moment_finds_itself(site):
    upload = {"file": site.red_image.read_bytes()}
    [hit] = site.http.post("/search", data={"k": 1}, files=upload).json()
    assert hit["path"].endswith("long.mp4")
    assert 66 <= hit["seconds"] < 96

    example = site.data_url(site.red_image, "image/png")
    assert site.http.post("/search", json={"k": 1, "example": example}).json() == [hit]

    [same] = site.http.get("/search", params={"like": hit["id"], "seconds": 70, "k": 1}).json()
    assert same["score"] > 0.9999
    assert 64 <= same["seconds"] < 96


def test_a_vector_finds_what_its_text_does(site):
    [item] = site.http.post("/v1/embeddings", json={"input": "一只狗"}).json()["data"]
    by_vector = site.http.post("/search", json={"vector": item["embedding"]}).json()
    by_text = site.http.get("/search", params={"q": "一只狗"}).json()
    assert by_vector == [hit | {"score": pytest.approx(hit["score"], abs=1e-5)} for hit in by_text]


def test_a_vector_must_have_the_models_width_and_be_the_only_query(site):
    assert "24 finite" in site.refusal("POST", "/search", json={"vector": [1, 2]})
    assert "one of" in site.refusal("POST", "/search", json={"vector": [1] * 24, "q": "a"})


@pytest.mark.parametrize("route", ["/search?q=a&", "/files?"])
def test_a_relative_prefix_is_refused_and_does_not_just_find_nothing(site, route):
    assert "'videos/sub/' is relative" in site.refusal("GET", f"{route}prefix=videos/sub/")
    for nowhere in ("/nowhere/", "other://nowhere/"):
        assert site.http.get(f"{route}prefix={nowhere}").json() == []


@pytest.mark.parametrize(
    ("where", "message"), [("camra=one", "key 'camra'"), ("camera>=1", "operator '>='")]
)
def test_a_filter_that_cannot_be_met_is_named(site, where, message):
    assert message in site.refusal("GET", "/search", params={"q": "a", "where": where})
    assert message in site.refusal("GET", "/files", params={"where": where})
    assert message in site.refusal("POST", "/search", json={"q": "a", "where": [where]})


def test_an_operator_in_json_is_named(site):
    fields = {"q": "a", "where": {"camera": {"gte": 100}}}
    assert "operator '>='" in site.refusal("POST", "/search", json=fields)


def test_the_store_is_counted_and_listed_without_its_deleted_files(site, odd_files):
    _, deleted = odd_files.popitem()
    shutil.rmtree(deleted.parent)  # a folder that is emptied this soon can look unmounted
    site.engine.index(site.videos)

    summary = site.http.get("/store").json()
    [served_model] = site.http.get("/v1/models").json()["data"]
    assert summary["files"] == 10
    assert summary["dimension"] == 24
    assert summary["frames"] == 4
    assert summary["model"] == served_model["id"]

    listed = [(file["id"], file["path"]) for file in all_pages(site, "/files?limit=4")]
    found = [(hit["id"], hit["path"]) for hit in site.http.get("/search?q=a&k=99").json()]
    assert listed == sorted(found)


def test_a_listing_is_filtered_and_shows_metadata(site):
    [file] = site.http.get("/files?where=camera=one").json()
    assert file["path"] == f"{site.videos}/a.mp4"
    assert file["metadata"]["tags"] == ["x", "y"]


def test_a_listing_has_a_limit(site):
    assert "limit" in site.refusal("GET", "/files?limit=1001")


def test_any_path_can_be_found_filtered_on_and_fetched(site, odd_files):
    for api_path, file in odd_files.items():
        [listed] = site.http.get("/files", params={"prefix": api_path}).json()
        [hit] = site.http.get("/search", params={"q": "a", "prefix": api_path}).json()
        assert listed["path"] == api_path
        assert hit["path"] == api_path
        assert hit["id"] == listed["id"]
        assert site.http.post("/search", json={"q": "a", "prefix": api_path}).json() == [hit]

        reply = site.http.get(f"/files/{hit['id']}")
        assert reply.content == file.read_bytes()
        assert unquote(reply.headers["content-disposition"]).endswith(os.path.basename(api_path))
        assert site.http.get(f"/files/{hit['id']}/thumbnail").status_code == 200


def test_a_range_of_a_file_is_sent(site):
    url = f"/files/{id_of(site.http, 'long.mp4')}"
    reply = site.http.get(url, headers={"range": "bytes=10-19"})
    assert reply.status_code == 206
    assert reply.content == (site.videos / "long.mp4").read_bytes()[10:20]
    assert reply.headers["content-type"] == "video/mp4"


@pytest.mark.parametrize(("seconds", "colour"), [(70, RED), (10, BLUE), (9999, BLUE)])
def test_a_thumbnail_shows_its_moment(site, seconds, colour):
    reply = site.http.get(f"/files/{id_of(site.http, 'long.mp4')}/thumbnail?seconds={seconds}")
    assert brightest_channel(reply.content) == colour


def test_a_preview_starts_at_its_moment(site, tmp_path):
    reply = site.http.get(f"/files/{id_of(site.http, 'long.mp4')}/preview?seconds=91")
    (tmp_path / "preview.mp4").write_bytes(reply.content)
    frames = read_frames(tmp_path / "preview.mp4", 2).pixels
    assert frames[:, 5, 5].argmax(axis=1).tolist() == [RED, BLUE]


@pytest.mark.parametrize(("name", "end_seconds"), [("long.mp4", 128), ("still.png", 0)])
def test_a_file_that_starts_on_time_has_a_clock_from_zero(site, name, end_seconds):
    clock = site.http.get(f"/files/{id_of(site.http, name)}/clock").json()
    assert clock == {"start_seconds": 0, "end_seconds": end_seconds}


def test_a_still_image_has_a_preview(site):
    assert site.http.get(f"/files/{id_of(site.http, 'still.png')}/preview").status_code == 200


def test_a_picture_that_is_edited_and_keeps_its_size_and_time_is_drawn_again(site, odd_files):
    file = site.videos / "odd/edited.bmp"  # the fixture removes this folder afterwards
    for colour, channel in (("red", RED), ("blue", BLUE)):
        Image.new("RGB", (32, 32), colour).save(file)
        os.utime(file, (1, 1))
        site.engine.index(site.videos)
        thumbnail = site.http.get(f"/files/{id_of(site.http, 'edited.bmp')}/thumbnail")
        assert brightest_channel(thumbnail.content) == channel


def test_only_the_indexed_file_itself_is_sent_and_changes_show_at_once(
    engine, videos, app_client, tmp_path
):
    engine.index(videos)
    http = app_client(engine)
    clip = write_clip(videos / "new.mp4", 9)
    engine.index(videos)
    clip_id = id_of(http, "new.mp4")
    assert http.get(f"/files/{clip_id}").content == clip.read_bytes()

    # Neither a link in an indexed file's place, nor an imported id that is a path, is followed.
    secret = tmp_path / "secret.mp4"
    secret.write_text("private")
    clip.unlink()
    clip.symlink_to(secret)
    vectors_file = tmp_path / "vectors.parquet"
    parquet.write_table(arrow.table({"id": [str(secret)], "vector": [[1.0] * 24]}), vectors_file)
    maintenance.import_vectors(engine.store, vectors_file)
    error_codes = {clip_id: "file_gone", id_of(http, "secret.mp4"): None, 999: "file_gone"}
    for file_id, code in error_codes.items():
        for view in ("", "/thumbnail", "/preview", "/clock"):
            reply = http.get(f"/files/{file_id}{view}")
            assert reply.status_code == 404
            assert reply.json()["error"]["code"] == code

    clip.unlink()
    engine.index(videos)
    assert id_of(http, "new.mp4") is None
