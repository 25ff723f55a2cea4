"""What /items takes and gives, on a server that started with no store."""

import io
import json
import os
import subprocess
import sys
from urllib.parse import quote

import httpx2
import pytest
from PIL import Image
from playwright.sync_api import expect

from reelvec import Engine
from reelvec_bench.fixtures.servers import served
from support.browser import card_of
from support.clips import write_clip, write_shots

ODD_IDS = ["a/b", "/a//b/", "a/../b", "..", "a.mp4", "<img src=x onerror=alert(1)>&amp;", "a\n"]
ODD_IDS += ["a?b#c", "%2F 100%+", "视频", r"caf\xe9", "x" * 1024]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("uploads") / "store"


@pytest.fixture(scope="module")
def http(tiny, store):
    with (
        served("--writable", "--store", store, "--model", tiny, "--frames", 4) as server,
        httpx2.Client(base_url=server.url, trust_env=False, timeout=60) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip") / "clip.mp4").read_bytes()


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    """A video that is red for 32 s and then blue."""
    path = tmp_path_factory.mktemp("film") / "film.mp4"
    return write_shots(path, [("red", 32), ("blue", 32)], rate=1).read_bytes()


def url_of(id):
    return "/items/" + quote(id, safe="").replace(".", "%2E")


def put(http, id, media, **metadata):
    return http.put(url_of(id), content=media, params={"metadata": json.dumps(metadata)})


def test_a_write_can_be_repeated(http, clip):
    first, second = (put(http, "twice", clip, views=1) for _ in range(2))
    assert (first.status_code, second.status_code) == (201, 200)
    assert first.json() == second.json() == http.get("/items/twice").json()
    assert [http.delete("/items/twice").status_code for _ in range(2)] == [204, 204]
    assert http.get("/items/twice").json()["error"]["code"] == "unknown_item"
    assert http.patch("/items/twice", json={"metadata": {}}).status_code == 404


def test_the_api_page_lists_the_writing_routes(http):
    page = http.get("/docs").text
    assert all(f"{method} /items/{{id}}" in page for method in ("PUT", "PATCH", "DELETE"))


def test_odd_ids_stay_text(http, clip):
    for id in ODD_IDS:
        reply = put(http, id, clip, group="odd")
        assert (reply.status_code, reply.json()["id"]) == (201, id)
    for listing in ("/search?q=a&k=50&where=group=odd", "/files?where=group=odd"):
        assert sorted(found["path"] for found in http.get(listing).json()) == sorted(ODD_IDS)
    for id in ODD_IDS:
        assert http.get(url_of(id)).json()["id"] == id
        http.delete(url_of(id))
        assert http.get(url_of(id)).status_code == 404


@pytest.mark.parametrize("id_in_url", ["a%00", "caf%E9", "x" * 1025], ids=["NUL", "bytes", "long"])
def test_what_is_no_id_is_refused(http, clip, id_in_url):
    assert http.put(f"/items/{id_in_url}", content=clip).status_code == 400


def test_a_bad_write_is_refused_and_the_item_stays(http, clip):
    before = put(http, "stays", clip, views=1).json()
    too_deep = '{"a":' + "[" * 300 + "]" * 300 + "}"
    bad_writes = [
        ("PUT", {"content": b"no video"}),
        ("PUT", {"content": b""}),
        ("PUT", {"content": clip, "params": {"metdata": "{}"}}),
        ("PUT", {"content": clip, "params": {"metadata": too_deep}}),
        ("PUT", {"files": {"file": clip}, "data": {"metadata": "views=2"}}),
        ("PUT", {"files": {"file": clip}, "data": {"metadata": "[2]"}}),
        ("PUT", {"files": {"file": clip, "other": clip}}),
        ("PATCH", {"json": {"views": 2}}),
        ("PATCH", {"json": {"metadata": {"text": "x" * 70_000}}}),
        ("PATCH", {"files": {"file": clip}, "data": {"metadata": "{}"}}),
        ("DELETE", {"params": {"v": 2}}),
    ]
    for method, options in bad_writes:
        reply = http.request(method, "/items/stays", **options)
        assert reply.status_code == 400, reply.text
        assert "reelvec-" not in reply.text  # the temporary file's folder
    assert http.get("/items/stays").json() == before


def test_the_deepest_metadata_that_is_taken_breaks_no_search(http, clip):
    nested = json.loads("[" * 32 + "]" * 32)
    assert put(http, "deep", clip, nested=nested, group="deep").status_code == 201
    [hit] = http.get("/search?q=a&where=group=deep").json()
    assert hit["metadata"]["nested"] == nested


def test_an_indexed_file_is_left_alone(http, store, clip, tmp_path):
    path = str(write_clip(tmp_path / "indexed.mp4", 5))
    with Engine(store) as engine:
        engine.index(path)
        before = engine.item(path)
        assert http.get(url_of(path)).status_code == 404
        assert put(http, path, clip).status_code == 409
        assert http.patch(url_of(path), json={"metadata": {"a": 1}}).status_code == 409
        assert http.delete(url_of(path)).status_code == 409
        assert engine.item(path) == before


def test_an_upload_has_a_thumbnail_of_each_scene_and_no_file(http, film):
    item = put(http, "film", film).json()
    assert item["scenes"] == 2
    file_url = f"/files/{item['number']}"
    for seconds, strongest_channel in ((10, 0), (50, 2)):
        jpeg = http.get(f"{file_url}/thumbnail", params={"seconds": seconds}).content
        colour = Image.open(io.BytesIO(jpeg)).getpixel((5, 5))
        assert colour.index(max(colour)) == strongest_channel
    assert http.get(file_url).status_code == 404
    http.delete("/items/film")
    assert http.get(f"{file_url}/thumbnail").status_code == 404


def test_embeddings_can_be_those_of_scenes(http, store, film):
    form = {"scenes": "true", "input": "a dog"}
    text, *scenes = http.post("/v1/embeddings", data=form, files={"file": film}).json()["data"]
    assert text.keys() == {"object", "index", "embedding"}
    with Engine(store) as engine:
        for entry, scene in zip(scenes, engine.scenes(film), strict=True):
            assert entry["index"] == 1
            assert entry["start_seconds"] == scene.start_seconds
            assert entry["end_seconds"] == scene.end_seconds
            assert entry["embedding"] @ scene.vector > 0.999
    bad_file = http.post("/v1/embeddings", data=form, files={"file": ("a.mp4", b"no video")})
    assert bad_file.status_code == 400
    assert bad_file.json()["error"]["message"].startswith("the file 'a.mp4': ")


@pytest.mark.slow
def test_the_page_shows_an_uploads_thumbnail_and_its_id_as_text(http, film, blank_page):
    id = "<b>film &amp;"
    put(http, id, film)
    blank_page.goto(str(http.base_url.join("/?q=a")))
    card = card_of(blank_page, id)
    expect(card.locator(".picture img")).to_have_js_property("naturalWidth", 64)
    card.locator(".picture").click()
    expect(blank_page.locator("#stage img")).to_have_js_property("naturalWidth", 64)
    expect(blank_page.locator("#playing")).to_contain_text(f"{id} (only a picture")
    expect(blank_page.locator("video")).to_have_count(0)


@pytest.mark.slow
def test_schemathesis_finds_no_server_error_in_the_item_routes(http, tmp_path):
    schema_url = str(http.base_url.join("/openapi.json"))
    command = [sys.executable, "-P", "-m", "schemathesis.cli", "run", schema_url]
    command += ["--include-path-regex", "^/items", "--checks", "not_a_server_error"]
    command += ["--max-examples", os.environ.get("REELVEC_FUZZ_EXAMPLES", "5")]
    command += ["--phases", "coverage,fuzzing", "--seed", "1", "--no-color"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]
    assert "Tested: 4" in done.stdout
