"""What a program that calls the server needs: the store's contents, and any name or text."""

import io
import os
from urllib.parse import unquote

import numpy as np
import pytest
from PIL import Image


def refusal(reply):
    assert reply.status_code == 400
    return reply.json()["error"]["message"]


def test_the_store_is_counted_and_listed(site, odd_names):
    gone = odd_names.popitem()[1]
    gone.unlink()
    site.engine.index(site.folder / "videos")
    summary = site.http.get("/store").json()
    assert (summary["files"], summary["dimension"], summary["frames"]) == (10, 24, 4)
    assert summary["model"] == site.http.get("/v1/models").json()["data"][0]["id"]
    listed, url = [], "/files?limit=4"
    while url:
        listed += (reply := site.http.get(url)).json()
        url = reply.links.get("next", {}).get("url")
    hits = site.http.get("/search?q=a&k=99").json()
    assert [(own["id"], own["path"]) for own in listed] == sorted(
        (hit["id"], hit["path"]) for hit in hits
    )
    [tagged] = site.http.get("/files?where=camera=one").json()
    assert (tagged["path"], tagged["metadata"]["tags"]) == (
        f"{site.folder}/videos/a.mp4",
        ["x", "y"],
    )
    assert "limit" in refusal(site.http.get("/files?limit=1001"))


def test_any_path_can_be_found_filtered_on_and_fetched(site, odd_names):
    for shown, file in odd_names.items():
        [held] = site.http.get("/files", params={"prefix": shown}).json()
        [hit] = site.http.get("/search", params={"q": "a", "prefix": shown}).json()
        assert (hit["id"], hit["path"], held["path"]) == (held["id"], shown, shown)
        assert site.http.post("/search", json={"q": "a", "prefix": shown}).json() == [hit]
        reply = site.http.get(f"/files/{hit['id']}")
        assert reply.content == file.read_bytes()
        assert unquote(reply.headers["content-disposition"]).endswith(os.path.basename(shown))
        assert site.http.get(f"/files/{hit['id']}/thumbnail").status_code == 200


def test_a_vector_finds_what_its_text_does(site):
    [item] = site.http.post("/v1/embeddings", json={"input": "一只狗"}).json()["data"]
    got = site.http.post("/search", json={"vector": item["embedding"]}).json()
    want = site.http.get("/search", params={"q": "一只狗"}).json()
    assert got == [hit | {"score": pytest.approx(hit["score"], abs=1e-5)} for hit in want]
    assert "24 finite" in refusal(site.http.post("/search", json={"vector": [1, 2]}))
    assert "one of" in refusal(site.http.post("/search", json={"vector": [1] * 24, "q": "a"}))


def test_text_in_another_encoding_is_refused_and_not_garbled(site):
    def classify(label):
        parts = [("labels", (None, label)), ("file", (site.folder / "red.png").read_bytes())]
        return site.http.post("/classify", files=parts)

    assert classify("冲浪 é".encode()).json()[0]["labels"][0]["label"] == "冲浪 é"
    assert refusal(classify("冲浪".encode("gbk"))) == "`labels` is not UTF-8"
    assert "UTF-8" in refusal(site.http.get("/search?q=%B9%B7"))
    assert "JSON" in refusal(site.http.post("/search", content='{"q": "狗"}'.encode("gbk")))


def test_a_field_that_comes_twice_or_in_a_plain_form_is_refused(site):
    for url in ("/search?q=a&prefix=/a&prefix=/", "/files?prefix=/a&prefix=/"):
        assert refusal(site.http.get(url)) == "`prefix` may be given only once"
    twice = [("q", (None, "a")), ("q", (None, "b"))]
    assert "only once" in refusal(site.http.post("/search", files=twice))
    assert "multipart form" in refusal(site.http.post("/search", data={"q": "a"}))


def test_a_relative_prefix_is_refused_and_does_not_just_find_nothing(site):
    for url in ("/search?q=a&", "/files?"):
        assert "'videos/sub/' is relative" in refusal(site.http.get(f"{url}prefix=videos/sub/"))
        for nowhere in ("/nowhere/", "other://nowhere/"):
            assert site.http.get(f"{url}prefix={nowhere}").json() == []


def test_a_form_that_is_cut_short_does_not_lose_its_last_field(site):
    parts = [("q", (None, "a")), ("prefix", (None, "/nowhere/"))]
    whole = site.http.build_request("POST", "/search", files=parts)
    body, headers = whole.read(), {"content-type": whole.headers["content-type"]}
    assert site.http.post("/search", content=body, headers=headers).json() == []
    cut = body[: body.rindex(b"\r\n--")]
    assert "cut short" in refusal(site.http.post("/search", content=cut, headers=headers))


def test_a_picture_that_is_edited_and_keeps_its_size_and_time_is_drawn_again(site, odd_names):
    file, thumbnails = site.folder / "videos/odd/edited.bmp", []
    for colour in ("red", "blue"):
        Image.new("RGB", (32, 32), colour).save(file)
        os.utime(file, (1, 1))
        site.engine.index(site.folder / "videos")
        [held] = site.http.get("/files", params={"prefix": str(file)}).json()
        thumbnails.append(site.http.get(f"/files/{held['id']}/thumbnail").content)
    assert [np.argmax(Image.open(io.BytesIO(t)).getpixel((0, 0))) for t in thumbnails] == [0, 2]


@pytest.mark.parametrize(
    ("where", "message"), [("camra=one", "key 'camra'"), ("camera>=1", "operator '>='")]
)
def test_a_filter_that_cannot_be_met_is_named(site, where, message):
    assert message in refusal(site.http.get("/search", params={"q": "a", "where": where}))
    assert message in refusal(site.http.get("/files", params={"where": where}))
    assert message in refusal(site.http.post("/search", json={"q": "a", "where": [where]}))


def test_an_operator_in_json_is_named(site):
    asked = {"q": "a", "where": {"camera": {"gte": 100}}}
    assert "operator 'gte'" in refusal(site.http.post("/search", json=asked))
