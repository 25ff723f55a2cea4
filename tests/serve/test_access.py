"""Who may read and who may write: the two keys, the page's cookie, and other sites' pages."""

import shutil

import pytest

from reelvec.errors import InputError
from reelvec.serve import ServerSettings
from support.commands import cli

WRITER = {"authorization": "Bearer write"}
READER = {"authorization": "Bearer read"}
APP = {"origin": "https://app.example", "sec-fetch-site": "cross-site"}


@pytest.fixture
def open_client(engine, app_client):
    engine.items.create_store()
    return lambda **settings: app_client(engine, **settings)


def write_statuses(http, headers=None):
    replies = [
        http.request(method, "/items/a", headers=headers) for method in ("PUT", "PATCH", "DELETE")
    ]
    return {reply.status_code for reply in replies}


def test_without_the_flag_nothing_can_be_written(open_client):
    http = open_client()
    assert write_statuses(http) == {405}
    assert "--writable" in http.delete("/items/a").text


def test_writing_needs_a_store(tiny):
    assert "--store" in cli("serve", "--writable", "--model", tiny, status=2).stderr


def test_only_the_api_key_may_write(open_client):
    http = open_client(writable=True, api_key="write", read_key="read")
    assert write_statuses(http) == {401}
    assert write_statuses(http, READER) == {403}
    assert http.post("/search", json={"q": "a"}, headers=READER).status_code == 200
    assert http.delete("/items/a", headers=WRITER).status_code == 204
    for key in (READER, WRITER):
        http.cookies.clear()
        http.post("/session", headers=key)
        assert http.get("/store").status_code == 200
        assert write_statuses(http) == {403}


def test_an_allowed_origin_may_read_and_never_write(open_client):
    http = open_client(writable=True, api_key="write", allowed_origins=(APP["origin"],))

    def preflight(method):
        asked = {"access-control-request-method": method}
        asked["access-control-request-headers"] = "authorization,content-type"
        return http.options("/search", headers=APP | asked).status_code

    assert (preflight("POST"), preflight("PUT")) == (200, 400)
    for headers, status in ((APP | WRITER, 200), (APP, 401)):
        reply = http.get("/search?q=a", headers=headers)
        assert reply.status_code == status
        assert reply.headers["access-control-allow-origin"] == APP["origin"]
        assert "access-control-allow-credentials" not in reply.headers
    assert write_statuses(http, APP | WRITER) == {403}
    stranger = http.get("/store", headers=WRITER | {"origin": "https://app.example.org"})
    assert stranger.status_code == 403
    assert "access-control-allow-origin" not in stranger.headers


def test_with_no_key_a_page_still_cannot_write(open_client):
    http = open_client(writable=True, allowed_origins=(APP["origin"],))
    for page in (APP, {"origin": "http://localhost"}, {"origin": "https://other.example"}):
        assert write_statuses(http, page) == {403}


@pytest.mark.parametrize(
    "settings",
    [
        {"read_key": "read"},
        {"read_key": "same", "api_key": "same"},
        {"allowed_origins": ("*",)},
        {"allowed_origins": ("https://app.example/",)},
    ],
    ids=str,
)
def test_settings_that_would_mislead_are_refused(settings):
    with pytest.raises(InputError, match=r"needs a different key|is not an origin"):
        ServerSettings(**settings)


def test_a_server_that_lost_its_store_is_alive_and_not_ready(open_client, engine):
    http = open_client(api_key="write")
    shutil.rmtree(engine.store)
    assert (http.get("/livez").status_code, http.get("/healthz").status_code) == (200, 503)
