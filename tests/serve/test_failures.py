"""The server's own trouble is a 503, a full queue is a 429, and only a file's content is a 400."""

import errno
import os
import shutil
import sys

import pytest

from reelvec import Engine
from reelvec.media import decoder

WORKER = "from reelvec.media import reader, worker\n{}\nworker.main()"
FAILING_OPEN = "def fail(*_): raise {}\nreader.open = fail"
# Programs to run in place of the decoder, by the cause that the log must give.
BROKEN_DECODERS = {
    "the decoder crashed": "raise SystemExit(9)",
    "the decoder stalled": "import time; time.sleep(99)",
    "Input/output error": WORKER.format(FAILING_OPEN.format("OSError(5, 'Input/output error')")),
    "out of memory": WORKER.format(FAILING_OPEN.format("MemoryError")),
}


@pytest.fixture
def http(site_folder, app_client):
    """A client of a server whose decoders have not started yet."""
    with Engine(site_folder / "store") as engine:
        yield app_client(engine)


@pytest.fixture
def clip(site_folder):
    return site_folder / "videos/a.mp4"


def file_url(http, path):
    [file] = http.get("/files", params={"prefix": str(path)}).json()
    return f"/files/{file['id']}"


def assert_uploads_get(status, http, content):
    for route in ("/v1/embeddings", "/search"):
        assert http.post(route, files={"file": content}).status_code == status, route


@pytest.mark.parametrize("cause", BROKEN_DECODERS)
def test_a_failing_decoder_is_not_the_files_fault(http, clip, monkeypatch, caplog, cause):
    monkeypatch.setattr(decoder, "_COMMAND", [sys.executable, "-P", "-c", BROKEN_DECODERS[cause]])
    if "stalled" in cause:
        monkeypatch.setattr(decoder, "STALL_SECONDS", 0.1)
    assert_uploads_get(503, http, clip.read_bytes())
    assert http.get(f"{file_url(http, clip)}/preview").status_code == 503
    assert caplog.text.count(cause) == 3


def test_a_full_disk_is_not_an_uploads_fault(http, clip, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("shutil.copyfileobj", fail)
    assert_uploads_get(503, http, clip.read_bytes())


def test_a_bad_upload_is_the_files_fault(http, clip):
    assert_uploads_get(400, http, b"")
    assert_uploads_get(400, http, b"junk")
    assert http.get(f"{file_url(http, clip)}/preview").status_code == 200


def test_a_file_on_a_failing_disk_has_not_gone(http, clip, monkeypatch):
    url = file_url(http, clip)
    real_stat = os.stat

    def failing_stat(path, **options):
        if path == str(clip):
            raise OSError(errno.EIO, "Input/output error")
        return real_stat(path, **options)

    monkeypatch.setattr(os, "stat", failing_stat)
    assert http.get(url).status_code == 503


def test_a_full_queue_says_when_to_try_again(tiny, app_client):
    http = app_client(Engine(model=tiny), text_queue=0)
    reply = http.post("/v1/embeddings", json={"input": "a dog"})
    assert reply.status_code == 429
    assert reply.headers["retry-after"] == "1"
    assert reply.json()["error"]["message"] == "too many texts are waiting; try again in 1 s"


def test_a_store_that_is_replaced_by_another_models_is_unhealthy(
    engine, other_tiny, clip, app_client, tmp_path
):
    engine.index(clip)
    http = app_client(engine)
    assert http.get("/healthz").status_code == 200
    with Engine(tmp_path / "other", model=other_tiny, frames=1) as other:
        other.index(clip)
    shutil.rmtree(engine.store)
    other.store.rename(engine.store)
    assert http.get("/healthz").status_code == 503
