"""The server's own trouble is a 503, and only a file's content makes a 400."""

import errno
import os
import sys
from contextlib import closing

import pytest
from starlette.testclient import TestClient

from reelvec.media import decoder
from reelvec.serve import ServerSettings
from reelvec.serve.app import make_app
from reelvec.serve.metrics import Metrics
from reelvec.serve.service import Service

WORKER = "from reelvec.media import reader, worker\n{}\nworker.main()"
FAILING_OPEN = "def fail(*_): raise {}\nreader.open = fail"
DECODERS = {
    "the decoder crashed": "raise SystemExit(9)",
    "the decoder stalled": "import time; time.sleep(99)",
    "Input/output error": WORKER.format(FAILING_OPEN.format("OSError(5, 'Input/output error')")),
    "out of memory": WORKER.format(FAILING_OPEN.format("MemoryError")),
}


@pytest.fixture
def http(engine, videos):
    engine.index(videos / "a.mp4")
    engine.close()  # its decoders start anew
    settings, metrics = ServerSettings(), Metrics()
    with (
        closing(Service(engine, settings, metrics)) as service,
        TestClient(make_app(service, settings, metrics), "http://localhost") as client,
    ):
        yield client


def statuses(http, upload):
    replies = [
        http.post("/v1/embeddings", files={"file": upload}),
        http.post("/search", files={"file": upload}),
        http.get("/files/1/preview"),
    ]
    return [reply.status_code for reply in replies]


@pytest.mark.parametrize("cause", DECODERS)
def test_a_failing_decoder_is_not_the_files_fault(http, videos, monkeypatch, caplog, cause):
    monkeypatch.setattr(decoder, "_COMMAND", [sys.executable, "-P", "-c", DECODERS[cause]])
    if "stalled" in cause:
        monkeypatch.setattr(decoder, "STALL_SECONDS", 0.1)
    assert statuses(http, (videos / "b.mp4").read_bytes()) == [503, 503, 503]
    assert caplog.text.count(cause) == 3


def test_a_full_disk_is_not_an_uploads_fault(http, videos, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("shutil.copyfileobj", fail)
    assert statuses(http, (videos / "b.mp4").read_bytes())[:2] == [503, 503]


@pytest.mark.parametrize("upload", [b"", b"junk"])
def test_a_bad_upload_is_the_files_fault(http, upload):
    assert statuses(http, upload) == [400, 400, 200]


def test_a_file_on_a_failing_disk_has_not_gone(http, videos, monkeypatch):
    def stat(path, real_stat=os.stat, **options):
        if path == str(videos / "a.mp4"):
            raise OSError(errno.EIO, "Input/output error")
        return real_stat(path, **options)

    monkeypatch.setattr(os, "stat", stat)
    assert http.get("/files/1").status_code == 503
