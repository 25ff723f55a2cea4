import base64
import io
import os
import socket
import subprocess
import sys

import numpy as np
import openai
import pyarrow as arrow
import pytest
from PIL import Image
from pyarrow import parquet

from reelvec import maintenance, read_frames
from support.clips import write_clip


def data_url(path, kind):
    return f"data:{kind};base64,{base64.b64encode(path.read_bytes()).decode()}"


def id_of(site, name):
    hits = site.http.get("/search", params={"q": "a", "k": 99}).json()
    return next((hit["id"] for hit in hits if hit["path"].endswith(name)), None)


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])
def test_the_openai_client(site, encoding):
    client = openai.OpenAI(base_url=f"{site.url}/v1", api_key="none", http_client=site.http)
    video, image = site.folder / "videos/a.mp4", site.folder / "red.png"
    inputs = ["a dog", data_url(video, "video/mp4"), "视频", data_url(image, "image/png")]
    reply = client.embeddings.create(model="any", input=inputs, **encoding)
    expected = np.empty((4, 24))
    expected[::2] = site.engine.embed_texts(inputs[::2])
    expected[1::2] = site.engine.embed([video, image]).vectors
    assert np.allclose([item.embedding for item in reply.data], expected, atol=1e-3)
    assert (reply.usage.prompt_tokens > 2, reply.model) == (True, client.models.list().data[0].id)
    for wrong in ({"input": [[1, 2]]}, {"input": ""}, {"input": "a", "dimensions": 8}):
        with pytest.raises(openai.BadRequestError):
            client.embeddings.create(model="any", **wrong)
    assert client.embeddings.create(model=reply.model, input="a").model == reply.model
    with pytest.raises(openai.NotFoundError, match=reply.model):
        client.embeddings.create(model="text-embedding-3-small", input="a")


def test_uploads_are_embedded_classified_and_searched_by(site):
    video, red = site.folder / "videos/b.mp4", site.folder / "red.png"
    files = [("file", ("../../b.mp4", video.read_bytes()))]
    reply = site.http.post("/v1/embeddings", data={"input": "a dog"}, files=files).json()
    assert np.allclose(
        reply["data"][1]["embedding"], site.engine.embed(video).vectors[0], atol=1e-3
    )
    labels = ["Surfing", "a cat", "HorseRace"]
    expected = site.engine.classify(video, labels, k=2).files[0].labels
    for _ in range(2):  # the second time, the labels are known
        [reply] = site.http.post("/classify", data={"labels": labels, "k": 2}, files=files).json()
        assert [own["label"] for own in reply["labels"]] == [own.label for own in expected]
    by_upload = site.http.post("/search", data={"k": 1}, files={"file": red.read_bytes()}).json()
    assert (
        by_upload
        == site.http.post("/search", json={"k": 1, "example": data_url(red, "image/png")}).json()
    )
    [hit] = by_upload
    assert hit["path"].endswith("long.mp4") and 66 <= hit["seconds"] < 96
    [again] = site.http.get("/search", params={"like": hit["id"], "seconds": 70, "k": 1}).json()
    assert again["score"] > 0.9999 and 64 <= again["seconds"] < 96
    broken = site.http.post("/v1/embeddings", files=[*files, ("file", ("cut.mp4", b"junk"))])
    assert (broken.status_code, "'cut.mp4'" in broken.text, "/tmp" in broken.text) == (
        400,
        True,
        False,
    )


def test_a_field_in_the_wrong_place_is_refused_and_not_dropped(site):
    red = site.folder / "red.png"
    file = {"file": red.read_bytes()}
    assert site.http.post("/search?where=camera=one", files=file).status_code == 400
    assert (
        site.http.post("/classify", data={"labels": "a", "template": "{}"}, files=file).status_code
        == 400
    )
    assert (
        "file=@" in site.http.post("/v1/embeddings", data={"file": "a.mp4"}, files={"b": b""}).text
    )
    inputs = [data_url(red, kind) for kind in ("image/png", "None", "binary/octet-stream")]
    reply = site.http.post("/v1/embeddings", json={"input": inputs}).json()
    assert len({str(item["embedding"]) for item in reply["data"]}) == 1
    assert site.http.post("/v1/embeddings", json={"input": ["," * 9000] * 12}).status_code == 200
    assert (
        site.http.post("/v1/embeddings", json={"input": "a", "b": [0] * 200_000}).status_code == 413
    )


def test_search_pages_and_filters(site):
    def paths(**params):
        return [hit["path"] for hit in site.http.get("/search", params={"q": "a"} | params).json()]

    hits, pages, url = site.engine.search("a"), [], "/search?q=a&k=3"
    while url:
        pages += (reply := site.http.get(url)).json()
        url = reply.links.get("next", {}).get("url")
    assert [(hit["path"], hit["seconds"]) for hit in pages] == [(h.path, h.seconds) for h in hits]
    assert paths(min_score=(hits[1].score + hits[2].score) / 2) == [hit.path for hit in hits[:2]]
    assert paths(prefix=f"{site.folder}/videos/sub/") == [f"{site.folder}/videos/sub/c.mp4"]
    assert paths(where=["camera=one", "tags=y"]) == [f"{site.folder}/videos/a.mp4"]
    assert paths(where="camera=' OR 1=1 --") == paths(prefix="/%") == []
    for wrong in ({"k": 1001}, {"k": 0}, {"offset": 995}, {"q": " "}, {"like": 1}, {"prefx": "a"}):
        assert site.http.get("/search", params={"q": "a"} | wrong).status_code == 400


def test_files_thumbnails_and_previews(site, tmp_path):
    item, data = id_of(site, "long.mp4"), (site.folder / "videos/long.mp4").read_bytes()
    part = site.http.get(f"/files/{item}", headers={"range": "bytes=10-19"})
    assert (part.status_code, part.content, part.headers["content-type"]) == (
        206,
        data[10:20],
        "video/mp4",
    )
    for seconds, channel in ((70, 0), (10, 2), (9999, 2)):
        reply = site.http.get(f"/files/{item}/thumbnail", params={"seconds": seconds})
        assert np.argmax(Image.open(io.BytesIO(reply.content)).getpixel((5, 5))) == channel
    (tmp_path / "p.mp4").write_bytes(site.http.get(f"/files/{item}/preview?seconds=91").content)
    assert read_frames(tmp_path / "p.mp4", 2).pixels[:, 5, 5].argmax(axis=1).tolist() == [0, 2]
    assert site.http.get(f"/files/{id_of(site, 'still.png')}/preview").status_code == 200


def test_only_the_indexed_file_itself_is_served_and_changes_show_at_once(site, tmp_path):
    (secret := tmp_path / "secret.mp4").write_text("private")
    clip = write_clip(site.folder / "videos/new.mp4", 9)
    site.engine.index(site.folder / "videos")
    item = id_of(site, "new.mp4")
    assert site.http.get(f"/files/{item}").content == clip.read_bytes()
    clip.unlink()
    clip.symlink_to(secret)
    table = arrow.table({"id": [str(secret)], "vector": [[1.0] * 24]})
    parquet.write_table(table, tmp_path / "v.parquet")
    maintenance.import_vectors(site.engine.store, tmp_path / "v.parquet")
    for number in (item, id_of(site, "secret.mp4"), 999):
        for tail in ("", "/thumbnail", "/preview"):
            assert site.http.get(f"/files/{number}{tail}").status_code == 404
    clip.unlink()
    site.engine.index(site.folder / "videos")
    assert id_of(site, "new.mp4") is None


def test_no_url_is_fetched_and_no_path_is_read(site):
    with socket.create_server(("127.0.0.1", 0)) as other:
        url = f"http://127.0.0.1:{other.getsockname()[1]}/a.mp4"
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
        for place in (url, str(site.folder / "red.png")):
            assert (
                site.http.post("/v1/embeddings", json={"input": {"video": place}}).status_code
                == 400
            )
            assert site.http.post("/search", json={"example": place}).status_code == 400
            assert (
                site.http.post("/classify", json={"input": place, "labels": ["a"]}).status_code
                == 400
            )
            [as_text] = site.http.post("/v1/embeddings", json={"input": place}).json()["data"]
            assert np.allclose(as_text["embedding"], site.engine.embed_texts(place)[0], atol=1e-5)
        assert (
            site.http.post("/v1/embeddings", files={"file": playlist.encode()}).status_code == 400
        )
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()


def test_other_hosts_and_sites_and_large_requests_are_refused(site):
    def status(**headers):
        return site.http.get("/search?q=a", headers=headers).status_code

    assert [status(host="localhost:1"), status(origin=site.url)] == [200, 200]
    assert [status(host="rebound.example"), status(host="127.0.0.1.example")] == [400, 400]
    assert [status(origin="http://other.example"), status(origin="null")] == [403, 403]
    assert site.http.post("/v1/embeddings", content=bytes(3 << 20)).status_code == 413
    assert site.http.post("/v1/embeddings", content=iter([bytes(1 << 20)] * 3)).status_code == 413
    assert site.http.post("/v1/embeddings", json={"input": ["a"] * 2049}).status_code == 400
    assert site.http.post("/v1/embeddings", files=[("file", b"a")] * 17).status_code == 400


def test_health_metrics_and_docs(site):
    assert site.http.get("/healthz").json() == {"status": "ok"}
    site.http.get("/files/12345")
    metrics = site.http.get("/metrics").text
    assert 'route="/files/{id}",status="404"' in metrics
    assert 'reelvec_queue_depth{lane="texts"} 0' in metrics
    docs = site.http.get("/docs").text
    assert ("POST /v1/embeddings" in docs, "min_score" in docs, "https://" in docs) == (
        True,
        True,
        False,
    )


def test_schemathesis_finds_no_server_error(site, tmp_path):
    command = [sys.executable, "-P", "-m", "schemathesis.cli", "run", f"{site.url}/openapi.json"]
    command += ["--checks", "not_a_server_error", "--seed", "1", "--no-color"]
    command += ["--max-examples", os.environ.get("REELVEC_FUZZ_EXAMPLES", "30")]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]
    assert "Tested: 12" in done.stdout
