"""What any request must pass: the guard's checks, and the rules for its body and its fields."""

import os
import socket
import subprocess
import sys

import numpy as np
import pytest

from reelvec import InputError
from reelvec.serve import ServerSettings

PATHS_BEHIND_THE_KEY = [
    "/search?q=a",
    "/store",
    "/files",
    "/files/1",
    "/files/1/thumbnail",
    "/metrics",
    "/v1/models",
    "/docs",
]


def text_part(name, value):
    """Return a part of a multipart form that is no upload."""
    return name, (None, value)


def embeddings_status(site, **options):
    return site.http.post("/v1/embeddings", **options).status_code


def test_a_field_in_the_url_of_a_post_is_refused_and_not_dropped(site):
    upload = {"file": site.red_image.read_bytes()}
    assert "none in the URL" in site.refusal("POST", "/search?where=camera=one", files=upload)


def test_a_mistyped_field_is_refused_and_not_dropped(site):
    upload = {"file": site.red_image.read_bytes()}
    fields = {"labels": "a", "template": "{}"}
    assert "template" in site.refusal("POST", "/classify", data=fields, files=upload)


def test_a_file_that_is_only_named_gets_advice(site):
    parts = [text_part("file", "a.mp4")]
    assert "file=@" in site.refusal("POST", "/v1/embeddings", files=parts)


def test_a_field_that_comes_twice_is_refused(site):
    for url in ("/search?q=a&prefix=/a&prefix=/", "/files?prefix=/a&prefix=/"):
        assert site.refusal("GET", url) == "`prefix` may be given only once"
    parts = [text_part("q", "a"), text_part("q", "b")]
    assert "only once" in site.refusal("POST", "/search", files=parts)


def test_a_form_that_is_not_multipart_is_refused(site):
    assert "multipart form" in site.refusal("POST", "/search", data={"q": "a"})


def test_a_form_that_is_cut_short_does_not_lose_its_last_field(site):
    parts = [text_part("q", "a"), text_part("prefix", "/nowhere/")]
    request = site.http.build_request("POST", "/search", files=parts)
    headers = {"content-type": request.headers["content-type"]}
    body = request.read()
    assert site.http.post("/search", content=body, headers=headers).json() == []
    cut_body = body[: body.rindex(b"\r\n--")]
    assert "cut short" in site.refusal("POST", "/search", content=cut_body, headers=headers)


def test_a_form_may_hold_utf8_and_no_other_encoding(site):
    upload = "file", site.red_image.read_bytes()
    in_utf8 = [text_part("labels", "冲浪 é".encode()), upload]
    [reply] = site.http.post("/classify", files=in_utf8).json()
    assert reply["labels"][0]["label"] == "冲浪 é"
    in_gbk = [text_part("labels", "冲浪".encode("gbk")), upload]
    assert site.refusal("POST", "/classify", files=in_gbk) == "`labels` is not UTF-8"


def test_a_url_or_json_in_another_encoding_is_refused_and_not_garbled(site):
    assert "UTF-8" in site.refusal("GET", "/search?q=%B9%B7")
    assert "JSON" in site.refusal("POST", "/search", content='{"q": "狗"}'.encode("gbk"))


def test_json_with_too_many_parts_is_refused_but_commas_in_texts_do_not_count(site):
    assert embeddings_status(site, json={"input": "a", "b": [0] * 200_000}) == 413
    assert embeddings_status(site, json={"input": ["," * 9000] * 12}) == 200


def test_a_large_body_is_refused_with_or_without_a_stated_length(site):
    assert embeddings_status(site, content=bytes(3 << 20)) == 413
    assert embeddings_status(site, content=iter([bytes(1 << 20)] * 3)) == 413


def test_too_many_inputs_are_refused(site):
    assert embeddings_status(site, json={"input": ["a"] * 2049}) == 400
    assert embeddings_status(site, files=[("file", b"a")] * 17) == 400


def test_no_url_is_fetched_and_no_path_is_read(site):
    with socket.create_server(("127.0.0.1", 0)) as other_server:
        _, port = other_server.getsockname()
        url = f"http://127.0.0.1:{port}/a.mp4"
        for place in (url, str(site.red_image)):
            assert embeddings_status(site, json={"input": {"video": place}}) == 400
            assert site.http.post("/search", json={"example": place}).status_code == 400
            classified = site.http.post("/classify", json={"input": place, "labels": ["a"]})
            assert classified.status_code == 400
            [as_text] = site.http.post("/v1/embeddings", json={"input": place}).json()["data"]
            assert np.allclose(as_text["embedding"], site.engine.embed_texts(place)[0], atol=1e-5)

        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
        assert embeddings_status(site, files={"file": playlist.encode()}) == 400

        other_server.setblocking(False)
        with pytest.raises(BlockingIOError):  # nothing has connected
            other_server.accept()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:1"}, 200),
        ({"host": "rebound.example"}, 400),
        ({"host": "127.0.0.1.example"}, 400),
        ({"origin": "http://other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
    ],
    ids=str,
)
def test_other_hosts_and_other_sites_pages_are_refused(site, headers, status):
    assert site.http.get("/search?q=a", headers=headers).status_code == status


def test_the_servers_own_page_may_call_it(site):
    assert site.http.get("/search?q=a", headers={"origin": site.url}).status_code == 200


@pytest.mark.parametrize(
    "options", [{"host": "0.0.0.0"}, {"host": ""}, {"allowed_hosts": ("a.example",)}]
)
def test_beyond_loopback_a_key_is_needed(options):
    with pytest.raises(InputError, match="REELVEC_API_KEY"):
        ServerSettings(**options)
    assert "secret" not in repr(ServerSettings(**options, api_key="secret"))


def test_a_key_guards_all_but_the_empty_page_and_health(site, app_client):
    http = app_client(site.engine, api_key="a secret", allowed_hosts=("a.example",))
    for path in PATHS_BEHIND_THE_KEY:
        assert http.get(path).status_code == 401, path
    for path in ("/", "/healthz", "/page/app.js"):
        assert http.get(path).status_code == 200, path
    assert http.get("/healthz", headers={"host": "A.example:443"}).status_code == 200
    assert http.post("/session", headers={"authorization": "Bearer a secre"}).status_code == 401

    through_a_proxy = {"authorization": "bearer a secret", "origin": "https://a.example:8443"}
    reply = http.post("/session", headers=through_a_proxy)
    assert "secret" not in reply.headers["set-cookie"]
    for path in PATHS_BEHIND_THE_KEY:
        assert http.get(path).status_code == 200, path  # with the session's cookie


def test_the_server_says_that_it_is_healthy(site):
    assert site.http.get("/healthz").json() == {"status": "ok"}


def test_metrics_name_a_request_by_its_route_and_show_the_queues(site):
    site.http.get("/files/12345")
    metrics = site.http.get("/metrics").text
    assert 'route="/files/{id}",status="404"' in metrics
    assert 'reelvec_queue_depth{lane="texts"} 0' in metrics


def test_the_api_page_lists_routes_and_fields_and_loads_nothing_from_elsewhere(site):
    page = site.http.get("/docs").text
    assert "POST /v1/embeddings" in page
    assert "min_score" in page
    assert "https://" not in page


def test_the_schemas_keep_the_names_that_generated_clients_use(site):
    schemas = site.http.get("/openapi.json").json()["components"]["schemas"]
    for name in ("Found", "Held", "Summary"):
        assert schemas[name]["title"] == name


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(site, tmp_path):
    command = [sys.executable, "-P", "-m", "schemathesis.cli", "run", f"{site.url}/openapi.json"]
    command += ["--checks", "not_a_server_error", "--seed", "1", "--no-color"]
    command += ["--max-examples", os.environ.get("REELVEC_FUZZ_EXAMPLES", "30")]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]
    assert "Tested: 15" in done.stdout
